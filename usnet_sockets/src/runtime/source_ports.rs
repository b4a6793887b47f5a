//! Chooses the source ports of outgoing connections, without asking usnetd.
//!
//! The switch gives a tuple to whoever sends the first SYN on it, and tells a later stack to choose
//! again. The kernel cannot be told that. So a port is also bound in the kernel, whose `connect` then
//! skips it. Any number of connections and processes can share that reservation.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};
use socket2::{Domain, Socket, Type};
use usnet_devices::host::{ephemeral_ports, reserved_ports};

/// How many random ports each step of the search tries.
const TRIES: usize = 16;
/// One port in this many is never reserved, so that the kernel can always connect.
const KERNELS_SHARE: u16 = 8;
/// Once reservations take this part of `RLIMIT_NOFILE`, connections to different peers share ports.
const FD_SHARE: u64 = 4;
/// How many of the latest ports are remembered for that.
const RECENT: usize = 256;
/// How long a copy of the host's settings is used.
const SETTINGS_LIFETIME: Duration = Duration::from_secs(1);

/// Holds a port in the kernel, with a socket that never listens.
pub(crate) struct Reservation {
    pub(crate) port: u16,
    _socket: Socket,
    _counted: Arc<()>,
}

struct Settings {
    range: RangeInclusive<u16>,
    reserved: Vec<RangeInclusive<u16>>,
    max_fds: u64,
    read_at: Instant,
}

impl Settings {
    fn read() -> Self {
        Self {
            range: ephemeral_ports(),
            reserved: reserved_ports(),
            max_fds: getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft),
            read_at: Instant::now(),
        }
    }

    /// The port at this offset in the range, wrapping around, if we may use it.
    fn port(&self, offset: usize) -> Option<u16> {
        let offset = (offset % self.range.len()) as u16;
        let port = self.range.start() + offset;
        let is_kernels = offset.is_multiple_of(KERNELS_SHARE) && self.range.len() > 1;
        (!is_kernels && !self.reserved.iter().any(|it| it.contains(&port))).then_some(port)
    }
}

#[derive(Default)]
pub(crate) struct SourcePorts {
    /// Read at the first use.
    settings: Option<Settings>,
    /// A reservation ends with the last connection on its port.
    reservations: HashMap<u16, Weak<Reservation>>,
    /// Each reservation has a clone.
    count: Arc<()>,
    recent: Vec<u16>,
    /// The offset at which the last full search has ended.
    cursor: usize,
    key: RandomState,
    draws: u64,
}

impl SourcePorts {
    fn settings(&mut self) -> &Settings {
        self.settings
            .take_if(|it| it.read_at.elapsed() >= SETTINGS_LIFETIME);
        self.settings.get_or_insert_with(Settings::read)
    }

    /// Whether the switch lets any stack connect from this port.
    pub(crate) fn is_ephemeral(&mut self, port: u16) -> bool {
        self.settings().range.contains(&port)
    }

    /// An unpredictable number (RFC 6056).
    fn random(&mut self) -> usize {
        self.draws += 1;
        self.key.hash_one(self.draws) as usize
    }

    /// Reserves a port for which `is_free` holds. Its second argument says whether a tuple in TIME-WAIT
    /// counts as free. `is_crowded` says that the switch has refused a port for this peer.
    pub(crate) fn choose(
        &mut self,
        is_crowded: bool,
        is_free: impl Fn(u16, bool) -> bool,
    ) -> io::Result<Arc<Reservation>> {
        let (len, max_fds) = (self.settings().range.len(), self.settings().max_fds);
        if !is_crowded
            && Arc::strong_count(&self.count) as u64 > max_fds / FD_SHARE
            && let Some(shared) = self.share(|port| is_free(port, true))
        {
            return Ok(shared);
        }
        let mut socket = None;
        for attempt in if is_crowded { TRIES } else { 0 }..2 * TRIES + len {
            // Linux's `connect` prefers the even offsets. So the first step takes an odd one, which no
            // other process has. The second takes any, and the third searches them all.
            let is_exclusive = attempt < TRIES;
            let offset = match attempt / TRIES {
                0 => (self.random() % len) | 1,
                1 => self.random(),
                _ => {
                    self.cursor = (self.cursor + 1) % len;
                    self.cursor
                }
            };
            let port = self.settings.as_ref().and_then(|it| it.port(offset));
            let Some(port) = port.filter(|&port| is_free(port, !is_exclusive)) else {
                continue;
            };
            match self.reserve(port, is_exclusive, &mut socket) {
                Ok(Some(reservation)) => return Ok(reservation),
                Ok(None) => {}
                // There may be no fd left.
                Err(error) => return self.share(|port| is_free(port, true)).ok_or(error),
            }
        }
        Err(Errno::EADDRNOTAVAIL.into())
    }

