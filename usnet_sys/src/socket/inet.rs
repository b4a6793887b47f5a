//! IPv4 and IPv6 sockets that carry no traffic of their own.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use socket2::{Domain, InterfaceIndexOrAddress, SockRef, Socket, Type};

use super::filter::drop_all;
use super::raw;

/// Opens a non-blocking IP socket. Returns `None` if the kernel lacks that IP version.
pub fn ip(ipv4: bool, kind: Type, protocol: u8) -> io::Result<Option<Socket>> {
    let domain = if ipv4 { Domain::IPV4 } else { Domain::IPV6 };
    match Socket::new(domain, kind.nonblocking(), Some(i32::from(protocol).into())) {
        Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => Ok(None),
        socket => socket.map(Some),
    }
}

/// A TCP listener or a UDP socket on a loopback address, which drops every packet.
pub fn sink(ipv4: bool, is_tcp: bool) -> io::Result<Option<OwnedFd>> {
    let Some(socket) = ip(ipv4, if is_tcp { Type::STREAM } else { Type::DGRAM }, 0)? else {
        return Ok(None);
    };
    drop_all(socket.as_fd())?;
    // On a host with any NAT chain, `nf_nat_ipv4_local_in` takes a packet away from the socket that
    // it was assigned to, unless that socket has `IP_TRANSPARENT`. The option holds for IPv6 too,
    // and also lets the socket bind while the loopback interface is down.
    socket.set_ip_transparent_v4(true)?;
    let address: IpAddr = match ipv4 {
        true => Ipv4Addr::LOCALHOST.into(),
        false => Ipv6Addr::LOCALHOST.into(),
    };
    socket.bind(&SocketAddr::new(address, 0).into())?;
    if is_tcp {
        socket.listen(0)?;
    }
    Ok(Some(socket.into()))
}

/// Makes the host a member of a multicast group until the returned socket is closed. The socket is
/// not bound, so it receives nothing.
pub fn join_group(interface: u32, group: IpAddr) -> io::Result<OwnedFd> {
    let socket = Socket::new(Domain::for_address((group, 0).into()), Type::DGRAM, None)?;
    let index = InterfaceIndexOrAddress::Index(interface);
    match group {
        IpAddr::V4(group) => socket.join_multicast_v4_n(&group, &index)?,
        IpAddr::V6(group) => socket.join_multicast_v6(&group, interface)?,
    }
    Ok(socket.into())
}

/// `SO_NETNS_COOKIE`: the number that identifies a socket's network namespace. Linux has it from 5.14.
pub fn namespace_cookie(socket: &Socket) -> io::Result<u64> {
    raw::get(socket.as_fd(), libc::SOL_SOCKET, libc::SO_NETNS_COOKIE).map(|[cookie]| cookie)
}

/// `SO_COOKIE`: the number that identifies a socket in `sock_diag` dumps. It is never reused.
pub fn cookie(socket: BorrowedFd<'_>) -> io::Result<u64> {
    SockRef::from(&socket).cookie()
}
