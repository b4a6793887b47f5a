//! The switch's rules, each for both IP versions.

mod agreement;
mod answers;
mod claims;
mod connections;
mod endpoints;
mod explanations;
mod firewall;
mod flows;
mod fragments;
mod groups;
mod model;
mod tcp;

use std::net::{IpAddr, SocketAddr};

use usnet_control::{Claim, Code, Protocol, Remote};
use usnet_packet::{Frame, Offload, Pool};
use usnet_packet::{TcpFlags, solicitation};
use usnet_testkit::frames::{HOST_MAC, Kind, PEER_MAC, Sample, parse_ip, reshape};

use super::*;
use crate::permits::Origin;
use crate::port_map::{PortMap, PortRange};

const SYN: u8 = TcpFlags::SYN;
const ACK: u8 = TcpFlags::ACK;
const FIN: u8 = TcpFlags::FIN;
const RST: u8 = TcpFlags::RST;
const WIRE: InterfaceId = InterfaceId(0);
const OWN_MAC: Mac = [2, 0, 0, 0, 0, 7];

/// Every case has these endpoints. The second is Alice's too.
const ALICE: Link = Link::Endpoint(EndpointId(0));
const ALICE_TOO: Link = Link::Endpoint(EndpointId(1));
const BOB: Link = Link::Endpoint(EndpointId(2));
const ROOT: Link = Link::Endpoint(EndpointId(3));
const USERS: [u32; 4] = [1000, 1000, 1001, 0];

type Outcome = Result<Link, DropReason>;
const OUT: Outcome = Ok(Link::Nic);
const TO_KERNEL: Outcome = Ok(Link::Host);
const UNSOLICITED: Outcome = Err(DropReason::Unsolicited);
const SPOOFED: Outcome = Err(DropReason::Spoofed);

/// A switch that has settled, and the addresses of one IP version.
struct Case {
    switch: Switch,
    opened: PortMap<Grant>,
    host: IpAddr,
    peer: IpAddr,
    stranger: IpAddr,
    group: IpAddr,
    any: IpAddr,
    now: Seconds,
    /// The frame that the last verdict was about.
    frame: Frame,
}

fn cases() -> [Case; 2] {
    cases_with_room(64)
}

