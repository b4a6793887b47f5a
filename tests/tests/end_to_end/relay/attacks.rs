//! The shapes of known attacks on Linux's TCP, sent by a scripted peer, and what the kernel sees of them.

use std::cell::Cell;
use std::io::{Read, Write};
use std::net::TcpListener;

use usnet_packet::{Content, Mac, Packet, TcpFlags};
use usnet_testkit::frames::Sample;
use usnet_tests::pattern::pattern;
use usnet_tests::rig::{CLIENT, Injector, SERVER, TIMEOUT, number_after, wait_until};
use usnet_tests::syn_flood::SynFlood;

use super::site::{Site, TcpInput};
use crate::support::{at, echo};

const LEN: usize = 200;

/// What a kernel has seen of the attacks.
#[derive(Debug, PartialEq)]
struct Seen {
    mss: u32,
    has_sack_blocks: bool,
    has_gaps: bool,
    has_overlaps: bool,
}

/// The peer's end of a connection. Its stream begins at sequence number 1.
struct Attacker {
    wire: Injector,
    mac: Mac,
    /// The sequence number of the server's first byte.
    start: u32,
}

impl Attacker {
    fn segment(&self, flags: u8, position: usize) -> Sample {
        let [from, to] = [at(CLIENT[0], 999), at(SERVER[0], 80)].map(|it| it.to_string());
        Sample::tcp(&from, &to, flags).numbers(1 + position as u32, self.start)
    }

    fn send(&mut self, sample: Sample) {
        self.wire.send(self.mac, &sample.frame());
    }

    /// Waits for a segment that ends with a SYN or with data, and returns its sequence number.
    fn wait_for_segment(&mut self, is_syn: bool) -> u32 {
        let sequence = Cell::new(0);
        self.wire
            .wait_for(|frame| match Packet::parse(frame).map(|it| it.content) {
                Ok(Content::Ip(ip)) => ip.tcp(frame).is_some_and(|tcp| {
                    sequence.set(tcp.sequence);
                    tcp.end != tcp.sequence && tcp.flags.has(TcpFlags::SYN) == is_syn
                }),
                _ => false,
            });
        sequence.get()
    }

    /// Offers an MSS of 48 and SACK, as CVE-2019-11477 and CVE-2019-11479 do.
    fn connect(&mut self) {
        let options = vec![2, 4, 0, 48, 4, 2, 1, 1];
        self.send(Sample {
            options,
            ..self.segment(TcpFlags::SYN, 0).numbers(0, 0)
        });
        self.start = self.wait_for_segment(true).wrapping_add(1);
        self.send(self.segment(TcpFlags::ACK, 0));
    }

    fn flood_with_sacks(&mut self) {
        self.wait_for_segment(false);
        for round in 0..200 {
            let edges = (0..8).map(|edge| self.start.wrapping_add(48 + round % 7 * 8 + edge * 48));
            let options = [1, 1, 5, 34]
                .into_iter()
                .chain(edges.flat_map(u32::to_be_bytes));
            self.send(Sample {
                options: options.collect(),
                ..self.segment(TcpFlags::ACK, 0)
            });
        }
    }

    /// Sends single bytes with gaps between them (CVE-2018-5390), and then pieces that overlap, the last one first.
    fn send_in_pieces(&mut self) {
        let bytes = (1..LEN).step_by(2).map(|at| at..at + 1);
        let overlaps = (0..LEN).step_by(10).rev().map(|at| at..LEN.min(at + 25));
        for range in bytes
            .chain(overlaps)
            .chain((0..LEN).step_by(10).map(|at| at..at + 10))
        {
            self.send(
                self.segment(TcpFlags::ACK, range.start)
                    .payload(&pattern(LEN)[range]),
            );
        }
    }
}

fn attack(site: &Site, flags: &str) -> Seen {
    let peer = "02:00:00:00:00:02";
    site.server.run(&format!(
        "ip neighbour add {} lladdr {peer} dev wire",
        CLIENT[0]
    ));
    let listener = site
        .server
        .inside(|| TcpListener::bind(at(SERVER[0], 80)))
        .unwrap();
    let _daemon = site.daemon_with(flags);
    let mut attacker = Attacker {
        wire: Injector::on(&site.client, "wire"),
        mac: site.status().interface.mac,
        start: 0,
    };
    attacker.connect();
    let (mut stream, _) = listener.accept().unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.write_all(&pattern(10_000)).unwrap();
    attacker.flood_with_sacks();
    attacker.send_in_pieces();
    let mut received = [0; LEN];
    stream.read_exact(&mut received).unwrap();
    assert_eq!(received[..], pattern(LEN));
    let is_counted = |names: &[&str]| names.iter().any(|name| site.server.counter(name) > 0);
    let seen = Seen {
        mss: number_after(" mss:", &site.server.run("ss -Hnti")),
        has_sack_blocks: is_counted(&[
            "TcpExtTCPSackShifted",
            "TcpExtTCPSackShiftFallback",
            "TcpExtTCPSACKDiscard",
        ]),
        has_gaps: is_counted(&["TcpExtTCPOFOQueue"]),
        has_overlaps: is_counted(&["TcpExtTCPOFOMerge", "TcpExtTCPDSACKOldSent"]),
    };
    println!("{flags}: {seen:?}");
    seen
}

pub(super) fn the_known_attacks_reach_an_open_port_and_not_a_relayed_one() {
    let all = |mss, is_seen| Seen {
        mss,
        has_sack_blocks: is_seen,
        has_gaps: is_seen,
        has_overlaps: is_seen,
    };
    assert_eq!(
        attack(&Site::default(), "--allow-kernel tcp:80"),
        all(48, true)
    );
    let site = Site::default();
    let input = TcpInput::of(&site.server);
    assert_eq!(attack(&site, "--relay tcp:80"), all(1448, false));
    input.check();
}

pub(super) fn a_syn_flood_gets_cookies_and_stays_away_from_the_kernel() {
    const SYNS: u32 = 20_000;
    let site = Site::default();
    let mut flood = SynFlood::new(&site, at(SERVER[0], 80));
    let _daemon = site.daemon_with("--relay tcp:80");
    let _service = site.kernel_service(&site.server, "[::]:80");
    for round in 1..=SYNS / 200 {
        flood.send(200);
        echo(&site.client, at(SERVER[0], 80), 100);
        wait_until("the answers", || flood.replies() >= (round * 200).into());
    }
    let sources = site.server.run("ss -Hnta").matches("203.0.113.").count();
    assert!(
        sources <= 1000,
        "the kernel has {sources} of the flood's handshakes"
    );
    wait_until("the counter", || {
        site.counter("TcpExtSyncookiesSent") > SYNS - 1000
    });
}
