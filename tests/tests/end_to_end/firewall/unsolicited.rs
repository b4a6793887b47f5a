//! No unsolicited frame of any kind reaches the kernel's prerouting hook.

use std::net::{IpAddr, UdpSocket};

use usnet_packet::{Frame, Mac, Pool, TcpFlags, solicitation};
use usnet_testkit::frames::reshape::{
    fragment, fragments, frame_of, tagged, with_extension, with_options,
};
use usnet_testkit::frames::{Kind, Sample, link_control};
use usnet_tests::rig::{CLIENT, IS_PROBE, Injector, SERVER, Setup, TIMEOUT, Testbed, wait_until};

use crate::support::{at, open_echo, ping};

/// The one port that is open, and only to the client.
const OPEN: u16 = 9;
/// The kernel has sent a datagram from this port, to the same.
const FLOW_PORT: u16 = 4000;
/// Frames are sent in bursts this small, so that no queue overflows.
const BURST: usize = 50;

/// `connected` is the port of the kernel's connection to the client's port 80.
fn unsolicited(version: usize, connected: u16) -> Vec<Frame> {
    let (server, client, ipv4) = (SERVER[version], CLIENT[version], version == 0);
    let pick = |v4: &str, v6: &str| -> IpAddr { if ipv4 { v4 } else { v6 }.parse().unwrap() };
    let (stranger, all) = (
        pick("203.0.113.9", "2001:db8:1::9"),
        pick("224.0.0.1", "ff02::1"),
    );
    let packet = |from, to, kind| {
        Sample::new(
            &at(client, from).to_string(),
            &at(server, to).to_string(),
            kind,
        )
    };
    let from = |source, mut sample: Sample| {
        sample.from.set_ip(source);
        sample
    };
    let (to_open, answer) = (
        packet(1, OPEN, Kind::Udp),
        packet(FLOW_PORT, FLOW_PORT, Kind::Udp).payload(&[0; 64]),
    );

    // Well-formed packets that belong to no flow.
    let mut samples: Vec<_> = (0..64)
        .map(|flags| packet(1, 22, Kind::Tcp(flags)))
        .collect();
    samples.extend([true, false].map(|request| {
        packet(
            0,
            0,
            Kind::Echo {
                request,
                identifier: 1,
            },
        )
    }));
    samples.extend([
        packet(1, 53, Kind::Udp),
        packet(FLOW_PORT + 1, FLOW_PORT, Kind::Udp),
    ]);
    samples.extend((0..=255).map(|protocol| packet(0, 0, Kind::Raw(protocol)).payload(&[0; 32])));
    let icmp = |kind| packet(0, 0, Kind::Icmp([kind, 0, 0, 0, 0, 0, 0, 0])).payload(&[0; 48]);
    samples.extend((0..=255).map(icmp));
    samples.push(icmp(137).hops(255));
    // An ICMP error that quotes no flow, and a live connection's tuple with the wrong flags.
    let never_sent = Sample::udp(&at(server, 1).to_string(), &at(client, 1).to_string());
    samples.push(Sample::too_big(client, &never_sent.frame(), 1280));
    samples.extend(
        [0, TcpFlags::SYN, TcpFlags::SYN | TcpFlags::FIN]
            .map(|flags| packet(80, connected, Kind::Tcp(flags))),
    );
    // The open port from outside its prefix, and from impossible sources.
    samples.extend(
        [stranger, server, all, pick("127.0.0.1", "::1")]
            .map(|source| from(source, to_open.clone())),
    );
    // Multicast and broadcast.
    for group in [
        all,
        pick("255.255.255.255", "ff02::2"),
        pick("198.51.100.255", "ff02::fb"),
    ] {
        for mut sample in [
            packet(1, 53, Kind::Udp),
            icmp(if ipv4 { 8 } else { 128 }),
            answer.clone(),
        ] {
            sample.to.set_ip(group);
            samples.extend([sample.clone(), sample.broadcast()]);
        }
    }
    samples.push(answer.clone().broadcast());
    // An open TCP port, with flags or options that make no sense.
    samples.push(packet(1, OPEN, Kind::Tcp(TcpFlags::SYN | TcpFlags::FIN)));
    samples.extend([[2, 3, 0, 0], [1, 1, 8, 10]].map(|options| Sample {
        options: options.into(),
        ..packet(1, OPEN, Kind::Tcp(TcpFlags::SYN))
    }));
    samples.extend([
        link_control::dhcp(false, 1),
        link_control::dhcp_v6(false, 1),
    ]);
    samples.extend([
        link_control::router_advertisement(&[]).hops(64),
        link_control::router_advertisement(&[1, 0, 0, 0, 0, 0, 0, 0]),
    ]);
    let mut frames: Vec<_> = samples.iter().map(Sample::frame).collect();
    frames.extend(link_control::membership_queries(64));
    // Non-IP frames: truncated EAPOL and other ethertypes. Also a corrupt ARP request or neighbour
    // solicitation.
    let eapol = link_control::eapol(99);
    frames.extend(
        [[0x88, 0xcc], [0x88, 0x47], [0, 9]]
            .map(|kind| frame_of(&[&eapol[..12], &kind, &eapol[14..]].concat())),
    );
    let mut question = solicitation([2; 6], client, server, &mut Pool::default()).unwrap();
    question[21] = 99;
    frames.extend([eapol, question]);

    // Packets that would pass, each with one defect.
    for good in [to_open.frame(), answer.frame()] {
        let mut damaged = frame_of(&good);
        *damaged.last_mut().unwrap() ^= 1;
        frames.extend([damaged, frame_of(&good[..good.len() - 1])]);
        frames.extend([0x8100, 0x88a8].map(|protocol| tagged(&good, protocol, 7)));
        frames.push(tagged(&tagged(&good, 0x8100, 0), 0x8100, 0));
        if ipv4 {
            let route = |kind| [kind, 7, 8, 203, 0, 113, 9];
            let options = [&route(131)[..], &route(137), &[7, 9, 4, 0], &[134, 4, 0, 0]];
            frames.extend(options.map(|options| with_options(&good, options)));
        } else {
            let padded = with_extension(&good, 0, &[1, 4, 0, 0, 0, 0]);
            frames.extend([0, 2, 4].map(|kind| with_extension(&good, 43, &[kind, 0, 0, 0, 0, 0])));
            frames.push(with_extension(&good, 60, &[30, 4, 0, 0, 0, 0]));
            frames.push(with_extension(&padded, 60, &[1, 4, 0, 0, 0, 0]));
        }
    }
    // Unsolicited packets with a priority tag, or in fragments.
    for closed in [
        packet(1, 22, Kind::Tcp(TcpFlags::SYN)),
        packet(1, 53, Kind::Udp),
    ] {
        let mut to_all = closed.clone().broadcast().payload(&[0; 64]);
        to_all.to.set_ip(all);
        let closed = closed.payload(&[0; 64]).frame();
        frames.push(tagged(&closed, 0x8100, 0));
        frames.extend(fragments(&closed, 1, 8).into_iter().rev());
        frames.extend(fragments(&to_all.frame(), 2, 32));
    }
    // Overlapping and incomplete fragments of a reply, and a fragmented router advertisement.
    frames.extend([0..32, 24..48, 32..99].map(|bytes| fragment(&answer.frame(), 3, bytes)));
    frames.push(fragment(&answer.frame(), 4, 0..32));
    frames.extend(fragments(
        &link_control::router_advertisement(&[]).frame(),
        5,
        8,
    ));
    frames
}

