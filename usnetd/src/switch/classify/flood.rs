//! Finds the links that get a copy of a broadcast, a multicast, ARP or neighbour discovery.

use std::net::IpAddr;

use usnet_packet::{Transport, is_interface_local};

use super::context::Context;
use super::tracking;
use crate::switch::rate_limit::{UserLimits, Work};
use crate::switch::topology::{Interface, Topology};
use crate::switch::verdict::OrDrop;
use crate::switch::{Arrival, DropReason, Link, Verdict};

/// Holds the targets of the last flood, so that no frame needs an allocation.
#[derive(Debug, Default)]
pub struct Flooder {
    pub targets: Vec<Link>,
}

impl Flooder {
    /// Floods ARP or neighbour discovery to all stacks, since each has its own neighbour cache.
    pub(super) fn neighbour(&mut self, topology: &Topology, at: Arrival, about: IpAddr) -> OrDrop {
        self.start(&topology[at.interface], true);
        // If an endpoint announces the host's address, the kernel would see an address conflict.
        let to_kernel = at.from == Link::Nic || !topology.host.has(about);
        self.finish(at.from, to_kernel && topology.kernel_enabled)
    }

    /// What the last flood counts against its sender's limit on [`Work::Copies`].
    pub(super) fn cost(&self, frame: &[u8]) -> usize {
        self.targets.len().saturating_sub(1) * (1 + frame.len() / 128)
    }

    /// Floods an IP packet whose destination MAC or IP address is multicast or broadcast.
    pub(super) fn multicast(&mut self, cx: &mut Context, limits: &mut UserLimits) -> OrDrop {
        let (ip, from) = (cx.ip, cx.at.from);
        let is_membership_query = ip.is_membership_query(cx.frame);
        self.start(cx.interface(), is_membership_query);
        if ip.hop_limit(cx.frame) == 0 || is_interface_local(ip.destination) {
            self.targets.retain(|&link| link != Link::Nic);
        }
        // No claim gets a unicast packet that came in a broadcast frame (RFC 1122 §3.3.6).
        if cx.topology.host.is_group(ip.destination) && !matches!(ip.transport, Transport::Tcp(_)) {
            let first_member = self.targets.len();
            (self.targets).extend(cx.interface().claims.group_members(&ip.inbound()));
            let mut members = self.targets[first_member..].iter().copied();
            let endpoint = members.find(|&link| link != Link::Kernel);
            match endpoint.and_then(|endpoint| tracking::query_multicast(cx, endpoint)) {
                // The host's DHCP client reads a packet socket, which no input rule filters. So its
                // replies are not held for the firewall, and endpoints get no copy.
                Some(_) if cx.is_dhcp_reply() => self.targets.truncate(first_member),
                Some(query) => return Ok(Verdict::AskFirewall(query)),
                None => {}
            }
        }
        let kernel_wants_it =
            is_membership_query || cx.is_dhcp_reply() || self.targets.contains(&Link::Kernel);
        let validation = kernel_wants_it.then(|| cx.validate_for(Link::Kernel));
        let is_from_host_address = from != Link::Nic && cx.topology.host.has(ip.source);
        let verdict = self.finish(from, validation == Some(Ok(())) && !is_from_host_address);
        let user = cx.topology.user_of(from);
        let charged = limits.charge(user, Work::Copies, self.cost(cx.frame), cx.at.now);
        // If the frame is dropped and also failed the kernel's validation, report the latter.
        (charged.and(verdict)).map_err(|reason| validation.and_then(Result::err).unwrap_or(reason))
    }

    /// Resets the targets to the wire and the endpoints with their own MAC address, or all endpoints.
    fn start(&mut self, interface: &Interface, all_endpoints: bool) {
        let all = interface.endpoints.iter().filter(|_| all_endpoints);
        let endpoints = interface.endpoints_with_own_mac().chain(all.copied());
        self.targets.clear();
        self.targets.push(Link::Nic);
        self.targets.extend(endpoints.map(Link::Endpoint));
    }

    fn finish(&mut self, from: Link, to_kernel: bool) -> OrDrop {
        self.targets.retain(|&link| link != Link::Kernel);
        self.targets.extend(to_kernel.then_some(Link::Kernel));
        self.targets.retain(|&link| link != from);
        self.targets.sort_unstable();
        self.targets.dedup();
        match self.targets.is_empty() {
            true => Err(DropReason::Unsolicited),
            false => Ok(Verdict::Flood),
        }
    }
}
