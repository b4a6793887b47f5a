//! The socket calls that nix does not wrap.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType};
use socket2::{Domain, Socket, Type};

use crate::Mapping;
use crate::rights::Rights;

/// A raw socket of the given family that receives nothing until it is bound.
pub fn raw(family: i32) -> io::Result<OwnedFd> {
    let kind = libc::SOCK_RAW | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
    // SAFETY: It takes no pointers.
    let raw = Errno::result(unsafe { libc::socket(family, kind, 0) })?;
    // SAFETY: The descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(raw) })
}

/// Only for values that hold no pointer, or whose pointers the caller has vouched for.
fn set<T>(socket: BorrowedFd<'_>, level: i32, name: i32, value: &T) -> io::Result<()> {
    let (pointer, len) = (
        std::ptr::from_ref(value).cast(),
        size_of::<T>() as libc::socklen_t,
    );
    // SAFETY: The kernel reads at most `len` bytes at `pointer`.
    Errno::result(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, len) })?;
    Ok(())
}

/// Sets an option whose value is a list of 32-bit integers.
pub fn set_option<const N: usize>(
    socket: BorrowedFd<'_>,
    level: i32,
    name: i32,
    value: [u32; N],
) -> io::Result<()> {
    set(socket, level, name, &value)
}

/// Reads an option of up to `N` bytes. What the kernel does not fill stays zero.
pub fn option<const N: usize>(
    socket: BorrowedFd<'_>,
    level: i32,
    name: i32,
) -> io::Result<[u8; N]> {
    let (mut value, mut len) = ([0; N], N as libc::socklen_t);
    let (fd, pointer) = (socket.as_raw_fd(), value.as_mut_ptr().cast());
    // SAFETY: The kernel writes at most `len` bytes at `pointer`.
    Errno::result(unsafe { libc::getsockopt(fd, level, name, pointer, &mut len) })?;
    Ok(value)
}

/// The number by which the kernel's socket table knows the socket, and no other ever.
pub fn cookie(socket: BorrowedFd<'_>) -> io::Result<u64> {
    option(socket, libc::SOL_SOCKET, libc::SO_COOKIE).map(u64::from_ne_bytes)
}

/// Makes the host a member of a multicast group until the result is dropped. The socket has no
/// port, so it gets nothing.
pub fn join_group(interface: u32, group: IpAddr) -> io::Result<OwnedFd> {
    let open =
        |family| nix::sys::socket::socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None);
    // `struct ip_mreqn` and `struct ipv6_mreq`.
    match group {
        IpAddr::V4(group) => {
            let socket = open(AddressFamily::Inet)?;
            let request = [u32::from_ne_bytes(group.octets()), 0, interface];
            set_option(
                socket.as_fd(),
                libc::SOL_IP,
                libc::IP_ADD_MEMBERSHIP,
                request,
            )?;
            Ok(socket)
        }
        IpAddr::V6(group) => {
            let (socket, octets) = (open(AddressFamily::Inet6)?, group.octets());
            let word = |index| octets.as_chunks().0.get(index).copied();
            let request: [u32; 5] =
                std::array::from_fn(|index| word(index).map_or(interface, u32::from_ne_bytes));
            set_option(
                socket.as_fd(),
                libc::SOL_IPV6,
                libc::IPV6_ADD_MEMBERSHIP,
                request,
            )?;
            Ok(socket)
        }
    }
}

/// A part of a NIC's receive queues: its number, and how many parts there are.
pub type Share = (u32, u32);

/// Makes the socket drop each packet for which the kernel's `datum` (an `SKF_AD_*` offset) is one
/// of up to 250 `values`, and those from the receive queues of another `share`. The filter reads
/// nothing of the packet itself.
pub fn drop_where(
    socket: BorrowedFd<'_>,
    datum: i32,
    values: &[u32],
    share: Option<Share>,
) -> io::Result<()> {
    let count = u8::try_from(values.len()).map_err(|_| io::ErrorKind::InvalidInput)?;
    let instruction = |code: u32, jt, k| libc::sock_filter {
        code: code as u16,
        jt,
        jf: 0,
        k,
    };
    let load = |datum| {
        instruction(
            libc::BPF_LD | libc::BPF_W | libc::BPF_ABS,
            0,
            (libc::SKF_AD_OFF + datum) as u32,
        )
    };
    let skip_if =
        |value, count| instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, count, value);
    let [keep, discard] = [u32::MAX, 0].map(|len| instruction(libc::BPF_RET | libc::BPF_K, 0, len));
    let mut code = Vec::new();
    if let Some((number, shares)) = share {
        let modulo = instruction(libc::BPF_ALU | libc::BPF_MOD | libc::BPF_K, 0, shares);
        code.extend([
            load(libc::SKF_AD_QUEUE),
            modulo,
            skip_if(number, 1),
            discard,
        ]);
    }
    code.push(load(datum));
    code.extend(
        values
            .iter()
            .zip((1..=count).rev())
            .map(|(&value, to_drop)| skip_if(value, to_drop)),
    );
    code.extend([keep, discard]);
    attach_filter(socket, &mut code)
}

/// Sets `SO_LOCK_FILTER`: no process that gets the socket can remove or replace its filter.
pub fn lock_filter(socket: BorrowedFd<'_>) -> io::Result<()> {
    set(socket, libc::SOL_SOCKET, libc::SO_LOCK_FILTER, &1)
}

fn attach_filter(socket: BorrowedFd<'_>, code: &mut [libc::sock_filter]) -> io::Result<()> {
    // The kernel copies `len` instructions from `code` during the call.
    let program = libc::sock_fprog {
        len: code.len() as u16,
        filter: code.as_mut_ptr(),
    };
    set(socket, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &program)
}

