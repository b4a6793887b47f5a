//! Copies frames with their verdicts to whoever captures, and never waits for them.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::SystemTime;

use nix::sys::socket::{MsgFlags, send};
use usnet_control::{CaptureCounts, Filter, LinkName};
use usnet_packet::{Content, Packet, Tag, protocol};
use usnet_packet::{Frame, Pool};

use super::outlet::Lane;
use crate::capture::{BATCH_LEN, Record};
use crate::switch::{DropReason, InterfaceId, Link};

/// The most captures at once, beside that of `--pcap`.
pub(super) const MAX_CAPTURES: usize = 8;

/// What has become of a frame.
pub(super) struct Sighting<'a> {
    pub(super) lane: Lane,
    pub(super) from: LinkName,
    pub(super) to: &'a [Link],
    /// The verdict and its reason.
    pub(super) verdict: (&'static str, &'static str),
    /// What it, or a part or copy of it, was dropped for.
    pub(super) dropped: Option<DropReason>,
}

struct Capture {
    filter: Filter,
    outlet: Arc<OwnedFd>,
    /// The records that are still to be sent, and how many those are.
    message: (Vec<u8>, u64),
    counts: CaptureCounts,
}

#[derive(Default)]
pub(super) struct Captures {
    /// By the token of whoever asked.
    running: BTreeMap<u64, Capture>,
    pub(super) names: BTreeMap<InterfaceId, String>,
    /// Of all captures so far.
    pub(super) counts: CaptureCounts,
}

impl Captures {
    #[inline]
    pub(super) fn is_on(&self) -> bool {
        !self.running.is_empty()
    }

    pub(super) fn begin(&mut self, token: u64, filter: Filter, outlet: Arc<OwnedFd>) {
        let capture = Capture {
            filter,
            outlet,
            message: Default::default(),
            counts: CaptureCounts::default(),
        };
        self.running.insert(token, capture);
    }

    pub(super) fn end(&mut self, token: u64) -> Option<(CaptureCounts, Arc<OwnedFd>)> {
        self.flush();
        let capture = self.running.remove(&token)?;
        Some((capture.counts, capture.outlet))
    }

    /// `frame` is a copy of what was judged, which has no tag.
    pub(super) fn record(&mut self, sighting: &Sighting<'_>, frame: Frame, pool: &mut Pool) {
        let name = self.names.get(&sighting.lane.interface);
        let name = name.map_or("", String::as_str);
        let all = self.running.values_mut();
        let wanted =
            Vec::from_iter(all.filter(|each| admits(&each.filter, name, sighting, &frame)));
        if wanted.is_empty() {
            return pool.recycle(frame);
        }
        let tagged = |tag: Tag| tag.put(pool.copy(&frame, frame.offload), pool);
        let tagged = sighting.lane.tag.and_then(tagged);
        let bytes = tagged.as_ref().unwrap_or(&frame);
        let (source, note) = (format!("{name}:{}", sighting.from), sighting.note());
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        for capture in wanted {
            let most = capture
                .filter
                .snap_length
                .map_or(usize::MAX, |n| n as usize);
            let record = Record {
                time,
                length: bytes.len() as u32,
                inbound: sighting.from == LinkName::Nic,
                source: &source,
                note: &note,
                bytes: &bytes[..bytes.len().min(most)],
            };
            record.append_to(&mut capture.message.0);
            capture.message.1 += 1;
            if capture.message.0.len() >= BATCH_LEN {
                capture.send(&mut self.counts);
            }
        }
        (tagged.into_iter().chain([frame])).for_each(|frame| pool.recycle(frame));
    }

    #[inline]
    pub(super) fn flush(&mut self) {
        for capture in self.running.values_mut() {
            capture.send(&mut self.counts);
        }
    }
}

impl Capture {
    fn send(&mut self, total: &mut CaptureCounts) {
        let frames = std::mem::take(&mut self.message.1);
        if frames > 0 {
            let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
            let sent = send(self.outlet.as_raw_fd(), &self.message.0, flags);
            self.message.0.clear();
            for counts in [&mut self.counts, total] {
                match sent {
                    Ok(_) => counts.written += frames,
                    Err(_) => counts.lost += frames,
                }
            }
        }
    }
}

impl Sighting<'_> {
    /// Such as `forward to endpoint 0: claim`, or `drop: unsolicited`.
    fn note(&self) -> String {
        let (verdict, reason) = self.verdict;
        let mut note = String::from(verdict);
        for (place, &link) in self.to.iter().take(8).enumerate() {
            let before = if place == 0 { " to" } else { "," };
            let _ = write!(note, "{before} {}", LinkName::from(link));
        }
        let _ = write!(note, ": {reason}");
        if let Some(later) = self.dropped.filter(|later| later.name() != reason) {
            let _ = write!(note, "; drop: {}", later.name());
        }
        note
    }
}

fn admits(filter: &Filter, interface: &str, sighting: &Sighting<'_>, frame: &[u8]) -> bool {
    fn any<T>(list: &[T], test: impl Fn(&T) -> bool) -> bool {
        list.is_empty() || list.iter().any(test)
    }
    let links = || (sighting.to.iter().map(|&to| to.into())).chain([sighting.from]);
    let has_port = |&port: &u16| match Packet::parse(frame).map(|packet| packet.content) {
        Ok(Content::Ip(ip)) if protocol::has_ports(ip.protocol) => {
            [ip.source_port, ip.destination_port].contains(&port)
        }
        _ => false,
    };
    (!filter.dropped || sighting.dropped.is_some())
        && any(&filter.interfaces, |name| name == interface)
        && any(&filter.links, |&link| links().any(|other| other == link))
        && any(&filter.hosts, |hosts| {
            (addresses(frame).into_iter().flatten()).any(|address| hosts.contains(&address))
        })
        && any(&filter.ports, has_port)
}

/// The source and the destination, even of a frame that the parser refuses.
fn addresses(frame: &[u8]) -> Option<[IpAddr; 2]> {
    let v4 = |at: usize| Some(IpAddr::from(*frame.get(at..)?.first_chunk::<4>()?));
    let v6 = |at: usize| Some(IpAddr::from(*frame.get(at..)?.first_chunk::<16>()?));
    match frame.get(12..14)? {
        [0x08, 0x00] => Some([v4(26)?, v4(30)?]),
        [0x08, 0x06] => Some([v4(28)?, v4(38)?]),
        [0x86, 0xdd] => Some([v6(22)?, v6(38)?]),
        _ => None,
    }
}
