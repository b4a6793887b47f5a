//! The switch against the model, on seeded random claims, packets and pauses.

use usnet_packet::Cidr;

use super::model::{ENDPOINTS, Model, user};
use super::*;

/// A sequence number outside every window.
const OUT_OF_WINDOW: u32 = 1 << 30;

pub(super) fn random_claim(case: &Case, rng: &mut fastrand::Rng) -> Claim {
    let peer = rng.choice([case.peer, case.stranger]).unwrap();
    let remote = match rng.u8(..6) {
        0 => Some(Remote {
            address: peer.into(),
            port: Some(rng.u16(1..=2)),
        }),
        1 => Some(Remote {
            address: peer.into(),
            port: None,
        }),
        2 => Some(Remote {
            address: Cidr::new(peer, rng.choice([0, 3, 24]).unwrap()),
            port: None,
        }),
        _ => None,
    };
    let address = rng.choice([case.any, case.host]).unwrap();
    let protocol = rng
        .choice([Protocol::TCP, Protocol::TCP, Protocol::UDP])
        .unwrap();
    match rng.u8(..12) {
        0 => whole(Protocol::ANY, address),
        1 => Claim {
            remote,
            ..whole(protocol, address)
        },
        _ => Claim {
            remote,
            ..Claim::port(protocol, address, rng.choice([1, 40_000]).unwrap())
        },
    }
}

/// Returns how many packets went to the kernel, nowhere, to the wire and to an endpoint.
fn run(seed: u64) -> [usize; 4] {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut case = rng.choice(cases()).unwrap();
    let (mut model, mut counts) = (Model::default(), [0; 4]);
    for step in 0..600 {
        let link = rng
            .choice(
                [Link::Kernel]
                    .into_iter()
                    .chain(ENDPOINTS)
                    .collect::<Vec<_>>(),
            )
            .unwrap();
        match rng.u8(..50) {
            0 | 1 => {
                let mut claim = random_claim(&case, &mut rng);
                // The operator's rules are for all addresses.
                if link == Link::Kernel {
                    claim.address = case.any;
                }
                let granted = case.try_claim(link, claim).is_ok();
                assert_eq!(
                    granted,
                    model.claim(claim, link),
                    "seed {seed}, step {step}: {claim} for {link}"
                );
            }
            2 if link != Link::Kernel => {
                model.claims.retain(|&(_, holder)| holder != link);
                case.switch.detach(id(link), case.now);
                assert_eq!(case.attach(Rights::of(user(link))), link);
            }
            3 => {
                case.now += rng.choice([1, 29, 30, 90, 119, 299, 600]).unwrap();
                case.switch.sweep(case.now);
            }
            _ => {
                let from = rng
                    .choice([Link::Nic, Link::Nic, Link::Kernel, link])
                    .unwrap();
                let flags = rng
                    .choice([SYN, SYN, SYN | ACK, SYN | ACK, ACK, ACK, FIN | ACK, RST])
                    .unwrap();
                let kind = match rng.u8(..10) {
                    0 => Kind::Udp,
                    1 => Kind::Raw(47),
                    2 => Kind::Echo {
                        request: rng.bool(),
                        identifier: rng.u16(..2),
                    },
                    _ if from == Link::Nic && flags == RST && rng.bool() => Kind::Tcp(RST | ACK),
                    _ => Kind::Tcp(flags),
                };
                let port = rng.choice([1, 40_000, 3]).unwrap();
                let peer = rng.choice([
                    at(case.peer, 1),
                    at(case.peer, 1),
                    at(case.peer, 2),
                    at(case.stranger, 1),
                ]);
                let peer = peer.unwrap().parse().unwrap();
                // A bare SYN has no number that could be wrong.
                let out_of_window = from == Link::Nic && flags != SYN && rng.u8(..5) == 0;
                let sample = match from {
                    Link::Nic if out_of_window => Sample {
                        from: peer,
                        ..case
                            .inbound(port, flags)
                            .numbers(OUT_OF_WINDOW, OUT_OF_WINDOW)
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
                // The model does not know the services' connections: which are open, and which have
                // outlived their claims. `ownership.rs` tests those.
                let tuple = if from == Link::Nic {
                    ip.inbound()
                } else {
                    ip.outbound()
                };
                let switch = &case.switch;
                let receiver =
                    switch
                        .connections
                        .receiver(&tuple, &switch.topology, WIRE, case.now);
                if (from == Link::Kernel && switch.connections.is_in_use(&tuple, case.now))
                    || (matches!(kind, Kind::Tcp(_))
                        && receiver != model.holder(&tuple).map(|it| it.1))
                {
                    continue;
                }
                let expected = match from {
                    Link::Nic => model.receive(ip.inbound(), kind, out_of_window, case.now),
                    _ => model
                        .send(from, ip.outbound(), kind, case.now)
                        .then_some(Link::Nic),
                };
                // Fragments, in any order, make no difference.
                let mut pieces = if rng.u8(..8) == 0 {
                    reshape::fragments(&frame, step, 8)
                } else {
                    vec![frame]
                };
                rng.shuffle(&mut pieces);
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
                let places = [Some(Link::Kernel), None, Some(Link::Nic)];
                counts[places.iter().position(|&place| place == found).unwrap_or(3)] += 1;
            }
        }
    }
    counts
}

#[test]
fn the_switch_agrees_with_the_model() {
    let seeds = std::env::var("USNET_MODEL_SEEDS").map_or(500, |seeds| seeds.parse().unwrap());
    let runs: Vec<_> = (0..seeds).map(run).collect();
    for outcome in 0..4 {
        let count: usize = runs.iter().map(|counts| counts[outcome]).sum();
        assert!(count > 20 * seeds as usize, "outcome {outcome} is rare");
    }
}
