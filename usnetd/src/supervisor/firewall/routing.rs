//! Whether the host's routes, routing rules and IPsec policies allow a flow.

use std::io;
use std::time::{Duration, Instant};

use libc::{RTN_BLACKHOLE, RTN_PROHIBIT, RTN_UNREACHABLE};
use netlink_packet_route::RouteNetlinkMessage::{GetRoute, GetRule};
use netlink_packet_route::route::RouteMessage;
use netlink_packet_route::rule::RuleMessage;
use usnet_devices::host::Router;
use usnet_packet::host::{RouteKind, RouteQuery};
use usnet_packet::{ECN_MASK, Tuple, is_peer};
use usnet_sys::Context;
use usnet_sys::netlink::{NETLINK_ROUTE, Netlink, RawMessage};

use super::ipsec::IpsecPolicies;
use crate::switch::DeviceRoute;

/// The least time between two warnings about flows that services cannot carry.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct RoutingPolicy {
    notifications: Netlink,
    router: Router,
    /// Whether any route or rule [`rejects`]. The kernel's lookup decides if it applies to a flow.
    has_reject_routes: bool,
    routes_are_stale: bool,
    ipsec: IpsecPolicies,
    /// Whether the last update succeeded. If not, no flow is allowed.
    pub(super) is_known: bool,
    /// Counts the updates after which an open connection may have become forbidden.
    pub(super) changes: u32,
    last_warning: Option<Instant>,
}

impl RoutingPolicy {
    /// Nothing is read before the first [`Self::update`].
    pub(super) fn subscribe() -> io::Result<Self> {
        let routes = libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE;
        let rules = libc::RTMGRP_IPV4_RULE | 1 << (libc::RTNLGRP_IPV6_RULE - 1);
        let notifications = Netlink::subscribe(NETLINK_ROUTE, (routes | rules) as u32);
        Ok(Self {
            notifications: notifications.context("following the routes")?,
            router: Router::open().context("following the routes")?,
            has_reject_routes: false,
            routes_are_stale: true,
            ipsec: IpsecPolicies::subscribe().context("following the IPsec policies")?,
            is_known: true,
            changes: 0,
            last_warning: None,
        })
    }

    pub(super) fn update(&mut self) {
        let changed = (self.update_routes()).and_then(|routes| Ok(self.ipsec.update()? || routes));
        match &changed {
            Ok(true) => self.changes = self.changes.wrapping_add(1),
            Err(error) if self.is_known => tracing::error!(
                "reading the routes and IPsec policies: {error}; services' new connections are dropped until that works"
            ),
            _ => {}
        }
        self.is_known = changed.is_ok();
    }

    /// Reads the tables again if they have changed. Returns whether more flows may now be rejected.
    fn update_routes(&mut self) -> io::Result<bool> {
        let is_rule = |it: &RawMessage| [libc::RTM_NEWRULE, libc::RTM_DELRULE].contains(&it.kind());
        let matters = |message: &RawMessage| rejects(message) || is_rule(message);
        self.routes_are_stale |= self.notifications.drain_notifications(matters);
        if !self.routes_are_stale {
            return Ok(false);
        }
        let has_any = |table| Netlink::route()?.dump_any(table, rejects);
        self.has_reject_routes = has_any(GetRule(RuleMessage::default()))?
            || has_any(GetRoute(RouteMessage::default()))?;
        self.routes_are_stale = false;
        Ok(self.has_reject_routes)
    }

    /// Whether any flow could be forbidden.
    pub(super) fn has_rules(&self) -> bool {
        !self.is_known || self.has_reject_routes || self.ipsec.exist()
    }

    /// Whether the flow is allowed. `scope` is an ifindex or 0, and `user` is the service's uid.
    pub(super) fn allows(&mut self, tuple: &Tuple, scope: u32, user: u32) -> bool {
        let Tuple { local, remote, .. } = *tuple;
        // The switch cannot encrypt, and must not carry such a flow in the clear.
        if self.ipsec.cover(tuple) {
            if self.is_warning_due() {
                tracing::warn!(
                    "an IPsec policy covers the traffic between {local} and {remote}, so services on usnet \
                     cannot carry it; run those that need it with USNET_SOCKETS=host"
                );
            }
            return false;
        }
        // A datagram from 0.0.0.0 gets no reply that could be rejected.
        if !self.is_known || !self.has_reject_routes || remote.is_unspecified() {
            return self.is_known;
        }
        // The reply to a multicast or broadcast comes from an address that we do not know.
        let query = RouteQuery {
            source: is_peer(local).then_some(local),
            interface: scope,
            ..RouteQuery::of(tuple)
        };
        self.router.has_route_for(user, &query)
    }

    /// Whether the kernel would send the user's packet by this device, and the TAP's hook can do that.
    pub(super) fn confirms(&mut self, wanted: &DeviceRoute) -> bool {
        let query = RouteQuery {
            traffic_class: wanted.traffic_class & !ECN_MASK,
            ..RouteQuery::of(&wanted.tuple)
        };
        let route = self.router.route_for(wanted.user, &query).ok();
        let Some(route) =
            route.filter(|it| (it.kind, it.device) == (RouteKind::Forward, wanted.device))
        else {
            return false;
        };
        // The hook looks the next hop up again, without the user and the ports.
        let hooks_query = RouteQuery {
            interface: wanted.device,
            transport: (0, 0, 0),
            ..query
        };
        let hooks = self.router.route_for(0, &hooks_query);
        let can_follow = hooks.is_ok_and(|it| it.gateway.is_some() == route.gateway.is_some());
        if !can_follow && self.is_warning_due() {
            tracing::warn!(
                "services cannot answer {}: only a rule for their port or user gives the route there, and \
                 it leaves by a device that usnetd does not hold; select them by address instead",
                wanted.tuple.remote
            );
        }
        can_follow
    }

    fn is_warning_due(&mut self) -> bool {
        let is_due = (self.last_warning).is_none_or(|at| at.elapsed() > WARNING_INTERVAL);
        if is_due {
            self.last_warning = Some(Instant::now());
        }
        is_due
    }
}

/// Whether a route or rule is `blackhole`, `unreachable` or `prohibit`. `rtmsg.rtm_type` and
/// `fib_rule_hdr.action` have the same offset, and the same values for these three.
fn rejects(message: &RawMessage) -> bool {
    const TYPE_OR_ACTION: usize = 7;
    let [kind] = message.body_field(TYPE_OR_ACTION);
    matches!(kind, RTN_BLACKHOLE | RTN_UNREACHABLE | RTN_PROHIBIT)
}
