//! IPv4 options and IPv6 extension headers: the few that are understood, and where they end.

use crate::ParseError;

/// How many headers of destination options may follow each other (RFC 8200 §4.1).
const MAX_DESTINATION_HEADERS: usize = 2;
/// Options in one header beside padding, and padding in a row, as Linux limits them.
const MAX_OPTIONS: usize = 8;
const MAX_PADDING: usize = 7;

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
pub const FRAGMENT: u8 = 44;
const DESTINATION: u8 = 60;

/// What stands between an IP header's fixed part and its payload.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Chain {
    /// Its length.
    pub(super) len: usize,
    /// What follows it, in IPv6. That is [`FRAGMENT`] for a fragment header.
    pub(super) protocol: u8,
    /// Whether it asks routers to look at the packet (RFC 2113, RFC 2711).
    pub(super) router_alert: bool,
}

/// Checks the options of an IPv4 header (RFC 791 §3.1).
pub(super) fn check_v4(mut options: &[u8]) -> Result<Chain, ParseError> {
    let mut chain = Chain {
        len: options.len(),
        ..Chain::default()
    };
    // Linux takes each of these once.
    let mut seen = [false; 3];
    loop {
        let len = match *options {
            [] | [0, ..] => return Ok(chain),
            [1, ..] => 1,
            [_, len @ 2..=255, ..] if usize::from(len) <= options.len() => len,
            _ => return Err(ParseError::Malformed),
        };
        let option = options.split_off(..len.into()).unwrap_or_default();
        // A pointer counts from 1, and may stand just past the end.
        let points = |pointer: u8, first, step| {
            (first..=len + 1).contains(&pointer)
                && (pointer - first).is_multiple_of(step)
                && (pointer > len || pointer + step - 1 <= len)
        };
        let (which, sound) = match *option {
            [1] => continue,
            [148, ..] => (0, len == 4),
            // Record route and timestamp, which `ping -R` and `ping -T` get back.
            [7, _, pointer, ..] => (1, points(pointer, 4, 4)),
            [68, _, pointer, flags, ..] => match flags & 15 {
                0 => (2, points(pointer, 5, 4)),
                1 | 3 => (2, points(pointer, 5, 8)),
                _ => (2, false),
            },
            [131 | 137, ..] => return Err(ParseError::SourceRoute),
            _ => return Err(ParseError::Options),
        };
        if !sound || std::mem::replace(&mut seen[which], true) {
            return Err(ParseError::Malformed);
        }
        chain.router_alert |= which == 0;
    }
}

/// Follows the extension headers in `payload` up to a fragment header or an upper layer.
#[inline]
pub(super) fn walk_v6(first: u8, payload: &[u8]) -> Result<Chain, ParseError> {
    let mut chain = Chain {
        protocol: first,
        ..Chain::default()
    };
    let mut destinations = 0;
    loop {
        match chain.protocol {
            HOP_BY_HOP if chain.len == 0 => {}
            DESTINATION if destinations < MAX_DESTINATION_HEADERS => destinations += 1,
            HOP_BY_HOP | DESTINATION => return Err(ParseError::Malformed),
            ROUTING => return Err(ParseError::SourceRoute),
            _ => return Ok(chain),
        }
        let rest = &payload[chain.len..];
        let &[next, units] = rest.first_chunk().ok_or(ParseError::Malformed)?;
        let len = (usize::from(units) + 1) * 8;
        let options = rest.get(2..len).ok_or(ParseError::Malformed)?;
        chain.router_alert |= check_v6(options, chain.protocol == HOP_BY_HOP)?;
        (chain.len, chain.protocol) = (chain.len + len, next);
    }
}

/// Checks one header's options (RFC 8200 §4.2), and says whether one is a router alert.
///
/// Unknown ones are refused even where they ask to be skipped: the kernel may know them.
fn check_v6(mut options: &[u8], hop_by_hop: bool) -> Result<bool, ParseError> {
    let (mut alert, mut padding, mut count) = (false, 0, 0);
    while let Some(&kind) = options.first() {
        let len = match *options {
            [0, ..] => 1,
            [_, len, ..] => 2 + usize::from(len),
            _ => return Err(ParseError::Malformed),
        };
        let option = options.split_off(..len).ok_or(ParseError::Malformed)?;
        match (kind, len) {
            (0 | 1, _) if option.iter().skip(2).all(|&byte| byte == 0) => padding += len,
            (0 | 1, _) => return Err(ParseError::Malformed),
            (5, 4) if hop_by_hop => (alert, padding, count) = (true, 0, count + 1),
            // The encapsulation limit of a tunnel (RFC 2473 §4.1.1).
            (4, 3) if !hop_by_hop => (padding, count) = (0, count + 1),
            _ => return Err(ParseError::Options),
        }
        if padding > MAX_PADDING || count > MAX_OPTIONS {
            return Err(ParseError::Malformed);
        }
    }
    Ok(alert)
}