fn cases_with_room(flows: usize) -> [Case; 2] {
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
        let mut switch = Switch::new(Settings {
            flows,
            ..Settings::default()
        });
        switch.clear_interface(WIRE);
        switch.set_macs(WIRE, vec![HOST_MAC]);
        switch.set_addresses(Addresses {
            own: vec![versions[1][0], versions[0][0]],
            broadcast: vec![[198, 51, 100, 255].into()],
            forwards_ipv6: false,
        });
        for (process, user) in (1..).zip(USERS) {
            switch.attach(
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

fn for_both_versions(test: impl Fn(Case)) {
    cases().into_iter().for_each(test);
}

/// With tables in which thousands of connections fit.
fn for_both_versions_with_room(test: impl Fn(Case)) {
    cases_with_room(1 << 16).into_iter().for_each(test);
}

fn at(address: IpAddr, port: u16) -> String {
    SocketAddr::new(address, port).to_string()
}

fn tcp(address: IpAddr, port: u16) -> Claim {
    Claim::port(Protocol::TCP, address, port)
}

fn udp(address: IpAddr, port: u16) -> Claim {
    Claim::port(Protocol::UDP, address, port)
}

fn whole(protocol: Protocol, address: IpAddr) -> Claim {
    Claim {
        port: None,
        ..Claim::port(protocol, address, 0)
    }
}

fn id(link: Link) -> EndpointId {
    let Link::Endpoint(id) = link else {
        panic!("{link} is no endpoint")
    };
    id
}

impl Case {
    fn verdict(&mut self, from: Link, frame: Frame) -> Verdict {
        self.frame = frame;
        let pool = &mut Pool::default();
        self.switch
            .classify(WIRE, from, &mut self.frame, self.now, pool)
    }

    /// A refusal counts as a drop.
    fn judge(&mut self, from: Link, frame: Frame) -> Outcome {
        match self.verdict(from, frame) {
            Verdict::Forward { to, .. } => Ok(to),
            Verdict::Drop(reason) => Err(reason),
            Verdict::Answer { refuses: true } => UNSOLICITED,
            other => panic!("{other:?}"),
        }
    }

    fn arrives(&mut self, sample: &Sample) -> Outcome {
        self.judge(Link::Nic, sample.frame())
    }

    /// Who gets a copy.
    fn audience(&mut self, from: Link, frame: Frame) -> Vec<Link> {
        match self.verdict(from, frame) {
            Verdict::Flood => self.switch.flood_targets().into(),
            Verdict::Forward { to, .. } => vec![to],
            Verdict::Drop(_) => Vec::new(),
            other => panic!("{other:?}"),
        }
    }

    /// The peer's first sequence number is 500, and the host's 100.
    fn inbound(&self, port: u16, flags: u8) -> Sample {
        let sample = Sample::tcp(&at(self.peer, 999), &at(self.host, port), flags);
        sample.numbers(501 - u32::from(flags & SYN != 0), 101)
    }

    fn outbound(&self, port: u16, flags: u8) -> Sample {
        let sample = Sample::tcp(&at(self.host, port), &at(self.peer, 999), flags);
        sample
            .numbers(101 - u32::from(flags & SYN != 0), 501)
            .outgoing()
    }

    /// A packet from the host, and one that answers it.
    fn exchange(&self, port: u16, kind: Kind) -> [Sample; 2] {
        let (host, peer) = (at(self.host, port), at(self.peer, 999));
        [
            Sample::new(&host, &peer, kind).outgoing(),
            Sample::new(&peer, &host, kind),
        ]
    }

    fn wire(&mut self, port: u16, flags: u8) -> Outcome {
        self.arrives(&self.inbound(port, flags))
    }

    fn send(&mut self, from: Link, port: u16, flags: u8) -> Outcome {
        self.judge(from, self.outbound(port, flags).frame())
    }

    fn kernel_connects(&mut self, port: u16) {
        assert_eq!(self.send(Link::Host, port, SYN), OUT);
        assert_eq!(self.wire(port, SYN | ACK), TO_KERNEL);
        assert_eq!(self.send(Link::Host, port, ACK), OUT);
    }

    fn peer_connects(&mut self, service: Link, port: u16) {
        assert_eq!(self.wire(port, SYN), Ok(service));
        assert_eq!(self.send(service, port, SYN | ACK), OUT);
        assert_eq!(self.wire(port, ACK), Ok(service));
    }

    fn try_claim(&mut self, link: Link, claim: Claim) -> Result<(), ClaimError> {
        match link {
            Link::Endpoint(id) => self.switch.claim(id, claim, false),
            _ => self.open_to_kernel(claim.into()),
        }
    }

    fn open_to_kernel(&mut self, range: PortRange) -> Result<(), ClaimError> {
        let mut opened = self.opened.clone();
        opened.insert(range, Grant::new(Link::Host, Origin::Usnetctl, 0));
        let grants = Grants::from(opened.clone());
        if let Some((_, rival)) = self.switch.claims(WIRE).conflict_with(&grants) {
            return Err(ClaimError::Conflict(rival));
        }
        self.switch.set_grants(WIRE, grants.into(), self.now);
        self.opened = opened;
        Ok(())
    }

    #[track_caller]
    fn claim(&mut self, link: Link, claim: Claim) {
        self.try_claim(link, claim).unwrap();
    }

    fn narrowed(&self, port: u16) -> Claim {
        let remote = Some(Remote {
            address: self.peer.into(),
            port: Some(999),
        });
        Claim {
            remote,
            ..tcp(self.host, port)
        }
    }

    fn attach(&mut self, rights: Rights) -> Link {
        Link::Endpoint(self.switch.attach(WIRE, rights))
    }

    fn ask(&self, mac: Mac, source: IpAddr) -> Frame {
        solicitation(mac, source, self.peer, &mut Pool::default()).unwrap()
    }
}