/// Makes the socket drop every packet.
pub fn drop_all(socket: BorrowedFd<'_>) -> io::Result<()> {
    let discard = libc::sock_filter {
        code: (libc::BPF_RET | libc::BPF_K) as u16,
        jt: 0,
        jf: 0,
        k: 0,
    };
    attach_filter(socket, &mut [discard])
}

/// An IP socket; `None` if the kernel lacks that IP version.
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
    // On a host with any NAT chain, `nf_nat_ipv4_local_in` takes a packet away from the socket that it
    // was assigned to, unless that is transparent. The option holds for IPv6 too, and also lets the
    // socket bind while the loopback interface is down.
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

/// Gives an `AF_XDP` socket the memory for its frames.
pub fn register_umem(socket: BorrowedFd<'_>, memory: &Mapping, chunk_len: u32) -> io::Result<()> {
    // The kernel pins the pages and writes to them at will, which a `Mapping` allows for.
    let (addr, len) = memory.extent();
    let region = libc::xdp_umem_reg_v1 {
        addr,
        len,
        chunk_size: chunk_len,
        headroom: 0,
    };
    set(socket, libc::SOL_XDP, libc::XDP_UMEM_REG, &region)
}

fn bind<T>(socket: BorrowedFd<'_>, address: &T) -> io::Result<()> {
    let (pointer, len) = (
        std::ptr::from_ref(address).cast(),
        size_of::<T>() as libc::socklen_t,
    );
    // SAFETY: The kernel reads at most `len` bytes at `pointer`.
    Errno::result(unsafe { libc::bind(socket.as_raw_fd(), pointer, len) })?;
    Ok(())
}

/// Binds an `AF_PACKET` socket to all that an interface receives.
pub fn bind_packet(socket: BorrowedFd<'_>, interface: u32) -> io::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: interface as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    bind(socket, &address)
}

/// Binds an `AF_XDP` socket to one queue of an interface.
pub fn bind_xdp(socket: BorrowedFd<'_>, interface: u32, queue: u32, flags: u16) -> io::Result<()> {
    let address = libc::sockaddr_xdp {
        sxdp_family: libc::AF_XDP as u16,
        sxdp_flags: flags,
        sxdp_ifindex: interface,
        sxdp_queue_id: queue,
        sxdp_shared_umem_fd: 0,
    };
    bind(socket, &address)
}

/// The most messages that [`send_many`] and [`receive_many`] move.
pub const MANY: usize = 64;

/// Sends messages of two parts each in one call, and returns how many went. Unlike nix's
/// `sendmmsg` it needs no state on the heap.
pub fn send_many(socket: BorrowedFd<'_>, messages: &[[IoSlice<'_>; 2]]) -> nix::Result<usize> {
    // SAFETY: It is a plain C structure, for which zero is a valid value of every field.
    let mut headers: [libc::mmsghdr; MANY] = unsafe { std::mem::zeroed() };
    for (header, parts) in headers.iter_mut().zip(messages) {
        header.msg_hdr.msg_iov = parts.as_ptr().cast_mut().cast();
        header.msg_hdr.msg_iovlen = 2;
    }
    let (fd, count) = (socket.as_raw_fd(), messages.len().min(MANY) as u32);
    // SAFETY: Each of the first `count` headers points at two `IoSlice`s, which are laid out as
    // `iovec` and are only read.
    let sent = unsafe {
        libc::sendmmsg(
            fd,
            headers.as_mut_ptr(),
            count,
            (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) as _,
        )
    };
    Ok(Errno::result(sent)? as usize)
}

/// Receives a message into each buffer in one call, and returns how many came,
/// and any descriptors. `rights` has the room for those, and says how many to ask for.
pub fn receive_many(
    socket: BorrowedFd<'_>,
    buffers: &mut [IoSliceMut<'_>; MANY],
    rights: &mut [Rights],
    lengths: &mut [usize; MANY],
) -> nix::Result<(usize, Vec<OwnedFd>)> {
    // SAFETY: It is a plain C structure, for which zero is a valid value of every field.
    let mut headers: [libc::mmsghdr; MANY] = unsafe { std::mem::zeroed() };
    for ((header, buffer), rights) in headers.iter_mut().zip(buffers).zip(&mut *rights) {
        rights.offer(&mut header.msg_hdr);
        header.msg_hdr.msg_iov = std::ptr::from_mut(buffer).cast();
        header.msg_hdr.msg_iovlen = 1;
    }
    let (fd, count, no_timeout) = (
        socket.as_raw_fd(),
        rights.len().min(MANY) as u32,
        std::ptr::null_mut(),
    );
    // SAFETY: Each of the first `count` headers points at its `Rights` and at one `IoSliceMut`,
    // which is laid out as `iovec`.
    let received = unsafe {
        libc::recvmmsg(
            fd,
            headers.as_mut_ptr(),
            count,
            libc::MSG_DONTWAIT as _,
            no_timeout,
        )
    };
    *lengths = headers.map(|header| header.msg_len as usize);
    let received = Errno::result(received)? as usize;
    // SAFETY: The kernel has just filled these headers in.
    let descriptors = headers[..received]
        .iter()
        .zip(&*rights)
        .flat_map(|(header, rights)| unsafe { rights.take(&header.msg_hdr) });
    Ok((received, descriptors.collect()))
}

/// The memory taken by what a Unix socket has sent and its receivers have not read.
pub fn unread_bytes(socket: BorrowedFd<'_>) -> io::Result<usize> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: This request, `SIOCOUTQ` by its other name, writes one integer.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) })?;
    Ok(bytes as usize)
}
