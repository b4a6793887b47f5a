//! The switch against the model, on seeded random claims, packets and pauses.

use usnet_packet::Cidr;

use super::model::{ENDPOINTS, Model, user};
use super::*;

/// Beyond every window.
const WILD: u32 = 1 << 30;

pub(super) fn random_claim(case: &Case, dice: &mut fastrand::Rng) -> Claim {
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
            address: Cidr::new(peer, dice.choice([0, 3, 24]).unwrap()),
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
            ..Claim::port(protocol, address, dice.choice([1, 40_000]).unwrap())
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
                let mut claim = random_claim(&case, &mut dice);
                // The operator's rules are for all addresses.
                if link == Link::Host {
                    claim.address = case.any;
                }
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
                let port = dice.choice([1, 40_000, 3]).unwrap();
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
                // The model does not know which of the services' connections are open.
                if from == Link::Host && case.switch.has_connection(&ip.outbound(), case.now) {
                    continue;
                }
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
