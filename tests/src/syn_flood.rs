//! A SYN flood from the testbed's client to its server.

use std::net::{IpAddr, SocketAddr, SocketAddrV4};
use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, SockaddrIn, sendto, socket,
};
use usnet_packet::{ETHERNET_HEADER_LEN, TcpFlags};
use usnet_testkit::frames::Sample;

use crate::rig::{CLIENT, Host, Testbed};

/// Sends SYNs with source addresses in 203.0.113.0/24. The server routes that network to the
/// client, which drops the SYN-ACKs.
pub struct SynFlood<'a> {
    client: &'a Host,
    socket: OwnedFd,
    to: SocketAddrV4,
    sent: u32,
}

impl<'a> SynFlood<'a> {
    /// Prepares a flood to an IPv4 address of the server. Call it before the service starts.
    pub fn new(bed: &'a Testbed, to: SocketAddr) -> Self {
        let SocketAddr::V4(to) = to else {
            panic!("{to} is not IPv4")
        };
        bed.server.run(&format!(
            "ip route replace 203.0.113.0/24 via {}",
            CLIENT[0]
        ));
        let raw = || {
            socket(
                AddressFamily::Inet,
                SockType::Raw,
                SockFlag::SOCK_CLOEXEC,
                SockProtocol::Raw,
            )
        };
        Self {
            client: &bed.client,
            socket: bed.client.inside(raw).unwrap(),
            to,
            sent: 0,
        }
    }

    /// Sends `count` more SYNs, each from a different address and port.
    pub fn send(&mut self, count: u32) {
        for index in self.sent..self.sent + count {
            let from = SocketAddr::new(
                IpAddr::from([203, 0, 113, 1 + (index % 250) as u8]),
                1024 + (index / 250) as u16,
            );
            let frame = Sample::tcp(&from.to_string(), &self.to.to_string(), TcpFlags::SYN).frame();
            let (packet, to) = (&frame[ETHERNET_HEADER_LEN..], SockaddrIn::from(self.to));
            sendto(self.socket.as_raw_fd(), packet, &to, MsgFlags::empty()).unwrap();
        }
        self.sent += count;
    }

    /// The number of replies so far. The client counts them as misaddressed, since it does not
    /// forward.
    pub fn replies(&self) -> u64 {
        self.client.counter("IpInAddrErrors")
    }
}
