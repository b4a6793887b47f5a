//! Bind authorisation: a client gets a port only if the kernel would let it `bind` that port.

use std::fs;
use std::net::IpAddr;

use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetResponse, StateFlags};
use usnet_control::{Code, Protocol, Refusal};
use usnet_sys::Context;

use crate::host::socket_table;
use crate::ipc::BindRequest;

/// `TCPF_BOUND_INACTIVE`: bound, but neither listening nor connected. Linux lists those from 6.8.
const BOUND_INACTIVE: StateFlags = StateFlags::from_bits_retain(1 << 13);
const CAP_NET_BIND_SERVICE: u64 = 1 << 10;

/// `is_local` says whether the host has the claim's address. `shadow` is the cookie of the socket
/// that the client has sent along, which counts only if the kernel lists it on the claimed port.
pub(crate) fn authorise(
    request: &BindRequest,
    is_local: bool,
    shadow: Option<u64>,
) -> Result<(), Refusal> {
    let BindRequest { claim, user, .. } = *request;
    // A TCP connection is no conflict: it has a flow, and a flow takes precedence over any claim.
    let (port, states) = match (claim.port, claim.protocol) {
        (Some(port), Protocol::TCP) => (port, StateFlags::LISTEN | BOUND_INACTIVE),
        (Some(port), Protocol::UDP) => (port, StateFlags::all()),
        // The switch grants all other claims to root only.
        _ => return Ok(()),
    };
    let (mut shadow_address, mut other_user) = (None, None);
    let (protocol, extensions) = (claim.protocol.0, ExtensionFlags::empty());
    socket_table::visit(protocol, states, port, extensions, |socket| {
        let id = &socket.header.socket_id;
        if id.source_port != port {
            return;
        }
        if shadow == Some(cookie(id.cookie)) {
            shadow_address = Some(id.source_address.to_canonical());
        } else if socket.header.uid != user && overlaps(&socket, claim.address, is_local) {
            other_user = Some(socket.header.uid);
        }
    })
    .context("reading the kernel's sockets")?;

    // A shadow socket may be bound to an address that the host has lost or is yet to get.
    let is_bound_there = shadow_address == Some(claim.address);
    if !(is_local || request.may_own || claim.joins_group() || is_bound_there) {
        let why = "the host does not have that address; claiming it needs root or --allow-address";
        return Err(Refusal::new(Code::Denied, why));
    }
    if let Some(owner) = other_user.filter(|_| !claim.joins_group()) {
        let why = format_args!("a kernel socket of user {owner} has that port");
        return Err(Refusal::new(Code::InUse, why));
    }
    let sysctl = fs::read_to_string("/proc/sys/net/ipv4/ip_unprivileged_port_start");
    let first_unprivileged = sysctl.unwrap_or_default().trim().parse().unwrap_or(1024);
    let is_privileged = || user == 0 || shadow_address.is_some() || has_bind_capability(request);
    if port < first_unprivileged && !is_privileged() {
        let why = format_args!("ports under {first_unprivileged} need CAP_NET_BIND_SERVICE");
        return Err(Refusal::new(Code::Denied, why));
    }
    Ok(())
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
fn has_bind_capability(request: &BindRequest) -> bool {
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
