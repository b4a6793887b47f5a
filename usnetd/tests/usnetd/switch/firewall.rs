//! Which packets wait for the host's firewall, and what its NAT does to them.

use usnet_packet::probe;

use super::*;

trait FirewallSteps {
    fn query(&mut self, from: Link, sample: &Sample) -> Option<FirewallQuery>;
    /// Expects a query for the packet, admits it, and classifies it again.
    fn admit(&mut self, from: Link, sample: &Sample, wire: Option<Tuple>) -> Outcome;
    fn take_conntrack_deletions(&mut self) -> usize;
}

impl FirewallSteps for Case {
    fn query(&mut self, from: Link, sample: &Sample) -> Option<FirewallQuery> {
        match self.verdict(from, sample.frame()) {
            Verdict::AskFirewall(query) => Some(query),
            _ => None,
        }
    }

    fn admit(&mut self, from: Link, sample: &Sample, wire: Option<Tuple>) -> Outcome {
        let FirewallQuery { tuple, kind, .. } = self.query(from, sample).unwrap();
        self.switch
            .connections
            .handle_firewall_event(FirewallEvent::Admit(Admission {
                tuple,
                kind,
                translation: wire.map(|wire| Translation {
                    wire,
                    next_hop: None,
                }),
                in_conntrack: kind == probe::Kind::Syn,
            }));
        let outcome = self.classify(from, sample.frame());
        self.switch.connections.end_admission();
        for event in self.switch.connections.firewall_events().clone() {
            self.switch.connections.handle_firewall_event(event);
        }
        outcome
    }

    fn take_conntrack_deletions(&mut self) -> usize {
        let events = std::iter::from_fn(|| self.switch.connections.next_firewall_event());
        events
            .filter(|it| matches!(it, FirewallEvent::DeleteConntrack(_)))
            .count()
    }
}

fn with_rules(test: impl Fn(Case)) {
    for_both_versions(|mut case| {
        case.switch.topology.has_firewall = true;
        case.claim(ALICE, tcp(case.any, 80));
        case.claim(ALICE, udp(case.any, 80));
        test(case);
    });
}

#[test]
fn no_segment_passes_either_way_without_a_connection_and_every_syn_is_asked_about() {
    with_rules(|mut case| {
        for flags in [SYN, SYN | ACK, ACK, FIN | ACK, RST] {
            assert!(case.query(Link::Nic, &case.inbound(80, flags)).is_some());
            assert!(case.query(ALICE, &case.outbound(80, flags)).is_some());
        }
        assert_eq!(
            case.admit(Link::Nic, &case.inbound(80, SYN), None),
            Ok(ALICE)
        );
        assert_eq!(
            (case.send(ALICE, 80, SYN | ACK), case.wire(80, ACK)),
            (OUT, Ok(ALICE))
        );
        assert!(case.query(Link::Nic, &case.inbound(80, SYN)).is_some());

        assert_eq!(case.take_conntrack_deletions(), 0);
        assert_eq!(
            (case.send(ALICE, 80, FIN | ACK), case.wire(80, FIN | ACK)),
            (OUT, Ok(ALICE))
        );
        assert_eq!(case.take_conntrack_deletions(), 1);
    });
}

#[test]
fn a_closed_port_answers_only_whom_the_firewall_admits() {
    with_rules(|mut case| {
        assert_eq!(
            case.admit(Link::Nic, &case.inbound(81, SYN), None),
            UNSOLICITED
        );
        assert!(
            parse_ip(&case.frame)
                .tcp(&case.frame)
                .unwrap()
                .flags
                .has(RST)
        );
        assert_eq!(case.take_conntrack_deletions(), 1);
    });
}

#[test]
fn a_udp_flow_is_asked_about_each_second_until_it_is_answered() {
    with_rules(|mut case| {
        let [out, back] = case.exchange(80, Kind::Udp);
        for _ in 0..2 {
            case.now += 1;
            assert_eq!(case.admit(Link::Nic, &back, None), Ok(ALICE));
            assert_eq!(case.arrives(&back), Ok(ALICE));
        }
        case.now += 20;
        assert_eq!(case.classify(ALICE, out.frame()), OUT);
        case.now += 100;
        assert_eq!(case.arrives(&back), Ok(ALICE));
    });
}

