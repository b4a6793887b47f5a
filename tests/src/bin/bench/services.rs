//! What a service does besides answering: it connects, asks over UDP, closes its listener, is
//! deployed, runs beside many others, and outlives its daemon.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use socket2::{Domain, Socket, Type};
use usnet_tests::deploys::{self, Order};
use usnet_tests::rig::{CLIENT, Process, SERVER, Testbed, memory_of, number_after};

use crate::Parameters;
use crate::links::Side;
use crate::loads::round_trips;
use crate::statistics::{row, summary};

/// A name, and the function that prints its rows.
type Row = (&'static str, fn(&Parameters));

pub(crate) const ROWS: [Row; 9] = [
    (CONNECT, connect),
    (TIME_WAIT, time_wait),
    (UDP, one_shot_udp),
    (DROP, drop_listener),
    (DEPLOYS, deploys),
    (RESTART, restart),
    (SERVICES, many_services),
    (ROUTES, changing_routes),
    (PEERS, new_peers),
];
const CONNECT: &str = "service: 20,000 connections to one backend";
const TIME_WAIT: &str = "service: connect from a port in the backend's TIME-WAIT";
const UDP: &str = "service: a UDP socket for each question";
const DROP: &str = "service: dropping a listener with 10,000 connections";
const DEPLOYS: &str = "service: 10 deploys under 32 clients";
const RESTART: &str = "service: usnetd restarts under 100,000 connections";
const SERVICES: &str = "service: 1,000 services";

const ROUTES: &str = "service: 200,000 routes and 5 changes a second";
const PEERS: &str = "service: a connection from each of 5,000 new peers";

/// Measures `N` figures on a new testbed for each side and run, and prints a row for each.
fn compare<const N: usize>(
    parameters: &Parameters,
    (name, figures): (&str, [(&str, &str); N]),
    measure: impl Fn(&Testbed, Side) -> [f64; N],
) {
    let samples = Side::BOTH.map(|side| {
        Vec::from_iter((0..parameters.runs).map(|_| {
            let bed = Testbed::new(parameters.setup);
            let _daemon = (side == Side::Usnet).then(|| bed.daemon_with("--allow-group 1000"));
            bed.server.run(&format!("ping -c1 {}", CLIENT[0]));
            measure(&bed, side)
        }))
    });
    for (index, (figure, unit)) in figures.into_iter().enumerate() {
        let column = |runs: &Vec<[f64; N]>| runs.iter().map(|it| it[index]).collect();
        row(
            &format!("{name}{figure}"),
            unit,
            samples.each_ref().map(column),
        );
    }
}

fn program(side: Side) -> &'static str {
    match side {
        Side::Usnet => "service_usnet",
        _ => "service_kernel",
    }
}

/// Starts the test service on the client's kernel.
fn on_client(bed: &Testbed, arguments: &str, is_ready: &str) -> Process {
    let mut process = bed
        .client
        .spawn(&mut bed.command("service_kernel", arguments));
    process.wait_for_text(is_ready);
    process
}

fn on_server(bed: &Testbed, side: Side, arguments: &str, is_ready: &str) -> Process {
    let mut process = bed.start(program(side), arguments);
    process.wait_for_text(is_ready);
    process
}

/// Each change is to a default route, in a table that no rule uses, and so drops every cached route.
fn changing_routes(parameters: &Parameters) {
    let figures = [
        (": median round trip", "µs"),
        (": p99", "µs"),
        (": memory", "MB"),
    ];
    compare(parameters, (ROUTES, figures), |bed, side| {
        bed.add_unused_routes(200_000);
        let service = on_server(bed, side, "serve [::]:80", "listening");
        let server = SocketAddr::new(SERVER[1], 80);
        let [median, p99] = thread::scope(|scope| {
            let measuring = scope.spawn(|| round_trips(&bed.client, server, parameters.time));
            for verb in ["add", "delete"].iter().cycle() {
                bed.server
                    .run(&format!("ip -6 route {verb} default dev wire table 7"));
                thread::sleep(Duration::from_millis(200));
                if measuring.is_finished() {
                    break;
                }
            }
            measuring.join().unwrap().latency
        });
        [median, p99, memory_of(service.id()) as f64 / 1e6]
    });
}

