//! Many connections at once, and the memory that they leave allocated.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use nix::libc::linger;
use nix::sys::socket::{setsockopt, sockopt};
use usnet_tests::pattern::pattern;
use usnet_tests::rig::{SERVER, Setup, Testbed, memory_of, wait_until};
use usnet_tests::syn_flood::SynFlood;

use crate::support::{at, echo, finish_echo, open_echo};

pub(crate) fn five_hundred_connects_wait_for_a_slow_acceptor() {
    let bed = Testbed::new(Setup::PACKET);
    let go = bed.directory.path().join("go");
    let (_daemon, _service) = (
        bed.daemon(),
        bed.service(&format!("serve-later [::]:80 {}", go.display())),
    );
    let together = std::sync::Barrier::new(500);
    let streams: Vec<_> = std::thread::scope(|scope| {
        let connect = || {
            together.wait();
            open_echo(&bed.client, at(SERVER[0], 80))
        };
        let threads: Vec<_> = (0..500).map(|_| scope.spawn(connect)).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    });
    fs::write(go, "").unwrap();
    streams.iter().for_each(|stream| finish_echo(stream, 1000));
}

pub(crate) fn clients_are_served_through_a_flood_of_syns() {
    let bed = Testbed::new(Setup::PACKET);
    let mut flood = SynFlood::new(&bed, at(SERVER[0], 80));
    let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    // Three times the backlog.
    for round in 0..120 {
        flood.send(100);
        echo(&bed.client, at(SERVER[round % 2], 80), 100_000);
    }
    wait_until("an answer to each", || flood.replies() >= 12_000);
    wait_until("the counters", || {
        let counters = bed.control().endpoints().unwrap().remove(0).counters;
        let names = ["SyncookiesSent", "SyncookiesRecv", "TCPSynRetrans"];
        (names.iter()).all(|name| counters.get(&format!("TcpExt{name}")) > Some(&0))
    });
    assert_eq!(bed.server.tcp_segments(), 0);
}

pub(crate) fn health_check_connections_leak_no_memory() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    // Memory for a hundred connections, so that any leak would soon block new ones.
    let mut command = bed.command("service_usnet", "serve [::]:80");
    let mut service = bed
        .server
        .spawn(command.env("USNET_SOCKETS_MEMORY", "1048576"));
    service.wait_for_text("listening");
    for round in 0..100 {
        for index in 0..30 {
            let stream = bed.client.connect(at(SERVER[round % 2], 80)).unwrap();
            let reset = linger {
                l_onoff: index % 2,
                l_linger: 0,
            };
            setsockopt(&stream, sockopt::Linger, &reset).unwrap();
        }
        echo(&bed.client, at(SERVER[0], 80), 100);
    }
    wait_until("the ends", || {
        !bed.client.run("ss --tcp --all").contains("FIN-WAIT")
    });
}

/// Opens connections that have each had two megabytes echoed, and that the service keeps.
fn open_used_connections(bed: &Testbed, count: usize) -> Vec<TcpStream> {
    let data = pattern(1 << 21);
    let open = |_| {
        let (stream, mut echoed) = (
            bed.client.connect(at(SERVER[0], 80)).unwrap(),
            vec![0; data.len()],
        );
        std::thread::scope(|scope| {
            scope.spawn(|| {
                [b"H", &(data.len() as u32).to_be_bytes()[..], &data]
                    .map(|part| (&stream).write_all(part).unwrap())
            });
            (&stream).read_exact(&mut echoed).unwrap();
        });
        assert!(echoed == data);
        stream
    };
    (0..count).map(open).collect()
}

pub(crate) fn an_idle_connection_is_small_after_it_has_carried_megabytes() {
    const COUNT: usize = 600;
    let bed = Testbed::new(Setup::PACKET);
    let (_daemon, service) = (bed.daemon(), bed.service("serve [::]:80"));
    let (before, _streams) = (memory_of(service.id()), open_used_connections(&bed, COUNT));
    wait_until("the buffers to go", || {
        memory_of(service.id()) - before <= COUNT * 16_000
    });
}
