//! Finds the kernel's listening sockets that the switch makes unreachable, and names their owners.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};

use netlink_packet_core::Nla as _;
use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{ExtensionFlags, StateFlags};
use nix::ifaddrs::InterfaceAddress;
use usnet_control::{Client, Port, Protocol};
use usnet_devices::host::ephemeral_ports;
use usnet_devices::takeover::NicReport;

use crate::host::socket_table;
use crate::permits::{self, Permit};
use crate::port_map::PortRange;

/// The most listeners that the warnings name.
const MAX_NAMED: usize = 64;
/// The most cgroups that are searched for a socket's owner.
const MAX_CGROUPS: usize = 65_536;
const SSH: (Protocol, u16) = (Protocol::TCP, 22);
/// The switch lets replies to DHCP and DHCPv6 clients in without a rule.
const DHCP_CLIENTS: [u16; 2] = [68, 546];

/// The claimed ports of each switched interface, by the interface's name.
pub type ClaimedPorts = BTreeMap<String, Vec<PortRange>>;

/// A port on which the kernel listens, but that has no claim on some switched interface.
pub struct Unreachable {
    /// The protocol and the port number.
    pub port: (Protocol, u16),
    /// Set if the socket might not be a kernel server, so that a warning might be needless.
    pub doubt: Option<Doubt>,
    /// The interfaces that have no claim for the port.
    interfaces: Vec<String>,
    inode: u32,
    cgroup: Option<u64>,
}

/// What a socket may be, other than a kernel server.
#[derive(Clone, Copy, PartialEq)]
pub enum Doubt {
    /// A service's shadow socket: its `optmem` is not zero, which suggests a socket filter.
    ShadowSocket,
    /// A client: it is on an ephemeral UDP port. But so are WireGuard and mosh servers.
    Client,
}

/// The claims of the running daemon with this control socket.
pub fn claims(control: &Path) -> io::Result<ClaimedPorts> {
    claims_where(control, |_| true)
}

fn claims_where(control: &Path, is_wanted: impl Fn(&Port) -> bool) -> io::Result<ClaimedPorts> {
    let (mut daemon, mut all) = (Client::connect(control)?, ClaimedPorts::new());
    for interface in daemon.interfaces()? {
        let claims = daemon
            .ports(&interface.name)?
            .into_iter()
            .filter(&is_wanted);
        all.insert(interface.name, claims.map(|port| (&port).into()).collect());
    }
    Ok(all)
}

/// One suggestion for each of the kernel's TCP listeners whose port is open to it without the relay.
pub fn suggest_relay(control: &Path) -> io::Result<Vec<String>> {
    let mut direct = claims_where(control, |port| port.endpoint.is_none() && !port.is_relayed)?;
    let not_direct = unreachable(&direct)?;
    direct.values_mut().for_each(Vec::clear);
    let mut listeners = unreachable(&direct)?;
    listeners.retain(|it| {
        it.port.0 == Protocol::TCP
            && it.doubt.is_none()
            && not_direct.iter().all(|other| other.port != it.port)
    });
    listeners.truncate(MAX_NAMED);
    let owners = owners(listeners.iter().map(|it| it.inode));
    let suggest = |Unreachable {
                       port: (_, port),
                       inode,
                       ..
                   }: &Unreachable| {
        format!(
            "{} listens on tcp:{port}, where the kernel parses peers' segments; to protect it, run \
             `usnetctl allow tcp:{port} --relay`",
            name_owner(owners.get(inode), || None)
        )
    };
    Ok(listeners.iter().map(suggest).collect())
}

/// The claims that `permits` would make on the named interfaces.
pub(crate) fn claims_of_permits(names: &[String], permits: &[Permit]) -> ClaimedPorts {
    let on = |name: &String| {
        let given = permits::granted_on(name, permits);
        (name.clone(), given.iter().map(|it| it.0).collect())
    };
    names.iter().map(on).collect()
}

/// The addresses of the interfaces that are not switched. A socket bound to one is not affected.
fn unswitched_addresses(switched: &ClaimedPorts) -> io::Result<Vec<IpAddr>> {
    let vlans = switched.keys().filter_map(|name| NicReport::of(name).ok());
    let vlans = Vec::from_iter(vlans.flat_map(|report| report.vlans));
    let is_switched = |label: &str| {
        // An address may have a label such as `eth0:1`.
        let name = label.split(':').next().unwrap_or(label).to_owned();
        switched.contains_key(&name) || vlans.contains(&name) || name.starts_with("usnet")
    };
    let others = nix::ifaddrs::getifaddrs()?.filter(|entry| !is_switched(&entry.interface_name));
    Ok(others.filter_map(ip_address).collect())
}

fn ip_address(entry: InterfaceAddress) -> Option<IpAddr> {
    let address = entry.address?;
    let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
    v4.or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
}

fn has_filter(attribute: &Nla) -> bool {
    matches!(attribute, Nla::MemInfo(memory) if memory.options > 0)
}

