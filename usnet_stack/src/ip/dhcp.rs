//! Gets and renews an IPv4 lease, with smoltcp's client on an Ethernet interface of its own.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};

use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{Checksum, Device, DeviceCapabilities, Medium, RxToken, TxToken};
use smoltcp::socket::dhcpv4::{Event, RetryConfig, Socket};
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::EthernetAddress;
use usnet_packet::{Mac, is_peer};

use super::addresses::Subnets;

pub(super) const CLIENT_PORT: u16 = 68;

pub(super) struct DhcpClient {
    interface: Interface,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    frames: DhcpDevice,
}

/// The device that smoltcp sees. Each poll empties both lists.
#[derive(Default)]
struct DhcpDevice {
    incoming: VecDeque<Vec<u8>>,
    outgoing: Vec<Vec<u8>>,
}

impl DhcpClient {
    pub(super) fn new(now: Instant, mac: Mac) -> Self {
        let mut frames = DhcpDevice::default();
        let mut config = Config::new(EthernetAddress(mac).into());
        config.random_seed = RandomState::new().hash_one(mac);
        let mut socket = Socket::new();
        // Retry after the 4 s of RFC 2131 §4.1, sooner than smoltcp would: the first `bind` waits.
        let mut retries = RetryConfig::default();
        retries.discover_timeout = Duration::from_secs(4);
        socket.set_retry_config(retries);
        let mut sockets = SocketSet::new(Vec::new());
        Self {
            interface: Interface::new(config, &mut frames, now),
            handle: sockets.add(socket),
            sockets,
            frames,
        }
    }

    /// Takes `frame`, if any. Returns the frames to send, and the lease if it has changed.
    pub(super) fn poll(
        &mut self,
        now: Instant,
        frame: Option<&[u8]>,
    ) -> (Vec<Vec<u8>>, Option<Subnets>) {
        self.frames.incoming.extend(frame.map(Vec::from));
        let interface = &mut self.interface;
        interface.poll(now, &mut self.frames, &mut self.sockets);
        let socket = self.sockets.get_mut::<Socket<'_>>(self.handle);
        let subnets = socket.poll().map(|event| {
            // smoltcp needs the address and the route to reach the server for a renewal.
            interface.update_ip_addrs(|addresses| addresses.clear());
            interface.routes_mut().remove_default_ipv4_route();
            let mut subnets = Subnets::default();
            if let Event::Configured(lease) = event
                && let (address, len) = (lease.address.address().into(), lease.address.prefix_len())
                && is_peer(address)
            {
                interface.update_ip_addrs(|addresses| _ = addresses.push(lease.address.into()));
                subnets.addresses.push((address, len));
                if let Some(gateway) = lease.router.filter(|&gateway| is_peer(gateway.into())) {
                    let _ = interface.routes_mut().add_default_ipv4_route(gateway);
                    subnets.gateways.push(gateway.into());
                }
            }
            subnets
        });
        (std::mem::take(&mut self.frames.outgoing), subnets)
    }

    pub(super) fn deadline(&mut self, now: Instant) -> Option<Instant> {
        self.interface.poll_at(now, &self.sockets)
    }
}

struct Token<T>(T);

impl Device for DhcpDevice {
    type RxToken<'a> = Token<Vec<u8>>;
    type TxToken<'a> = Token<&'a mut Vec<Vec<u8>>>;

    fn receive(&mut self, _: Instant) -> Option<(Self::RxToken<'_>, Self::TxToken<'_>)> {
        Some((Token(self.incoming.pop_front()?), Token(&mut self.outgoing)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Self::TxToken<'_>> {
        Some(Token(&mut self.outgoing))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        (capabilities.medium, capabilities.max_transmission_unit) = (Medium::Ethernet, 1514);
        // A received checksum has been verified already, or was offloaded and is still partial.
        capabilities.checksum.udp = Checksum::Tx;
        capabilities
    }
}

impl RxToken for Token<Vec<u8>> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl TxToken for Token<&mut Vec<Vec<u8>>> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        let mut frame = vec![0; len];
        let result = fill(&mut frame);
        self.0.push(frame);
        result
    }
}
