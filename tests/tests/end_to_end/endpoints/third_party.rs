//! Third-party stacks: on the documented protocol, and on static endpoints.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use usnet_sys::Seqpacket;
use usnet_tests::rig::{SERVER, Setup, TIMEOUT, Testbed, wait_until};

use crate::support::{at, echo, echo_frame, expect_hello, send_hello};

pub(crate) fn the_python_example_works_as_an_endpoint(setup: Setup) {
    let bed = Testbed::new(setup);
    let _daemon = bed.daemon();
    let mut python = Command::new("/usr/bin/python3");
    python
        .args([
            concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/udp_echo.py"),
            "wire",
            "7",
        ])
        .env("USNETD_SOCKET", bed.socket());
    let mut example = bed.server.spawn(&mut python);
    example.wait_for_text("listening");
    expect_hello(&send_hello(&bed, 7));
}

pub(crate) fn a_static_socket_keeps_its_ports_from_one_program_to_the_next(setup: Setup) {
    let bed = Testbed::new(setup);
    let path = bed.directory.path().join("frames");
    let _daemon = bed.daemon_with(&format!(
        "--static-socket wire:udp:7-8,tcp:80@{}",
        path.display()
    ));
    assert!(
        bed.start("service_usnet", "serve [::]:80")
            .failure()
            .contains("AddrInUse")
    );
    let connect = || UnixDatagram::from(OwnedFd::from(Seqpacket::connect(&path, TIMEOUT).unwrap()));
    for port in [7, 8] {
        let (channel, second) = (connect(), connect());
        // Once the second connection is refused, the first has become the endpoint's channel.
        assert_eq!(second.recv(&mut [0]).unwrap(), 0);
        let peer = send_hello(&bed, port);
        echo_frame(&channel);
        expect_hello(&peer);
        channel.shutdown(std::net::Shutdown::Both).unwrap();
    }
}

pub(crate) fn the_prototypes_file_configures_the_daemon() {
    let bed = Testbed::new(Setup::PACKET);
    let _kernels = ["[::]:22", "[::]:23"].map(|address| bed.kernel_service(&bed.server, address));
    let [file, pcap, socket] =
        ["old.conf", "dump.pcap", "old.socket"].map(|name| bed.directory.path().join(name));
    let text = "# As it was in 2019\nexport INTERFACES=wire\nALLOW_GID=4000\nADD_MACS=02:00:00:00:00:07\n\
                DEBUG_PORTS=\"wire:TCP:22, wire:ICMP, wire:TCP:23:198.51.100.9\"\n";
    fs::write(&file, text).unwrap();
    let mut command = bed.command(
        "usnetd",
        &format!(
            "{} --backend packet --prototype-socket {}",
            file.display(),
            socket.display()
        ),
    );
    let mut daemon = bed.server.spawn(command.env("PCAP_LOG", &pcap));
    daemon.wait_for_text("forwarding;");

    for address in SERVER {
        echo(&bed.client, at(address, 22), 100_000);
        bed.client.run(&format!("ping -c1 -W60 {address}"));
    }
    let before = bed.status().dropped["unsolicited"];
    let _probe = bed
        .client
        .start("curl --silent --noproxy * http://198.51.100.1:23/");
    wait_until("the drop", || bed.status().dropped["unsolicited"] > before);
    assert!(
        bed.server
            .run("bridge fdb show dev wire")
            .contains("02:00:00:00:00:07")
    );

    let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(&socket), mode(&pcap)), (0o770, 0o600));
    assert_eq!(
        std::os::unix::fs::MetadataExt::gid(&fs::metadata(&socket).unwrap()),
        4000
    );
    wait_until("the capture", || {
        let mut reader = bed.client.spawn(
            Command::new("tcpdump")
                .args(["-Z", "root", "-nr"])
                .arg(&pcap),
        );
        reader.wait();
        reader.stdout().contains("> 198.51.100.1.23: Flags [S]")
    });
    assert!(bed.control().status().unwrap().capture.written > 0);
}

pub(crate) fn without_host_rings_a_service_answers_for_the_host(setup: Setup) {
    let bed = Testbed::new(setup);
    let (_daemon, _service) = (
        bed.daemon_with("--no-host-rings"),
        bed.service("serve [::]:80"),
    );
    SERVER
        .into_iter()
        .for_each(|address| echo(&bed.client, at(address, 80), 100_000));
    let _ping = bed.server.start("ping -c1 -W60 198.51.100.2");
    wait_until("the drop", || bed.status().dropped["no_kernel"] > 0);
    assert_eq!(bed.status().frames["host"].sent, 0);
}
