//! Reads the kernel's IPsec policies, to find the flows that must not travel in the clear.

use std::io;
use std::net::IpAddr;

use netlink_packet_xfrm::policy::{DelGetMessage, ModifyMessage};
use netlink_packet_xfrm::{Address, Selector, XfrmAttrs, XfrmMessage};
use usnet_packet::{Cidr, Tuple};
use usnet_sys::netlink::{NETLINK_XFRM, Netlink};

/// `XFRMGRP_EXPIRE` and `XFRMGRP_POLICY`.
const NOTIFICATIONS: u32 = 2 | 8;
/// `XFRM_POLICY_IN` and `XFRM_POLICY_OUT`.
const INBOUND: u8 = 0;
const OUTBOUND: u8 = 1;
/// `XFRM_POLICY_ALLOW`.
const ALLOW: u8 = 0;

#[derive(PartialEq)]
struct Policy {
    selector: Selector,
    direction: u8,
    priority: u32,
    /// Whether it lets its traffic pass unprotected (RFC 4301, section 4.4.1).
    is_bypass: bool,
}

impl Policy {
    /// `None` for a policy that applies only to marked packets or to an XFRM interface. Routes
    /// select the traffic for those, and their selectors usually match everything.
    fn new(message: ModifyMessage) -> Option<Self> {
        let info = message.user_policy_info;
        let mut is_bypass = info.action == ALLOW;
        for attribute in message.nlas {
            match attribute {
                XfrmAttrs::Template(templates) => is_bypass &= templates.is_empty(),
                XfrmAttrs::Mark(mark) if mark.value != 0 => return None,
                XfrmAttrs::IfId(1..) => return None,
                _ => {}
            }
        }
        matches!(info.direction, INBOUND | OUTBOUND).then_some(Self {
            selector: info.selector,
            direction: info.direction,
            priority: info.priority,
            is_bypass,
        })
    }

    /// Whether the selector matches packets from the tuple's local end to its remote end.
    fn selects(&self, tuple: &Tuple) -> bool {
        let it = &self.selector;
        let has = |network: &Address, bits, address: IpAddr| {
            let network = match address {
                IpAddr::V4(_) => network.to_ipv4().into(),
                IpAddr::V6(_) => network.to_ipv6().into(),
            };
            Cidr::new(network, bits).contains(&address)
        };
        (i32::from(it.family) == libc::AF_INET) == tuple.local.is_ipv4()
            && [0, tuple.protocol].contains(&it.proto)
            && has(&it.saddr, it.prefixlen_s, tuple.local)
            && has(&it.daddr, it.prefixlen_d, tuple.remote)
            && (it.sport ^ tuple.local_port) & it.sport_mask == 0
            && (it.dport ^ tuple.remote_port) & it.dport_mask == 0
    }
}

/// The policies of this network namespace.
pub(super) struct IpsecPolicies {
    /// `None` if the kernel has no IPsec.
    notifications: Option<Netlink>,
    /// Sorted by priority. Among equals, a bypass comes last.
    policies: Vec<Policy>,
    is_stale: bool,
}

impl IpsecPolicies {
    /// Nothing is read before the first [`Self::update`].
    pub(super) fn subscribe() -> io::Result<Self> {
        let notifications = match Netlink::subscribe(NETLINK_XFRM, NOTIFICATIONS) {
            Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => None,
            socket => Some(socket?),
        };
        Ok(Self {
            is_stale: notifications.is_some(),
            notifications,
            policies: Vec::new(),
        })
    }

    /// Reads the policies again if the kernel has announced a change. Returns whether they differ.
    pub(super) fn update(&mut self) -> io::Result<bool> {
        let socket = self.notifications.as_mut();
        self.is_stale |= socket.is_some_and(|socket| socket.drain_notifications(|_| true));
        if !self.is_stale {
            return Ok(false);
        }
        let request = XfrmMessage::GetPolicy(DelGetMessage::default());
        let mut policies = Vec::new();
        Netlink::open(NETLINK_XFRM)?.dump_each(request, |answer| {
            if let XfrmMessage::AddPolicy(message) = answer {
                policies.extend(Policy::new(message));
            }
        })?;
        policies.sort_by_key(|policy| (policy.priority, policy.is_bypass));
        self.is_stale = false;
        Ok(std::mem::replace(&mut self.policies, policies) != self.policies)
    }

    /// Whether any policy protects or blocks traffic.
    pub(super) fn exist(&self) -> bool {
        self.policies.iter().any(|policy| !policy.is_bypass)
    }

    /// Whether a policy protects or blocks either direction of the flow.
    pub(super) fn cover(&self, tuple: &Tuple) -> bool {
        let covers = |direction, packet: &Tuple| {
            let applies = |it: &&Policy| it.direction == direction && it.selects(packet);
            (self.policies.iter().find(applies)).is_some_and(|first| !first.is_bypass)
        };
        covers(OUTBOUND, tuple) || covers(INBOUND, &tuple.reversed())
    }
}
