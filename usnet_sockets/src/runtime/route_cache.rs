//! Which stack carries what goes to a peer, and from which of our interfaces and addresses.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use nix::errno::Errno;
use smoltcp::time::Duration;
use usnet_devices::host::RouteLookup;

use super::Driver;
use crate::stack::{Cast, Instant};

/// How many answers are remembered for datagrams, and for how long. A change of the routes clears
/// them at once; one of the policy rules, of which we do not hear, takes that long.
const MAX_REMEMBERED: usize = 4096;
const REMEMBER: Duration = Duration::from_secs(1);

/// What the routes are asked.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Errand {
    pub(super) peer: IpAddr,
    pub(super) source: Option<IpAddr>,
    /// The interface that it must leave by, or zero.
    pub(super) scope: u32,
}

#[derive(Clone, Copy)]
pub(super) enum Course {
    Ours {
        interface: u32,
        source: IpAddr,
        cast: Cast,
    },
    /// The peer is on this host, or behind none of our devices.
    Kernel,
    /// The address is our own, so its sockets' twins are on loopback.
    Loopback,
}

pub(super) type Courses = HashMap<Errand, (Course, Instant)>;

/// Whether the address means something on one link only.
pub(super) fn needs_scope(address: Ipv6Addr) -> bool {
    address.is_unicast_link_local()
        || matches!(address.octets(), [0xff, scope, ..] if scope & 15 <= 2)
}

pub(super) fn scope_of(address: SocketAddr) -> Option<u32> {
    match address {
        SocketAddr::V6(address) if needs_scope(*address.ip()) => {
            Some(address.scope_id()).filter(|&id| id != 0)
        }
        _ => None,
    }
}

/// `None` for a wildcard.
pub(super) fn specified(address: IpAddr) -> Option<IpAddr> {
    Some(address.to_canonical()).filter(|address| !address.is_unspecified())
}

impl Errand {
    /// For a socket with the address `local`, which may keep to a `device`.
    pub(super) fn new(local: Option<SocketAddr>, peer: SocketAddr, device: Option<u32>) -> Self {
        Self {
            peer: peer.ip().to_canonical(),
            source: local.and_then(|local| specified(local.ip())),
            scope: scope_of(peer)
                .or(device)
                .or(local.and_then(scope_of))
                .unwrap_or(0),
        }
    }

    /// A `connect` to such an address must say which link it means.
    pub(super) fn check_scope(&self) -> io::Result<()> {
        match self.peer {
            IpAddr::V6(peer) if needs_scope(peer) && self.scope == 0 => Err(Errno::EINVAL.into()),
            _ => Ok(()),
        }
    }
}

impl Driver {
    pub(super) fn kernels_way(&self, errand: Errand) -> io::Result<RouteLookup> {
        match errand.source {
            Some(source) if self.stack.is_own(source) => Err(Errno::ENETUNREACH.into()),
            source => self
                .tables
                .lock()
                .route_to(errand.peer, errand.scope, source),
        }
    }

    /// A peer on this host needs no daemon.
    pub(super) fn connection_course(&self, errand: Errand) -> io::Result<Course> {
        let kernels = self.kernels_way(errand);
        if matches!(kernels, Ok(RouteLookup::Local)) {
            return Ok(Course::Kernel);
        }
        self.get_links()?;
        Ok(match self.choose(errand, kernels)? {
            // The kernel has the error for that.
            Course::Ours { cast, .. } if cast != Cast::Unicast => Course::Kernel,
            Course::Kernel => {
                tracing::info!(
                    "the kernel connects to {}: none of our devices leads there",
                    errand.peer
                );
                Course::Kernel
            }
            course => course,
        })
    }

    pub(super) fn datagram_course(&self, errand: Errand) -> io::Result<Course> {
        let now = self.now();
        if let Some(&(course, until)) = self.courses.lock().get(&errand)
            && now < until
        {
            return Ok(course);
        }
        let course = self.choose(errand, self.kernels_way(errand))?;
        let mut courses = self.courses.lock();
        if courses.len() == MAX_REMEMBERED {
            courses.clear();
        }
        courses.insert(errand, (course, now + REMEMBER));
        Ok(course)
    }

    fn choose(&self, errand: Errand, kernels: io::Result<RouteLookup>) -> io::Result<Course> {
        let Errand {
            peer,
            source,
            scope,
        } = errand;
        if self.stack.is_own(peer) {
            return Ok(Course::Loopback);
        }
        let ours = |interface, source, cast| Course::Ours {
            interface,
            source,
            cast,
        };
        Ok(match (self.stack.own_way(peer, source, scope), kernels) {
            (Some(own), _) if own.is_near => ours(own.interface, own.source, own.cast),
            (_, Ok(RouteLookup::Local)) => Course::Kernel,
            (
                _,
                Ok(RouteLookup::Out {
                    interface,
                    source,
                    broadcast,
                }),
            ) if self.stack.has_link(interface) => {
                let cast = match () {
                    () if peer.is_multicast() => Cast::Multicast,
                    () if broadcast => Cast::Broadcast,
                    () => Cast::Unicast,
                };
                ours(interface, source, cast)
            }
            (Some(own), _) => ours(own.interface, own.source, own.cast),
            (None, way) => way.map(|_| Course::Kernel)?,
        })
    }
}
