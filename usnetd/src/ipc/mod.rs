//! The messages between the supervisor and the forwarder: commands and privileged requests.
//!
//! The firewall thread and the prototype's socket each have a `SOCK_SEQPACKET` socket pair of their
//! own. Both processes run the same executable, so the formats need no version.

pub(crate) mod firewall;

use std::net::IpAddr;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use usnet_control::{Claim, Filter, Refusal};
use usnet_devices::backend::netmap::Registration;
use usnet_devices::backend::{Handover, XdpQueues};
use usnet_packet::host::{Addresses, Interface, StackedDevice};
use usnet_packet::{Cidr, Mac, Rss, Tuple, Vlan};

use crate::config::OnCrash;
use crate::host::privileges::Account;
use crate::host::probe_socket::ProbeSocket;
use crate::permits::Permit;
use crate::relay::messages::Identity;
use crate::switch::{KernelConnection, SwitchSettings};

/// The most VLANs on all NICs together. The status of all interfaces must fit in one message.
pub(crate) const MAX_VLANS: usize = 32;
/// The most macvlans and ipvlans on all NICs together. A socket filter takes at most 255 interfaces.
pub(crate) const MAX_STACKED: usize = 128;
/// The most addresses, ranges of addresses, connections and permits that fit in one message.
pub(crate) const MAX_ADDRESSES: usize = 1024;
pub(crate) const MAX_RANGES: usize = 64;
pub(crate) const MAX_CONNECTIONS: usize = 256;
pub(crate) const MAX_PERMITS: usize = 64;

/// The supervisor's first message. The forwarder answers with [`Report::Done`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Start {
    /// The user that the forwarder becomes before it does anything else.
    pub(crate) account: Account,
    pub(crate) config: ForwarderConfig,
}

/// The settings that are fixed for the life of a forwarder.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ForwarderConfig {
    pub settings: SwitchSettings,
    /// How flows are spread over workers and queues.
    pub(crate) rss: Rss,
    /// The users whose endpoints may have netmap pipes.
    pub(crate) pipe_users: Vec<u32>,
    /// Additional MAC addresses of the host.
    pub(crate) macs: Vec<Mac>,
    /// `--allow-address`: which user may claim which addresses that the host does not have.
    pub(crate) allowed_addresses: Vec<(u32, Cidr)>,
    /// The CPUs that the workers are pinned to, round-robin. Empty for no pinning.
    pub(crate) processors: Vec<usize>,
    pub(crate) busy_poll: bool,
    /// The names of the NICs. A command's `nic` is an index into this list.
    pub(crate) nics: Vec<String>,
    /// How many forwarders have failed before this one.
    pub(crate) crashes: u64,
}

