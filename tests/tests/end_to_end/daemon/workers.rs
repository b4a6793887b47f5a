//! Several workers in the switch, and several shards in a service.

use std::collections::BTreeSet;
use std::fs;
use std::net::UdpSocket;
use std::path::PathBuf;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use usnet_tests::rig::{CLIENT, SERVER, Setup, Testbed, number_after};

use crate::support::{
    assert_has, at, echo, finish_echo, open_echo, ping, thread_status, threads_named,
    wait_for_polling,
};

fn workers(bed: &Testbed) -> Vec<PathBuf> {
    threads_named(bed.control().status().unwrap().forwarder, "usnetd-worker")
}

/// The processors that the tests may use.
fn processors() -> Vec<usize> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
    Vec::from_iter((0..CpuSet::count()).filter(|&it| allowed.is_set(it).unwrap()))
}

/// Sends numbered datagrams on all flows in turn, and checks the order of the echoes. Callers send
/// too few to overflow a queue.
fn exchange(flows: &[UdpSocket], numbers: std::ops::Range<u32>) {
    for number in numbers.clone() {
        for flow in flows {
            flow.send(&number.to_be_bytes()).unwrap();
        }
    }
    for flow in flows {
        let mut answer = [0; 4];
        let mut next = || flow.recv(&mut answer).map(|_| u32::from_be_bytes(answer));
        let answers = Vec::from_iter(numbers.clone().map(|_| next().unwrap()));
        assert_eq!(answers, Vec::from_iter(numbers.clone()));
    }
}

pub(crate) fn every_worker_is_used_and_each_flow_keeps_its_order(setup: Setup) {
    let (bed, processors) = (Testbed::new(setup), processors());
    // veth preserves order only for frames sent from one CPU.
    let list = Vec::from_iter(processors.iter().map(usize::to_string)).join(",");
    let _daemon = bed.daemon_with(&format!("--pin-worker {list}"));
    let service = bed.service("udp-echo [::]:7");
    let flows = Vec::from_iter((0..64).map(|number| {
        let flow = bed
            .client
            .udp(at(CLIENT[number % 2], 20_000 + number as u16));
        flow.connect(at(SERVER[number % 2], 7)).unwrap();
        flow
    }));
    let all = [workers(&bed), threads_named(service.id(), "usnet")];
    assert_eq!((all[0].len(), all[1].len()), setup.threads);
    let time = |thread: &PathBuf| {
        number_after::<u64>("", &fs::read_to_string(thread.join("schedstat")).unwrap())
    };

    bed.client.inside(|| {
        let mut one = CpuSet::new();
        one.set(processors[0]).unwrap();
        sched_setaffinity(Pid::from_raw(0), &one).unwrap();
        // Warm up, so that each shard has resolved its neighbours.
        flows.chunks(1).for_each(|flow| exchange(flow, 0..1));
        let before = all.each_ref().map(|it| Vec::from_iter(it.iter().map(time)));
        for round in 0..20 {
            let numbers = 16 * round..16 * (round + 1);
            (flows.chunks(8)).for_each(|some| exchange(some, numbers.clone()));
        }
        for (threads, before) in all.iter().zip(before) {
            let used = Vec::from_iter(threads.iter().zip(before).map(|(it, then)| time(it) - then));
            let most = used.iter().max().unwrap();
            assert!(used.iter().all(|time| 50 * time > *most), "{used:?}");
        }
    });
}

pub(crate) fn the_kernels_flows_are_spread_over_workers_and_all_listed(setup: Setup) {
    let bed = Testbed::new(setup);
    let (_daemon, _peer) = (bed.daemon(), bed.kernel_service(&bed.client, "[::]:80"));
    let streams = (0..40).map(|number| open_echo(&bed.server, at(CLIENT[number % 2], 80)));
    let streams = Vec::from_iter(streams);
    streams.iter().for_each(ping);

    let listed = bed.json("flows");
    let listed = (listed.as_array().unwrap().iter()).filter(|flow| flow["state"] == "established");
    let listed = Vec::from_iter(listed.map(|flow| flow["local"].as_str().unwrap().to_owned()));
    let open = streams
        .iter()
        .map(|it| it.local_addr().unwrap().to_string());
    assert_eq!(listed.len(), streams.len());
    assert_eq!(BTreeSet::from_iter(listed), BTreeSet::from_iter(open));
    for stream in &streams[..8] {
        let (peer, own) = (stream.peer_addr().unwrap(), stream.local_addr().unwrap());
        let answer = bed.ctl(&format!("explain tcp {peer} {own}"));
        assert_has(&answer, &["belongs to the flow"]);
    }
    streams.iter().for_each(|it| finish_echo(it, 100_000));
}

pub(crate) fn workers_match_the_queues_and_can_be_pinned_and_busy_poll() {
    let bed = Testbed::new(Setup {
        queues: 2,
        ..Setup::XDP
    });
    let start = "--interface wire --backend xdp --pin-worker 1023";
    assert_has(&bed.start("usnetd", start).failure(), &["processor 1023"]);

    let last = processors().pop().unwrap();
    let _daemon = bed.daemon_with(&format!("--workers auto --pin-worker {last} --busy-poll"));
    let count = std::thread::available_parallelism().unwrap().get().min(2);
    assert_has(&bed.ctl("status"), &[&format!("workers {count},")]);
    assert_eq!(workers(&bed).len(), count);
    for worker in workers(&bed) {
        assert_has(
            &thread_status(&worker),
            &[&format!("Cpus_allowed_list:\t{last}\n")],
        );
        wait_for_polling(&worker);
    }
    let _service = bed.service("serve [::]:80");
    echo(&bed.client, at(SERVER[0], 80), 100_000);
}
