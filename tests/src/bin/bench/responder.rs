//! The limit for any stack on `AF_PACKET`: it answers HTTP requests over IPv4 without keeping any state.

use std::time::{Duration, Instant};

use usnet_devices::backend::Backend;
use usnet_devices::queue::{Receive, Transmit};
use usnet_packet::{Batch, Frame, Ip, Offload, Pool, TcpFlags, checksum, offload};
use usnet_sys::Poller;
use usnet_tests::rig::Host;

use crate::background::Background;

/// What axum itself takes for a request.
const WORK: Duration = Duration::from_nanos(3300);
/// As long as axum's.
const RESPONSE: &[u8] =
    b"HTTP/1.1 200 OK\r\ncontent-type: text/plain; charset=utf-8\r\ncontent-length: 13\r\n\
    date: Thu, 01 Jan 1970 00:00:00 GMT\r\n\r\nHello, world\n";
/// Where the IP header, the TCP header and the payload of an answer start.
const IP: usize = 14;
const TCP: usize = 34;
const PAYLOAD: usize = 54;

/// The answer to a segment, if it needs one.
fn answer(request: &Frame, ip: &Ip, pool: &mut Pool) -> Option<Frame> {
    let tcp = ip.tcp(request)?;
    let data = &request[TCP + usize::from(request[TCP + 12] >> 4) * 4..ip.segment().end];
    let (flags, payload) = match tcp.flags {
        flags if flags.has(TcpFlags::SYN) => (TcpFlags::SYN, &[][..]),
        // If the peer has acknowledged our FIN, it is in LAST-ACK, and ignores another.
        flags if flags.has(TcpFlags::FIN) => (TcpFlags::FIN, &[][..]),
        _ if data.is_empty() => return None,
        _ if data.starts_with(b"GET / HTTP/1.0") => (TcpFlags::FIN, RESPONSE),
        _ => (TcpFlags::PSH, RESPONSE),
    };
    let done = Instant::now() + WORK;
    while !payload.is_empty() && Instant::now() < done {}

    let mut frame = pool.take(PAYLOAD + payload.len());
    frame[..PAYLOAD].copy_from_slice(&request[..PAYLOAD]);
    frame[PAYLOAD..].copy_from_slice(payload);
    // Swap the Ethernet addresses, the IP addresses and the ports.
    for (start, len) in [(0, 6), (IP + 12, 4), (TCP, 2)] {
        frame[start..start + 2 * len].rotate_left(len);
    }
    let ip_len = (frame.len() - IP) as u16;
    let mut put = |at: usize, bytes: &[u8]| frame[at..at + bytes.len()].copy_from_slice(bytes);
    put(IP + 2, &ip_len.to_be_bytes());
    put(IP + 10, &[0; 2]);
    put(TCP + 4, &tcp.acknowledgement.to_be_bytes());
    put(TCP + 8, &tcp.end.to_be_bytes());
    put(TCP + 12, &[5 << 4, flags | TcpFlags::ACK, 0xff, 0xff]);
    let sum = !checksum::sum(&frame[IP..TCP]);
    frame[IP + 10..IP + 12].copy_from_slice(&sum.to_be_bytes());
    let (location, partial) = offload::partial_checksum(&frame)?;
    frame[location.position()..][..2].copy_from_slice(&partial);
    frame.offload = Offload::Partial(location);
    Some(frame)
}

/// Answers on the host's `wire` until the result is dropped. The kernel still does ARP.
pub(crate) fn start(host: &Host) -> impl Sized + use<> {
    let (mut links, guard) = host.take_over("wire", Backend::Packet);
    let mut inputs: [Box<dyn Receive>; 2] =
        [links.nic.receive.remove(0), links.host.receive.remove(0)];
    let [mut wire, mut kernel]: [Box<dyn Transmit>; 2] =
        [links.nic.transmit.remove(0), links.host.transmit.remove(0)];
    let (poller, mut batch, mut pool) = (Poller::new().unwrap(), Batch::default(), Pool::default());
    for (token, input) in (0..).zip(&inputs) {
        poller.watch(input.readiness(), token).unwrap();
    }
    let thread = Background::repeat(host, move || {
        for token in poller.wait(Some(Duration::from_millis(100))).unwrap() {
            let input = &mut inputs[token as usize];
            while !input.prepare_to_sleep() || token == 1 {
                input.dequeue(&mut batch, &mut pool).unwrap();
                if batch.is_empty() {
                    break;
                }
                for frame in batch.drain() {
                    match Ip::parse_fast::<true>(&frame) {
                        _ if token == 1 => wire.enqueue(frame, &mut pool).unwrap(),
                        None => kernel.enqueue(frame, &mut pool).unwrap(),
                        Some(ip) => {
                            if let Some(answer) = answer(&frame, &ip, &mut pool) {
                                wire.enqueue(answer, &mut pool).unwrap();
                            }
                            pool.recycle(frame);
                        }
                    }
                }
                wire.flush(&mut pool);
            }
        }
    });
    (thread, guard)
}
