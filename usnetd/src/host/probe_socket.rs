//! Raw sockets on which a worker sees whether its probes have passed the host's firewall.
//!
//! The kernel gives a raw socket a copy of each packet that has passed prerouting, the routing
//! decision, the input hook and the IPsec policies. These sockets have a locked filter that accepts
//! only probes, and they cannot send. So the supervisor can safely give them to the forwarder.

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Shutdown};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::sys::socket::{
    ControlMessageOwned, MsgFlags, SockaddrIn6, recv, recvmsg, setsockopt, sockopt,
};
use serde::{Deserialize, Serialize};
use socket2::{SockFilter, Type};
use usnet_packet::probe::{self, ProbeResult};
use usnet_packet::{Tuple, protocol};
use usnet_sys::socket;

/// The receive buffer, enough for a few thousand probes. The kernel doubles the value.
const BUFFER: usize = 2 << 20;
/// The loopback interface has this index in every network namespace.
const LOOPBACK: u32 = 1;

/// The IP version and protocol of one raw socket. The fd is kept beside it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ProbeSocket {
    ipv4: bool,
    protocol: u8,
}

impl ProbeSocket {
    /// Opens sockets for TCP, UDP and ICMP, for each IP version that the kernel has. They receive
    /// the probes whose tokens begin with `key`, and the RSTs and ICMP errors with which rules
    /// reject probes.
    pub(crate) fn open_all(key: u32) -> io::Result<Vec<(Self, OwnedFd)>> {
        let mut all = Vec::new();
        for (ipv4, icmp) in [(true, protocol::ICMP), (false, protocol::ICMPV6)] {
            for protocol in [protocol::TCP, protocol::UDP, icmp] {
                let socket = Self { ipv4, protocol };
                all.extend(socket.open(key)?.map(|fd| (socket, fd)));
            }
        }
        Ok(all)
    }

    /// Whether this socket receives a probe with this tuple.
    pub(crate) fn is_for(self, tuple: &Tuple) -> bool {
        (self.ipv4, self.protocol) == (tuple.local.is_ipv4(), tuple.protocol)
    }

    fn open(self, key: u32) -> io::Result<Option<OwnedFd>> {
        let Some(raw) = socket::ip(self.ipv4, Type::RAW, self.protocol)? else {
            return Ok(None);
        };
        raw.attach_filter(&self.filter(key))?;
        socket::lock_filter(raw.as_fd())?;
        // On an unconnected socket this returns ENOTCONN, but still takes effect.
        let _ = raw.shutdown(Shutdown::Write);
        setsockopt(&raw, sockopt::RcvBufForce, &BUFFER)?;
        if !self.ipv4 {
            setsockopt(&raw, sockopt::Ipv6RecvPacketInfo, &true)?;
        }
        // Packets that were queued before the filter was attached are other programs' traffic.
        while nix::unistd::read(&raw, &mut [0]).is_ok() {}
        Ok(Some(raw.into()))
    }

    /// A classic BPF program that accepts a packet if it matches one of several patterns. A pattern
    /// is a list of offsets, each with the 32-bit word that must be there.
    fn filter(self, key: u32) -> Vec<SockFilter> {
        // Only IPv4's raw sockets see the IP header.
        let (start, ip_header_len) = if self.ipv4 { (20, 20) } else { (0, 40) };
        let signed = |segment: u32| {
            let at = segment + probe::SIGNATURE_OFFSET as u32;
            let (words, _) = probe::SIGNATURE.as_chunks();
            let words = words.iter().map(|&word| u32::from_be_bytes(word));
            Vec::from_iter((at..).step_by(4).zip(words.chain([key])))
        };
        let looped = ((libc::SKF_AD_OFF + libc::SKF_AD_IFINDEX) as u32, LOOPBACK);
        let patterns = match self.protocol {
            // A load beyond a packet's end drops it, so the patterns for the short RSTs come first.
            protocol::TCP => vec![
                vec![looped, (start + 4, probe::ANSWER_NUMBER)],
                vec![looped, (start + 8, probe::ANSWER_NUMBER)],
                signed(start),
            ],
            protocol::UDP => vec![signed(start)],
            _ => vec![signed(start + 8 + ip_header_len)],
        };
        let instruction = |code: u32, jf: usize, k| SockFilter::new(code as u16, 0, jf as u8, k);
        let load = libc::BPF_LD | libc::BPF_W | libc::BPF_ABS;
        let compare = libc::BPF_JMP | libc::BPF_JEQ;
        let mut code = Vec::new();
        for words in patterns {
            for (left, &(offset, value)) in (0..words.len()).rev().zip(&words) {
                code.push(instruction(load, 0, offset));
                // A mismatch jumps to the next pattern.
                code.push(instruction(compare, 2 * left + 1, value));
            }
            code.push(instruction(libc::BPF_RET, 0, u32::MAX));
        }
        code.push(instruction(libc::BPF_RET, 0, 0));
        code
    }

    /// Reads one packet without blocking. `None` if it says nothing about a probe.
    pub(crate) fn receive(self, socket: BorrowedFd<'_>) -> io::Result<Option<ProbeResult>> {
        let (mut packet, mut control) = ([0; 192], [0; 64]);
        let parse = |((from, to), rest): (_, &[u8])| ProbeResult::of(from, to, self.protocol, rest);
        if self.ipv4 {
            let len = recv(socket.as_raw_fd(), &mut packet, MsgFlags::MSG_DONTWAIT)?;
            return Ok(split_ipv4(&packet[..len]).and_then(parse));
        }
        let mut parts = [IoSliceMut::new(&mut packet)];
        let flags = MsgFlags::MSG_DONTWAIT;
        let message =
            recvmsg::<SockaddrIn6>(socket.as_raw_fd(), &mut parts, Some(&mut control), flags)?;
        let mut destinations = message.cmsgs()?.filter_map(|item| match item {
            ControlMessageOwned::Ipv6PacketInfo(info) => Some(IpAddr::from(info.ipi6_addr.s6_addr)),
            _ => None,
        });
        let source = message.address.map(|it| IpAddr::from(it.ip()));
        let (addresses, len) = (source.zip(destinations.next()), message.bytes);
        Ok(addresses.and_then(|ends| parse((ends, &packet[..len]))))
    }
}

/// The source, destination and payload of an IPv4 packet without options.
fn split_ipv4(packet: &[u8]) -> Option<((IpAddr, IpAddr), &[u8])> {
    let (header, rest) = packet.split_first_chunk::<20>()?;
    let &[[0x45, ..], _, _, source, destination] = header.as_chunks::<4>().0 else {
        return None;
    };
    Some(((source.into(), destination.into()), rest))
}
