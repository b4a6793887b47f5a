//! What the switch says it would do, against what it then does.

use usnet_control::PacketQuery;

use super::agreement::random_claim;
use super::*;

#[test]
fn an_explanation_predicts_the_verdict() {
    let mut seen = BTreeMap::new();
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut case = rng.choice(cases()).unwrap();
        case.switch.topology.is_silent = rng.u8(..4) == 0;
        for _ in 0..rng.u8(..6) {
            let link = rng.choice([Link::Kernel, ALICE, BOB, ROOT]).unwrap();
            let _ = case.try_claim(link, random_claim(&case, &mut rng));
        }
        for _ in 0..40 {
            let ends = [case.host, case.host, case.peer, case.stranger, case.group];
            let [from, to] = [(); 2].map(|()| {
                let port = rng.choice([1, 2, 40_000]).unwrap();
                SocketAddr::new(rng.choice(ends).unwrap(), port)
            });
            // Only datagrams leave, so that each packet fits whatever flow there is.
            let kind = match rng.bool() && from.ip() != case.host {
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
                action,
                cause,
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
                    let targets = BTreeSet::from_iter(&case.switch.flooder.targets);
                    Action::Forward(targets.into_iter().copied().collect())
                }
                Verdict::Answer { refuses } => Action::Answer { refuses },
                Verdict::Drop(reason) => Action::Drop(reason),
                other => panic!("{other:?}"),
            };
            assert_eq!(
                action, happened,
                "seed {seed}: {question:?} from {link}: {cause:?}"
            );
            let cause = format!("{cause:?}");
            *seen.entry(cause[..4].to_owned()).or_insert(0) += 1;
        }
    }
    assert!(
        seen.len() == 3 && seen.values().all(|&count| count > 50),
        "{seen:?}"
    );
}
