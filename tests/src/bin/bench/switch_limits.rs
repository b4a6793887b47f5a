//! The switch at its limits: with a full flow table, and with an endpoint that floods it.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use usnet_packet::{Pool, TcpFlags};
use usnet_testkit::frames::Sample;
use usnet_tests::in_memory::{WIRE, switch};
use usnet_tests::rig::{CLIENT, SERVER, Setup, Testbed, memory_of};
use usnetd::switch::{Arrival, Link, MAX_FLOWS, Verdict};

use crate::links::{Server, Side};
use crate::loads;
use crate::statistics::{median, summary};

pub(crate) const FLOWS: &str = "a million flows";
pub(crate) const FLOODED: &str = "beside a flood";
const ESTABLISHED: u32 = 1_000_000;
const UNANSWERED: u32 = 3_000_000;

/// The kernel makes a million connections, and then three times as many SYNs go unanswered.
pub(crate) fn flows() {
    let before = memory_of(std::process::id());
    let (mut switch, pool) = (switch(), &mut Pool::default());
    let mut sample = Sample::tcp("[::]:1", "[::]:1", 0);
    let mut passes = |from, number: u32, flags, sequence, acknowledged| {
        let peer = IpAddr::from([
            0x2001,
            0xdb8,
            1,
            0,
            0,
            0,
            (number >> 16) as u16,
            number as u16,
        ]);
        let (host, peer) = (
            SocketAddr::new(SERVER[1], 40_000),
            SocketAddr::new(peer, 443),
        );
        (sample.from, sample.to) = if from == Link::Kernel {
            (host, peer)
        } else {
            (peer, host)
        };
        sample.kind = usnet_testkit::frames::Kind::Tcp(flags);
        let sample = sample.clone().numbers(sequence, acknowledged);
        let mut frame = if from == Link::Kernel {
            sample.outgoing()
        } else {
            sample
        }
        .frame();
        matches!(
            switch.classify(Arrival::new(WIRE, from, 0), &mut frame, pool),
            Verdict::Forward { .. }
        )
    };
    let (syn, ack) = (TcpFlags::SYN, TcpFlags::ACK);
    for number in 0..ESTABLISHED {
        assert!(passes(Link::Kernel, number, syn, 0, 0));
        assert!(passes(Link::Nic, number, syn | ack, 0, 1));
        assert!(passes(Link::Kernel, number, ack, 1, 1));
    }
    let sent = (ESTABLISHED..ESTABLISHED + UNANSWERED)
        .filter(|&number| passes(Link::Kernel, number, syn, 0, 0));
    let sent = 100.0 * sent.count() as f64 / f64::from(UNANSWERED);
    let kept = (0..ESTABLISHED).filter(|&number| passes(Link::Nic, number, ack, 1, 1));
    let evicted = ESTABLISHED as usize - kept.count();
    let megabytes = (memory_of(std::process::id()) - before) as f64 / 1e6;
    assert_eq!((switch.flows.count(), evicted), (MAX_FLOWS, 0));
    println!("| {FLOWS}: memory of the full table | MB | | {megabytes:.1} | |");
    println!("| {FLOWS}: established ones evicted | flows | | {evicted} | |");
    println!("| {FLOWS}: unanswered ones that found room | % | | {sent:.2} | |");
}

/// One service's keep-alive request rate, alone and while another endpoint keeps its ring full.
pub(crate) fn flooded(setup: Setup, runs: u64, time: Duration, bytes: usize) {
    let (bed, address) = (Testbed::new(setup), SocketAddr::new(SERVER[0], 80));
    let _server = Server::start(&bed, Side::Usnet, [address]);
    let flood = format!(
        "flood {}:7 {}:7 {} {bytes}",
        SERVER[0],
        CLIENT[0],
        time.as_secs() + 5
    );
    let (mut shares, mut floods) = (Vec::new(), Vec::new());
    let keep_alive = |client, address, time| {
        let measurement = loads::keep_alive::<64>(client, address, time).expect_no_failures();
        measurement.work / measurement.seconds
    };
    let forwarded = || bed.status().frames["nic"].sent as f64;
    for _ in 0..runs {
        let alone = keep_alive(&bed.client, address, time);
        let mut flooder = bed.start("bare_endpoint", &flood);
        flooder.wait_for_text("flooding");
        let before = forwarded();
        shares.push(100.0 * keep_alive(&bed.client, address, time) / alone);
        floods.push((forwarded() - before) / time.as_secs_f64() / 1e3);
    }
    println!(
        "| {FLOODED} of {bytes} B: keep-alive requests | % of alone | | {} | |",
        summary(shares)
    );
    println!(
        "| {FLOODED} of {bytes} B: all frames to the wire | k/s | | {:.0} | |",
        median(floods)
    );
}
