//! Asks the kernel for the route to a peer, as `ip route get` does.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{GetRoute, NewRoute};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteLwEnCapType, RouteMessage, RouteMetric, RouteType, RouteVia,
};
use nix::errno::Errno;
use usnet_packet::host::{LOOPBACK_INDEX, Route, RouteKind, RouteQuery};
use usnet_packet::{Cidr, protocol};
use usnet_sys::netlink::Netlink;

use super::netdev::Netdev;
use super::sysctl;

/// How long a device's settings are used. The kernel does not announce a change of its sysctls.
const DEVICE_LIFETIME: Duration = Duration::from_secs(1);
const DEFAULT_HOP_LIMIT: u8 = 64;

pub(super) fn family(address: IpAddr) -> AddressFamily {
    match address {
        IpAddr::V4(_) => AddressFamily::Inet,
        IpAddr::V6(_) => AddressFamily::Inet6,
    }
}

fn ip_address(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(address) => Some(address.into()),
        RouteAddress::Inet6(address) => Some(address.into()),
        _ => None,
    }
}

/// The destinations that an IPv4 or IPv6 route is for.
pub(super) fn destinations(route: &RouteMessage) -> Option<Cidr> {
    let any: IpAddr = match route.header.address_family {
        AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
        AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
        _ => return None,
    };
    let network = route.attributes.iter().find_map(|it| match it {
        RouteAttribute::Destination(network) => ip_address(network),
        _ => None,
    });
    let prefix_len = route.header.destination_prefix_length;
    Some(Cidr::new(network.unwrap_or(any), prefix_len))
}

/// Whether the route itself adds a header. For an IP tunnel it only names the far end, and the device
/// adds the header.
pub(super) fn encapsulates(route: &RouteMessage) -> bool {
    use RouteLwEnCapType::{Ip, Ip6};
    (route.attributes.iter())
        .any(|it| matches!(it, RouteAttribute::EncapType(kind) if !matches!(kind, Ip | Ip6)))
}

/// The `RTM_GETROUTE` request for a query. The kernel answers it for the calling user.
fn route_request(query: &RouteQuery) -> RouteMessage {
    let mut request = RouteMessage::default();
    let (header, attributes) = (&mut request.header, &mut request.attributes);
    let bits = Cidr::from(query.destination).prefix_len();
    (header.address_family, header.tos) = (family(query.destination), query.traffic_class);
    header.destination_prefix_length = bits;
    attributes.push(RouteAttribute::Destination(query.destination.into()));
    if let Some(source) = query.source {
        header.source_prefix_length = bits;
        attributes.push(RouteAttribute::Source(source.into()));
    }
    attributes.extend((query.interface != 0).then_some(RouteAttribute::Oif(query.interface)));
    if let (protocol @ (protocol::TCP | protocol::UDP), source, destination) = query.transport {
        attributes.extend([
            RouteAttribute::IpProto(protocol),
            RouteAttribute::Sport(source),
            RouteAttribute::Dport(destination),
        ]);
    }
    request
}

fn request_for(user: u32, query: &RouteQuery) -> RouteMessage {
    let mut request = route_request(query);
    request.attributes.push(RouteAttribute::Uid(user));
    request
}

/// Looks routes up in the network namespace that it was opened in.
#[derive(Debug)]
pub struct Router {
    netlink: Netlink,
    /// The output devices of recent answers, each with `ip_default_ttl`.
    devices: BTreeMap<u32, (Netdev, u8)>,
    devices_expire: Instant,
}

