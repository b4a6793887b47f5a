//! What the supervisor and the forwarder say to each other.

use std::ffi::CStr;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;

use crate::probe_socket::ProbeSocket;
use serde::{Deserialize, Serialize};
use usnet_control::{Claim, Filter, Refusal};
use usnet_devices::backend::{Growth, Handover};
use usnet_devices::netmap::Registration;
use usnet_packet::host::Addresses;
use usnet_packet::host::Interface;
use usnet_packet::{Cidr, Mac, Tuple, Vlan};
use usnet_sys::Seqpacket;

use crate::config::OnCrash;
use crate::permits::Permit;
use crate::privileges::Account;
use crate::switch::{KernelConnection, Settings};

/// The most NICs, and VLANs on all of them: the status of all must fit in one message.
pub(crate) const MAX_NICS: usize = 16;
pub(crate) const MAX_VLANS: usize = 32;
/// The most workers: a channel has at most as many rings.
pub(crate) const MAX_WORKERS: usize = usnet_devices::ring::MAX_PAIRS;
/// The most addresses, connections and permits that fit in one message.
pub(crate) const MAX_ADDRESSES: usize = 1024;
pub(crate) const MAX_CONNECTIONS: usize = 256;
pub(crate) const MAX_PERMITS: usize = 64;

/// The first step of a process that the supervisor has started. Returns its socket to the supervisor.
pub(crate) fn supervisor_of_helper(name: &CStr) -> io::Result<Seqpacket> {
    // Signals are the supervisor's to act on. A terminal sends them to all of us.
    crate::supervisor::signals().thread_block()?;
    // Otherwise `ps` shows the name of the link that we were started by.
    nix::sys::prctl::set_name(name)?;
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// The supervisor's first message.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Start {
    /// Whom to become before anything else.
    pub(crate) account: Account,
    pub(crate) policy: Policy,
}

/// What holds on all interfaces.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Policy {
    pub(crate) settings: Settings,
    /// The users whose endpoints may have netmap pipes.
    pub(crate) pipe_users: Vec<u32>,
    /// Further Ethernet addresses of the host's.
    pub(crate) macs: Vec<Mac>,
    /// The addresses that users may have as their own.
    pub(crate) leave: Vec<(u32, Cidr)>,
    /// The processors that the workers are pinned to in turn, if any.
    pub(crate) processors: Vec<usize>,
    /// Whether the workers never sleep.
    pub(crate) busy_poll: bool,
    /// The names of the NICs, by their numbers.
    pub(crate) nics: Vec<String>,
    /// How many forwarders have failed before this one.
    pub(crate) crashes: u64,
}

/// From the supervisor. A NIC's number is its place in the configuration. All but the last five kinds
/// are answered by [`Report::Done`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Command {
    /// Show that both threads are at work.
    Ping,
    /// These settings hold from now on.
    Adjust {
        silent: bool,
        on_crash: OnCrash,
        log: String,
    },
    /// A part of the operator's permits. With the last, they replace those in force, or none does.
    Permits { list: Vec<Permit>, is_last: bool },
    /// End the capture for `--pcap`, and begin this one on the socket that comes along.
    Capture(Option<Filter>),
    /// Open a NIC's queues, whose descriptors come along.
    Open {
        nic: usize,
        handover: Handover,
        /// Whether its last daemon was killed.
        inherited: bool,
    },
    /// Open further queues of a NIC.
    Grow { nic: usize, growth: Growth },
    /// Close a NIC's queues. Its endpoints and claims wait for it to come back.
    Close { nic: usize },
    /// An open NIC, and the VLANs on it, are now like this.
    Describe {
        nic: usize,
        interface: Interface,
        vlans: Vec<(Vlan, Interface)>,
    },
    /// Add an endpoint on the pipe, or else the listening socket, that comes along.
    Static {
        nic: usize,
        name: String,
        pipe: Option<Registration>,
    },
    /// This worker is to ask the host's firewall, with tokens that begin with `key`. The raw sockets come
    /// along, and then its socket to the supervisor's firewall thread.
    Firewall {
        worker: usize,
        key: u32,
        witnesses: Vec<ProbeSocket>,
    },
    /// Conntrack has these connections of services: each as its service knows it, and as on the wire.
    Inherited(Vec<(Tuple, Tuple)>),
    /// The host's addresses are now these.
    Addresses(Addresses),
    /// The kernel has these connections. With `adopt`, they may be older than the switch.
    Connections {
        list: Vec<KernelConnection>,
        adopt: bool,
    },
    /// Traffic is diverted. The control socket comes along, and then the relay's if there is one.
    Serve,
    /// The outcome of the last [`PrivilegedRequest`].
    Granted(Result<Vec<Registration>, Refusal>),
}

/// From the forwarder, which the supervisor does not trust.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    /// The outcome of the start, or of an order.
    Done(Result<(), String>),
    Request(PrivilegedRequest),
}

/// What the forwarder lacks the privileges for.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum PrivilegedRequest {
    /// Say whether the kernel would let a client have a port. The client's socket on it may come
    /// along, to be kept from the wire.
    AuthoriseBind(BindRequest),
    /// Have the host in just these multicast groups, for the endpoints on the interface with this index.
    Join { interface: u32, groups: Vec<IpAddr> },
    /// Enlarge the buffers of the sockets that come along.
    Enlarge,
    /// Open a new pipe: the switch's end, then the endpoint's.
    Pipe { nic: usize, poll_sends: bool },
}

/// A claim, and who makes it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct BindRequest {
    pub(crate) claim: Claim,
    pub(crate) user: u32,
    pub(crate) process: Option<i32>,
    /// Whether the user may have the address even if the host does not.
    pub(crate) may_own: bool,
}

/// From the supervisor's relay of the prototype's socket. Only a `Datagram` is answered.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Relayed {
    Datagram {
        sender: String,
        process: i32,
        user: u32,
        text: String,
    },
    /// One came that was too long, had descriptors, or had no sender to answer.
    Unreadable,
    /// One was dropped, or its reply was, because its sender does not read.
    Unanswered,
}

/// What to send back to the sender of the last datagram, with the descriptors that come along.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Response {
    Nothing,
    Text(String),
    Bytes(Vec<u8>),
}