/// The peers are behind a router, and connect one after another. Each needs a route lookup.
fn new_peers(parameters: &Parameters) {
    const COUNT: u16 = 5000;
    compare(parameters, (PEERS, [("", "µs each")]), |bed, side| {
        bed.client.run("ip route add local 2001:db8:1::/64 dev lo");
        bed.client.sysctl("ipv6/ip_nonlocal_bind", "1");
        (bed.server).run(&format!("ip route add default via {}", CLIENT[1]));
        let _service = on_server(bed, side, "hold [::]:80", "listening");
        let connect = |number| {
            let mut socket = Socket::new(Domain::IPV6, Type::STREAM, None)?;
            socket.bind(&SocketAddr::from(([0x2001, 0xdb8, 1, 0, 0, 0, 0, number], 0)).into())?;
            socket.connect(&SocketAddr::new(SERVER[1], 80).into())?;
            socket.write_all(b"?")?;
            socket.read_exact(&mut [0])
        };
        bed.client.inside(|| {
            connect(COUNT + 1).unwrap();
            let start = Instant::now();
            (1..=COUNT).try_for_each(connect).unwrap();
            [start.elapsed().as_secs_f64() * 1e6 / f64::from(COUNT)]
        })
    });
}

/// Two processes connect in turn, to stay below `RLIMIT_NOFILE`. The second is timed, since it has the
/// fewest free ports.
fn connect(parameters: &Parameters) {
    let figures = [(": the first", "µs"), (": median", "µs"), (": p99", "µs")];
    compare(parameters, (CONNECT, figures), |bed, side| {
        let _backends = [(); 2].map(|()| on_client(bed, "hold [::]:80", "listening"));
        let dial = format!("dial {}:80 10000", CLIENT[0]);
        let diallers = [(); 2].map(|()| on_server(bed, side, &dial, "connected"));
        ["first", "median", "p99"].map(|label| number_after(label, &diallers[1].stdout()))
    });
}

/// The range has one port. Without timestamps, the backend refuses about half of the new SYNs.
fn time_wait(parameters: &Parameters) {
    compare(
        parameters,
        (TIME_WAIT, [(": longest of 20", "ms")]),
        |bed, side| {
            bed.client.sysctl("ipv4/tcp_timestamps", "0");
            bed.server.sysctl("ipv4/ip_local_port_range", "40001 40001");
            let listener = bed.client.inside(|| TcpListener::bind("[::]:80")).unwrap();
            let times = (0..20).map(|_| {
                let start = Instant::now();
                let mut dialler = bed.start(program(side), &format!("addresses {}:80", CLIENT[0]));
                let (mut stream, _) = listener.accept().unwrap();
                let time = start.elapsed();
                stream.read_exact(&mut [0]).unwrap();
                drop(stream);
                dialler.success();
                time
            });
            [times.max().unwrap().as_secs_f64() * 1e3]
        },
    );
}

fn one_shot_udp(parameters: &Parameters) {
    const QUESTIONS: u32 = 20_000;
    compare(parameters, (UDP, [("", "1,000/s")]), |bed, side| {
        let server = bed.client.udp(SocketAddr::new(CLIENT[0], 53));
        let mut asker = bed.start(program(side), &format!("ask {}:53 {QUESTIONS}", CLIENT[0]));
        for _ in 0..QUESTIONS {
            let mut question = [0; 8];
            let (_, peer) = server.recv_from(&mut question).unwrap();
            server.send_to(&question, peer).unwrap();
        }
        [f64::from(QUESTIONS) * 1e3 / number_after::<f64>("took", &asker.success())]
    });
}

fn drop_listener(parameters: &Parameters) {
    compare(parameters, (DROP, [("", "µs")]), |bed, side| {
        let mut service = on_server(bed, side, "hold [::]:80", "listening");
        let mut peer = on_client(bed, &format!("dial {}:80 10000", SERVER[0]), "connected");
        service.signal(Signal::SIGUSR1);
        service.wait_for_text("dropped");
        peer.signal(Signal::SIGUSR1);
        peer.wait_for_text("answered");
        [number_after("dropped", &service.stdout())]
    });
}