#[test]
fn the_kernels_own_ports_and_an_endpoints_own_address_are_not_asked_about() {
    with_rules(|mut case| {
        case.claim(Link::Kernel, tcp(case.any, 22));
        assert_eq!(case.wire(22, SYN), TO_KERNEL);
        case.claim(ROOT, tcp(case.stranger, 81));
        let mut syn = case.inbound(81, SYN);
        syn.to.set_ip(case.stranger);
        assert_eq!(case.arrives(&syn), Ok(ROOT));
    });
}

#[test]
fn nat_changes_both_directions_and_icmp_errors_and_keeps_checksums_right() {
    with_rules(|mut case| {
        let own = parse_ip(&case.outbound(80, SYN).frame()).outbound();
        let wire = Tuple {
            local_port: 5000,
            remote: case.stranger,
            ..own
        };
        let seen = |case: &Case| {
            let ip = parse_ip(&case.frame);
            assert_eq!(ip.validate(&case.frame), Ok(()));
            ip.icmp_error(&case.frame)
                .map_or(ip.inbound(), |it| it.tuple)
        };
        assert_eq!(case.admit(ALICE, &case.outbound(80, SYN), Some(wire)), OUT);
        assert_eq!(seen(&case), wire.reversed());

        let too_big = Sample::too_big(case.peer, &case.frame, 1280);
        assert_eq!((case.arrives(&too_big), seen(&case)), (Ok(ALICE), own));
        let mut answer = case.inbound(5000, SYN | ACK);
        answer.from.set_ip(case.stranger);
        assert_eq!((case.arrives(&answer), seen(&case)), (Ok(ALICE), own));
        assert_eq!(
            (case.send(ALICE, 80, ACK), seen(&case)),
            (OUT, wire.reversed())
        );
    });
}

#[test]
fn a_connection_that_opens_slowly_is_asked_about_again_to_get_its_entry_back() {
    with_rules(|mut case| {
        let syn = case.inbound(80, SYN);
        assert_eq!(case.admit(Link::Nic, &syn, None), Ok(ALICE));
        assert_eq!(case.send(ALICE, 80, SYN | ACK), OUT);
        case.now += 3;
        case.switch.sweep(case.now);
        assert_eq!(case.take_conntrack_deletions(), 1);

        let ack = case.inbound(80, ACK);
        assert_eq!(case.query(Link::Nic, &ack).unwrap().kind, probe::Kind::Syn);
        assert_eq!(case.admit(Link::Nic, &ack, None), Ok(ALICE));
        assert_eq!(case.wire(80, ACK), Ok(ALICE));
        case.now += 3;
        case.switch.sweep(case.now);
        assert!(matches!(
            Vec::from(case.switch.connections.firewall_events().clone())[..],
            [FirewallEvent::RefreshConntrack(_)]
        ));
    });
}

#[test]
fn a_redirected_udp_flow_is_asked_about_again_with_the_port_that_the_peer_sends_to() {
    with_rules(|mut case| {
        let [[_, own], [_, redirected]] = [80, 514].map(|port| case.exchange(port, Kind::Udp));
        let wire = parse_ip(&redirected.frame()).inbound();
        assert_eq!(case.admit(Link::Nic, &own, Some(wire)), Ok(ALICE));
        assert_eq!(case.arrives(&redirected), Ok(ALICE));
        case.now += 1;
        assert_eq!(case.query(Link::Nic, &redirected).unwrap().tuple, wire);
        assert_eq!(parse_ip(&case.frame).inbound(), wire);
    });
}

#[test]
fn only_a_frame_from_a_claim_may_leave_after_its_sender_has_gone() {
    with_rules(|mut case| {
        let sender_verified = |case: &mut Case, from, port| {
            let reset = case.outbound(port, RST);
            case.query(from, &reset).unwrap().sender_verified
        };
        let rights = Rights {
            learns_flows: true,
            ..Rights::of(1234)
        };
        let learner = Link::Endpoint(case.switch.topology.attach(WIRE, rights));
        assert!(sender_verified(&mut case, ALICE, 80));
        assert!(!sender_verified(&mut case, learner, 81));
    });
}

#[test]
fn a_reset_is_never_held_back_on_a_known_connection() {
    with_rules(|mut case| {
        let syn = case.inbound(80, SYN);
        assert_eq!(case.admit(Link::Nic, &syn, None), Ok(ALICE));
        case.now += 3;
        case.switch.sweep(case.now);
        assert_eq!(case.wire(80, RST), Ok(ALICE));
    });
}
