//! The socket that the library gives quinn, datagram by datagram, with quinn's own as the oracle.

use std::future::poll_fn;
use std::io::{ErrorKind, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::Poll;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use quinn::udp::{BATCH_SIZE, EcnCodepoint, RecvMeta, Transmit};
use quinn::{AsyncUdpSocket, Runtime, TokioRuntime};
use usnet_tests::pattern::pattern;
use usnet_tests::rig::{CLIENT, Host, SECOND, SERVER, Setup, Testbed};

use super::quic::block_on;
use crate::support::{at, build_stack};

type Socket = Arc<dyn AsyncUdpSocket>;

/// The source, the destination, the ECN field and the payload.
type Received = (SocketAddr, Option<IpAddr>, Option<EcnCodepoint>, Vec<u8>);

fn kernels(host: &Host, address: SocketAddr) -> Socket {
    TokioRuntime.wrap_udp_socket(host.udp(address)).unwrap()
}

fn ours(bed: &Testbed, address: SocketAddr) -> Socket {
    let socket = bed
        .server
        .inside(|| build_stack(bed, "usnetd").bind_udp(address));
    usnet_sockets::quinn::wrap_udp_socket(socket.unwrap()).unwrap()
}

fn transmit(destination: SocketAddr, contents: &[u8]) -> Transmit<'_> {
    Transmit {
        destination,
        ecn: None,
        contents,
        segment_size: None,
        src_ip: None,
    }
}

async fn send(socket: &Socket, transmit: &Transmit<'_>) {
    let mut poller = Arc::clone(socket).create_io_poller();
    poll_fn(|cx| poller.as_mut().poll_writable(cx))
        .await
        .unwrap();
    socket.try_send(transmit).unwrap();
}

async fn receive(socket: &Socket, count: usize) -> Vec<Received> {
    let (mut space, mut all) = (vec![0; BATCH_SIZE << 16], Vec::new());
    let mut buffers = Vec::from_iter(space.chunks_mut(1 << 16).map(IoSliceMut::new));
    let mut metas = [RecvMeta::default(); BATCH_SIZE];
    while all.len() < count {
        let used = poll_fn(|cx| socket.poll_recv(cx, &mut buffers, &mut metas)).await;
        for (meta, buffer) in metas.iter().zip(&buffers).take(used.unwrap()) {
            let payloads = buffer[..meta.len].chunks(meta.stride);
            all.extend(payloads.map(|it| (meta.addr, meta.dst_ip, meta.ecn, it.to_vec())));
        }
    }
    all
}

/// Sends batches with each ECN codepoint to each of the server's addresses and back, and checks them.
async fn exchange(bed: &Testbed, server: &Socket) {
    let local = server.local_addr().unwrap();
    let as_server_sees = |address| match address {
        IpAddr::V4(it) if local.is_ipv6() => it.to_ipv6_mapped().into(),
        other => other,
    };
    let codepoints = [EcnCodepoint::Ect0, EcnCodepoint::Ect1, EcnCodepoint::Ce].map(Some);
    let contents = pattern(40_300);
    assert!(!server.may_fragment() && server.max_transmit_segments() > 40);
    for version in 0..=usize::from(local.is_ipv6()) {
        let peer = at(CLIENT[version], 9);
        let (client, seen_peer) = (kernels(&bed.client, peer), at(as_server_sees(peer.ip()), 9));
        for address in [SERVER[version], SECOND[version]] {
            let (to, seen) = (at(address, local.port()), Some(as_server_sees(address)));
            // The first is a single datagram, which resolves the neighbours.
            let batches = codepoints.map(|ecn| (ecn, &contents[..]));
            for (ecn, contents) in [(None, &contents[..9])].into_iter().chain(batches) {
                let batch = |to, src_ip| Transmit {
                    ecn,
                    src_ip,
                    segment_size: Some(1000),
                    ..transmit(to, contents)
                };
                let expected = |from, to| {
                    Vec::from_iter(contents.chunks(1000).map(|it| (from, to, ecn, it.to_vec())))
                };
                let count = contents.len().div_ceil(1000);
                send(&client, &batch(to, None)).await;
                assert!(
                    receive(server, count).await == expected(seen_peer, seen),
                    "to {to}, {ecn:?}"
                );
                send(server, &batch(seen_peer, seen)).await;
                assert!(
                    receive(&client, count).await == expected(to, Some(peer.ip())),
                    "from {to}, {ecn:?}"
                );
            }
        }

        // One byte more than the MTU allows is dropped without an error, and not fragmented.
        let most = [1472, 1452][version];
        send(server, &transmit(seen_peer, &contents[..most + 1])).await;
        send(server, &transmit(seen_peer, &contents[..most])).await;
        assert_eq!(receive(&client, 1).await[0].3.len(), most);
    }
}

pub(crate) fn segments_ecn_addresses_and_the_mtu_are_as_on_the_kernel() {
    let bed = Testbed::new(Setup::PACKET);
    bed.server
        .run(&format!("ip address add {}/24 dev wire", SECOND[0]));
    bed.server
        .run(&format!("ip address add {}/64 dev wire nodad", SECOND[1]));
    let addresses = ["0.0.0.0:443", "[::]:444"].map(|it| it.parse().unwrap());
    block_on(async {
        for address in addresses {
            exchange(&bed, &kernels(&bed.server, address)).await;
        }
        let _daemon = bed.daemon();
        for address in addresses {
            exchange(&bed, &ours(&bed, address)).await;
        }
    });
}

pub(crate) fn a_full_ring_blocks_every_sender_and_then_wakes_them_all() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    let forwarder = Pid::from_raw(bed.control().status().unwrap().forwarder as i32);
    block_on(async {
        let (peer, contents) = (at(CLIENT[0], 9), pattern(10_000));
        let (server, client) = (ours(&bed, at(SERVER[0], 443)), kernels(&bed.client, peer));
        send(&server, &transmit(peer, b"resolves the neighbour")).await;
        receive(&client, 1).await;
        drop(client);

        kill(forwarder, Signal::SIGSTOP).unwrap();
        let batch = Transmit {
            segment_size: Some(1000),
            ..transmit(peer, &contents)
        };
        let refusal = (0..10_000).find_map(|_| server.try_send(&batch).err());
        let mut waiting = Vec::new();
        for _ in 0..3 {
            let (mut poller, (polled, has_polled)) = (
                Arc::clone(&server).create_io_poller(),
                tokio::sync::oneshot::channel(),
            );
            waiting.push(tokio::spawn(async move {
                let first = poll_fn(|cx| Poll::Ready(poller.as_mut().poll_writable(cx)));
                let was_blocked = first.await.is_pending();
                polled.send(()).unwrap();
                poll_fn(|cx| poller.as_mut().poll_writable(cx))
                    .await
                    .unwrap();
                was_blocked
            }));
            has_polled.await.unwrap();
        }
        kill(forwarder, Signal::SIGCONT).unwrap();
        assert_eq!(refusal.map(|it| it.kind()), Some(ErrorKind::WouldBlock));
        for task in waiting {
            assert!(task.await.unwrap());
        }
        send(&server, &batch).await;
    });
}
