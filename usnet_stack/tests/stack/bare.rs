//! smoltcp with nothing of ours around it, to show that the scripts in `faults` find something.

use std::collections::VecDeque;
use std::num::NonZeroUsize;

use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::phy::{
    Checksum, ChecksumCapabilities, Device, DeviceCapabilities, Medium, RxToken, TxToken,
};
use smoltcp::socket::tcp::{self, RecvError, SocketBuffer};
use smoltcp::wire::{HardwareAddress, IpCidr};
use usnet_packet::{ETHERNET_HEADER_LEN, write_ethernet_header};

use super::faults::Server;
use super::*;

/// Two sockets that listen on the same port. The first gets the first connection.
pub(super) struct Bare {
    interface: Interface,
    sockets: SocketSet<'static>,
    first: SocketHandle,
    queues: Queues,
    now: Instant,
}

#[derive(Default)]
struct Queues {
    arriving: VecDeque<Frame>,
    sent: Sent,
}

#[derive(Default)]
struct Sent(Vec<Frame>);

struct Arriving(Frame);

impl Bare {
    fn socket(&mut self) -> &mut tcp::Socket<'static> {
        self.sockets.get_mut(self.first)
    }
}

impl Server for Bare {
    fn start([address, _]: [&str; 2]) -> Self {
        let (mut queues, address) = (Queues::default(), address.parse::<IpAddr>().unwrap());
        let mut interface =
            Interface::new(Config::new(HardwareAddress::Ip), &mut queues, Instant::ZERO);
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(address.into(), 24)]));
        let mut sockets = SocketSet::new(Vec::new());
        let [first, _] = [(); 2].map(|()| {
            let buffer = || SocketBuffer::new(vec![0; 128 << 10]);
            let mut socket = tcp::Socket::new(buffer(), buffer());
            socket.listen(PORT).unwrap();
            sockets.add(socket)
        });
        Self {
            interface,
            sockets,
            first,
            queues,
            now: Instant::from_secs(1000),
        }
    }

    fn read(&mut self) -> Read {
        let mut bytes = vec![0; CHUNK];
        match self.socket().recv_slice(&mut bytes) {
            Ok(0) => None,
            Ok(len) => Some(Ok(bytes[..len].into())),
            Err(RecvError::Finished) => Some(Ok(Vec::new())),
            Err(RecvError::InvalidState) => Some(Err(ErrorKind::ConnectionReset)),
        }
    }

    fn write(&mut self, bytes: &[u8]) {
        assert_eq!(self.socket().send_slice(bytes), Ok(bytes.len()));
    }

    fn shutdown_write(&mut self) {
        self.socket().close();
    }
}

impl Subject for Bare {
    fn run(&mut self, frame: Option<Frame>, time: Duration) -> Vec<Frame> {
        let Self {
            interface,
            sockets,
            queues,
            now,
            ..
        } = self;
        queues.arriving.extend(frame);
        interface.poll_ingress_single(*now, queues, sockets);
        let end = *now + time;
        loop {
            let is_done =
                (0..1000).any(|_| interface.poll_egress(*now, queues, sockets) == PollResult::None);
            assert!(is_done, "it sends without end");
            if *now == end {
                return std::mem::take(&mut queues.sent.0);
            }
            *now = end.min(*now + Duration::from_millis(10));
        }
    }
}

impl Device for Queues {
    type RxToken<'a> = Arriving;
    type TxToken<'a> = &'a mut Sent;

    fn receive(&mut self, _: Instant) -> Option<(Arriving, &mut Sent)> {
        Some((Arriving(self.arriving.pop_front()?), &mut self.sent))
    }

    fn transmit(&mut self, _: Instant) -> Option<&mut Sent> {
        Some(&mut self.sent)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        (capabilities.medium, capabilities.max_transmission_unit) = (Medium::Ip, 1500);
        capabilities.checksum = ChecksumCapabilities::ignored();
        capabilities.checksum.ipv4 = Checksum::Tx;
        capabilities.segmentation.tcpv6 = NonZeroUsize::new(65_000);
        capabilities
    }
}

impl RxToken for Arriving {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0[ETHERNET_HEADER_LEN..])
    }
}

impl TxToken for &mut Sent {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        let mut frame = Pool::default().take(ETHERNET_HEADER_LEN + len);
        let result = fill(&mut frame[ETHERNET_HEADER_LEN..]);
        let ipv4 = frame[ETHERNET_HEADER_LEN] >> 4 == 4;
        write_ethernet_header(&mut frame, HOST_MAC, PEER_MAC, ipv4);
        frame.offload = usnet_packet::Offload::Verified;
        self.0.push(frame);
        result
    }
}
