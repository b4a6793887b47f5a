//! Bind authorisation: a client gets a port only if the kernel would let it `bind` that port.
//!
//! Usually the client's own socket on that port proves it, at a cost that does not depend on the host's
//! other sockets. Otherwise the kernel's socket table is searched for the port.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::BorrowedFd;

use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetResponse, StateFlags};
use socket2::{SockRef, Type};
use usnet_control::{Claim, Code, Protocol, Refusal};
use usnet_sys::Context;

use crate::host::socket_table;
use crate::ipc::{BindRequest, BindRequests};

/// `TCPF_BOUND_INACTIVE`: bound, but neither listening nor connected. Linux lists those from 6.8.
const BOUND_INACTIVE: StateFlags = StateFlags::from_bits_retain(1 << 13);
const CAP_NET_BIND_SERVICE: u64 = 1 << 10;

/// What a bind is checked against.
pub(crate) struct Host {
    /// The `SO_NETNS_COOKIE` of our network namespace, if the kernel has that option.
    pub(crate) namespace: Option<u64>,
    pub(crate) ephemeral_ports: RangeInclusive<u16>,
}

/// `is_local` says whether the host has the claim's address. Returns whether `socket`, which the client
/// has sent along, is on the claimed port.
pub(crate) fn authorise(
    (client, bind): (&BindRequests, &BindRequest),
    socket: Option<BorrowedFd<'_>>,
    is_local: bool,
    host: &Host,
) -> Result<bool, Refusal> {
    let (claim, user) = (bind.claim, client.user);
    // The switch grants all other claims to root only.
    let (Some(port), Protocol::TCP | Protocol::UDP) = (claim.port, claim.protocol) else {
        return Ok(false);
    };
    let (bound_to, other_user) = match socket.and_then(|it| exclusive_address(it, &claim, host)) {
        Some(address) => (Some(address), None),
        None => search(&claim, socket, user, is_local).context("reading the kernel's sockets")?,
    };
    // A socket may be bound to an address that the host has lost or is yet to get.
    if !(is_local || bind.may_own || claim.joins_group() || bound_to == Some(claim.address)) {
        let why = "the host does not have that address; claiming it needs root or --allow-address";
        return Err(Refusal::new(Code::Denied, why));
    }
    if let Some(owner) = other_user.filter(|_| !claim.joins_group()) {
        let why = format_args!("a kernel socket of user {owner} has that port");
        return Err(Refusal::new(Code::InUse, why));
    }
    if user == 0 || bound_to.is_some() {
        return Ok(bound_to.is_some());
    }
    let sysctl = fs::read_to_string("/proc/sys/net/ipv4/ip_unprivileged_port_start");
    let first_unprivileged = sysctl.unwrap_or_default().trim().parse().unwrap_or(1024);
    if port < first_unprivileged && !has_bind_capability(client) {
        let why = format_args!("ports under {first_unprivileged} need CAP_NET_BIND_SERVICE");
        return Err(Refusal::new(Code::Denied, why));
    }
    Ok(false)
}

/// The socket's address, if the socket shows that no other user's socket has the claim's traffic.
///
/// Linux lets a TCP socket listen beside another user's only if they are bound to different devices.
/// UDP sockets can also share a port through `SO_REUSEADDR`, which may be cleared after the `bind`.
/// Servers set that option, so the absence of it counts only on an ephemeral port.
fn exclusive_address(socket: BorrowedFd<'_>, claim: &Claim, host: &Host) -> Option<IpAddr> {
    let (socket, port) = (SockRef::from(&socket), claim.port?);
    let is_exclusive = socket.protocol().ok()? == Some(i32::from(claim.protocol.0).into())
        && match socket.r#type().ok()? {
            Type::STREAM => socket.is_listener().ok()?,
            Type::DGRAM => host.ephemeral_ports.contains(&port) && !socket.reuse_address().ok()?,
            _ => false,
        }
        && socket.device_index_v4().ok()?.is_none()
        && usnet_sys::namespace_cookie(&socket).ok()? == host.namespace?;
    let bound: SocketAddr = socket.local_addr().ok()?.as_socket()?;
    let address = bound.ip().to_canonical();
    let is_dual_stack = || address.is_ipv6() && socket.only_v6().is_ok_and(|only| !only);
    let covers = address == claim.address
        || (address.is_unspecified()
            && (address.is_ipv4() == claim.address.is_ipv4() || is_dual_stack()));
    (is_exclusive && covers && bound.port() == port).then_some(address)
}

