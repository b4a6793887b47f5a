//! The fixture for the switch's tests: a switch with four endpoints, and frames to send through it.

use std::net::{IpAddr, SocketAddr};

use usnet_control::{Claim, Protocol, Remote};
use usnet_packet::host::Addresses;
use usnet_packet::{Frame, Mac, Pool, TcpFlags, solicitation};
use usnetd::permits::Origin;
use usnetd::port_map::{PortMap, PortRange};
use usnetd::switch::{
    Arrival, ClaimError, DropReason, EndpointId, Grant, Grants, InterfaceId, Link,
};
use usnetd::switch::{Rights, Seconds, Switch, SwitchSettings, Terms, Verdict};

use crate::frames::{HOST_MAC, Kind, Sample, reshape};

/// TCP flag.
pub const SYN: u8 = TcpFlags::SYN;
/// TCP flag.
pub const ACK: u8 = TcpFlags::ACK;
/// TCP flag.
pub const FIN: u8 = TcpFlags::FIN;
/// TCP flag.
pub const RST: u8 = TcpFlags::RST;
/// The only interface.
pub const WIRE: InterfaceId = InterfaceId(0);
/// A MAC address for an endpoint to use as its own.
pub const OWN_MAC: Mac = [2, 0, 0, 0, 0, 7];

/// The terms of a claim with `SO_REUSEPORT`.
pub const SHARED: Terms = Terms {
    shared: true,
    has_shadow: false,
    keeps_port: false,
};

/// An endpoint that every case has.
pub const ALICE: Link = Link::Endpoint(EndpointId(0));
/// Alice's second endpoint.
pub const ALICE_TOO: Link = Link::Endpoint(EndpointId(1));
/// Another user's endpoint.
pub const BOB: Link = Link::Endpoint(EndpointId(2));
/// Root's endpoint.
pub const ROOT: Link = Link::Endpoint(EndpointId(3));
/// The uids of those four.
pub const USERS: [u32; 4] = [1000, 1000, 1001, 0];

/// Where a frame is forwarded to, or why it is dropped.
pub type Outcome = Result<Link, DropReason>;
/// Forwarded to the wire.
pub const OUT: Outcome = Ok(Link::Nic);
/// Forwarded to the kernel.
pub const TO_KERNEL: Outcome = Ok(Link::Kernel);
/// Dropped or refused as unsolicited.
pub const UNSOLICITED: Outcome = Err(DropReason::Unsolicited);
/// Dropped as spoofed.
pub const SPOOFED: Outcome = Err(DropReason::Spoofed);

/// A switch whose grace period is over, and the addresses of one IP version.
pub struct Case {
    /// The switch under test.
    pub switch: Switch,
    opened: PortMap<Grant>,
    /// The host's address.
    pub host: IpAddr,
    /// A host on the same link.
    pub peer: IpAddr,
    /// A host on another network.
    pub stranger: IpAddr,
    /// A multicast group.
    pub group: IpAddr,
    /// The unspecified address.
    pub any: IpAddr,
    /// The virtual clock.
    pub now: Seconds,
    /// The frame that the last verdict was about.
    pub frame: Frame,
}

/// A case for IPv4 and one for IPv6, with small tables.
pub fn cases() -> [Case; 2] {
    cases_with(SwitchSettings {
        flows: 64,
        ..SwitchSettings::default()
    })
}

/// The same with other settings.
pub fn cases_with(settings: SwitchSettings) -> [Case; 2] {
    let versions = [
        [
            "198.51.100.1",
            "198.51.100.2",
            "203.0.113.9",
            "233.252.0.1",
            "0.0.0.0",
        ],
        [
            "2001:db8::1",
            "2001:db8::2",
            "2001:db8:1::9",
            "ff0e::db8:0:1",
            "::",
        ],
    ]
    .map(|addresses| addresses.map(|address| address.parse().unwrap()));
    versions.map(|[host, peer, stranger, group, any]| {
        let mut switch = Switch::new(settings);
        switch.topology.clear_interface(WIRE);
        switch.topology[WIRE].host_macs = vec![HOST_MAC];
        switch.topology.host.replace(Addresses {
            own: vec![(versions[1][0], 0), (versions[0][0], 0)],
            broadcast: vec![[198, 51, 100, 255].into()],
            ..Addresses::default()
        });
        for (process, user) in (1..).zip(USERS) {
            switch.topology.attach(
                WIRE,
                Rights {
                    process,
                    ..Rights::of(user)
                },
            );
        }
        let frame = reshape::frame_of(&[]);
        Case {
            switch,
            opened: PortMap::default(),
            host,
            peer,
            stranger,
            group,
            any,
            now: 100,
            frame,
        }
    })
}

/// Runs a test on both [`cases`].
pub fn for_both_versions(test: impl Fn(Case)) {
    cases().into_iter().for_each(test);
}

/// The same with tables that hold thousands of connections.
pub fn for_both_versions_with_room(test: impl Fn(Case)) {
    let settings = SwitchSettings {
        flows: 1 << 16,
        ..SwitchSettings::default()
    };
    cases_with(settings).into_iter().for_each(test);
}

/// A socket address, as [`Sample`] takes it.
pub fn at(address: IpAddr, port: u16) -> String {
    SocketAddr::new(address, port).to_string()
}

/// A claim on a TCP port.
pub fn tcp(address: IpAddr, port: u16) -> Claim {
    Claim::port(Protocol::TCP, address, port)
}

/// A claim on a UDP port.
pub fn udp(address: IpAddr, port: u16) -> Claim {
    Claim::port(Protocol::UDP, address, port)
}

/// A claim on a whole protocol.
pub fn whole(protocol: Protocol, address: IpAddr) -> Claim {
    Claim {
        port: None,
        ..Claim::port(protocol, address, 0)
    }
}

