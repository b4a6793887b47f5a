//! Forwards or drops frames that were held for the host's firewall, a bind authorisation or a lookup.

use std::mem;

use usnet_packet::{Content, Frame, Packet, Pool, TcpFlags, Tuple, answer, is_group, nat};

use super::dispatch::Dispatcher;
use super::firewall::{Denial, PendingQuery};
use super::meta::FrameMeta;
use crate::switch::{Admission, Direction, DropReason, EndpointId, FirewallEvent, FirewallQuery};
use crate::switch::{Link, Seconds, Verdict};

/// The type and code of "administratively prohibited" (RFC 1812 5.2.7.1, RFC 4443 3.1).
const ICMP_PROHIBITED: [u8; 2] = [3, 13];
const ICMPV6_PROHIBITED: [u8; 2] = [1, 1];

/// A new flow from a port that its sender has not claimed.
pub(super) type Bind = (EndpointId, Tuple);

/// Applies the supervisor's answer to the frames that wait for this bind.
pub(super) fn apply_bind(dispatcher: &mut Dispatcher, bind: Bind, is_allowed: bool, now: Seconds) {
    let ((sender, tuple), switch) = (bind, &mut dispatcher.switch);
    let Some(waiting) = dispatcher.pending_binds.get_mut(&sender) else {
        return;
    };
    let frames = Vec::from_iter(waiting.extract_if(.., |(other, _)| *other == tuple));
    if is_allowed && !frames.is_empty() {
        switch.add_authorised_flow(sender, tuple, now);
    }
    let meta = FrameMeta::untagged(switch.topology[sender].interface, Link::Endpoint(sender));
    for (_, frame) in frames {
        dispatcher.dispatch_with(meta, frame, |switch, frame, pool| {
            match switch.classify(meta.arrival(now), frame, pool) {
                Verdict::AuthoriseBind(_) if is_allowed => Verdict::Drop(DropReason::FlowTableFull),
                Verdict::AuthoriseBind(_) => Verdict::Drop(DropReason::Spoofed),
                verdict => verdict,
            }
        });
    }
    dispatcher.tx.flush();
}

/// Applies the decisions that the host's firewall has made. This must run before the next batch is
/// received, or a flow's later frames would overtake its held ones.
#[inline]
pub(super) fn apply_firewall_decisions(dispatcher: &mut Dispatcher, now: Seconds) {
    if !matches!(&dispatcher.firewall, Some(firewall) if firewall.has_decisions()) {
        return;
    }
    while let Some(firewall) = &mut dispatcher.firewall
        && let Some((held, decision)) = firewall.next_decision(&dispatcher.switch)
    {
        match decision {
            Ok(admission) if admission.tuple == held.query.tuple => {
                admit(dispatcher, held, admission, now)
            }
            _ if held.query.is_open_to_kernel => leave_to_kernel(dispatcher, held),
            Ok(admission) => admit(dispatcher, held, admission, now),
            Err(denial) => deny(dispatcher, held, denial),
        }
    }
    dispatcher.switch.connections.end_admission();
    while let Some(firewall) = &mut dispatcher.firewall
        && let Some((origin, frame)) = firewall.lookups.next_ready()
    {
        let at = origin.meta.arrival(now);
        match dispatcher.tx.is_current(origin) {
            true => dispatcher.dispatch_with(origin.meta, frame, |switch, frame, pool| {
                switch.classify_after_lookup(at, frame, pool)
            }),
            false => dispatcher
                .tx
                .drop_frame(origin.meta, DropReason::LinkError, frame),
        }
    }
    dispatcher.deliver_firewall_events();
}

