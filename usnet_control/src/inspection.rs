//! What a service says about its sockets, on the socket that [`Request::Inspect`](crate::Request)
//! gives it, and the names of its counters. A [`Report`] has no free text.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use usnet_packet::{Cidr, Tuple, serde_as_text};
use usnet_stack::tcp::{TcpInfo, TcpState};

use crate::Protocol;

/// The most sockets in one [`Report::Sockets`]. That many always fit in a message.
pub const MAX_REPORTED: usize = 64;

/// The counters that a service may report, by `nstat`'s names, and what they count.
#[rustfmt::skip]
pub const COUNTERS: [(&str, &str); 19] = [
    ("TcpActiveOpens", "Connections that the service has begun."),
    ("TcpPassiveOpens", "Handshakes that peers have completed with a listener."),
    ("TcpAttemptFails", "Handshakes that have failed."),
    ("TcpEstabResets", "Connections that were reset or aborted in ESTABLISHED or CLOSE-WAIT."),
    ("TcpInSegs", "Segments received. Merged segments count as one."),
    ("TcpOutSegs", "Segments sent, without retransmissions."),
    ("TcpRetransSegs", "Segments sent again."),
    ("TcpOutRsts", "RSTs sent."),
    ("TcpExtListenOverflows", "Segments dropped because a listener's backlog was full."),
    ("TcpExtListenDrops", "Segments dropped by a listener, for its backlog or for lack of memory."),
    ("TcpExtSyncookiesSent", "SYN cookies sent."),
    ("TcpExtSyncookiesRecv", "Valid SYN cookies received."),
    ("TcpExtTCPTimeouts", "Retransmission timeouts."),
    ("TcpExtTCPSynRetrans", "SYNs and SYN-ACKs sent again after a timeout."),
    ("TcpExtTCPAbortOnTimeout", "Connections that have timed out."),
    ("UdpInDatagrams", "Datagrams queued for a socket."),
    ("UdpOutDatagrams", "Datagrams sent."),
    ("UdpNoPorts", "Datagrams for which there was no socket."),
    ("UdpRcvbufErrors", "Datagrams dropped because a socket's receive buffer was full."),
];

/// The one question on an inspection's socket. The service answers with [`Report`]s.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Query {
    /// Asks only for [`Report::End`], which shows that the service reads what usnetd sends it.
    Ping,
    /// Lists the matching sockets.
    List(SocketFilter),
    /// Aborts the matching TCP connections, and lists them as they were.
    Kill(SocketFilter),
}

/// A part of the answer to a [`Query`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Report {
    /// Some more sockets. There may be none, which shows that the service is still at work.
    Sockets(Vec<SocketStatus>),
    /// The answer is complete.
    End,
}

/// Which sockets are meant. A socket must match one entry of every list that is not empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
// To ignore an unknown condition would kill too much.
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs, reason = "the names are plain")]
pub struct SocketFilter {
    pub protocols: Vec<Protocol>,
    pub states: Vec<SocketState>,
    pub local: Vec<Cidr>,
    pub remote: Vec<Cidr>,
    /// The port at either end.
    pub ports: Vec<u16>,
    pub local_ports: Vec<u16>,
    pub remote_ports: Vec<u16>,
}

impl SocketFilter {
    /// Whether the filter selects `socket`.
    pub fn matches(&self, socket: &SocketStatus) -> bool {
        fn any<T>(list: &[T], matches: impl Fn(&T) -> bool) -> bool {
            list.is_empty() || list.iter().any(matches)
        }
        let (local, remote) = (socket.local, socket.remote);
        let is_remote_port = |&port: &u16| remote.is_some_and(|it| it.port() == port);
        any(&self.protocols, |&it| it == socket.protocol)
            && any(&self.states, |&it| it == socket.state)
            && any(&self.local, |range| range.contains(&local.ip()))
            && any(&self.remote, |range| {
                remote.is_some_and(|it| range.contains(&it.ip()))
            })
            && any(&self.ports, |port| {
                *port == local.port() || is_remote_port(port)
            })
            && any(&self.local_ports, |&port| port == local.port())
            && any(&self.remote_ports, is_remote_port)
    }
}

