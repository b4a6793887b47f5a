//! Source ports for outgoing connections. Each is reserved in the kernel and claimed from usnetd
//! once, and serves any number of destinations. So a `connect` costs no fd and no control message.
//!
//! `usnet_stack`'s `tcp/connect.rs` picks one of these ports for each connection.

use std::borrow::Cow;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use nix::errno::Errno;
use socket2::{Domain, Socket, Type};
use usnet_control::{Claim, Protocol};

use super::daemon::{Purpose, Session};

/// How many ports are added at a time.
const GROWTH: usize = 32;
/// The pool's largest size, and so the most connections to one remote address and port.
const MAX_PORTS: usize = 512;
/// The pool grows to this size before tuples in TIME-WAIT are reused. Each port costs an fd.
const PORTS_BEFORE_REUSE: usize = 128;

const WILDCARDS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::UNSPECIFIED),
    IpAddr::V6(Ipv6Addr::UNSPECIFIED),
];

#[derive(Default)]
pub(super) struct PortPool {
    numbers: Vec<u16>,
    reservations: Vec<Socket>,
}

impl PortPool {
    /// Calls `connect` with the usable ports, and whether it may reuse a tuple in TIME-WAIT. Adds
    /// ports for as long as it returns `None`.
    pub(super) fn connect<T>(
        &mut self,
        session: &Session,
        connect: impl Fn(&[u16], bool) -> Result<Option<T>, Errno>,
    ) -> io::Result<T> {
        let mut may_reuse = false;
        loop {
            let mut usable = Cow::from(&self.numbers);
            session.remove_refused_ports(&mut usable);
            may_reuse |= usable.len() >= PORTS_BEFORE_REUSE;
            if let Some(connection) = connect(&usable, may_reuse)? {
                return Ok(connection);
            }
            if let Err(error) = self.grow(session)
                && std::mem::replace(&mut may_reuse, true)
            {
                return Err(error);
            }
        }
    }

    /// Fails only if no port could be added. A port that another endpoint has claimed is skipped.
    fn grow(&mut self, session: &Session) -> io::Result<()> {
        let (before, mut failure) = (self.numbers.len(), Errno::EADDRNOTAVAIL.into());
        for _ in 0..GROWTH.min(MAX_PORTS - before) {
            failure = self.add(session).err().unwrap_or(failure);
        }
        (self.numbers.len() > before).then_some(()).ok_or(failure)
    }

    fn add(&mut self, session: &Session) -> io::Result<()> {
        let reservation = reserve()?;
        let address = reservation.local_addr()?.as_socket();
        let port = address.ok_or(Errno::EAFNOSUPPORT)?.port();
        let claims = WILDCARDS.map(|any| Claim::port(Protocol::TCP, any, port));
        session.claims().add(&claims, None, &Purpose::PortPool)?;
        self.numbers.push(port);
        self.reservations.push(reservation);
        Ok(())
    }
}

/// Binds a kernel socket, which never listens, to a port that is free in both IP versions.
fn reserve() -> io::Result<Socket> {
    let (socket, any) = match Socket::new(Domain::IPV6, Type::STREAM, None) {
        Err(error) if error.raw_os_error() == Some(Errno::EAFNOSUPPORT as i32) => {
            (Socket::new(Domain::IPV4, Type::STREAM, None)?, WILDCARDS[0])
        }
        socket => {
            let socket = socket?;
            socket.set_only_v6(false)?;
            (socket, WILDCARDS[1])
        }
    };
    socket.bind(&SocketAddr::new(any, 0).into())?;
    Ok(socket)
}
