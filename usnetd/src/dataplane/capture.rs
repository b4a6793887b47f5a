//! The capture tap: copies frames and their verdicts to each capture's socket. It never blocks: records
//! that a socket cannot take are counted as lost.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::slice;
use std::sync::Arc;
use std::time::SystemTime;

use nix::sys::socket::{MsgFlags, send};
use usnet_control::{CaptureCounts, Filter, LinkName};
use usnet_packet::{Content, Frame, Packet, Pool, Tag, protocol};

use super::meta::FrameMeta;
use crate::capture::{BATCH_LEN, CaptureRecord};
use crate::switch::{DropReason, InterfaceId, Link, Verdict};

/// What happened to a captured frame.
pub(super) struct Trace<'a> {
    meta: FrameMeta,
    from: LinkName,
    to: &'a [Link],
    action: &'static str,
    reason: &'static str,
    /// Why the frame, or a segment or copy of it, was dropped.
    dropped: Option<DropReason>,
}

impl<'a> Trace<'a> {
    /// `None` for a frame that was held or handed off: it is captured when it is classified again.
    pub(super) fn of_verdict(
        meta: FrameMeta,
        verdict: &'a Verdict,
        flood_targets: &'a [Link],
        dropped: Option<DropReason>,
    ) -> Option<Self> {
        let (action, to, reason): (_, &[Link], _) = match verdict {
            Verdict::Forward { to, reason, .. } => ("forward", slice::from_ref(to), reason.name()),
            Verdict::Flood => ("forward", flood_targets, "group"),
            Verdict::Answer { refuses: true } => ("refuse", &[], "unsolicited"),
            Verdict::Answer { refuses: false } => ("answer", &[], "echo"),
            Verdict::Reject { .. } => ("refuse", &[], DropReason::HostFirewall.name()),
            Verdict::FragmentQueued => ("hold", &[], "fragment"),
            Verdict::Resolve(_) => ("hold", &[], "resolve"),
            Verdict::LookUp(_) => ("hold", &[], "lookup"),
            Verdict::Parked => ("hold", &[], "handover"),
            _ => ("drop", &[], dropped?.name()),
        };
        Some(Self {
            meta,
            from: meta.link.into(),
            to,
            action,
            reason,
            dropped,
        })
    }

    /// For a frame that the switch has generated, and sends to `meta.link`.
    pub(super) fn generated(meta: &'a FrameMeta, reason: &'static str) -> Self {
        Self {
            meta: *meta,
            from: LinkName::Switch,
            to: slice::from_ref(&meta.link),
            action: "forward",
            reason,
            dropped: None,
        }
    }

    /// A comment such as `forward to endpoint 0: claim`, or `drop: unsolicited`.
    fn note(&self) -> String {
        let mut note = String::from(self.action);
        for (index, &link) in self.to.iter().take(8).enumerate() {
            let separator = if index == 0 { " to" } else { "," };
            let _ = write!(note, "{separator} {}", LinkName::from(link));
        }
        let _ = write!(note, ": {}", self.reason);
        if let Some(dropped) = self.dropped.filter(|it| it.name() != self.reason) {
            let _ = write!(note, "; drop: {}", dropped.name());
        }
        note
    }
}

struct RunningCapture {
    filter: Filter,
    socket: Arc<OwnedFd>,
    /// The encoded records that are not sent yet. `buffered` counts them.
    buffer: Vec<u8>,
    buffered: u64,
    counts: CaptureCounts,
}

impl RunningCapture {
    fn flush(&mut self, totals: &mut CaptureCounts) {
        let records = std::mem::take(&mut self.buffered);
        if records > 0 {
            let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
            let sent = send(self.socket.as_raw_fd(), &self.buffer, flags);
            self.buffer.clear();
            for counts in [&mut self.counts, totals] {
                match sent {
                    Ok(_) => counts.written += records,
                    Err(_) => counts.lost += records,
                }
            }
        }
    }
}

