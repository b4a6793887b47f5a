//! The multicast groups of a UDP socket. Its shadow socket joins them, so that the kernel validates
//! the request, opens the NIC's filter and sends IGMP or MLD. On an interface with its own
//! addresses, which the kernel does not know, we do that.

use std::io;
use std::net::IpAddr;

use nix::errno::Errno;
use usnet_control::{Claim, Protocol};
use usnet_packet::host::{RouteKind, RouteQuery};
use usnet_stack::ip::RouteDecision;

use crate::runtime::addresses::specified;
use crate::runtime::daemon::{Lease, Purpose, Urgency};
use crate::runtime::devices::FIRST_OWN_INDEX;
use crate::runtime::sockets::binding::UdpBinding;
use crate::runtime::{Runtime, answer};
use crate::socket::{Datagrams, Group, pending};

/// The limit for one socket on interfaces with their own addresses. It is usnetd's limit for one
/// user.
const MAX_OWN_GROUPS: usize = 64;

/// The index of an interface, and a group's address.
type Membership = (u32, IpAddr);

/// One socket's groups, also on interfaces that usnetd does not manage, since it may do so later.
#[derive(Default)]
pub(super) struct Memberships(Vec<(Membership, Option<Lease>)>);

/// Makes a further claim on the socket's port: on a group or a peer.
pub(super) fn claim_on(socket: &UdpBinding, iface: u32, claim: Claim) -> Lease {
    let purpose = Purpose::Datagrams(iface, socket.shadow.socket.clone());
    socket
        .runtime
        .session
        .claim(vec![claim], purpose, Urgency::Now)
}

impl Memberships {
    pub(super) fn join(&mut self, socket: &UdpBinding, group: Group) -> io::Result<()> {
        let Runtime {
            stack,
            session,
            loops,
            ..
        } = &*socket.runtime;
        let Some(membership @ (iface, address)) = resolve(&socket.runtime, group) else {
            return socket.socket.set_membership(group, true);
        };
        // A claim on an interface's own address excludes multicast.
        let lease = match iface >= FIRST_OWN_INDEX {
            false => socket.socket.set_membership(group, true).map(|()| None)?,
            true if self.0.iter().any(|it| it.0 == membership) => {
                return Err(Errno::EADDRINUSE.into());
            }
            true if self.0.len() >= MAX_OWN_GROUPS => return Err(Errno::ENOBUFS.into()),
            true => {
                let lease = claim_on(
                    socket,
                    iface,
                    Claim::port(Protocol::UDP, address, socket.address.port()),
                );
                pending::wait(
                    answer::pending(loops, &lease.ticket),
                    socket.options().nonblocking,
                )?;
                Some(lease)
            }
        };
        let has_interface = stack.shards.ip().has_interface(iface);
        let reports = has_interface && !session.shares_hosts_mac(iface);
        (stack.shards).for_each_ip(|ip| ip.join(iface, address, reports));
        stack.shards.flush_all(stack.now());
        self.0.push((membership, lease));
        Ok(())
    }

    pub(super) fn leave(&mut self, socket: &UdpBinding, group: Group) -> io::Result<()> {
        let resolved = resolve(&socket.runtime, group);
        let index = self.0.iter().position(|&(joined, _)| match group {
            // Without an interface index, Linux leaves the group's first membership.
            Group::V6(group, 0) => joined.1 == group,
            _ => Some(joined) == resolved,
        });
        match index.map(|index| self.0[index].0).or(resolved) {
            Some((FIRST_OWN_INDEX.., _)) => index.map(drop).ok_or(Errno::EADDRNOTAVAIL)?,
            _ => socket.socket.set_membership(group, false)?,
        }
        index.inspect(|&index| leave_in_stack(socket, self.0.remove(index).0));
        Ok(())
    }

    /// Leaves the groups in our stack only. The shadow socket leaves them when it is closed.
    pub(super) fn leave_all(&mut self, socket: &UdpBinding) {
        self.0.drain(..).for_each(|it| leave_in_stack(socket, it.0));
    }
}

/// Finds the interface that a request means. `None` if it is invalid, which the kernel will report.
fn resolve(runtime: &Runtime, group: Group) -> Option<Membership> {
    let (destination, source, interface) = match group {
        Group::V4(group, interface) => (IpAddr::from(group), specified(interface.into()), 0),
        Group::V6(group, interface) => (group.into(), None, interface),
    };
    if !destination.is_multicast() {
        return None;
    }
    let query = RouteQuery {
        source,
        interface,
        ..RouteQuery::to(destination)
    };
    let ours = match runtime.routes.decide(query) {
        Ok(RouteDecision::Interface { interface, .. }) => Some(interface),
        _ => None,
    };
    let kernels = || {
        let route = runtime.routes.ask_kernel(query).ok()?;
        (route.kind != RouteKind::Local).then_some(route.device)
    };
    // The named interface may have no source address yet, and so no route.
    let is_known = (1..FIRST_OWN_INDEX).contains(&interface)
        || runtime.stack.shards.ip().has_interface(interface);
    let iface = ours.or(is_known.then_some(interface)).or_else(kernels);
    Some((iface?, destination))
}

fn leave_in_stack(socket: &UdpBinding, (iface, group): Membership) {
    let stack = &socket.runtime.stack;
    stack.shards.for_each_ip(|ip| ip.leave(iface, group));
    stack.shards.flush_all(stack.now());
}
