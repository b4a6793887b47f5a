//! The kernel's listeners that the switch keeps from the wire, by name.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};

use netlink_packet_core::Nla as _;
use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{ExtensionFlags, StateFlags};
use usnet_devices::control::{Claim, Client, Protocol};

use crate::sockets;

/// The most listeners that are named.
const MAX_NAMED: usize = 64;
/// The most cgroups that are looked through for their names.
const MAX_CGROUPS: usize = 65_536;
const SSH: (Protocol, u16) = (Protocol::TCP, 22);
/// DHCP's clients get their replies without a rule.
const DHCP_CLIENTS: [u16; 2] = [68, 546];

/// The claims on each switched interface, by its name.
pub type Claims = BTreeMap<String, Vec<Claim>>;

/// A port on which the kernel listens, and that has no claim.
pub struct Unreachable {
    /// The port.
    pub port: (Protocol, u16),
    /// Whether it has a filter, as has the socket of a service that is about to attach again.
    pub may_be_twin: bool,
    interfaces: Vec<String>,
    inode: u32,
    cgroup: Option<u64>,
}

/// Asks the daemon.
pub fn claims(control: &Path) -> io::Result<Claims> {
    let (mut daemon, mut all) = (Client::connect(control)?, Claims::new());
    for interface in daemon.interfaces()? {
        let claims = daemon.ports(&interface.name)?.into_iter();
        all.insert(interface.name, claims.map(|port| port.claim).collect());
    }
    Ok(all)
}

/// The addresses of the interfaces that are not switched. A socket on one is not meant for the wire.
fn elsewhere(switched: &Claims) -> io::Result<Vec<IpAddr>> {
    let is_switched = |name: &str| switched.contains_key(name) || name.starts_with("usnet");
    let others = nix::ifaddrs::getifaddrs()?.filter(|entry| !is_switched(&entry.interface_name));
    let addresses = others.filter_map(|entry| {
        let address = entry.address?;
        let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
        v4.or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    });
    Ok(addresses.collect())
}

/// A UDP socket on one of these is most likely a client's.
fn ephemeral_ports() -> Option<std::ops::RangeInclusive<u16>> {
    let range = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    let mut ends = range.split_whitespace().map(str::parse);
    Some(ends.next()?.ok()?..=ends.next()?.ok()?)
}

/// The listeners that one of the interfaces has no claim for.
pub fn unreachable(claims: &Claims) -> io::Result<Vec<Unreachable>> {
    let (elsewhere, ephemeral) = (elsewhere(claims)?, ephemeral_ports());
    let mut found = BTreeMap::new();
    for (protocol, states) in [
        (Protocol::TCP, StateFlags::LISTEN),
        (Protocol::UDP, StateFlags::CLOSE),
    ] {
        sockets::visit(protocol.0, states, 0, ExtensionFlags::SKMEMINFO, |socket| {
            let id = &socket.header.socket_id;
            let (address, port) = (id.source_address.to_canonical(), id.source_port);
            let is_clients = DHCP_CLIENTS.contains(&port)
                || ephemeral.as_ref().is_some_and(|all| all.contains(&port));
            if address.is_loopback()
                || elsewhere.contains(&address)
                || (protocol == Protocol::UDP && is_clients)
            {
                return;
            }
            let covers = |claim: &Claim| {
                [protocol, Protocol::ANY].contains(&claim.protocol)
                    && claim.port.is_none_or(|its| its == port)
            };
            let shut = claims.iter().filter(|(_, all)| !all.iter().any(covers));
            let has_filter = |nla: &Nla| matches!(nla, Nla::MemInfo(memory) if memory.options > 0);
            let listener = Unreachable {
                port: (protocol, port),
                may_be_twin: socket.nlas.iter().any(has_filter),
                interfaces: shut.map(|(name, _)| name.clone()).collect(),
                inode: socket.header.inode,
                cgroup: socket.nlas.iter().find_map(cgroup_id),
            };
            if !listener.interfaces.is_empty() {
                found.entry(listener.port).or_insert(listener);
            }
        })?;
    }
    Ok(found.into_values().collect())
}

fn cgroup_id(attribute: &Nla) -> Option<u64> {
    const INET_DIAG_CGROUP_ID: u16 = 21;
    let mut id = [0; 8];
    (attribute.kind() == INET_DIAG_CGROUP_ID && attribute.value_len() == id.len()).then(|| {
        attribute.emit_value(&mut id);
        u64::from_ne_bytes(id)
    })
}

/// The names of the cgroups by their ids. Under systemd those are its units, and anyone may look.
fn cgroups() -> BTreeMap<u64, String> {
    let mounts = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(PathBuf::from);
    let mut left = Vec::from(mounts);
    left.retain(|mount| mount.join("cgroup.controllers").exists());
    let mut names = BTreeMap::new();
    while let Some(directory) = left.pop().filter(|_| names.len() < MAX_CGROUPS) {
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir())) {
            names.insert(entry.ino(), entry.file_name().to_string_lossy().into());
            left.push(entry.path());
        }
    }
    names
}

/// The name and id of a process that has each of these sockets, as far as we may look.
fn owners(listeners: &[Unreachable]) -> BTreeMap<u32, (String, u32)> {
    let mut wanted = BTreeMap::from_iter(
        (listeners.iter()).map(|each| (format!("socket:[{}]", each.inode), each.inode)),
    );
    let mut owners = BTreeMap::new();
    let entries = |path: &str| fs::read_dir(path).into_iter().flatten().flatten();
    let processes = entries("/proc").filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    for process in processes {
        if wanted.is_empty() {
            break;
        }
        let links = entries(&format!("/proc/{process}/fd"));
        let links = links.filter_map(|entry| fs::read_link(entry.path()).ok());
        for inode in links.filter_map(|link| wanted.remove(link.to_str()?)) {
            let name = process_name(process).unwrap_or_default();
            owners.insert(inode, (name, process));
        }
    }
    owners
}

/// What the process calls itself, which may be any text.
pub fn process_name(process: u32) -> Option<String> {
    let name = fs::read(format!("/proc/{process}/comm")).ok()?;
    Some(String::from_utf8_lossy(name.strip_suffix(b"\n")?).into())
}

/// A warning for each, with SSH first.
pub fn describe(listeners: &[Unreachable]) -> Vec<String> {
    let (owners, cgroups) = (owners(listeners), LazyCell::new(cgroups));
    let warnings = listeners.iter().map(|listener| {
        let ((protocol, port), owner) = (listener.port, owners.get(&listener.inode));
        let process = owner.map(|(name, process)| format!("{name} (process {process})"));
        let who = process.or_else(|| cgroups.get(&listener.cgroup?).cloned());
        let who = who.unwrap_or_else(|| "a kernel socket".into());
        let is_ssh = listener.port == SSH || ["sshd", "ssh."].iter().any(|it| who.starts_with(it));
        let warning = format!(
            "{}{who} listens on {protocol}:{port}, which cannot be reached through {}; \
             to open it, add {protocol}:{port} to --allow-kernel",
            if is_ssh { "NEW SSH LOGINS FAIL: " } else { "" },
            listener.interfaces.join(", "),
        );
        (!is_ssh, warning)
    });
    let mut warnings = Vec::from_iter(warnings);
    warnings.sort_by_key(|&(is_later, _)| is_later);
    let rest = warnings.split_off(warnings.len().min(MAX_NAMED)).len();
    let rest = (rest > 0).then(|| format!("{rest} more of the kernel's ports cannot be reached"));
    (warnings.into_iter().map(|(_, text)| text).chain(rest)).collect()
}