/// Searches the kernel's sockets on the claim's port. Returns the address of the client's `socket` if
/// that is among them, and another user whose traffic the claim would take.
fn search(
    claim: &Claim,
    socket: Option<BorrowedFd<'_>>,
    user: u32,
    is_local: bool,
) -> std::io::Result<(Option<IpAddr>, Option<u32>)> {
    // A TCP connection is no conflict: it has a flow, and a flow takes precedence over any claim.
    let states = match claim.protocol {
        Protocol::TCP => StateFlags::LISTEN | BOUND_INACTIVE,
        _ => StateFlags::all(),
    };
    let own = socket.map(usnet_sys::cookie).transpose()?;
    let (mut bound_to, mut other_user) = (None, None);
    socket_table::visit(
        claim.protocol.0,
        states,
        claim.port,
        ExtensionFlags::empty(),
        |found| {
            let id = &found.header.socket_id;
            if own == Some(cookie(id.cookie)) {
                bound_to = Some(id.source_address.to_canonical());
            } else if found.header.uid != user && overlaps(&found, claim.address, is_local) {
                other_user = Some(found.header.uid);
            }
        },
    )?;
    Ok((bound_to, other_user))
}

/// Whether a kernel socket listens on a TCP claim's port and address.
pub(crate) fn has_listener(claim: &Claim) -> std::io::Result<bool> {
    let (mut is_found, nothing) = (false, ExtensionFlags::empty());
    socket_table::visit(
        Protocol::TCP.0,
        StateFlags::LISTEN,
        claim.port,
        nothing,
        |found| is_found |= overlaps(&found, claim.address, true),
    )?;
    Ok(is_found)
}

/// Decodes a socket cookie. sock_diag puts the low word first on every machine.
fn cookie([a, b, c, d, high @ ..]: [u8; 8]) -> u64 {
    u64::from(u32::from_ne_bytes(high)) << 32 | u64::from(u32::from_ne_bytes([a, b, c, d]))
}

/// Whether a claim on the address `claimed` would take traffic away from `socket`.
fn overlaps(socket: &InetResponse, claimed: IpAddr, is_local: bool) -> bool {
    let bound = socket.header.socket_id.source_address.to_canonical();
    let is_dual_stack = bound.is_ipv6() && !socket.nlas.contains(&Nla::SkV6Only(true));
    let same_family = bound.is_ipv4() == claimed.is_ipv4();
    if bound.is_unspecified() {
        return is_local && (same_family || is_dual_stack);
    }
    // A wildcard claim takes nothing from a loopback socket, which gets no traffic from the wire.
    bound == claimed || (claimed.is_unspecified() && same_family && !bound.is_loopback())
}

/// Whether the client has `CAP_NET_BIND_SERVICE` in its ambient set, in our user namespace.
///
/// The effective set would prove nothing: a client could connect, and then execute a file that has
/// the capability. That trick fails with the ambient set, which such an `execve` clears. The
/// namespace matters because anyone gets all capabilities in a new one.
fn has_bind_capability(request: &BindRequests) -> bool {
    let check = |process: i32| {
        let read = |file| fs::read_to_string(format!("/proc/{process}/{file}")).ok();
        let status = read("status")?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
        let mut uids = field("Uid:")?.split_whitespace();
        let is_same_user = uids.all(|uid| uid.parse() == Ok(request.user));
        let ambient = u64::from_str_radix(field("CapAmb:")?.trim(), 16).ok()?;
        // Read after the capabilities: a process can leave our namespace, but never come back.
        let is_our_namespace = read("uid_map")? == fs::read_to_string("/proc/self/uid_map").ok()?;
        Some(ambient & CAP_NET_BIND_SERVICE != 0 && is_same_user && is_our_namespace)
    };
    request.process.and_then(check).unwrap_or(false)
}
