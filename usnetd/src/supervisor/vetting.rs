//! Whether the kernel would let a client have a port, going by its credentials and the socket table.

use std::fs;
use std::net::IpAddr;

use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetResponse, StateFlags};
use usnet_control::{Code, Protocol, Refusal};
use usnet_sys::Context;

use crate::host::socket_table;
use crate::ipc::BindRequest;

/// A TCP socket that is bound and neither listens nor is connected. Linux lists those from 6.8.
const ONLY_BOUND: StateFlags = StateFlags::from_bits_retain(1 << 13);
const CAP_NET_BIND_SERVICE: u64 = 1 << 10;

/// `is_hosts` says whether the host has the claim's address, and `twin` is the cookie of a socket
/// that the client has shown. That socket counts only if the table has it on the port.
pub(super) fn resolve(
    application: &BindRequest,
    is_hosts: bool,
    twin: Option<u64>,
) -> Result<(), Refusal> {
    let BindRequest { claim, user, .. } = *application;
    // Connections are left out: each has a flow, and that wins over any claim.
    let (port, states) = match (claim.port, claim.protocol) {
        (Some(port), Protocol::TCP) => (port, StateFlags::LISTEN | ONLY_BOUND),
        (Some(port), Protocol::UDP) => (port, StateFlags::all()),
        // The switch leaves the rest to root.
        _ => return Ok(()),
    };
    let (mut twin_address, mut rival) = (None, None);
    socket_table::visit(
        claim.protocol.0,
        states,
        port,
        ExtensionFlags::empty(),
        |socket| {
            let id = &socket.header.socket_id;
            if id.source_port != port {
            } else if twin == Some(cookie(id.cookie)) {
                twin_address = Some(id.source_address.to_canonical());
            } else if socket.header.uid != user && overlaps(&socket, claim.address, is_hosts) {
                rival = Some(socket.header.uid);
            }
        },
    )
    .context("reading the kernel's sockets")?;

    // With a socket there, the client waits for an address that the host has lost or will get.
    if !(is_hosts
        || application.may_own
        || claim.joins_group()
        || twin_address == Some(claim.address))
    {
        let why = "the host does not have that address; one's own needs root or --allow-address";
        return Err(Refusal::new(Code::Denied, why));
    }
    if let Some(owner) = rival.filter(|_| !claim.joins_group()) {
        let why = format_args!("a kernel socket of user {owner} has that port");
        return Err(Refusal::new(Code::InUse, why));
    }
    let first_open = first_unprivileged_port();
    let may_bind = || user == 0 || twin_address.is_some() || is_capable(application);
    if port < first_open && !may_bind() {
        let why = format_args!("ports under {first_open} need CAP_NET_BIND_SERVICE");
        return Err(Refusal::new(Code::Denied, why));
    }
    Ok(())
}

/// The kernel gives the lower word first, whatever the machine's byte order.
fn cookie([a, b, c, d, high @ ..]: [u8; 8]) -> u64 {
    u64::from(u32::from_ne_bytes(high)) << 32 | u64::from(u32::from_ne_bytes([a, b, c, d]))
}

fn overlaps(socket: &InetResponse, claimed: IpAddr, is_hosts: bool) -> bool {
    let bound = socket.header.socket_id.source_address.to_canonical();
    let both_versions = bound.is_ipv6() && !socket.nlas.contains(&Nla::SkV6Only(true));
    let same_version = bound.is_ipv4() == claimed.is_ipv4();
    match bound.is_unspecified() {
        true => is_hosts && (same_version || both_versions),
        // Nothing from the wire is for a loopback address, so no claim takes anything from there.
        false => {
            bound == claimed || (claimed.is_unspecified() && same_version && !bound.is_loopback())
        }
    }
}

fn first_unprivileged_port() -> u16 {
    let setting = fs::read_to_string("/proc/sys/net/ipv4/ip_unprivileged_port_start");
    setting
        .ok()
        .and_then(|text| text.trim().parse().ok())
        .unwrap_or(1024)
}

/// Whether the process was handed the capability, in our user namespace. Anyone can make a namespace
/// and have them all there, or connect and then run a program that has it from its file; but that
/// clears the ambient set.
fn is_capable(application: &BindRequest) -> bool {
    let check = |process: i32| {
        let read = |file| fs::read_to_string(format!("/proc/{process}/{file}")).ok();
        let status = read("status")?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
        let mut users = field("Uid:")?.split_whitespace();
        let capabilities = u64::from_str_radix(field("CapAmb:")?.trim(), 16).ok()?;
        // Read second: a process can leave our namespace, but never come back.
        let ours = read("uid_map")? == fs::read_to_string("/proc/self/uid_map").ok()?;
        Some(
            capabilities & CAP_NET_BIND_SERVICE != 0
                && users.all(|user| user.parse() == Ok(application.user))
                && ours,
        )
    };
    application.process.and_then(check).unwrap_or(false)
}
