//! Routes and routing rules that reject traffic: `blackhole`, `unreachable` and `prohibit`.

use std::io;

use libc::{RTN_BLACKHOLE, RTN_PROHIBIT, RTN_UNREACHABLE};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::route::{RouteAttribute, RouteMessage};
use netlink_packet_route::rule::RuleMessage;
use usnet_devices::host::route_request;
use usnet_packet::{Tuple, is_peer, protocol};
use usnet_sys::netlink::{NETLINK_ROUTE, Netlink, RawMessage};

/// `rtmsg.rtm_type` and `fib_rule_hdr.action` have the same offset, and the same values for these
/// three.
fn rejects(message: &RawMessage) -> bool {
    const TYPE_OR_ACTION: usize = 7;
    let [kind] = message.body_field(TYPE_OR_ACTION);
    matches!(kind, RTN_BLACKHOLE | RTN_UNREACHABLE | RTN_PROHIBIT)
}

/// Remembers only whether any exist. Whether one applies to a flow is left to the kernel's route
/// lookup.
#[derive(Debug)]
pub(super) struct RejectRoutes {
    notifications: Netlink,
    requests: Netlink,
    exist: bool,
    is_stale: bool,
}

impl RejectRoutes {
    /// Nothing is read before the first [`Self::update`].
    pub(super) fn subscribe() -> io::Result<Self> {
        let routes = libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE;
        let rules = libc::RTMGRP_IPV4_RULE | 1 << (libc::RTNLGRP_IPV6_RULE - 1);
        Ok(Self {
            notifications: Netlink::subscribe(NETLINK_ROUTE, (routes | rules) as u32)?,
            requests: Netlink::route()?,
            exist: false,
            is_stale: true,
        })
    }

    /// Reads the tables again if they have changed. Returns whether more flows may now be rejected.
    pub(super) fn update(&mut self) -> io::Result<bool> {
        let is_rule = |it: &RawMessage| [libc::RTM_NEWRULE, libc::RTM_DELRULE].contains(&it.kind());
        self.is_stale |= self
            .notifications
            .drain_notifications(|it| rejects(it) || is_rule(it));
        if !self.is_stale {
            return Ok(false);
        }
        let rules = RouteNetlinkMessage::GetRule(RuleMessage::default());
        let routes = RouteNetlinkMessage::GetRoute(RouteMessage::default());
        self.exist = Netlink::route()?.dump_any(rules, rejects)?
            || Netlink::route()?.dump_any(routes, rejects)?;
        self.is_stale = false;
        Ok(self.exist)
    }

    pub(super) fn exist(&self) -> bool {
        self.exist
    }

    /// Whether the kernel would route `user`'s packets to the tuple's peer. `scope` is an ifindex
    /// or 0.
    pub(super) fn allow(&mut self, tuple: &Tuple, scope: u32, user: u32) -> bool {
        // A datagram from 0.0.0.0 gets no reply that could be rejected.
        if !self.exist || tuple.remote.is_unspecified() {
            return true;
        }
        // The reply to a multicast or broadcast comes from an address that we do not know.
        let source = Some(tuple.local).filter(|&it| is_peer(it));
        let mut request = route_request(tuple.remote, scope, source);
        request.attributes.push(RouteAttribute::Uid(user));
        if [protocol::TCP, protocol::UDP].contains(&tuple.protocol) {
            request.attributes.extend([
                RouteAttribute::IpProto(tuple.protocol),
                RouteAttribute::Sport(tuple.local_port),
                RouteAttribute::Dport(tuple.remote_port),
            ]);
        }
        self.requests
            .request(RouteNetlinkMessage::GetRoute(request), 0)
            .is_ok()
    }
}
