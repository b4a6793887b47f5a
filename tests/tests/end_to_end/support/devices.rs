//! Runs the library on a given list of devices, as `USNET_SOCKETS` would name them.

use std::net::IpAddr;

use usnet_sockets::Stack;
use usnet_tests::rig::{CLIENT, Process, Testbed};

use super::tcp::{at, echo};

pub(crate) fn build_stack(bed: &Testbed, devices: &str) -> Stack {
    Stack::builder()
        .devices(devices)
        .control_socket(bed.socket())
        .build()
        .unwrap()
}

pub(crate) fn start_on(bed: &Testbed, devices: &str, arguments: &str) -> Process {
    bed.server.spawn(
        bed.command("service_usnet", arguments)
            .env("USNET_SOCKETS", devices),
    )
}

pub(crate) fn serve_on(bed: &Testbed, devices: &str, address: &str) -> Process {
    let mut service = start_on(bed, devices, &format!("serve {address}"));
    service.wait_for_text("listening");
    service
}

/// Asserts that the library can accept and connect on `devices`, and that the server's kernel sees
/// no TCP segment.
pub(crate) fn assert_both_directions(bed: &Testbed, devices: &str, addresses: [IpAddr; 2]) {
    let _peer = bed.kernel_service(&bed.client, "[::]:80");
    let service = serve_on(bed, devices, "[::]:80");
    for address in addresses {
        echo(&bed.client, at(address, 80), 1_000_000);
    }
    drop(service);
    for (ours, peer) in addresses.into_iter().zip(CLIENT) {
        let ends = start_on(bed, devices, &format!("addresses {}", at(peer, 80))).success();
        assert!(
            ends.lines().last().unwrap().contains(&ours.to_string()),
            "{ends}"
        );
    }
    assert_eq!(bed.server.tcp_segments(), 0);
}
