//! Turns what the stack says about a socket into the control protocol's row for it.

use std::net::SocketAddr;

use usnet_control::{Protocol, SocketState, SocketStatus, TcpFigures};
use usnet_packet::Tuple;
use usnet_stack::BoundSocket;
use usnet_stack::tcp::{TcpInfo, TcpState};

fn bound(socket: BoundSocket, protocol: Protocol, state: SocketState) -> SocketStatus {
    SocketStatus {
        protocol,
        state,
        local: socket.local,
        remote: socket.peer,
        recv_queue: socket.queued as u64,
        send_queue: 0,
        limit: Some(socket.limit as u64),
        drops: (protocol == Protocol::UDP).then_some(socket.drops),
        tcp: None,
    }
}

pub(super) fn listener(socket: BoundSocket) -> SocketStatus {
    bound(socket, Protocol::TCP, SocketState::Listen)
}

pub(super) fn udp(socket: BoundSocket) -> SocketStatus {
    let state = socket
        .peer
        .map_or(SocketState::Unconnected, |_| SocketState::Established);
    bound(socket, Protocol::UDP, state)
}

/// A row without figures.
pub(super) fn tuple(tuple: &Tuple, state: SocketState) -> SocketStatus {
    SocketStatus {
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

/// `None` if the connection has closed since the table was read.
pub(super) fn connection(of: &Tuple, info: &TcpInfo) -> Option<SocketStatus> {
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
    Some(SocketStatus {
        recv_queue: info.recv_queue,
        send_queue: info.send_queue,
        tcp: Some(figures),
        ..tuple(of, state)
    })
}
