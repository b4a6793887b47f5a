//! What the switch says it would do, against what it then does.

use usnet_control::PacketQuery;

use super::agreement::random_claim;
use super::*;

#[test]
fn an_explanation_foretells_the_verdict() {
    let mut seen = BTreeMap::new();
    for seed in 0..300 {
        let mut dice = fastrand::Rng::with_seed(seed);
        let mut case = dice.choice(cases()).unwrap();
        case.switch.set_silent(dice.u8(..4) == 0);
        for _ in 0..dice.u8(..6) {
            let link = dice.choice([Link::Host, ALICE, BOB, ROOT]).unwrap();
            let _ = case.try_claim(link, random_claim(&case, &mut dice));
        }
        for _ in 0..40 {
            let ends = [case.host, case.host, case.peer, case.stranger, case.group];
            let [from, to] = [(); 2].map(|()| {
                let port = dice.choice([1, 2, 40_000]).unwrap();
                SocketAddr::new(dice.choice(ends).unwrap(), port)
            });
            // Only datagrams leave, so that each packet fits whatever flow there is.
            let kind = match dice.bool() && from.ip() != case.host {
                true => Kind::Tcp(SYN),
                false => Kind::Udp,
            };
            let question = PacketQuery {
                protocol: if matches!(kind, Kind::Udp) {
                    Protocol::UDP
                } else {
                    Protocol::TCP
                },
                source: from.ip(),
                source_port: from.port(),
                destination: to.ip(),
                destination_port: to.port(),
            };
            let Prediction {
                from: link,
                action: fate,
                cause: ground,
            } = case.switch.explain(WIRE, &question, 0, case.now);
            let sample = Sample::new(&from.to_string(), &to.to_string(), kind);
            let sample = if link == Link::Nic {
                sample
            } else {
                sample.outgoing()
            };
            let happened = match case.verdict(link, sample.frame()) {
                Verdict::Forward { to, .. } => Action::Forward(vec![to]),
                Verdict::Flood => {
                    let audience =
                        std::collections::BTreeSet::from_iter(case.switch.flood_targets());
                    Action::Forward(audience.into_iter().copied().collect())
                }
                Verdict::Answer { refuses } => Action::Answer { refuses },
                Verdict::Drop(reason) => Action::Drop(reason),
                other => panic!("{other:?}"),
            };
            assert_eq!(
                fate, happened,
                "seed {seed}: {question:?} from {link}: {ground:?}"
            );
            let ground = format!("{ground:?}");
            *seen.entry(ground[..4].to_owned()).or_insert(0) += 1;
        }
    }
    assert!(
        seen.len() == 3 && seen.values().all(|&count| count > 50),
        "{seen:?}"
    );
}
