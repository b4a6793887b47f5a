//! The library's sockets, with `std::net` as the oracle where the two can be compared.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use nix::sys::signal::Signal;
use usnet_tests::rig::{CLIENT, Host, SERVER, Setup, Testbed};

use crate::support::{at, echo, finish_echo, open_echo, ping};

const LOCAL: [IpAddr; 4] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
    SERVER[0],
    SERVER[1],
];

/// The server's view of a connection's two ends, with the client's port, which varies, left out.
fn servers_view(from: &Host, to: SocketAddr) -> String {
    let (mut stream, mut view) = (from.connect(to).unwrap(), String::new());
    stream.write_all(b"A").unwrap();
    stream.read_to_string(&mut view).unwrap();
    view.strip_suffix(&stream.local_addr().unwrap().port().to_string())
        .expect(&view)
        .into()
}

pub(crate) fn addresses_are_those_that_std_reports() {
    let bed = Testbed::new(Setup::PACKET);
    bed.server.run("ip address add fe80::1/64 dev wire nodad");
    let scope = |host: &Host| {
        host.inside(|| nix::net::if_::if_nametoindex("wire"))
            .unwrap()
    };
    let link_local = format!("[fe80::1%{}]:80", scope(&bed.client))
        .parse()
        .unwrap();
    let _peer = bed.kernel_service(&bed.client, "[::]:80");
    let observe = |program| {
        let mut views = Vec::new();
        for (bound, to) in [
            ("[::]:80", at(SERVER[0], 80)),
            ("[::]:80", at(SERVER[1], 80)),
            ("[::]:80", link_local),
            ("0.0.0.0:80", at(SERVER[0], 80)),
            ("[::ffff:198.51.100.1]:80", at(SERVER[0], 80)),
        ] {
            let mut service = bed.start(program, &format!("serve {bound}"));
            service.wait_for_text("listening");
            views.push(service.stdout() + &servers_view(&bed.client, to));
        }
        for peer in [
            "198.51.100.2:80",
            "[2001:db8::2]:80",
            "[::ffff:198.51.100.2]:80",
        ] {
            let both = bed.start(program, &format!("addresses {peer}")).success();
            let port = both.trim_end().rsplit_once(':').unwrap().1;
            views.push(both.replace(&format!(":{port}\n"), "\n"));
        }
        views
    };
    let expected = observe("service_kernel");
    let _daemon = bed.daemon();
    assert_eq!(observe("service_usnet"), expected);
}

pub(crate) fn a_bind_takes_only_its_own_addresses() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    let claimed = |bound: &str| {
        let service = bed.service(&format!("serve {bound}"));
        let port: u16 = service
            .stdout()
            .trim_end()
            .rsplit_once(':')
            .unwrap()
            .1
            .parse()
            .unwrap();
        let ports = bed.control().ports("wire").unwrap();
        let own = ports.iter().filter(|held| {
            held.process == Some(service.id() as i32) && held.claim.port == Some(port)
        });
        own.map(|held| held.claim.address.to_string())
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(claimed("[::]:0"), "0.0.0.0 ::");
    assert_eq!(claimed("0.0.0.0:0"), "0.0.0.0");
    assert_eq!(claimed("[2001:db8::1]:0"), "2001:db8::1");
    assert_eq!(claimed("127.0.0.1:0"), "");
    bed.server.sysctl("ipv6/bindv6only", "1");
    assert_eq!(claimed("[::]:0"), "::");

    // Two processes share a port, one for each IP version.
    let _services = ["serve [::]:80", "serve 0.0.0.0:80"].map(|arguments| bed.service(arguments));
    for address in SERVER {
        echo(&bed.client, at(address, 80), 1000);
    }
}

pub(crate) fn local_peers_work_in_both_directions() {
    let bed = Testbed::new(Setup::PACKET);
    let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    let _local = bed.kernel_service(&bed.server, "[::]:81");
    for address in LOCAL {
        let streams: Vec<_> = (0..20)
            .map(|_| open_echo(&bed.server, at(address, 80)))
            .collect();
        streams
            .iter()
            .for_each(|stream| finish_echo(stream, 100_000));
        for port in [80, 81] {
            bed.start(
                "service_usnet",
                &format!("echo {} 100000 2 1", at(address, port)),
            )
            .success();
        }
    }
    assert_eq!(bed.status().frames["endpoints"].received, 0);
}

