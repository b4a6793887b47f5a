//! Fragmented datagrams.

use usnet_packet::Capabilities;
use usnet_packet::offload::fit;

use super::*;

/// The verdict on the last fragment. All others must be queued.
fn last(case: &mut Case, from: Link, mut pieces: Vec<Frame>) -> Verdict {
    let last = pieces.pop().unwrap();
    for piece in pieces {
        assert_eq!(case.verdict(from, piece), Verdict::FragmentQueued);
    }
    case.verdict(from, last)
}

/// What the frame of the last verdict becomes on a link.
fn on(case: &mut Case, link: Capabilities) -> Vec<Frame> {
    let (frame, mut pieces) = (
        std::mem::replace(&mut case.frame, reshape::frame_of(&[])),
        Vec::new(),
    );
    fit(frame, link, &mut Pool::default(), |piece, _| {
        pieces.push(piece)
    })
    .unwrap();
    pieces
}

fn to(verdict: Verdict) -> Option<Link> {
    match verdict {
        Verdict::Forward { to, .. } => Some(to),
        _ => None,
    }
}

#[test]
fn the_kernel_gets_a_datagram_whole_or_in_fragments_that_the_switch_has_made() {
    for_both_versions(|mut case| {
        let [question, answer] = case
            .exchange(1, Kind::Udp)
            .map(|sample| sample.payload(&[7; 4000]));
        let tiny = || {
            reshape::fragments(&answer.frame(), 1, 64)
                .into_iter()
                .rev()
                .collect()
        };
        assert_eq!(
            last(&mut case, Link::Nic, tiny()),
            Verdict::Answer { refuses: true }
        );

        // The kernel's own fragments keep their size, which may be the path's MTU.
        let sent = reshape::fragments(&question.frame(), 2, 1200);
        let lengths: Vec<_> = sent.iter().map(|piece| piece.len()).collect();
        assert_eq!(to(last(&mut case, Link::Kernel, sent)), Some(Link::Nic));
        assert!(
            on(&mut case, Capabilities::offloading(1500))
                .iter()
                .map(|piece| piece.len())
                .eq(lengths)
        );

        assert_eq!(to(last(&mut case, Link::Nic, tiny())), Some(Link::Kernel));
        let whole = on(&mut case, Capabilities::offloading(1500));
        assert!(whole.len() == 1 && whole[0].ends_with(&answer.frame()[26..]));
        assert_eq!(to(last(&mut case, Link::Nic, tiny())), Some(Link::Kernel));
        let ours = on(&mut case, Capabilities::plain(1500));
        assert_eq!(ours.len(), 3);
        assert_eq!(to(last(&mut case, Link::Nic, ours)), Some(Link::Kernel));
        assert!(case.frame.ends_with(&answer.frame()[26..]));
    });
}

#[test]
fn an_endpoint_cannot_hide_its_port_in_fragments_or_evict_anothers_fragments() {
    for_both_versions(|mut case| {
        case.claim(ALICE, udp(case.any, 1));
        let pieces = |case: &Case, port, name| {
            reshape::fragments(
                &case.exchange(port, Kind::Udp)[0]
                    .clone()
                    .payload(&[7; 2000])
                    .frame(),
                name,
                1400,
            )
        };
        let (mut own, others) = (pieces(&case, 1, 1), pieces(&case, 2, 2));
        assert_eq!(
            last(&mut case, ALICE, others),
            Verdict::Drop(DropReason::Spoofed)
        );
        assert_eq!(case.verdict(ALICE, own.remove(0)), Verdict::FragmentQueued);
        for name in 0..1000 {
            case.verdict(BOB, pieces(&case, 1, name).remove(0));
        }
        assert!(case.switch.fragments.take_abandoned(WIRE) > 800);
        assert_eq!(to(last(&mut case, ALICE, own)), Some(Link::Nic));
    });
}