/// A TCP connection, a listener or a UDP socket.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names are plain")]
pub struct SocketStatus {
    pub protocol: Protocol,
    pub state: SocketState,
    pub local: SocketAddr,
    pub remote: Option<SocketAddr>,
    /// Unread bytes. For a listener, the connections that wait to be accepted.
    pub recv_queue: u64,
    /// Bytes that are written and not acknowledged.
    pub send_queue: u64,
    /// The `recv_queue` at which a listener or a UDP socket drops what arrives.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit: Option<u64>,
    /// The datagrams that a UDP socket has had no room for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drops: Option<u64>,
    /// Only a connection has these, and not in `syn-recv` or `time-wait`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tcp: Option<TcpFigures>,
}

impl SocketStatus {
    /// A TCP connection without figures.
    pub fn of_tuple(tuple: &Tuple, state: SocketState) -> Self {
        Self {
            protocol: Protocol::TCP,
            state,
            local: SocketAddr::new(tuple.local, tuple.local_port),
            remote: Some(SocketAddr::new(tuple.remote, tuple.remote_port)),
            recv_queue: 0,
            send_queue: 0,
            limit: None,
            drops: None,
            tcp: None,
        }
    }

    /// `None` if the connection has closed.
    pub fn of_connection(of: &Tuple, info: &TcpInfo) -> Option<Self> {
        let state = match info.state {
            TcpState::SynSent => SocketState::SynSent,
            TcpState::SynReceived => SocketState::SynRecv,
            TcpState::Established => SocketState::Established,
            TcpState::FinWait1 => SocketState::FinWait1,
            TcpState::FinWait2 => SocketState::FinWait2,
            TcpState::CloseWait => SocketState::CloseWait,
            TcpState::Closing => SocketState::Closing,
            TcpState::LastAck => SocketState::LastAck,
            TcpState::TimeWait | TcpState::Closed => return None,
        };
        let figures = TcpFigures {
            rtt_us: info.rtt.map(|rtt| rtt.as_micros() as u64),
            rttvar_us: info.rtt_variance.as_micros() as u64,
            rto_us: info.rto.as_micros() as u64,
            mss: info.mss,
            cwnd: info.congestion_window,
            snd_wnd: info.peer_window,
            retrans: info.retransmissions,
            bytes_acked: info.bytes_acked,
            bytes_received: info.bytes_received,
            age_ms: info.age.unwrap_or_default().as_millis() as u64,
        };
        Some(Self {
            recv_queue: info.recv_queue,
            send_queue: info.send_queue,
            tcp: Some(figures),
            ..Self::of_tuple(of, state)
        })
    }
}

/// The figures of a TCP connection. Each name ends in its unit, unless that is bytes or a count.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "they are the names in `ss -i`")]
pub struct TcpFigures {
    pub rtt_us: Option<u64>,
    pub rttvar_us: u64,
    pub rto_us: u64,
    pub mss: u32,
    /// In segments.
    pub cwnd: u32,
    pub snd_wnd: u32,
    /// The segments that have been sent again.
    pub retrans: u64,
    pub bytes_acked: u64,
    pub bytes_received: u64,
    pub age_ms: u64,
}

/// A socket's state. A UDP socket is `Established` if it is connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are the names in `ss`")]
pub enum SocketState {
    Listen,
    SynSent,
    SynRecv,
    Established,
    FinWait1,
    FinWait2,
    CloseWait,
    Closing,
    LastAck,
    TimeWait,
    Unconnected,
}

impl SocketState {
    /// In the order of the variants.
    const NAMES: [(Self, &str); 11] = [
        (Self::Listen, "listen"),
        (Self::SynSent, "syn-sent"),
        (Self::SynRecv, "syn-recv"),
        (Self::Established, "established"),
        (Self::FinWait1, "fin-wait-1"),
        (Self::FinWait2, "fin-wait-2"),
        (Self::CloseWait, "close-wait"),
        (Self::Closing, "closing"),
        (Self::LastAck, "last-ack"),
        (Self::TimeWait, "time-wait"),
        (Self::Unconnected, "unconnected"),
    ];
}

serde_as_text!(SocketState);

impl fmt::Display for SocketState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize].1)
    }
}

impl FromStr for SocketState {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = (Self::NAMES.iter()).find(|(_, name)| name.eq_ignore_ascii_case(text));
        let all = || Self::NAMES.map(|(_, name)| name).join(", ");
        found
            .map(|it| it.0)
            .ok_or_else(|| format!("the states are {}", all()))
    }
}
