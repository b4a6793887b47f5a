//! The switch against the rules as the manual states them, with lists in place of tables.

use std::cmp::Reverse;

use usnet_devices::packet::{Prefix, Tuple};

use super::*;

const ENDPOINTS: [Link; 4] = [ALICE, ALICE_TOO, BOB, ROOT];
/// Beyond every window.
const WILD: u32 = 1 << 30;

fn user(link: Link) -> u32 {
    let place = ENDPOINTS.iter().position(|&other| other == link);
    place.map_or(0, |place| USERS[place])
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Stage {
    #[default]
    Unknown,
    Dialling,
    Answering,
    Open,
}

/// Only the kernel has flows here.
#[derive(Debug, Default)]
struct Flow {
    until: Seconds,
    stage: Stage,
    answered: bool,
    fins: [bool; 2],
    reset: bool,
    doubtful: bool,
}

impl Flow {
    fn is_closed(&self) -> bool {
        self.reset || self.fins == [true; 2]
    }

    fn is_established(&self) -> bool {
        self.answered && !self.is_closed()
    }

    fn life(&self, kind: Kind) -> Seconds {
        let opening = matches!(self.stage, Stage::Dialling | Stage::Answering);
        match kind {
            Kind::Tcp(_) if self.reset => 30,
            Kind::Tcp(_) if opening || self.fins.contains(&true) => 120,
            Kind::Tcp(_) if self.doubtful || !self.answered => 300,
            Kind::Tcp(_) => 5 * 24 * 3600,
            Kind::Udp if self.answered => 120,
            Kind::Raw(_) => 600,
            _ => 30,
        }
    }

    fn send(&mut self, flags: u8) {
        let opening = matches!(self.stage, Stage::Dialling | Stage::Answering);
        match flags {
            SYN if opening && !self.reset => {}
            SYN => {
                *self = Self {
                    stage: Stage::Dialling,
                    ..Self::default()
                }
            }
            RST => (self.reset, self.doubtful) = (true, false),
            _ => {
                (self.reset, self.doubtful) = (false, false);
                self.fins[0] |= flags & FIN != 0;
                self.stage = match self.stage {
                    Stage::Dialling => Stage::Unknown,
                    Stage::Answering if flags & SYN == 0 => Stage::Open,
                    same => same,
                };
            }
        }
    }

    /// `None` if the segment does not belong; otherwise whether it proves that the peer is there.
    fn receive(&mut self, flags: u8, wild: bool) -> Option<bool> {
        match (self.stage, flags) {
            (Stage::Dialling | Stage::Answering, _) if flags & SYN != 0 => {
                (if flags == SYN { !self.reset } else { !wild }).then_some(())?;
                self.stage = Stage::Answering;
                Some(flags != SYN)
            }
            (Stage::Dialling, _) if flags & RST != 0 => {
                (flags & ACK != 0 && !wild).then_some(())?;
                self.reset = true;
                Some(false)
            }
            (Stage::Dialling, _) => (flags == ACK).then_some(false),
            (_, SYN) => None,
            (Stage::Answering | Stage::Open, _) if wild => None,
            _ => {
                self.doubtful = flags & RST != 0;
                self.reset |= self.doubtful && !wild;
                self.fins[1] |= flags & FIN != 0;
                Some(!self.doubtful)
            }
        }
    }
}

#[derive(Default)]
struct Model {
    claims: Vec<(Claim, Link)>,
    flows: Vec<(Tuple, Flow)>,
}

/// The narrower, the lower.
fn narrowness(claim: &Claim) -> impl Ord + use<> {
    Reverse(
        claim
            .remote
            .map(|peer| (peer.port.is_some(), peer.address.bits())),
    )
}

fn includes(wide: Option<Remote>, narrow: Option<Remote>) -> bool {
    wide.is_none_or(|wide| {
        narrow.is_some_and(|narrow| {
            wide.address.bits() <= narrow.address.bits()
                && wide.address.contains(narrow.address.first())
                && wide.port.is_none_or(|port| narrow.port == Some(port))
        })
    })
}

impl Model {
    fn claim(&mut self, claim: Claim, link: Link) -> bool {
        let for_root =
            claim.port.is_none() || claim.remote.is_some_and(|peer| !peer.address.is_single());
        let in_the_way = |&(held, rival): &(Claim, Link)| {
            let may_narrow = |inner| user(inner) == 0 || user(link) == user(rival);
            rival != link
                && (held.protocol, held.port) == (claim.protocol, claim.port)
                && match (
                    includes(held.remote, claim.remote),
                    includes(claim.remote, held.remote),
                ) {
                    (true, true) => true,
                    (true, false) => !may_narrow(link),
                    (false, true) => !may_narrow(rival),
                    (false, false) => false,
                }
        };
        let granted = (user(link) == 0 || !for_root) && !self.claims.iter().any(in_the_way);
        if granted && !self.claims.contains(&(claim, link)) {
            self.claims.push((claim, link));
        }
        granted
    }

    fn holder(&self, tuple: &Tuple) -> Option<(Claim, Link)> {
        let peer = Remote {
            address: tuple.remote.into(),
            port: Some(tuple.remote_port),
        };
        let covering = self.claims.iter().filter(|(claim, _)| {
            [Protocol(tuple.protocol), Protocol::ANY].contains(&claim.protocol)
                && claim.port.is_none_or(|port| port == tuple.local_port)
                && includes(claim.remote, Some(peer))
        });
        let rank = |claim: &Claim| {
            (
                claim.port.is_none(),
                claim.protocol == Protocol::ANY,
                narrowness(claim),
            )
        };
        covering.min_by_key(|(claim, _)| rank(claim)).copied()
    }

    fn flow(&mut self, tuple: Tuple, now: Seconds) -> Option<usize> {
        self.flows.retain(|(_, flow)| flow.until > now);
        self.flows.iter().position(|(known, _)| *known == tuple)
    }

    /// Whether the packet may leave.
    fn send(&mut self, from: Link, tuple: Tuple, kind: Kind, now: Seconds) -> bool {
        let is_reply = matches!(kind, Kind::Echo { request: false, .. });
        let (holder, mut place) = (
            self.holder(&tuple),
            self.flow(tuple, now).filter(|_| !is_reply),
        );
        let opens = matches!(kind, Kind::Tcp(SYN));
        if from != Link::Host {
            let is_free = place.is_none_or(|place| opens && !self.flows[place].1.is_established());
            let allowed = is_free && holder.is_some_and(|(_, link)| link == from);
            place
                .filter(|_| allowed)
                .map(|place| self.flows.remove(place));
            return allowed;
        }
        if place.is_none() {
            match holder.filter(|(claim, _)| claim.port.is_some()) {
                Some((_, Link::Host)) => return true,
                Some(_) if !opens => return false,
                _ if is_reply || matches!(kind, Kind::Tcp(RST)) => return true,
                _ => place = Some(self.flows.len()),
            }
            self.flows.push((tuple, Flow::default()));
        }
        let flow = &mut self.flows[place.unwrap()].1;
        if let Kind::Tcp(flags) = kind {
            flow.send(flags);
        }
        flow.until = now + flow.life(kind);
        true
    }

    /// Who gets the packet.
    fn receive(&mut self, tuple: Tuple, kind: Kind, wild: bool, now: Seconds) -> Option<Link> {
        let holder = self.holder(&tuple).map(|(_, link)| link);
        let is_request = matches!(kind, Kind::Echo { request: true, .. });
        let Some(place) = self.flow(tuple, now).filter(|_| !is_request) else {
            return holder;
        };
        let flow = &mut self.flows[place].1;
        let belongs = if let Kind::Tcp(flags) = kind {
            flow.receive(flags, wild)
        } else {
            Some(true)
        };
        if let Some(proves) = belongs {
            flow.answered |= proves;
            flow.until =
                (now + flow.life(kind)).min(if proves { Seconds::MAX } else { flow.until });
            return Some(Link::Host);
        }
        matches!(kind, Kind::Tcp(SYN)).then_some(())?;
        if flow.is_established() {
            return holder.filter(|&holder| holder == Link::Host);
        }
        let holder = holder?;
        self.flows.remove(place);
        Some(holder)
    }
}

fn random_claim(case: &Case, dice: &mut fastrand::Rng) -> Claim {
    let peer = dice.choice([case.peer, case.stranger]).unwrap();
    let remote = match dice.u8(..6) {
        0 => Some(Remote {
            address: peer.into(),
            port: Some(dice.u16(1..=2)),
        }),
        1 => Some(Remote {
            address: peer.into(),
            port: None,
        }),
        2 => Some(Remote {
            address: Prefix::new(peer, dice.choice([0, 3, 24]).unwrap()),
            port: None,
        }),
        _ => None,
    };
    let address = dice.choice([case.any, case.host]).unwrap();
    let protocol = dice
        .choice([Protocol::TCP, Protocol::TCP, Protocol::UDP])
        .unwrap();
    match dice.u8(..12) {
        0 => whole(Protocol::ANY, address),
        1 => Claim {
            remote,
            ..whole(protocol, address)
        },
        _ => Claim {
            remote,
            ..Claim::port(protocol, address, dice.u16(1..=2))
        },
    }
}

/// Returns how many packets went to the kernel, nowhere, to the wire and to an endpoint.
fn run(seed: u64) -> [usize; 4] {
    let mut dice = fastrand::Rng::with_seed(seed);
    let mut case = dice.choice(cases()).unwrap();
    let (mut model, mut tally) = (Model::default(), [0; 4]);
    for step in 0..600 {
        let link = dice
            .choice(
                [Link::Host]
                    .into_iter()
                    .chain(ENDPOINTS)
                    .collect::<Vec<_>>(),
            )
            .unwrap();
        match dice.u8(..50) {
            0 | 1 => {
                let claim = random_claim(&case, &mut dice);
                let granted = case.try_claim(link, claim).is_ok();
                assert_eq!(
                    granted,
                    model.claim(claim, link),
                    "seed {seed}, step {step}: {claim} for {link}"
                );
            }
            2 if link != Link::Host => {
                model.claims.retain(|&(_, holder)| holder != link);
                case.switch.detach(id(link), case.now);
                assert_eq!(case.attach(Rights::of(user(link))), link);
            }
            3 => {
                case.now += dice.choice([1, 29, 30, 90, 119, 299, 600]).unwrap();
                case.switch.sweep(case.now);
            }
            _ => {
                let from = dice
                    .choice([Link::Nic, Link::Nic, Link::Host, link])
                    .unwrap();
                let flags = dice
                    .choice([SYN, SYN, SYN | ACK, SYN | ACK, ACK, ACK, FIN | ACK, RST])
                    .unwrap();
                let kind = match dice.u8(..10) {
                    0 => Kind::Udp,
                    1 => Kind::Raw(47),
                    2 => Kind::Echo {
                        request: dice.bool(),
                        identifier: dice.u16(..2),
                    },
                    _ if from == Link::Nic && flags == RST && dice.bool() => Kind::Tcp(RST | ACK),
                    _ => Kind::Tcp(flags),
                };
                let port = dice.u16(1..=3);
                let peer = dice.choice([
                    at(case.peer, 1),
                    at(case.peer, 1),
                    at(case.peer, 2),
                    at(case.stranger, 1),
                ]);
                let peer = peer.unwrap().parse().unwrap();
                // A bare SYN has no number that could be wrong.
                let wild = from == Link::Nic && flags != SYN && dice.u8(..5) == 0;
                let sample = match from {
                    Link::Nic if wild => Sample {
                        from: peer,
                        ..case.inbound(port, flags).numbers(WILD, WILD)
                    },
                    Link::Nic => Sample {
                        from: peer,
                        ..case.inbound(port, flags)
                    },
                    _ => Sample {
                        to: peer,
                        ..case.outbound(port, flags)
                    },
                };
                let payload = &[0; 24][..if matches!(kind, Kind::Tcp(_)) { 0 } else { 24 }];
                let frame = Sample { kind, ..sample }.payload(payload).frame();
                let ip = parse_ip(&frame);
                let expected = match from {
                    Link::Nic => model.receive(ip.inbound(), kind, wild, case.now),
                    _ => model
                        .send(from, ip.outbound(), kind, case.now)
                        .then_some(Link::Nic),
                };
                // Fragments, in any order, make no difference.
                let mut pieces = if dice.u8(..8) == 0 {
                    reshape::fragments(&frame, step, 8)
                } else {
                    vec![frame]
                };
                dice.shuffle(&mut pieces);
                let verdicts: Vec<_> = pieces
                    .into_iter()
                    .map(|piece| case.verdict(from, piece))
                    .collect();
                let found = match verdicts.last() {
                    Some(&Verdict::Forward { to, .. }) => Some(to),
                    _ => None,
                };
                assert_eq!(
                    found, expected,
                    "seed {seed}, step {step}: {ip:?} from {from}"
                );
                let places = [Some(Link::Host), None, Some(Link::Nic)];
                tally[places.iter().position(|&place| place == found).unwrap_or(3)] += 1;
            }
        }
    }
    tally
}

#[test]
fn the_switch_agrees_with_the_model() {
    let seeds = std::env::var("USNET_MODEL_SEEDS").map_or(500, |seeds| seeds.parse().unwrap());
    let tallies: Vec<_> = (0..seeds).map(run).collect();
    for outcome in 0..4 {
        let count: usize = tallies.iter().map(|tally| tally[outcome]).sum();
        assert!(count > 20 * seeds as usize, "outcome {outcome} is rare");
    }
}
