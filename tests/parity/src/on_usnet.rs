//! The scenarios on `usnet_sockets`.

use std::time::Duration;

use usnet_sockets::{
    Events, PollEntry, PollSource, Stack, TcpKeepalive, TcpSocket, UnboundUdpSocket,
};
use usnet_sockets::{mio as mio_net, net, tokio as tokio_net};

#[path = "scenarios/mod.rs"]
pub(crate) mod scenarios;

/// Our types have socket2's options themselves.
fn options<T>(socket: &T) -> &T {
    socket
}

fn idle(time: Duration) {
    Stack::global().drive(time).unwrap();
}

/// Polls for `POLLIN`, `POLLOUT`, `POLLRDHUP`, `POLLHUP` and `POLLERR`, in that order.
fn poll_state<'a>(socket: impl Into<PollSource<'a>>) -> [bool; 5] {
    let asked = [Events::READABLE, Events::WRITABLE, Events::READ_CLOSED];
    let mut entries = [PollEntry::new(socket, asked[0] | asked[1] | asked[2])];
    usnet_sockets::poll(&mut entries, Some(Duration::ZERO)).unwrap();
    [asked[0], asked[1], asked[2], Events::HANGUP, Events::ERROR]
        .map(|event| entries[0].events().contains(event))
}