/// An endpoint's id.
pub fn id(link: Link) -> EndpointId {
    let Link::Endpoint(id) = link else {
        panic!("{link} is no endpoint")
    };
    id
}

impl Case {
    /// Classifies a frame.
    pub fn verdict(&mut self, from: Link, frame: Frame) -> Verdict {
        self.frame = frame;
        let pool = &mut Pool::default();
        self.switch
            .classify(Arrival::new(WIRE, from, self.now), &mut self.frame, pool)
    }

    /// Classifies a unicast frame. A RST or port unreachable from the switch counts as a drop.
    pub fn classify(&mut self, from: Link, frame: Frame) -> Outcome {
        match self.verdict(from, frame) {
            Verdict::Forward { to, .. } => Ok(to),
            Verdict::Drop(reason) => Err(reason),
            Verdict::Answer { refuses: true } => UNSOLICITED,
            other => panic!("{other:?}"),
        }
    }

    /// Classifies a packet from the wire.
    pub fn arrives(&mut self, sample: &Sample) -> Outcome {
        self.classify(Link::Nic, sample.frame())
    }

    /// Classifies a frame, and returns the links that get it.
    pub fn receivers(&mut self, from: Link, frame: Frame) -> Vec<Link> {
        match self.verdict(from, frame) {
            Verdict::Flood => self.switch.flooder.targets.clone(),
            Verdict::Forward { to, .. } => vec![to],
            Verdict::Drop(_) => Vec::new(),
            other => panic!("{other:?}"),
        }
    }

    /// A segment from the peer's port 999. The peer's ISN is 500, and the host's 100.
    pub fn inbound(&self, port: u16, flags: u8) -> Sample {
        let sample = Sample::tcp(&at(self.peer, 999), &at(self.host, port), flags);
        sample.numbers(501 - u32::from(flags & SYN != 0), 101)
    }

    /// The same in the other direction.
    pub fn outbound(&self, port: u16, flags: u8) -> Sample {
        let sample = Sample::tcp(&at(self.host, port), &at(self.peer, 999), flags);
        sample
            .numbers(101 - u32::from(flags & SYN != 0), 501)
            .outgoing()
    }

    /// A packet from the host, and one that answers it.
    pub fn exchange(&self, port: u16, kind: Kind) -> [Sample; 2] {
        let (host, peer) = (at(self.host, port), at(self.peer, 999));
        [
            Sample::new(&host, &peer, kind).outgoing(),
            Sample::new(&peer, &host, kind),
        ]
    }

    /// Classifies an [inbound](Self::inbound) segment.
    pub fn wire(&mut self, port: u16, flags: u8) -> Outcome {
        self.arrives(&self.inbound(port, flags))
    }

    /// Classifies an [outbound](Self::outbound) segment.
    pub fn send(&mut self, from: Link, port: u16, flags: u8) -> Outcome {
        self.classify(from, self.outbound(port, flags).frame())
    }

    /// Plays a handshake that the kernel starts.
    pub fn kernel_connects(&mut self, port: u16) {
        assert_eq!(self.send(Link::Kernel, port, SYN), OUT);
        assert_eq!(self.wire(port, SYN | ACK), TO_KERNEL);
        assert_eq!(self.send(Link::Kernel, port, ACK), OUT);
    }

    /// Plays a handshake that the peer starts with an endpoint.
    pub fn peer_connects(&mut self, service: Link, port: u16) {
        assert_eq!(self.wire(port, SYN), Ok(service));
        assert_eq!(self.send(service, port, SYN | ACK), OUT);
        assert_eq!(self.wire(port, ACK), Ok(service));
    }

    /// Claims for an endpoint, or grants to the kernel.
    pub fn try_claim(&mut self, link: Link, claim: Claim) -> Result<(), ClaimError> {
        match link {
            Link::Endpoint(id) => self.switch.claim(id, claim, Default::default()),
            _ => self.open_to_kernel(claim.into()),
        }
    }

    /// Adds a grant for the kernel, unless a claim conflicts with it.
    pub fn open_to_kernel(&mut self, range: PortRange) -> Result<(), ClaimError> {
        self.grant(range, Grant::new(Link::Kernel, Origin::Usnetctl, 0))
    }

    /// Adds a grant, unless a claim conflicts with it.
    pub fn grant(&mut self, range: PortRange, grant: Grant) -> Result<(), ClaimError> {
        let mut opened = self.opened.clone();
        opened.insert(range, grant);
        let grants = Grants::from(opened.clone());
        if let Some((_, rival)) = self.switch.claims(WIRE).conflict_with(&grants) {
            return Err(ClaimError::Conflict(rival));
        }
        self.switch.set_grants(WIRE, grants.into(), self.now);
        self.opened = opened;
        Ok(())
    }

    /// As [`Self::try_claim`], which must succeed.
    #[track_caller]
    pub fn claim(&mut self, link: Link, claim: Claim) {
        self.try_claim(link, claim).unwrap();
    }

    /// A claim on a TCP port, for the peer's socket only.
    pub fn narrowed(&self, port: u16) -> Claim {
        let remote = Some(Remote {
            address: self.peer.into(),
            port: Some(999),
        });
        Claim {
            remote,
            ..tcp(self.host, port)
        }
    }

    /// Adds an endpoint.
    pub fn attach(&mut self, rights: Rights) -> Link {
        Link::Endpoint(self.switch.topology.attach(WIRE, rights))
    }

    /// An ARP request or neighbour solicitation for the peer's address.
    pub fn solicitation(&self, mac: Mac, source: IpAddr) -> Frame {
        solicitation(mac, source, self.peer, &mut Pool::default()).unwrap()
    }
}
