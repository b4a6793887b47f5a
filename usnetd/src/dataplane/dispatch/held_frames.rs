//! Forwards or drops frames that were held for the host's firewall or for a bind authorisation.

use std::mem;

use usnet_packet::{Content, Frame, Packet, Pool, TcpFlags, answer, is_group, nat};

use super::dispatcher::Dispatcher;
use super::pending_binds::Bind;
use crate::dataplane::firewall::{Denial, HostFirewall, PendingQuery};
use crate::dataplane::meta::FrameMeta;
use crate::switch::{Admission, Direction, DropReason, FirewallEvent, Link, Seconds, Verdict};

/// The type and code of "administratively prohibited" (RFC 1812 5.2.7.1, RFC 4443 3.1).
const ICMP_PROHIBITED: [u8; 2] = [3, 13];
const ICMPV6_PROHIBITED: [u8; 2] = [1, 1];

/// Applies the supervisor's answer to the frames that wait for this bind.
pub(crate) fn apply_bind(dispatcher: &mut Dispatcher, bind: Bind, is_allowed: bool, now: Seconds) {
    let (frames, switch) = (dispatcher.pending_binds.take(bind), &mut dispatcher.switch);
    if is_allowed && !frames.is_empty() {
        switch.add_authorised_flow(bind.sender, bind.tuple, now);
    }
    let meta = FrameMeta::untagged(bind.interface, Link::Endpoint(bind.sender));
    for frame in frames {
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
pub(crate) fn apply_firewall_decisions(dispatcher: &mut Dispatcher, now: Seconds) {
    let firewall = dispatcher.firewall.as_ref();
    if !firewall.is_some_and(HostFirewall::has_decisions) {
        return;
    }
    while let Some(firewall) = &mut dispatcher.firewall
        && let Some((held, decision)) = firewall.next_decision(&dispatcher.switch)
    {
        match decision {
            Ok(admission) => admit(dispatcher, held, admission, now),
            Err(denial) => deny(dispatcher, held, denial),
        }
    }
    dispatcher.switch.connections.conntrack.end_admission();
    dispatcher.deliver_firewall_events();
}

/// Tells the flow's worker of the admission, and classifies the held frames again.
fn admit(dispatcher: &mut Dispatcher, held: PendingQuery, admission: Admission, now: Seconds) {
    let (query, meta) = (held.query, held.origin.meta);
    let worker = dispatcher.switch.worker.owner_of(&admission.tuple);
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
            // A verified sender had the claim when it sent the frame, so the frame goes out even if
            // the sender has since exited or closed its socket.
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
        dispatcher.dispatch_with(meta, frame, |_, frame, pool| {
            let Some(answer) = rejection(frame, query.direction, denial, pool) else {
                return Verdict::Drop(DropReason::HostFirewall);
            };
            pool.recycle(mem::replace(frame, answer));
            let hash = query.tuple.symmetric_hash();
            Verdict::Reject { hash }
        });
    }
}

/// The RST or ICMP error for a denied frame. A RST, a broadcast and a multicast never get one.
fn rejection(
    frame: &Frame,
    direction: Direction,
    denial: Denial,
    pool: &mut Pool,
) -> Option<Frame> {
    let packet = Packet::parse(frame).ok()?;
    let Content::Ip(ip) = packet.content else {
        return None;
    };
    let segment = ip.tcp(frame);
    if segment.is_some_and(|it| it.flags.has(TcpFlags::RST)) || is_group(packet.destination_mac) {
        return None;
    }
    let type_and_code = match (denial, direction) {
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
    let interface = held.origin.meta.interface;
    for frame in held.frames {
        dispatcher.tx.drop_frame(interface, reason, frame);
    }
}
