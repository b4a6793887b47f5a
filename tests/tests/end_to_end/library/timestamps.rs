//! Timestamps and resets with Linux as the peer.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpListener;

use usnet_tests::rig::{CLIENT, Setup, TIMEOUT, Testbed};

use crate::support::{at, build_stack};

pub(crate) fn linux_negotiates_timestamps_and_its_rst_without_ack_ends_an_outgoing_connection() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    let listener = bed.client.inside(|| TcpListener::bind("[::]:80")).unwrap();
    let stack = bed.server.inside(|| build_stack(&bed, "usnetd"));
    for (client, timestamps) in CLIENT.into_iter().zip([true, false]) {
        (bed.client).sysctl("ipv4/tcp_timestamps", if timestamps { "1" } else { "0" });
        let mut ours = bed.server.inside(|| stack.connect(at(client, 80))).unwrap();
        ours.set_read_timeout(Some(TIMEOUT)).unwrap();
        let theirs = listener.accept().unwrap().0;
        let report = bed
            .client
            .run("ss --tcp --info --options state established");
        assert_eq!(report.contains("\t ts "), timestamps, "{report}");

        // The peer aborts the connection, and its first RST is dropped.
        let chain = "add chain inet mute out { type filter hook output priority 0; }";
        let rule = "add rule inet mute out tcp flags & (rst | ack) == rst | ack drop";
        bed.client
            .run(&format!("nft add table inet mute; {chain}; {rule}"));
        let at_once = nix::libc::linger {
            l_onoff: 1,
            l_linger: 0,
        };
        nix::sys::socket::setsockopt(&theirs, nix::sys::socket::sockopt::Linger, &at_once).unwrap();
        drop(theirs);
        let before = bed.client.counter("TcpOutRsts");
        ours.write_all(b"anyone?").unwrap();
        let error = ours.read(&mut [0]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        // One RST answers the data, and another answers the probe that verifies the first.
        assert!(bed.client.counter("TcpOutRsts") >= before + 2);
    }
}
