//! CPU time and system calls. These tests count; none depends on the machine's throughput.

use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use usnet_control::{Claim, Protocol};
use usnet_packet::{Batch, Pool};
use usnet_testkit::frames::Sample;
use usnet_tests::rig::{CLIENT, SERVER, Setup, TIMEOUT, Testbed, wait_until};

use crate::support::{at, echo, open_echo, ping, send_hello, wait_for_neighbour};

/// The processor time of some processes, with that of their threads that have ended.
fn processor_time(processes: &[u32]) -> Duration {
    let clock = |&id: &u32| clock_getcpuclockid(Pid::from_raw(id as i32)).unwrap();
    let time = |id| Duration::from(clock(id).now().unwrap());
    processes.iter().map(time).sum()
}

pub(crate) fn an_idle_daemon_and_service_use_under_one_percent_of_a_core(setup: Setup) {
    let bed = Testbed::new(setup);
    let (daemon, service) = (bed.daemon(), bed.service("serve [::]:80"));
    let _peer = bed.kernel_service(&bed.client, "[::]:80");
    // With a kernel flow in the table and connections open.
    echo(&bed.server, at(CLIENT[0], 80), 100);
    let streams = SERVER.map(|address| open_echo(&bed.client, at(address, 80)));
    streams.iter().for_each(ping);
    let processes = [
        daemon.id(),
        bed.control().status().unwrap().forwarder,
        service.id(),
    ];

    let (start, before) = (Instant::now(), processor_time(&processes));
    std::thread::sleep(Duration::from_secs(3));
    let used = processor_time(&processes) - before;
    assert!(
        before > Duration::ZERO && used < start.elapsed() / 100,
        "{used:?}"
    );
}

/// Nothing else is sent, so a packet stuck in a batch would move only with a retransmission, after
/// at least 200 ms. A thousand of those would take twice `TIMEOUT`.
pub(crate) fn a_single_request_is_forwarded_without_waiting_for_another_packet(setup: Setup) {
    let bed = Testbed::new(setup);
    let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    let (stream, start) = (open_echo(&bed.client, at(SERVER[0], 80)), Instant::now());
    for _ in 0..1000 {
        ping(&stream);
        assert!(start.elapsed() < TIMEOUT);
    }
}

pub(crate) fn the_switch_makes_far_fewer_system_calls_than_it_moves_frames(setup: Setup) {
    const FRAMES: u64 = 2000;
    let bed = Testbed::new(setup);
    let _daemon = bed.daemon();
    let mut endpoint = bed.control();
    let mut channel = endpoint.attach("wire", &[]).unwrap().queues;
    endpoint
        .claim(Claim::port(Protocol::UDP, SERVER[0], 9), None)
        .unwrap();
    let peer = send_hello(&bed, 9);
    wait_for_neighbour(&bed);

    // Frames pile up in both directions while the forwarder is stopped.
    let (before, forwarder) = (bed.status(), endpoint.status().unwrap().forwarder);
    let mut strace = bed.server.start(&format!(
        "strace --follow-forks --summary-only --attach {forwarder}"
    ));
    strace.wait_for_text("attached");
    let signal = |signal| kill(Pid::from_raw(forwarder as i32), signal).unwrap();
    signal(Signal::SIGSTOP);
    let mut outgoing = Sample::udp("198.51.100.1:9", "198.51.100.2:9");
    outgoing.macs.0 = before.interface.mac;
    let mut pool = Pool::default();
    for _ in 0..FRAMES {
        peer.send_to(b"incoming", at(SERVER[0], 9)).unwrap();
        channel.transmit[0]
            .enqueue(outgoing.frame(), &mut pool)
            .unwrap();
    }
    channel.transmit[0].flush(&mut pool);
    signal(Signal::SIGCONT);
    let mut batch = Batch::default();
    let mut arrived = 0;
    wait_until("the frames", || {
        while !channel.receive[0].prepare_to_sleep() {
            channel.receive[0].dequeue(&mut batch, &mut pool).unwrap();
            arrived += batch.drain().count() as u64;
        }
        arrived >= FRAMES
    });
    wait_until("the other frames", || {
        bed.status().frames["nic"].sent >= before.frames["nic"].sent + FRAMES
    });

    strace.stop(Signal::SIGINT);
    let summary = strace.stderr();
    let total = summary
        .lines()
        .find(|line| line.ends_with("total"))
        .expect(&summary);
    let calls: u64 = total.split_whitespace().nth(3).unwrap().parse().unwrap();
    assert!(calls < 2 * FRAMES / 10, "{summary}");
}