/// Names the owner of the kernel's listener that would get a packet for `to`, if there is one.
pub fn listener_at(protocol: Protocol, to: SocketAddr) -> Option<String> {
    let states = match protocol {
        Protocol::TCP => StateFlags::LISTEN,
        Protocol::UDP => StateFlags::CLOSE,
        _ => return None,
    };
    let mut own = nix::ifaddrs::getifaddrs().ok()?.filter_map(ip_address);
    own.find(|&address| address == to.ip())?;
    let (port, mut found) = (Some(to.port()), None);
    let listed = socket_table::visit(
        protocol.0,
        states,
        port,
        ExtensionFlags::SKMEMINFO,
        |socket| {
            let address = socket.header.socket_id.source_address.to_canonical();
            let is_dual_stack = address.is_ipv6() && !socket.nlas.contains(&Nla::SkV6Only(true));
            let is_wildcard =
                address.is_unspecified() && (is_dual_stack || address.is_ipv4() == to.is_ipv4());
            // A socket with a filter is most likely a service's shadow socket.
            if (is_wildcard || address == to.ip()) && !socket.nlas.iter().any(has_filter) {
                found = Some((socket.header.inode, socket.nlas.iter().find_map(cgroup_id)));
            }
        },
    );
    let (inode, cgroup) = listed.ok().and(found)?;
    Some(name_owner(owners([inode]).get(&inode), || {
        cgroups().remove(&cgroup?)
    }))
}

/// The process if it is known, or else the cgroup.
fn name_owner(owner: Option<&(String, u32)>, cgroup: impl FnOnce() -> Option<String>) -> String {
    let process = owner.map(|(name, process)| format!("{name} (process {process})"));
    process
        .or_else(cgroup)
        .unwrap_or_else(|| "a kernel socket".into())
}

/// Lists the kernel's listeners that some interface has no claim for, one for each port.
pub fn unreachable(claims: &ClaimedPorts) -> io::Result<Vec<Unreachable>> {
    let (unswitched, ephemeral) = (unswitched_addresses(claims)?, ephemeral_ports());
    let mut found = BTreeMap::new();
    let (tcp, udp) = (StateFlags::LISTEN, StateFlags::CLOSE);
    for (protocol, states) in [(Protocol::TCP, tcp), (Protocol::UDP, udp)] {
        socket_table::visit(
            protocol.0,
            states,
            None,
            ExtensionFlags::SKMEMINFO,
            |socket| {
                let id = &socket.header.socket_id;
                let (address, port) = (id.source_address.to_canonical(), id.source_port);
                let is_udp = protocol == Protocol::UDP;
                if address.is_loopback()
                    || unswitched.contains(&address)
                    || (is_udp && DHCP_CLIENTS.contains(&port))
                {
                    return;
                }
                let is_ephemeral = is_udp && ephemeral.contains(&port);
                let covers = |range: &PortRange| {
                    [protocol, Protocol::ANY].contains(&range.first.protocol)
                        && (range.first.port.is_none() || range.ports().contains(&port))
                };
                let unclaimed = claims.iter().filter(|(_, all)| !all.iter().any(covers));
                let shadow = (socket.nlas.iter().any(has_filter)).then_some(Doubt::ShadowSocket);
                let listener = Unreachable {
                    port: (protocol, port),
                    doubt: shadow.or(is_ephemeral.then_some(Doubt::Client)),
                    interfaces: unclaimed.map(|(name, _)| name.clone()).collect(),
                    inode: socket.header.inode,
                    cgroup: socket.nlas.iter().find_map(cgroup_id),
                };
                if !listener.interfaces.is_empty() {
                    found.entry(listener.port).or_insert(listener);
                }
            },
        )?;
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

/// The cgroups' names by id. Under systemd they are unit names, and any user can read them.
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

/// Maps each socket's inode to its process's name and pid. Only root sees all processes.
fn owners(inodes: impl IntoIterator<Item = u32>) -> BTreeMap<u32, (String, u32)> {
    let link_of = |inode| (format!("socket:[{inode}]"), inode);
    let mut wanted = BTreeMap::from_iter(inodes.into_iter().map(link_of));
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

/// The process's `comm`. The process chooses it, so it may contain any character.
pub fn process_name(process: u32) -> Option<String> {
    let name = fs::read(format!("/proc/{process}/comm")).ok()?;
    Some(String::from_utf8_lossy(name.strip_suffix(b"\n")?).into())
}

/// One warning for each listener, SSH first. Those with a [`Doubt`] share one warning at the end.
pub fn describe(listeners: &[Unreachable]) -> Vec<String> {
    let (owners, cgroups) = (
        owners(listeners.iter().map(|it| it.inode)),
        LazyCell::new(cgroups),
    );
    let (mut warnings, mut doubtful) = (Vec::new(), Vec::new());
    for listener in listeners {
        let ((protocol, port), owner) = (listener.port, owners.get(&listener.inode));
        let who = name_owner(owner, || cgroups.get(&listener.cgroup?).cloned());
        let safer = if protocol == Protocol::TCP {
            "--relay or "
        } else {
            ""
        };
        let warning = format!(
            "{who} listens on {protocol}:{port}, which cannot be reached through {}; \
             to open it, add {protocol}:{port} to {safer}--allow-kernel",
            listener.interfaces.join(", "),
        );
        if listener.port == SSH || ["sshd", "ssh."].iter().any(|it| who.starts_with(it)) {
            warnings.insert(0, format!("NEW SSH LOGINS FAIL: {warning}"));
        } else if listener.doubt.is_some() {
            doubtful.push(format!("{protocol}:{port} of {who}"));
        } else {
            warnings.push(warning);
        }
    }
    for list in [&mut warnings, &mut doubtful] {
        let rest = list.split_off(list.len().min(MAX_NAMED)).len();
        list.extend((rest > 0).then(|| format!("and {rest} more")));
    }
    if !doubtful.is_empty() {
        let harmless = "which is fine for a client or a service on usnet, but breaks a VPN server";
        let ports = doubtful.join(", ");
        warnings.push(format!(
            "these ports receive only replies, {harmless}: {ports}"
        ));
    }
    warnings
}
