//! Routes and routing rules that ban peers: `blackhole`, `unreachable` and `prohibit`.

use std::io;
use std::net::IpAddr;

use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::route::{RouteAttribute, RouteMessage};
use netlink_packet_route::rule::RuleMessage;
use usnet_devices::host::route_request;
use usnet_packet::{Tuple, protocol};
use usnet_sys::netlink::{NETLINK_ROUTE, Netlink, RawMessage};

/// A route's type and a rule's action lie in the same place, and have the same numbers for these three.
fn is_ban(message: &RawMessage) -> bool {
    const TYPE_OR_ACTION: usize = 7;
    let [kind] = message.body_field(TYPE_OR_ACTION);
    [
        libc::RTN_BLACKHOLE,
        libc::RTN_UNREACHABLE,
        libc::RTN_PROHIBIT,
    ]
    .contains(&kind)
}

/// The bans of this network namespace. Only their existence is kept; the kernel says whom they hit.
#[derive(Debug)]
pub(crate) struct Bans {
    notifications: Netlink,
    requests: Netlink,
    exist: bool,
    is_stale: bool,
}

impl Bans {
    /// They are read at the first [`Self::update`].
    pub(crate) fn follow() -> io::Result<Self> {
        let routes = libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE;
        let rules = libc::RTMGRP_IPV4_RULE | 1 << (libc::RTNLGRP_IPV6_RULE - 1);
        Ok(Self {
            notifications: Netlink::subscribe(NETLINK_ROUTE, (routes | rules) as u32)?,
            requests: Netlink::route()?,
            exist: false,
            is_stale: true,
        })
    }

    /// Looks again if the kernel has announced a change, and says whether more peers may now be banned.
    pub(crate) fn update(&mut self) -> io::Result<bool> {
        let is_rule = |it: &RawMessage| [libc::RTM_NEWRULE, libc::RTM_DELRULE].contains(&it.kind());
        self.is_stale |= self
            .notifications
            .drain_notifications(|it| is_ban(it) || is_rule(it));
        if !self.is_stale {
            return Ok(false);
        }
        let rules = RouteNetlinkMessage::GetRule(RuleMessage::default());
        let routes = RouteNetlinkMessage::GetRoute(RouteMessage::default());
        self.exist = Netlink::route()?.dump_any(rules, is_ban)?
            || Netlink::route()?.dump_any(routes, is_ban)?;
        self.is_stale = false;
        Ok(self.exist)
    }

    /// Whether there are any.
    pub(crate) fn exist(&self) -> bool {
        self.exist
    }

    /// Whether the kernel would send this user's packets to the tuple's peer, on the interface `scope`
    /// unless that is zero. `source` is the address to send from, if that is known.
    pub(crate) fn allow(
        &mut self,
        tuple: &Tuple,
        source: Option<IpAddr>,
        scope: u32,
        user: u32,
    ) -> bool {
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