/// One worker's part of all running captures.
#[derive(Default)]
pub(crate) struct CaptureTap {
    /// Keyed by an id that the control thread chooses.
    running: BTreeMap<u64, RunningCapture>,
    pub(crate) interface_names: BTreeMap<InterfaceId, String>,
    /// The counts of all captures so far, including those that have ended.
    pub(crate) totals: CaptureCounts,
}

impl CaptureTap {
    #[inline]
    pub(super) fn is_active(&self) -> bool {
        !self.running.is_empty()
    }

    pub(super) fn start(&mut self, id: u64, filter: Filter, socket: Arc<OwnedFd>) {
        let capture = RunningCapture {
            filter,
            socket,
            buffer: Vec::new(),
            buffered: 0,
            counts: CaptureCounts::default(),
        };
        self.running.insert(id, capture);
    }

    /// Ends a capture. Returns its socket for the caller to close, because closing can block.
    pub(crate) fn stop(&mut self, id: u64) -> Option<(CaptureCounts, Arc<OwnedFd>)> {
        self.flush();
        let capture = self.running.remove(&id)?;
        Some((capture.counts, capture.socket))
    }

    /// Adds an untagged frame to each matching capture, with its VLAN tag restored from `trace`.
    pub(super) fn record(&mut self, trace: &Trace<'_>, frame: &Frame, pool: &mut Pool) {
        let name = self.interface_names.get(&trace.meta.interface);
        let name = name.map_or("", String::as_str);
        let all = self.running.values_mut();
        let matching = Vec::from_iter(all.filter(|it| matches(&it.filter, name, trace, frame)));
        if matching.is_empty() {
            return;
        }
        let tagged_copy = |tag: Tag| tag.put(pool.copy(frame, frame.offload), pool);
        let tagged = trace.meta.tag.and_then(tagged_copy);
        let bytes = tagged.as_ref().unwrap_or(frame);
        let (source, note) = (format!("{name}:{}", trace.from), trace.note());
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        for capture in matching {
            let snap_length = capture.filter.snap_length.unwrap_or(u32::MAX);
            let record = CaptureRecord {
                time,
                length: bytes.len() as u32,
                inbound: trace.from == LinkName::Nic,
                source: &source,
                note: &note,
                bytes: &bytes[..bytes.len().min(snap_length as usize)],
            };
            record.append_to(&mut capture.buffer);
            capture.buffered += 1;
            if capture.buffer.len() >= BATCH_LEN {
                capture.flush(&mut self.totals);
            }
        }
        tagged.into_iter().for_each(|copy| pool.recycle(copy));
    }

    #[inline]
    pub(super) fn flush(&mut self) {
        for capture in self.running.values_mut() {
            capture.flush(&mut self.totals);
        }
    }
}

fn matches(filter: &Filter, interface: &str, trace: &Trace<'_>, frame: &[u8]) -> bool {
    fn empty_or_any<T>(list: &[T], test: impl Fn(&T) -> bool) -> bool {
        list.is_empty() || list.iter().any(test)
    }
    let has_link =
        |&link: &LinkName| trace.from == link || trace.to.iter().any(|&to| link == to.into());
    let has_port = || match Packet::parse(frame).map(|packet| packet.content) {
        Ok(Content::Ip(ip)) if protocol::has_ports(ip.protocol) => {
            filter.ports.contains(&ip.source_port) || filter.ports.contains(&ip.destination_port)
        }
        _ => false,
    };
    (!filter.dropped || trace.dropped.is_some())
        && empty_or_any(&filter.interfaces, |name| name == interface)
        && empty_or_any(&filter.links, has_link)
        && empty_or_any(&filter.hosts, |hosts| {
            addresses(frame).is_some_and(|both| both.iter().any(|it| hosts.contains(it)))
        })
        && (filter.ports.is_empty() || has_port())
}

/// The source and destination of an IPv4, ARP or IPv6 frame, even one that the parser rejects.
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
