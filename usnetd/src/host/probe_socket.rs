//! Raw sockets on which the switch sees what becomes of its firewall probes.
//!
//! The kernel gives a raw socket a copy of each packet that has passed prerouting, the routing
//! decision, the input hook and the IPsec policies. A locked filter keeps all other traffic from these,
//! and they cannot send, so they are safe in the hands of an unprivileged process.

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Shutdown};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::sys::socket::{
    ControlMessageOwned, MsgFlags, SockaddrIn6, recv, recvmsg, setsockopt, sockopt,
};
use serde::{Deserialize, Serialize};
use socket2::{SockFilter, Type};
use usnet_packet::probe;
use usnet_packet::probe::ProbeResult;
use usnet_packet::{Tuple, protocol};
use usnet_sys::socket;

/// Room for some thousand probes, which the kernel doubles.
const BUFFER: usize = 2 << 20;
/// The loopback interface has this index in every network namespace.
const LOOPBACK: u32 = 1;

/// What one of the sockets is for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ProbeSocket {
    ipv4: bool,
    protocol: u8,
}

impl ProbeSocket {
    /// Opens a socket for TCP, UDP and ICMP of each IP version that the kernel has. They get the probes
    /// whose tokens begin with `key`, and what the output rules answer to any probe.
    pub(crate) fn open_all(key: u32) -> io::Result<Vec<(Self, OwnedFd)>> {
        let mut all = Vec::new();
        for (ipv4, icmp) in [(true, protocol::ICMP), (false, protocol::ICMPV6)] {
            for protocol in [protocol::TCP, protocol::UDP, icmp] {
                let witness = Self { ipv4, protocol };
                all.extend(witness.open(key)?.map(|socket| (witness, socket)));
            }
        }
        Ok(all)
    }

    /// Whether this is the one that gets a probe with this tuple.
    pub(crate) fn is_for(self, tuple: &Tuple) -> bool {
        (self.ipv4, self.protocol) == (tuple.local.is_ipv4(), tuple.protocol)
    }

    fn open(self, key: u32) -> io::Result<Option<OwnedFd>> {
        let Some(raw) = socket::ip(self.ipv4, Type::RAW, self.protocol)? else {
            return Ok(None);
        };
        raw.attach_filter(&self.filter(key))?;
        socket::lock_filter(raw.as_fd())?;
        // Without a peer it reports an error, and takes effect all the same.
        let _ = raw.shutdown(Shutdown::Write);
        setsockopt(&raw, sockopt::RcvBufForce, &BUFFER)?;
        if !self.ipv4 {
            setsockopt(&raw, sockopt::Ipv6RecvPacketInfo, &true)?;
        }
        // What came before the filter is other programs' traffic.
        while nix::unistd::read(&raw, &mut [0]).is_ok() {}
        Ok(Some(raw.into()))
    }

    /// Each alternative is a list of words that a packet must have.
    fn filter(self, key: u32) -> Vec<SockFilter> {
        // Only IPv4's raw sockets see the IP header.
        let (start, ip_header_len) = if self.ipv4 { (20, 20) } else { (0, 40) };
        let signed = |segment: u32| {
            let at = segment + probe::SIGNATURE_OFFSET as u32;
            let words = probe::SIGNATURE
                .as_chunks()
                .0
                .iter()
                .map(|&it| u32::from_be_bytes(it));
            Vec::from_iter((at..).step_by(4).zip(words.chain([key])))
        };
        let looped = ((libc::SKF_AD_OFF + libc::SKF_AD_IFINDEX) as u32, LOOPBACK);
        let alternatives = match self.protocol {
            // A load beyond a packet's end drops it, so the short resets come first.
            protocol::TCP => vec![
                vec![looped, (start + 4, probe::ANSWER_NUMBER)],
                vec![looped, (start + 8, probe::ANSWER_NUMBER)],
                signed(start),
            ],
            protocol::UDP => vec![signed(start)],
            _ => vec![signed(start + 8 + ip_header_len)],
        };
        let instruction = |code: u32, jf: usize, k| SockFilter::new(code as u16, 0, jf as u8, k);
        let mut code = Vec::new();
        for words in alternatives {
            for (left, &(offset, value)) in (0..words.len()).rev().zip(&words) {
                code.push(instruction(
                    libc::BPF_LD | libc::BPF_W | libc::BPF_ABS,
                    0,
                    offset,
                ));
                code.push(instruction(
                    libc::BPF_JMP | libc::BPF_JEQ,
                    2 * left + 1,
                    value,
                ));
            }
            code.push(instruction(libc::BPF_RET, 0, u32::MAX));
        }
        code.push(instruction(libc::BPF_RET, 0, 0));
        code
    }

    /// Takes one packet from the socket, which fails if there is none.
    pub(crate) fn receive(self, socket: BorrowedFd<'_>) -> io::Result<Option<ProbeResult>> {
        let (mut packet, mut control) = ([0; 192], [0; 64]);
        let evidence =
            |((from, to), rest): (_, &[u8])| ProbeResult::of(from, to, self.protocol, rest);
        if self.ipv4 {
            let len = recv(socket.as_raw_fd(), &mut packet, MsgFlags::MSG_DONTWAIT)?;
            return Ok(split_ipv4(&packet[..len]).and_then(evidence));
        }
        let mut parts = [IoSliceMut::new(&mut packet)];
        let flags = MsgFlags::MSG_DONTWAIT;
        let message =
            recvmsg::<SockaddrIn6>(socket.as_raw_fd(), &mut parts, Some(&mut control), flags)?;
        let mut destinations = message.cmsgs()?.filter_map(|item| match item {
            ControlMessageOwned::Ipv6PacketInfo(info) => Some(IpAddr::from(info.ipi6_addr.s6_addr)),
            _ => None,
        });
        let addresses = message
            .address
            .map(|it| IpAddr::from(it.ip()))
            .zip(destinations.next());
        let len = message.bytes;
        Ok(addresses.and_then(|ends| evidence((ends, &packet[..len]))))
    }
}

/// The source and destination of a packet without options, and what follows its header.
fn split_ipv4(packet: &[u8]) -> Option<((IpAddr, IpAddr), &[u8])> {
    let (header, rest) = packet.split_first_chunk::<20>()?;
    let &[[0x45, ..], _, _, source, destination] = header.as_chunks::<4>().0 else {
        return None;
    };
    Some(((source.into(), destination.into()), rest))
}