/// Tells the flow's worker of the admission, and classifies the held frames again.
fn admit(dispatcher: &mut Dispatcher, held: PendingQuery, admission: Admission, now: Seconds) {
    let (query, meta) = (held.query, held.origin.meta);
    let worker = dispatcher.switch.worker_of(&admission.tuple);
    dispatcher.send_firewall_event(worker, FirewallEvent::Admit(admission));
    let sender_exists = dispatcher.tx.is_current(held.origin);
    if !sender_exists && !query.sender_verified {
        return discard(dispatcher, held, DropReason::LinkError);
    }
    for frame in held.frames {
        dispatcher.dispatch_with(meta, frame, |switch, frame, pool| {
            if admission.tuple != query.tuple && apply_dnat(frame, &admission).is_none() {
                return Verdict::Drop(DropReason::Malformed);
            }
            // The sender held the port when it sent the frame (`sender_verified`), so the frame goes out
            // even if the sender has since exited or closed its socket.
            if !sender_exists {
                return switch.forward_held(meta.arrival(now), frame, &admission);
            }
            match switch.classify(meta.arrival(now), frame, pool) {
                Verdict::Drop(DropReason::Spoofed) if query.sender_verified => {
                    switch.forward_held(meta.arrival(now), frame, &admission)
                }
                Verdict::AskFirewall(_) => Verdict::Drop(DropReason::HostFirewall),
                verdict => verdict,
            }
        });
    }
}

/// The rules do not deliver the flow to the service, but its port is open to the kernel too. The
/// kernel then does whatever they say, which may be DNAT to a container.
fn leave_to_kernel(dispatcher: &mut Dispatcher, held: PendingQuery) {
    if !dispatcher.tx.is_current(held.origin) {
        return discard(dispatcher, held, DropReason::LinkError);
    }
    for frame in held.frames {
        dispatcher.dispatch_with(held.origin.meta, frame, |switch, frame, _| {
            switch.forward_to_kernel(frame)
        });
    }
}

/// Rewrites an inbound frame to the tuple that its service sees.
fn apply_dnat(frame: &mut Frame, admission: &Admission) -> Option<()> {
    let Content::Ip(ip) = Packet::parse(frame).ok()?.content else {
        return None;
    };
    nat::rewrite(frame, &ip, &admission.tuple.reversed()).ok()
}

/// Drops the held frames, and answers each as the kernel would have.
fn deny(dispatcher: &mut Dispatcher, held: PendingQuery, denial: Denial) {
    if !dispatcher.tx.is_current(held.origin) {
        return discard(dispatcher, held, DropReason::HostFirewall);
    }
    let (query, meta) = (held.query, held.origin.meta);
    for frame in held.frames {
        dispatcher.dispatch_with(meta, frame, |switch, frame, pool| {
            let Some(answer) = rejection(frame, query, denial, pool) else {
                return Verdict::Drop(DropReason::HostFirewall);
            };
            pool.recycle(mem::replace(frame, answer));
            let hash = switch.topology.flow_hash(&query.tuple);
            Verdict::Reject { hash }
        });
    }
}

/// The RST or ICMP error for a denied frame. A RST, a broadcast and a multicast never get one.
fn rejection(frame: &Frame, to: FirewallQuery, denial: Denial, pool: &mut Pool) -> Option<Frame> {
    let packet = Packet::parse(frame).ok()?;
    let Content::Ip(ip) = packet.content else {
        return None;
    };
    let segment = ip.tcp(frame);
    if segment.is_some_and(|it| it.flags.has(TcpFlags::RST)) || is_group(packet.destination_mac) {
        return None;
    }
    let type_and_code = match (denial, to.direction) {
        (Denial::Reset, _) => return Some(answer::reset(&packet, &ip, &segment?, pool)),
        (Denial::IcmpError(type_and_code), _) => type_and_code,
        // The error makes `connect` fail at once, as it does on the kernel's stack.
        (Denial::Forbidden, Direction::Outbound) if ip.source.is_ipv4() => ICMP_PROHIBITED,
        (Denial::Forbidden, Direction::Outbound) => ICMPV6_PROHIBITED,
        _ => return None,
    };
    Some(answer::error(&packet, &ip, frame, type_and_code, pool))
}

/// Drops frames whose link is gone.
fn discard(dispatcher: &mut Dispatcher, held: PendingQuery, reason: DropReason) {
    for frame in held.frames {
        dispatcher.tx.drop_frame(held.origin.meta, reason, frame);
    }
}
