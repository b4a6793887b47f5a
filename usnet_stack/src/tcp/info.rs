//! A connection's state and figures, as `TCP_INFO` and `ss -i` report them.

use std::time::Duration;

/// A connection's state (RFC 9293 §3.3.2).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are the RFC's names")]
pub enum TcpState {
    SynSent,
    SynReceived,
    Established,
    FinWait1,
    FinWait2,
    CloseWait,
    Closing,
    LastAck,
    TimeWait,
    #[default]
    Closed,
}

/// A snapshot of a TCP connection. Before the handshake has finished, and after the connection has
/// closed, the figures may be zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TcpInfo {
    /// The state.
    pub state: TcpState,
    /// The bytes that have arrived, and that the program has not read.
    pub recv_queue: u64,
    /// The bytes that the program has written, and that the peer has not acknowledged.
    pub send_queue: u64,
    /// The smoothed round-trip time, once it has been measured.
    pub rtt: Option<Duration>,
    /// The mean deviation of the round-trip time.
    pub rtt_variance: Duration,
    /// The retransmission timeout, with its backoff.
    pub rto: Duration,
    /// The most payload in one segment that is sent.
    pub mss: u32,
    /// The congestion window, in segments.
    pub congestion_window: u32,
    /// The bytes that the peer's receive window allows to be in flight.
    pub peer_window: u32,
    /// The segments that have been sent again.
    pub retransmissions: u64,
    /// The bytes that the peer has acknowledged. The kernel also counts a SYN or FIN as one.
    pub bytes_acked: u64,
    /// The bytes that have arrived in order. The kernel also counts a FIN as one.
    pub bytes_received: u64,
    /// The time since `connect`, or since the handshake of an accepted connection. The kernel does
    /// not record it for its sockets.
    pub age: Option<Duration>,
}