pub(crate) fn errors_are_those_that_std_reports() {
    let bed = Testbed::new(Setup::PACKET);
    let (_daemon, _ours) = (bed.daemon(), bed.service("serve [::]:80"));
    let _kernels = bed.kernel_service(&bed.server, "[::]:81");
    for (arguments, kind) in [
        ("serve 0.0.0.0:80", "AddrInUse"),
        ("serve 198.51.100.1:81", "AddrInUse"),
        ("serve 203.0.113.1:82", "AddrNotAvailable"),
        ("serve nonsense", "InvalidInput"),
        ("addresses 198.51.100.2:1", "ConnectionRefused"),
        ("addresses [2001:db8::2]:1", "ConnectionRefused"),
        ("addresses 198.51.100.1:1", "ConnectionRefused"),
        ("addresses 203.0.113.1:80", "NetworkUnreachable"),
        ("addresses [2001:db8:1::1]:80", "NetworkUnreachable"),
        ("addresses [fe80::2]:80", "InvalidInput"),
    ] {
        let [ours, std] =
            ["service_usnet", "service_kernel"].map(|name| bed.start(name, arguments).failure());
        assert!(
            ours == std && ours.contains(kind),
            "{arguments}: {ours} and {std}"
        );
    }
}

pub(crate) fn without_a_daemon_only_local_sockets_work() {
    let bed = Testbed::new(Setup::PACKET);
    let _peer = bed.kernel_service(&bed.client, "[::]:80");
    for arguments in [
        "serve 0.0.0.0:80",
        "serve [::]:80",
        "serve 198.51.100.1:80",
        "addresses 198.51.100.2:80",
    ] {
        let error = bed.start("service_usnet", arguments).failure();
        assert!(
            error.contains(&format!(
                "cannot reach usnetd at {}",
                bed.socket().display()
            )),
            "{error}"
        );
    }
    assert_eq!(bed.client.tcp_segments(), 0);

    let _loopback =
        ["serve 127.0.0.1:80", "serve [::1]:80"].map(|arguments| bed.service(arguments));
    let _own = SERVER.map(|address| bed.kernel_service(&bed.server, &at(address, 80).to_string()));
    for address in LOCAL {
        bed.start(
            "service_usnet",
            &format!("echo {} 1000 1 1", at(address, 80)),
        )
        .success();
    }
}

pub(crate) fn a_connection_outlives_its_listener_and_the_port_is_free() {
    let bed = Testbed::new(Setup::PACKET);
    let (mut daemon, mut old) = (bed.daemon(), bed.service("serve-once [::]:80"));
    let stream = open_echo(&bed.client, at(SERVER[0], 80));
    old.wait_for_text("closed");
    assert_eq!(
        bed.server.connect(at(LOCAL[0], 80)).unwrap_err().kind(),
        ErrorKind::ConnectionRefused
    );
    let _new = bed.service("serve [::]:80");
    ping(&stream);
    echo(&bed.client, at(SERVER[0], 80), 1000);

    daemon.stop(Signal::SIGUSR2);
    let _daemon = bed.daemon();
    finish_echo(&stream, 1_000_000);
}

pub(crate) fn an_address_that_is_added_later_is_served() {
    let bed = Testbed::new(Setup::PACKET);
    let (_daemon, _wildcard) = (bed.daemon(), bed.service("serve [::]:80"));
    bed.server.run("ip address add 198.51.100.7/24 dev wire");
    let _specific = bed.service("serve 198.51.100.7:81");
    for port in [80, 81] {
        echo(&bed.client, at([198, 51, 100, 7].into(), port), 1000);
    }
    assert_eq!(bed.server.tcp_segments(), 0);
}

pub(crate) fn each_interface_is_served_by_its_own_stack() {
    let bed = Testbed::new(Setup::PACKET);
    for (name, network) in [("second", 0), ("unswitched", 128)] {
        bed.server.add_veth(&bed.client, name, 1);
        for (host, number) in [(&bed.server, 1), (&bed.client, 2)] {
            host.run(&format!(
                "ip address add 203.0.113.{}/25 dev {name}",
                network + number
            ));
        }
    }
    let (_daemon, _service) = (
        bed.daemon_with("--interface second"),
        bed.service("serve [::]:80"),
    );
    let _peer = bed.kernel_service(&bed.client, "[::]:80");
    let assert_both_directions = |server: IpAddr, client: IpAddr| {
        echo(&bed.client, at(server, 80), 100_000);
        bed.start(
            "service_usnet",
            &format!("echo {} 100000 1 1", at(client, 80)),
        )
        .success();
    };
    assert_both_directions(SERVER[0], CLIENT[0]);
    assert_both_directions([203, 0, 113, 1].into(), [203, 0, 113, 2].into());
    assert_eq!(bed.server.tcp_segments(), 0);
    assert_both_directions([203, 0, 113, 129].into(), [203, 0, 113, 130].into());
    assert!(bed.server.tcp_segments() > 0);
}
