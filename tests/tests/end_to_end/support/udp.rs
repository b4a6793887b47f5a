//! UDP exchanges, through sockets and as raw frames.

use std::net::UdpSocket;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::thread;

use usnet_tests::rig::{CLIENT, Host, SERVER, TIMEOUT, Testbed, wait_until};

use super::tcp::at;

/// A client's socket that has sent `hello` to a port of the server.
pub(crate) fn send_hello(bed: &Testbed, port: u16) -> UdpSocket {
    let peer = bed
        .client
        .inside(|| UdpSocket::bind(at(CLIENT[0], 0)))
        .unwrap();
    peer.set_read_timeout(Some(TIMEOUT)).unwrap();
    peer.send_to(b"hello", at(SERVER[0], port)).unwrap();
    peer
}

/// Waits for ARP. Until it has resolved the server, the client's kernel queues only a few
/// datagrams.
pub(crate) fn wait_for_neighbour(bed: &Testbed) {
    wait_until("the neighbour", || {
        bed.client.run("ip -4 neighbour").contains("REACHABLE")
    });
}

pub(crate) fn expect_hello(peer: &UdpSocket) {
    let mut answer = [0; 16];
    let len = peer.recv(&mut answer).unwrap();
    assert_eq!(&answer[..len], b"hello");
}

/// The next frame of the given ethertype on a Unix-socket channel.
pub(crate) fn next_frame(channel: &UnixDatagram, ethertype: [u8; 2]) -> Vec<u8> {
    channel.set_read_timeout(Some(TIMEOUT)).unwrap();
    loop {
        let mut frame = vec![0; 2000];
        let len = channel.recv(&mut frame).unwrap();
        frame.truncate(len);
        if frame[12..14] == ethertype {
            return frame;
        }
    }
}

/// Echoes one UDP datagram by swapping its addresses and ports. The client's kernel checks the
/// checksum.
pub(crate) fn echo_frame(channel: &UnixDatagram) {
    let mut frame = next_frame(channel, [8, 0]);
    for (start, size) in [(0, 6), (26, 4), (34, 2)] {
        frame[start..][..2 * size].rotate_left(size);
    }
    channel.send(&frame).unwrap();
}

/// A UDP echo server on a kernel socket. It runs until it is dropped.
pub(crate) struct UdpEchoServer(Arc<UdpSocket>, Option<thread::JoinHandle<()>>);

impl UdpEchoServer {
    pub(crate) fn on(host: &Host, port: u16) -> Self {
        let socket = Arc::new(
            host.inside(|| UdpSocket::bind(format!("[::]:{port}")))
                .unwrap(),
        );
        let (own, mut bytes) = (Arc::clone(&socket), [0; 9000]);
        let echo = move || {
            // After `shutdown`, `recvfrom` returns no address, on which std's `recv_from` can panic.
            while let Ok(1..) = own.peek(&mut bytes)
                && let Ok((len, peer)) = own.recv_from(&mut bytes)
            {
                let _ = own.send_to(&bytes[..len], peer);
            }
        };
        Self(socket, Some(thread::spawn(echo)))
    }
}

impl Drop for UdpEchoServer {
    fn drop(&mut self) {
        let socket = socket2::SockRef::from(&*self.0);
        socket.set_nonblocking(true).unwrap();
        // This fails with `ENOTCONN`, but still wakes the thread.
        let _ = socket.shutdown(std::net::Shutdown::Read);
        self.1.take().unwrap().join().unwrap();
    }
}