/// Sends frames in bursts, each followed by a marker to the open port.
struct Bursts {
    injector: Injector,
    mac: Mac,
    markers: UdpSocket,
    count: usize,
}

impl Bursts {
    /// Returns once the last marker has arrived. With several workers it may have overtaken other
    /// frames, which are then still on their way.
    fn send(&mut self, frames: &[Frame]) {
        let [from, to] = [at(CLIENT[0], 1), at(SERVER[0], OPEN)].map(|end| end.to_string());
        let marker = Sample::udp(&from, &to).payload(b"mark").frame();
        for burst in frames.chunks(BURST) {
            for frame in burst.iter().chain([&marker]) {
                self.injector.send(self.mac, frame);
            }
            while self.markers.recv(&mut [0; 99]).unwrap() != 4 {}
            self.count += 1;
        }
    }

    /// The packets other than markers that the hook has seen so far.
    fn seen_by_hook(&self, bed: &Testbed) -> usize {
        bed.server.nft_counter("inet watch seen") as usize - self.count
    }
}

pub(crate) fn no_unsolicited_frame_reaches_prerouting(setup: Setup) {
    let bed = Testbed::new(setup);
    let _servers = [(&bed.server, "[::]:22"), (&bed.client, "[::]:80")]
        .map(|(host, port)| bed.kernel_service(host, port));
    let [markers, asker, _resolver] = [OPEN, FLOW_PORT, 53].map(|port| {
        bed.server
            .inside(|| UdpSocket::bind(format!("[::]:{port}")))
            .unwrap()
    });
    for socket in [&markers, &asker] {
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    }
    let open = CLIENT
        .map(|client| format!("udp:{OPEN}@{client},tcp:{OPEN}@{client}"))
        .join(",");
    let mut daemon = bed.daemon_with(&format!("--allow-kernel {open}"));
    let mac = bed.status().interface.mac;
    let streams = CLIENT.map(|client| open_echo(&bed.server, at(client, 80)));
    streams.iter().for_each(ping);
    let ports = streams
        .each_ref()
        .map(|stream| stream.local_addr().unwrap().port());
    let frames: Vec<_> = (0..2)
        .flat_map(|version| unsolicited(version, ports[version]))
        .collect();

    // From here on the client's kernel is cut off, so its neighbour discovery cannot disturb the
    // counts.
    let mut bursts = Bursts {
        injector: Injector::on(&bed.client, "wire"),
        mac,
        markers,
        count: 0,
    };
    let chain = "add chain inet watch early { type filter hook prerouting priority -500; }";
    bed.server.run(&format!("nft add table inet watch; add counter inet watch seen; {chain}; \
        add counter inet watch probes; add rule inet watch early {IS_PROBE} counter name probes accept; \
        add rule inet watch early counter name seen"));
    wait_until("the firewall", || bed.applies_host_firewall());
    for client in CLIENT {
        asker.send_to(b"?", at(client, FLOW_PORT)).unwrap();
    }
    wait_until("the flows", || bed.control().status().unwrap().flows == 4);
    let to_kernel = || {
        bed.status().frames["host"].sent as usize
            - bed.server.nft_counter("inet watch probes") as usize
    };
    let before = to_kernel();
    bed.server.run("nft reset counter inet watch seen");
    bursts.send(&frames);
    assert_eq!(bursts.seen_by_hook(&bed), 0);
    // The hook sees only IP and no unknown VLAN, so also check all that the switch gave the kernel.
    wait_until("the last probe", || to_kernel() - before == bursts.count);
    assert_eq!(
        ["IpReasmReqds", "Ip6ReasmReqds"].map(|name| bed.server.counter(name)),
        [0; 2]
    );

    // Arbitrary sequence and ACK numbers are both in the window about once in a billion runs.
    let guessed = [0, 1].map(|version| {
        let [from, to] = [at(CLIENT[version], 80), at(SERVER[version], ports[version])]
            .map(|end| end.to_string());
        Sample::tcp(&from, &to, TcpFlags::ACK).frame()
    });
    bursts.send(&guessed);
    for reason in [
        "unsolicited",
        "out_of_window",
        "malformed",
        "bad_checksum",
        "martian",
        "bad_fragment",
        "source_route",
        "ip_options",
        "ethertype",
    ] {
        wait_until(reason, || bed.status().dropped[reason] > 0);
    }
    assert_eq!(bursts.seen_by_hook(&bed), 0);

    let sees_tags = ["packet", "xdp", "virtio"].contains(&setup.backend);
    assert_eq!(bed.status().dropped["vlan"] > 0, sees_tags);

    // Controls: without their defects the packets do pass, and without the switch nearly all do.
    let good = (0..2).flat_map(|version| {
        let [from, to] = [CLIENT, SERVER].map(|host| at(host[version], FLOW_PORT).to_string());
        let answer = Sample::udp(&from, &to).payload(&[0; 64]).frame();
        let with_harmless_options = match version {
            0 => with_options(&answer, &[1, 7, 7, 4, 0, 0, 0, 0]),
            _ => with_extension(&answer, 60, &[1, 4, 0, 0, 0, 0]),
        };
        let priority = sees_tags.then(|| tagged(&answer, 0x8100, 0xa000));
        let others = [with_harmless_options, priority.unwrap_or(frame_of(&answer))];
        fragments(&answer, 6, 8).into_iter().chain(others)
    });
    bursts.send(&Vec::from_iter(good));
    for _ in 0..6 {
        assert_eq!(asker.recv(&mut [0; 99]).unwrap(), 64);
    }
    assert_eq!(bursts.seen_by_hook(&bed), 6);
    wait_until("the counters", || to_kernel() - before == bursts.count + 6);
    daemon.stop(nix::sys::signal::Signal::SIGTERM);
    bursts.send(&frames);
    assert!(bursts.seen_by_hook(&bed) > frames.len() * 9 / 10);
}
