//! The basic policy: the kernel can connect out, but its ports cannot be reached.

use std::net::UdpSocket;

use usnet_tests::rig::{CLIENT, SERVER, Setup, TIMEOUT, Testbed, wait_until};

use crate::support::{at, echo};

pub(crate) fn the_kernel_connects_out(setup: Setup) {
    let bed = Testbed::new(setup);
    let (_daemon, _peer) = (bed.daemon(), bed.kernel_service(&bed.client, "[::]:80"));
    for (server, client) in SERVER.into_iter().zip(CLIENT) {
        echo(&bed.server, at(client, 80), 20_000_000);
        bed.server.run(&format!("ping -c1 -W60 {client}"));

        let near = bed
            .server
            .inside(|| UdpSocket::bind(at(server, 0)))
            .unwrap();
        let far = bed
            .client
            .inside(|| UdpSocket::bind(at(client, 53)))
            .unwrap();
        for socket in [&near, &far] {
            socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        }
        near.send_to(b"question", at(client, 53)).unwrap();
        let (_, asker) = far.recv_from(&mut [0; 16]).unwrap();
        far.send_to(b"answer", asker).unwrap();
        assert_eq!(near.recv(&mut [0; 16]).unwrap(), 6);
    }
    assert!(bed.status().frames["host"].sent > 100);
}

pub(crate) fn the_kernels_ports_cannot_be_reached(setup: Setup) {
    let bed = Testbed::new(setup);
    let _sshd = bed.kernel_service(&bed.server, "[::]:22");
    let datagrams = bed.server.inside(|| UdpSocket::bind("[::]:53")).unwrap();
    datagrams.set_nonblocking(true).unwrap();
    let _daemon = bed.daemon_with("--silent");
    let expect_drop = |probe: &mut dyn FnMut()| {
        let before = bed.status().dropped["unsolicited"];
        probe();
        wait_until("the drop", || bed.status().dropped["unsolicited"] > before);
    };
    for address in SERVER {
        let mut probes = Vec::new();
        expect_drop(&mut || {
            probes.push(bed.client.start(&format!(
                "curl --silent --noproxy * http://{}/",
                at(address, 22)
            )))
        });
        assert!(probes.pop().unwrap().is_running());
        expect_drop(&mut || {
            drop(
                bed.client
                    .inside(|| UdpSocket::bind("[::]:0")?.send_to(b"?", at(address, 53))),
            )
        });
        expect_drop(&mut || probes.push(bed.client.start(&format!("ping -c1 -W60 {address}"))));
        assert!(probes.pop().unwrap().is_running());
    }
    // The same with broadcast and multicast frames, of which a macvtap gets only a copy.
    for address in SERVER {
        bed.client.run(&format!(
            "ip neighbour replace {address} lladdr ff:ff:ff:ff:ff:ff dev wire"
        ));
    }
    let scope = bed
        .client
        .inside(|| nix::net::if_::if_nametoindex("wire"))
        .unwrap();
    for to in [
        at(SERVER[0], 53),
        at(SERVER[1], 53),
        format!("[ff02::1%{scope}]:53").parse().unwrap(),
    ] {
        expect_drop(&mut || {
            drop(
                bed.client
                    .inside(|| UdpSocket::bind("[::]:0")?.send_to(b"?", to)),
            )
        });
    }
    assert_eq!(bed.server.tcp_segments(), 0);
    assert!(datagrams.recv(&mut [0]).is_err());
    // The listener works, and the host itself can reach it.
    echo(&bed.server, at(SERVER[0], 22), 100);
}
