//! Turns a kernel socket that the program has inherited, for example from systemd, into one of ours.
//! It becomes the shadow socket.

use std::io::{self, ErrorKind};
use std::net::{TcpListener, UdpSocket};
use std::sync::Arc;

use socket2::{Socket, Type};
use usnet_stack::options::Options;

use super::pending;
use super::stack::{Bound, StackRef, UserStack};
use super::traits::{Datagrams, Listener};

pub(crate) fn inherit_listener(
    stack: &StackRef,
    socket: TcpListener,
    nonblocking: bool,
) -> io::Result<Arc<dyn Listener>> {
    let socket = Socket::from(socket);
    #[cfg(target_os = "linux")]
    require(socket.is_listener()?, "is not listening")?;
    let listener = match prepare(stack, socket, Type::STREAM, nonblocking)? {
        (bound, Some(user_stack)) => user_stack.listen(bound, usize::MAX)?,
        (bound, None) => Arc::new(TcpListener::from(bound.shadow)),
    };
    pending::wait(listener.pending(), nonblocking).map(|()| listener)
}

pub(crate) fn inherit_udp(
    stack: &StackRef,
    socket: UdpSocket,
    nonblocking: bool,
) -> io::Result<Arc<dyn Datagrams>> {
    require(socket.peer_addr().is_err(), "is connected")?;
    let socket = match prepare(stack, socket.into(), Type::DGRAM, nonblocking)? {
        (bound, Some(user_stack)) => user_stack.bind_udp(bound)?,
        (bound, None) => Arc::new(UdpSocket::from(bound.shadow)),
    };
    pending::wait(socket.pending(), nonblocking).map(|()| socket)
}

fn require(condition: bool, otherwise: &str) -> io::Result<()> {
    let error = || {
        io::Error::new(
            ErrorKind::InvalidInput,
            format!("the inherited socket {otherwise}"),
        )
    };
    condition.then_some(()).ok_or_else(error)
}

/// The stack is `None` if the socket stays a kernel socket.
fn prepare(
    stack: &StackRef,
    socket: Socket,
    kind: Type,
    nonblocking: bool,
) -> io::Result<(Bound, Option<Arc<dyn UserStack>>)> {
    require(socket.r#type()? == kind, "is of the wrong type")?;
    let address = socket.local_addr()?.as_socket().filter(|it| it.port() != 0);
    require(
        address.is_some(),
        "is not bound to an IP address and a port",
    )?;
    let address = address.ok_or(ErrorKind::InvalidInput)?;
    let user_stack = stack.for_address(address)?;
    match &user_stack {
        Some(user_stack) => pending::wait(user_stack.attachment(None)?, nonblocking)?,
        // The previous process may have used it as a shadow socket, which is non-blocking and filtered.
        None => {
            socket.set_nonblocking(false)?;
            #[cfg(target_os = "linux")]
            let _ = socket.detach_filter();
        }
    }
    let bound = Bound {
        options: options_of(&socket, address.is_ipv6(), kind)?,
        shadow: socket,
        address,
        is_inherited: true,
    };
    Ok((bound, user_stack))
}

/// The options that the socket's creator has set, as a socket unit can.
fn options_of(socket: &Socket, ipv6: bool, kind: Type) -> io::Result<Options> {
    let mut options = Options {
        linger: socket.linger()?,
        broadcast: socket.broadcast()?,
        ..Options::default()
    };
    options.keepalive.enabled = socket.keepalive()?;
    options.nodelay = kind == Type::STREAM && socket.tcp_nodelay()?;
    #[cfg(target_os = "linux")]
    {
        let ip = &mut options.ip;
        ip.hop_limit[0] = Some(socket.ttl_v4()? as u8);
        ip.traffic_class[0] = socket.tos_v4()? as u8;
        ip.device = socket.device_index_v4()?.map(Into::into);
        if ipv6 {
            ip.hop_limit[1] = Some(socket.unicast_hops_v6()? as u8);
            ip.traffic_class[1] = socket.tclass_v6()? as u8;
        }
        if kind == Type::STREAM {
            let keepalive = &mut options.keepalive;
            keepalive.idle = Some(socket.tcp_keepalive_time()?.as_secs() as u32);
            keepalive.interval = Some(socket.tcp_keepalive_interval()?.as_secs() as u32);
            keepalive.probes = Some(socket.tcp_keepalive_retries()?);
        }
    }
    #[cfg(not(target_os = "linux"))]
    let _ = ipv6;
    Ok(options)
}
