//! Turns what the stack says about a bound socket into the control protocol's row for it.

use usnet_control::{Protocol, SocketState, SocketStatus};
use usnet_stack::BoundSocket;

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