impl Router {
    /// Opens a netlink socket.
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            netlink: Netlink::route()?,
            devices: BTreeMap::new(),
            devices_expire: Instant::now(),
        })
    }

    /// Its socket, for other requests.
    pub fn netlink(&mut self) -> &mut Netlink {
        &mut self.netlink
    }

    /// Makes later answers reflect the changes that were announced so far.
    ///
    /// The kernel announces the removal of an IPv4 route or address before it is complete, and a lookup
    /// does not wait for that. A request for a link does, since it takes the same lock.
    pub fn catch_up(&mut self) {
        self.devices.clear();
        let _ = Netdev::find(&mut self.netlink, LOOPBACK_INDEX);
    }

    /// Without a route, it fails as `connect` would.
    pub fn route(&mut self, query: &RouteQuery) -> Result<Route, Errno> {
        self.ask(route_request(query), query)
    }

    /// As [`Self::route`], for another user's socket.
    pub fn route_for(&mut self, user: u32, query: &RouteQuery) -> Result<Route, Errno> {
        self.ask(request_for(user, query), query)
    }

    /// Whether the kernel finds any route for that user's socket, even one without a source address.
    pub fn has_route_for(&mut self, user: u32, query: &RouteQuery) -> bool {
        (self.netlink.request(GetRoute(request_for(user, query)), 0)).is_ok()
    }

    fn ask(&mut self, request: RouteMessage, query: &RouteQuery) -> Result<Route, Errno> {
        let errno = |error: io::Error| error.raw_os_error().map_or(Errno::ENODEV, Errno::from_raw);
        let answers = self.netlink.request(GetRoute(request), 0);
        let Some(NewRoute(answer)) = answers.map_err(errno)?.pop() else {
            return Err(Errno::ENETUNREACH);
        };
        let (mut device, mut source, mut gateway, mut metrics) =
            (LOOPBACK_INDEX, None, None, &[][..]);
        for attribute in &answer.attributes {
            match attribute {
                RouteAttribute::Oif(index) => device = *index,
                RouteAttribute::PrefSource(address) => source = ip_address(address),
                RouteAttribute::Gateway(address) => gateway = ip_address(address),
                RouteAttribute::Via(RouteVia::Inet6(address)) => gateway = Some((*address).into()),
                RouteAttribute::Metrics(all) => metrics = all,
                _ => {}
            }
        }
        let kind = match answer.header.kind {
            RouteType::Unicast if encapsulates(&answer) => RouteKind::Encapsulated,
            RouteType::Unicast | RouteType::Multicast => RouteKind::Forward,
            RouteType::Broadcast => RouteKind::Broadcast,
            _ => RouteKind::Local,
        };
        let own = (kind == RouteKind::Local).then_some(query.destination);
        let (netdev, default_ttl) = self.device(device).map_err(errno)?;
        let ipv6 = netdev.ipv6.filter(|_| query.destination.is_ipv6());
        let (mtu, hop_limit) = ipv6.unwrap_or((netdev.mtu, *default_ttl));
        let mut route = Route {
            kind,
            device,
            stacked_on: netdev.stacked_on(),
            may_reach_sibling: netdev.has_siblings && gateway.is_none(),
            source: (query.source.or(source).or(own)).ok_or(Errno::EADDRNOTAVAIL)?,
            gateway,
            mtu,
            advertised_mss: None,
            hop_limit,
        };
        for metric in metrics {
            match *metric {
                RouteMetric::Mtu(mtu) => route.mtu = netdev.mtu.min(mtu as usize),
                RouteMetric::Advmss(mss) => route.advertised_mss = mss.try_into().ok(),
                RouteMetric::Hoplimit(limit) => route.hop_limit = limit as u8,
                _ => {}
            }
        }
        Ok(route)
    }

    fn device(&mut self, index: u32) -> io::Result<&(Netdev, u8)> {
        let now = Instant::now();
        if now >= self.devices_expire {
            self.devices.clear();
            self.devices_expire = now + DEVICE_LIFETIME;
        }
        if !self.devices.contains_key(&index) {
            let [ttl] = sysctl("ipv4/ip_default_ttl").unwrap_or([DEFAULT_HOP_LIMIT]);
            let netdev = Netdev::by_index(&mut self.netlink, index)?;
            self.devices.insert(index, (netdev, ttl));
        }
        Ok(&self.devices[&index])
    }
}