    /// One of the latest reservations.
    fn share(&mut self, is_free: impl Fn(u16) -> bool) -> Option<Arc<Reservation>> {
        (0..TRIES).find_map(|_| {
            let index = self.random() % self.recent.len().max(1);
            let port = self.recent.get(index).filter(|&&port| is_free(port))?;
            self.reservations.get(port)?.upgrade()
        })
    }

    /// `None` if another socket has the port. `socket` keeps the unbound socket for the next attempt.
    fn reserve(
        &mut self,
        port: u16,
        is_exclusive: bool,
        socket: &mut Option<(Socket, IpAddr)>,
    ) -> io::Result<Option<Arc<Reservation>>> {
        if let Some(reservation) = self.reservations.get(&port).and_then(Weak::upgrade) {
            return Ok(Some(reservation));
        }
        let (unbound, any) = socket.take().map_or_else(open, Ok)?;
        if !is_exclusive {
            unbound.set_reuse_address(true)?;
        }
        if unbound.bind(&SocketAddr::new(any, port).into()).is_err() {
            *socket = Some((unbound, any));
            return Ok(None);
        }
        unbound.set_reuse_address(true)?;
        let reservation = Arc::new(Reservation {
            port,
            _socket: unbound,
            _counted: Arc::clone(&self.count),
        });
        self.reservations.insert(port, Arc::downgrade(&reservation));
        if self.recent.len() == RECENT {
            let index = self.random() % RECENT;
            self.recent.swap_remove(index);
        }
        self.recent.push(port);
        Ok(Some(reservation))
    }
}

/// A TCP socket for both IP versions, and its wildcard address.
fn open() -> io::Result<(Socket, IpAddr)> {
    match Socket::new(Domain::IPV6, Type::STREAM, None) {
        Err(error) if error.raw_os_error() == Some(Errno::EAFNOSUPPORT as i32) => Ok((
            Socket::new(Domain::IPV4, Type::STREAM, None)?,
            Ipv4Addr::UNSPECIFIED.into(),
        )),
        socket => {
            let socket = socket?;
            socket
                .set_only_v6(false)
                .map(|()| (socket, Ipv6Addr::UNSPECIFIED.into()))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn ports_are_random_and_bound_in_the_kernel_while_they_are_in_use() {
        let mut ports = SourcePorts::default();
        let mut choose = || ports.choose(false, |_, _| true).unwrap();
        let chosen = Vec::from_iter((0..50).map(|_| choose()));
        let steps = chosen
            .windows(2)
            .map(|it| it[1].port.wrapping_sub(it[0].port));
        assert!(BTreeSet::from_iter(steps).len() > 40);
        for reservation in &chosen {
            let (socket, any) = open().unwrap();
            let error = socket.bind(&SocketAddr::new(any, reservation.port).into());
            assert_eq!(error.unwrap_err().kind(), io::ErrorKind::AddrInUse);
        }
        drop(chosen);
        assert_eq!(Arc::strong_count(&ports.count), 1);
    }

    #[test]
    fn the_last_free_port_is_found_and_the_kernels_share_is_never_taken() {
        let mut ports = SourcePorts::default();
        let last = ports.choose(false, |_, _| true).unwrap();
        let found = ports.choose(true, |port, _| port == last.port).unwrap();
        assert!(Arc::ptr_eq(&found, &last));
        let start = *ports.settings().range.start();
        let is_kernels = |port: u16, _| (port - start).is_multiple_of(KERNELS_SHARE);
        let error = ports.choose(false, is_kernels).err().unwrap();
        assert_eq!(error.kind(), io::ErrorKind::AddrNotAvailable);
    }
}