fn deploys(parameters: &Parameters) {
    let figures = [(": answered", "requests"), (": failed", "requests")];
    compare(parameters, (DEPLOYS, figures), |bed, side| {
        let outcome = deploys::run(&bed.client, (10, 32), Order::StartFirst, |_| {
            let mut command = bed.command("examples/deploy", "[::]:80");
            command.envs((side == Side::Kernel).then_some(("USNET_SOCKETS", "host")));
            thread::sleep(Duration::from_millis(100));
            bed.server.spawn(&mut command)
        });
        [outcome.answered, outcome.failures.len()].map(|it| it as f64)
    });
}

/// A fifth of the connections are on a port that two processes share, a fifth have outlived their
/// listener, and the rest are outgoing. The time runs from the stop signal until a byte has been echoed
/// on one of each of the accepted kinds, and on every connection of a small dialling service.
fn restart(parameters: &Parameters) {
    let bed = Testbed::new(parameters.setup);
    let (mut daemon, usnet) = (bed.daemon(), Side::Usnet);
    let mut listeners =
        [80, 80, 81].map(|port| on_server(&bed, usnet, &format!("hold [::]:{port}"), "listening"));
    let _backends = [80, 80, 81, 81, 82, 82]
        .map(|port| on_client(&bed, &format!("hold [::]:{port}"), "listening"));
    let dial = |address, port, count| format!("dial {} {count}", SocketAddr::new(address, port));
    let mut diallers = Vec::new();
    for (address, port) in SERVER.into_iter().flat_map(|it| [(it, 80), (it, 81)]) {
        diallers.push(on_client(&bed, &dial(address, port, 10_000), "connected"));
    }
    for port in [80, 80, 81, 81, 82, 82] {
        diallers.push(on_server(
            &bed,
            usnet,
            &dial(CLIENT[0], port, 10_000),
            "connected",
        ));
    }
    let mut samples = [80, 81].map(|port| on_client(&bed, &dial(SERVER[0], port, 10), "connected"));
    let mut small = on_server(&bed, usnet, &dial(CLIENT[1], 80, 10), "connected");
    listeners[2].signal(Signal::SIGUSR1);
    let exchange = |all: &mut [&mut Process], round| {
        all.iter_mut().for_each(|it| it.signal(Signal::SIGUSR1));
        all.iter_mut()
            .for_each(|it| it.wait_for_text(&format!("round {round} ")));
    };
    let pauses = (1..=parameters.runs).map(|round| {
        let start = Instant::now();
        daemon.stop(Signal::SIGUSR2);
        daemon = bed.daemon();
        exchange(
            &mut Vec::from_iter(samples.iter_mut().chain([&mut small])),
            round,
        );
        let pause = start.elapsed();
        diallers
            .iter_mut()
            .for_each(|it| exchange(&mut [it], round));
        pause.as_secs_f64() * 1e3
    });
    let pauses = summary(pauses.collect());
    println!("| {RESTART}: pause; none lost | ms | | {pauses} | |");
}

fn many_services(parameters: &Parameters) {
    let figures = [
        (": starting all", "s"),
        (": round trip to one", "µs"),
        (": memory for each", "MB"),
    ];
    let once = Parameters {
        runs: 1,
        only: Vec::new(),
        ..*parameters
    };
    compare(&once, (SERVICES, figures), |bed, side| {
        let (ports, start) = (8000..9000, Instant::now());
        let mut services = Vec::from_iter(ports.clone().map(|port| {
            let arguments = format!("serve [::]:{port}");
            bed.server
                .spawn(&mut bed.command_as((1000, 1000), program(side), &arguments))
        }));
        services
            .iter_mut()
            .for_each(|it| it.wait_for_text("listening"));
        let time = start.elapsed().as_secs_f64();
        for port in ports {
            let mut stream = bed
                .client
                .connect(SocketAddr::new(SERVER[0], port))
                .unwrap();
            stream.write_all(b"E?").unwrap();
            stream.read_exact(&mut [0]).unwrap();
        }
        let memory: usize = services.iter().map(|it| memory_of(it.id())).sum();
        let trips = round_trips(
            &bed.client,
            SocketAddr::new(SERVER[0], 8000),
            parameters.time,
        );
        [time, trips.latency[0], memory as f64 / 1e9]
    });
}
