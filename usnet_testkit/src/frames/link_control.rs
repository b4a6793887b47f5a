//! Link control messages: DHCP, router advertisements, membership queries and EAPOL.

use usnet_packet::{Frame, protocol};

use super::reshape::{frame_of, with_extension, with_options};
use super::{HOST_MAC, Kind, PEER_MAC, Sample};

/// A DHCP request from the host, or the reply to it.
pub fn dhcp(is_request: bool, transaction: u32) -> Sample {
    let mut message = vec![0; 236];
    message[..3].copy_from_slice(&[if is_request { 1 } else { 2 }, 1, 6]);
    message[4..8].copy_from_slice(&transaction.to_be_bytes());
    message.extend([99, 130, 83, 99, 53, 1, if is_request { 1 } else { 2 }, 255]);
    let sample = match is_request {
        true => Sample::udp("0.0.0.0:68", "255.255.255.255:67").outgoing(),
        false => Sample::udp("198.51.100.2:67", "255.255.255.255:68"),
    };
    sample.broadcast().payload(&message)
}

/// A DHCPv6 Solicit from the host, or the Advertise that answers it.
pub fn dhcp_v6(is_request: bool, transaction: u8) -> Sample {
    let sample = match is_request {
        true => Sample::udp("[fe80::1]:546", "[ff02::1:2]:547")
            .outgoing()
            .broadcast(),
        false => Sample::udp("[fe80::2]:547", "[fe80::1]:546"),
    };
    sample.payload(&[
        if is_request { 1 } else { 2 },
        0,
        0,
        transaction,
        0,
        8,
        0,
        2,
        0,
        0,
    ])
}

/// A router advertisement that offers no route, with these options.
pub fn router_advertisement(options: &[u8]) -> Sample {
    let sample = Sample::new(
        "fe80::2",
        "ff02::1",
        Kind::Icmp([134, 0, 0, 0, 64, 0, 0, 0]),
    );
    sample
        .broadcast()
        .hops(255)
        .payload(&[&[0; 8], options].concat())
}

/// An IGMPv3 and an MLDv2 general query, to be answered within a tenth of a second.
pub fn membership_queries(hop_limit: u8) -> [Frame; 2] {
    let igmp = Sample::new("198.51.100.2", "224.0.0.1", Kind::Raw(protocol::IGMP));
    let igmp = igmp.payload(&[0x11, 1, 0, 0, 0, 0, 0, 0, 2, 125, 0, 0]);
    let mld = Sample::new(
        "fe80::2",
        "ff02::1",
        Kind::Icmp([130, 0, 0, 0, 0, 100, 0, 0]),
    );
    let mld = mld.payload(&[&[0; 16][..], &[2, 125, 0, 0]].concat());
    let [igmp, mld] = [igmp, mld].map(|query| query.broadcast().hops(hop_limit).frame());
    [
        with_options(&igmp, &[148, 4, 0, 0]),
        with_extension(&mld, 0, &[5, 2, 0, 0, 1, 0]),
    ]
}

/// An EAPOL identity request whose header gives `len` as the body's length. The true length is 5.
pub fn eapol(len: u8) -> Frame {
    frame_of(
        &[
            &HOST_MAC[..],
            &PEER_MAC,
            &[0x88, 0x8e, 2, 0, 0, len, 1, 1, 0, 5, 1],
        ]
        .concat(),
    )
}
