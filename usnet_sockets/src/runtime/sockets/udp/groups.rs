//! The multicast groups of a UDP socket. Its twin joins them, so that the kernel checks the request,
//! opens the NIC's filter and tells the routers. On a link with addresses of its own we do that.

use std::io;
use std::net::{IpAddr, UdpSocket};

use nix::errno::Errno;
use usnet_control::{Claim, Protocol};
use usnet_devices::host::RouteLookup;

use crate::runtime::devices::FIRST_OWN_INDEX;
use crate::runtime::endpoint::Purpose;
use crate::runtime::twin::Binding;
use crate::runtime::ways::{Course, Errand, specified};
use crate::socket::{Datagrams, Group};
use crate::stack::Datagram;

/// The most of one socket, as usnetd allows a user. The kernel has limits of its own.
const MAX_OWN_GROUPS: usize = 64;

type Udp = Binding<UdpSocket, Datagram>;

/// Each with the index of its interface. One that usnetd does not hold counts too, as it may later.
#[derive(Default)]
pub(super) struct Memberships(Vec<(u32, IpAddr)>);

/// The group's address, and the interface that is meant.
fn locate(udp: &Udp, group: Group) -> Option<(u32, IpAddr)> {
    let (peer, source, scope) = match group {
        Group::V4(group, interface) => (IpAddr::from(group), specified(interface.into()), 0),
        Group::V6(group, interface) => (group.into(), None, interface),
    };
    let errand = Errand {
        peer,
        source,
        scope,
    };
    match udp.running.datagram_course(errand) {
        _ if !peer.is_multicast() => None,
        Ok(Course::Ours { interface, .. }) => Some((interface, peer)),
        // It may have no address to send from yet.
        _ if udp.running.stack.has_link(scope) || (1..FIRST_OWN_INDEX).contains(&scope) => {
            Some((scope, peer))
        }
        _ => match udp.running.kernels_way(errand) {
            Ok(RouteLookup::Out { interface, .. }) => Some((interface, peer)),
            _ => None,
        },
    }
}

/// A claim on an address of one's own does not bring a group's datagrams along.
fn claim(udp: &Udp, (link, group): (u32, IpAddr)) -> Option<Claim> {
    (link >= FIRST_OWN_INDEX).then(|| Claim::port(Protocol::UDP, group, udp.address.port()))
}

impl Memberships {
    pub(super) fn join(&mut self, udp: &Udp, group: Group) -> io::Result<()> {
        let Some(membership @ (link, address)) = locate(udp, group) else {
            return udp.twin.set_membership(group, true);
        };
        let mut attachment = udp.running.attachment.lock();
        match claim(udp, membership) {
            None => udp.twin.set_membership(group, true)?,
            Some(_) if self.0.contains(&membership) => return Err(Errno::EADDRINUSE.into()),
            Some(_) if self.0.len() >= MAX_OWN_GROUPS => return Err(Errno::ENOBUFS.into()),
            Some(claim) => attachment.claim(&[claim], Some(udp.key), &Purpose::OnLink(link))?,
        }
        let reports = udp.running.stack.has_link(link)
            && attachment
                .endpoints
                .iter()
                .all(|it| it.link != link || it.is_station());
        drop(attachment);
        udp.running
            .stack
            .join(udp.running.now(), link, address, reports);
        self.0.push(membership);
        Ok(())
    }

    pub(super) fn leave(&mut self, udp: &Udp, group: Group) -> io::Result<()> {
        let meant = locate(udp, group);
        let place = self.0.iter().position(|&held| match group {
            // Without an index, Linux takes the group's first membership.
            Group::V6(group, 0) => held.1 == group,
            _ => Some(held) == meant,
        });
        match place.map(|place| self.0[place]).or(meant) {
            Some((FIRST_OWN_INDEX.., _)) => place.map(drop).ok_or(Errno::EADDRNOTAVAIL)?,
            _ => udp.twin.set_membership(group, false)?,
        }
        place.inspect(|&place| end(udp, self.0.remove(place)));
        Ok(())
    }

    /// The twin leaves its own when it is closed.
    pub(super) fn leave_all(&mut self, udp: &Udp) {
        self.0.drain(..).for_each(|membership| end(udp, membership));
    }
}

fn end(udp: &Udp, membership @ (link, group): (u32, IpAddr)) {
    udp.running.stack.leave(udp.running.now(), link, group);
    udp.running
        .attachment
        .lock()
        .release(claim(udp, membership).as_slice(), Some(udp.key));
}
