//! Validates IPv4 options and IPv6 extension headers. Only a few harmless ones are accepted.

use super::ensure;
use crate::ParseError;
use crate::ParseError::Malformed;

/// The most destination options headers in one packet (RFC 8200 §4.1).
const MAX_DESTINATION_HEADERS: usize = 2;
/// Linux's limit on the options in one extension header, not counting padding.
const MAX_OPTIONS: usize = 8;
/// Linux's limit on consecutive bytes of padding.
const MAX_PADDING: usize = 7;

// IPv4 option types.
const RECORD_ROUTE: u8 = 7;
const TIMESTAMP: u8 = 68;
const LOOSE_SOURCE_ROUTE: u8 = 131;
const STRICT_SOURCE_ROUTE: u8 = 137;
const ROUTER_ALERT: u8 = 148;

// IPv6 extension headers.
const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const DESTINATION: u8 = 60;

/// The options or extension headers between the fixed IP header and the payload.
#[derive(Clone, Copy, Debug)]
pub(super) struct IpOptions {
    /// Their total length.
    pub(super) len: usize,
    /// The protocol that follows them. In IPv6 that may be a fragment header.
    pub(super) protocol: u8,
    /// Whether there is a router alert (RFC 2113, RFC 2711).
    pub(super) router_alert: bool,
}

impl IpOptions {
    #[inline]
    pub(super) fn none(protocol: u8) -> Self {
        Self {
            len: 0,
            protocol,
            router_alert: false,
        }
    }
}

/// Checks the options of an IPv4 header (RFC 791 §3.1).
pub(super) fn check_v4(protocol: u8, mut options: &[u8]) -> Result<IpOptions, ParseError> {
    let mut found = IpOptions::none(protocol);
    found.len = options.len();
    // Linux accepts router alert, record route and timestamp once each.
    let mut seen = [false; 3];
    loop {
        let len = match *options {
            [] | [0, ..] => return Ok(found),
            [1, ..] => 1,
            [_, len @ 2..=255, ..] if usize::from(len) <= options.len() => len,
            _ => return Err(Malformed),
        };
        let option = options.split_off(..len.into()).unwrap_or_default();
        // An option's pointer counts from 1, and points just past the end when the option is full.
        let is_valid_pointer = |pointer: u8, first, step| {
            (first..=len + 1).contains(&pointer)
                && (pointer - first).is_multiple_of(step)
                && (pointer > len || pointer + step - 1 <= len)
        };
        let (which, is_valid) = match *option {
            [1] => continue,
            [ROUTER_ALERT, ..] => (0, len == 4),
            // The replies to `ping -R` and `ping -T` have these two.
            [RECORD_ROUTE, _, pointer, ..] => (1, is_valid_pointer(pointer, 4, 4)),
            [TIMESTAMP, _, pointer, flags, ..] => match flags & 15 {
                0 => (2, is_valid_pointer(pointer, 5, 4)),
                1 | 3 => (2, is_valid_pointer(pointer, 5, 8)),
                _ => (2, false),
            },
            [LOOSE_SOURCE_ROUTE | STRICT_SOURCE_ROUTE, ..] => return Err(ParseError::SourceRoute),
            _ => return Err(ParseError::Options),
        };
        ensure(is_valid && !std::mem::replace(&mut seen[which], true))?;
        found.router_alert |= which == 0;
    }
}

/// Follows the extension headers in `payload` up to a fragment header or an upper layer.
#[inline]
pub(super) fn walk_v6(first: u8, payload: &[u8]) -> Result<IpOptions, ParseError> {
    let (mut found, mut destinations) = (IpOptions::none(first), 0);
    loop {
        match found.protocol {
            HOP_BY_HOP if found.len == 0 => {}
            DESTINATION if destinations < MAX_DESTINATION_HEADERS => destinations += 1,
            HOP_BY_HOP | DESTINATION => return Err(Malformed),
            ROUTING => return Err(ParseError::SourceRoute),
            _ => return Ok(found),
        }
        let rest = &payload[found.len..];
        let &[next, units] = rest.first_chunk().ok_or(Malformed)?;
        let len = (usize::from(units) + 1) * 8;
        let options = rest.get(2..len).ok_or(Malformed)?;
        found.router_alert |= check_v6(options, found.protocol == HOP_BY_HOP)?;
        (found.len, found.protocol) = (found.len + len, next);
    }
}

/// Checks one extension header's options (RFC 8200 §4.2). Returns whether one is a router alert.
///
/// An unknown option is refused even if its type says to skip it: the kernel may parse it.
fn check_v6(mut options: &[u8], hop_by_hop: bool) -> Result<bool, ParseError> {
    let (mut alert, mut padding, mut count) = (false, 0, 0);
    while let Some(&kind) = options.first() {
        let len = match *options {
            [0, ..] => 1,
            [_, len, ..] => 2 + usize::from(len),
            _ => return Err(Malformed),
        };
        let option = options.split_off(..len).ok_or(Malformed)?;
        match (kind, len) {
            // Pad1 and PadN, and then the router alert.
            (0 | 1, _) if option.iter().skip(2).all(|&byte| byte == 0) => padding += len,
            (0 | 1, _) => return Err(Malformed),
            (5, 4) if hop_by_hop => (alert, padding, count) = (true, 0, count + 1),
            // The encapsulation limit of a tunnel (RFC 2473 §4.1.1).
            (4, 3) if !hop_by_hop => (padding, count) = (0, count + 1),
            _ => return Err(ParseError::Options),
        }
        ensure(padding <= MAX_PADDING && count <= MAX_OPTIONS)?;
    }
    Ok(alert)
}