/// From the supervisor. The forwarder answers with `Report::Done`, except where noted.
#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    /// Answer once the control thread and every worker have shown that they are not stuck.
    Ping,
    /// Apply the settings that can change without a new forwarder.
    Reconfigure {
        silent: bool,
        on_crash: OnCrash,
        relays_outgoing: bool,
        log: String,
    },
    /// One page of the operator's permits. After the last page, the whole list replaces the one in
    /// force, or is rejected as a whole.
    Permits { list: Vec<Permit>, is_last: bool },
    /// End the capture for `--pcap`. With a filter, start a new one on the attached socket.
    Capture(Option<Filter>),
    /// Record the connections' owners in the first attached file, after restoring those of the second,
    /// if there is one.
    OwnerFiles,
    /// Open a NIC's queues from the attached fds.
    OpenNic {
        nic: usize,
        handover: Handover,
        /// Whether an earlier daemon left the NIC without handing it back to the kernel.
        inherited: bool,
    },
    /// Open the queues that a NIC has gained, from the attached fds.
    AddQueues { nic: usize, growth: XdpQueues },
    /// Close a NIC's queues. Its endpoints and claims stay, for when it is opened again.
    CloseNic { nic: usize },
    /// The current properties of an open NIC and of the devices on it.
    UpdateInterfaces {
        nic: usize,
        interface: Interface,
        vlans: Vec<(Vlan, Interface)>,
        stacked: Vec<StackedDevice>,
    },
    /// Add a static endpoint. The attached fd is its netmap pipe, or else its listening socket.
    AddStaticEndpoint {
        nic: usize,
        name: String,
        pipe: Option<Registration>,
    },
    /// Give a relay its endpoints, through the attached connection to it.
    AddRelay {
        identity: Identity,
        /// Whether it gets the new connections from now on.
        is_current: bool,
    },
    /// Let a worker query the host's firewall, with probe tokens that begin with `key`. Attached
    /// are one fd for each probe socket, and then the socket for the messages in `firewall`.
    ConnectFirewall {
        worker: usize,
        key: u32,
        probe_sockets: Vec<ProbeSocket>,
    },
    /// Services' connections that conntrack still has from an earlier forwarder: the tuple that the
    /// service sees, and the tuple on the wire. Not answered.
    ServiceConnections(Vec<(Tuple, Tuple)>),
    /// The host's current addresses. Not answered.
    Addresses(Addresses),
    /// The host's `ip_local_port_range`. Not answered.
    EphemeralPorts(RangeInclusive<u16>),
    /// One page of the kernel's connections, so that their flows do not time out. With `adopt`, the
    /// switch also creates flows for those that it has not seen. Not answered.
    KernelConnections {
        list: Vec<KernelConnection>,
        adopt: bool,
    },
    /// Start serving clients. Attached are the listening control socket and, if the prototype's
    /// socket is configured, the socket for [`LegacyEvent`]s. Not answered.
    Serve,
    /// The result of the last `PrivilegedRequest`. Not answered.
    PrivilegedReply(Result<PrivilegedReply, Refusal>),
}

/// The result of a privileged request.
#[derive(Debug, Serialize, Deserialize)]
pub enum PrivilegedReply {
    Done,
    /// For each bind, whether its socket is on the port, or why the client may not have the port.
    Binds(Vec<Result<bool, Refusal>>),
    HasListener(bool),
    /// The ends of a netmap pipe, whose fds are attached.
    Pipe(Vec<Registration>),
}

/// From the forwarder, which the supervisor does not trust.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    /// The result of [`Start`] or of a [`Command`].
    Done(Result<(), String>),
    Request(PrivilegedRequest),
}

/// Work that the forwarder lacks the privileges for.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum PrivilegedRequest {
    /// Check that the kernel would let a client bind these ports. The client's shadow sockets are
    /// attached, and get a filter that drops all traffic from the switched interfaces.
    AuthoriseBinds(BindRequests),
    /// Say whether a kernel socket listens on this claim's TCP port and address.
    FindListener(Claim),
    /// Set the multicast groups that the host joins for endpoints on the interface with this
    /// ifindex.
    JoinGroups { interface: u32, groups: Vec<IpAddr> },
    /// Raise the buffers of the attached sockets above the limit for unprivileged processes.
    EnlargeBuffers,
    /// Open a new netmap pipe. The reply has the switch's end, then the endpoint's.
    OpenPipe { nic: usize, poll_sends: bool },
}

/// Claims, with the credentials of the client that makes them.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct BindRequests {
    pub(crate) user: u32,
    pub(crate) process: Option<i32>,
    pub(crate) binds: Vec<BindRequest>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct BindRequest {
    pub(crate) claim: Claim,
    /// The index of its shadow socket among the attached fds.
    pub(crate) socket: Option<usize>,
    /// Whether the user may claim the address even if the host does not have it.
    pub(crate) may_own: bool,
    pub(crate) needs_filter: bool,
}

/// From the supervisor, which holds the 2019 prototype's socket. Only `Datagram` gets a
/// [`LegacyResponse`]; the others only update counters.
#[derive(Debug, Serialize, Deserialize)]
pub enum LegacyEvent {
    Datagram {
        /// The address of the client's socket.
        sender: String,
        process: i32,
        user: u32,
        text: String,
    },
    /// A datagram was too long, carried fds, or came from an unbound socket.
    Unreadable,
    /// A datagram or its reply was dropped, because the client does not read its replies.
    Unanswered,
}

/// The reply for the sender of the last datagram. Any attached fds are passed on with it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum LegacyResponse {
    Nothing,
    Text(String),
    Bytes(Vec<u8>),
}
