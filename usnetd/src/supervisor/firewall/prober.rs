//! Sends firewall probes through the host's output rules, in a user's name.

use std::io::{self, ErrorKind, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use nix::sys::socket::{ControlMessage, MsgFlags, SockaddrStorage, sendmsg};
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use socket2::{Socket, Type};
use usnet_packet::ip_header_len;
use usnet_packet::probe::{Kind, Probe};
use usnet_sys::socket;

/// A raw socket of one IP version.
#[derive(Debug)]
pub(crate) struct Prober(Socket);

impl Prober {
    /// Rules such as `meta skuid` and `-m owner` take it for this user's and group's.
    pub(crate) fn open(ipv4: bool, user: u32, group: u32) -> io::Result<Self> {
        // These two change only the calling thread, and can cost it capabilities for good.
        let opener = std::thread::Builder::new().spawn(move || {
            setfsuid(Uid::from_raw(user));
            setfsgid(Gid::from_raw(group));
            socket::ip(ipv4, Type::RAW, libc::IPPROTO_RAW as u8)
        })?;
        let raw = opener.join().map_err(|_| ErrorKind::Other)?;
        let raw = raw?.ok_or(ErrorKind::Unsupported)?;
        socket::drop_all(std::os::fd::AsFd::as_fd(&raw))?;
        raw.set_broadcast(true)?;
        match ipv4 {
            true => raw.set_multicast_loop_v4(false)?,
            false => raw.set_multicast_loop_v6(false)?,
        }
        Ok(Self(raw))
    }

    /// Sends by the kernel's routes, or on `interface` unless that is zero. It fails with `EPERM` if a
    /// rule drops the probe.
    pub(crate) fn send(&self, probe: &Probe, interface: u32) -> io::Result<()> {
        const UDP_CHECKSUM: usize = 6;
        let mut packet = vec![0; probe.packet_len()];
        probe.write(&mut packet);
        // A route that the switch does not hold can take it to the peer, whose program must not get it.
        if probe.kind == Kind::Udp {
            let field = &mut packet[ip_header_len(probe.tuple.local) + UDP_CHECKSUM..][..2];
            let wrong = if field == [0, 1] { [0, 2] } else { [0, 1] };
            field.copy_from_slice(&wrong);
        }
        let (v4, v6);
        let source = match probe.tuple.local {
            IpAddr::V4(address) => {
                let address = libc::in_addr {
                    s_addr: u32::from_ne_bytes(address.octets()),
                };
                v4 = libc::in_pktinfo {
                    ipi_ifindex: interface as i32,
                    ipi_spec_dst: address,
                    ipi_addr: address,
                };
                ControlMessage::Ipv4PacketInfo(&v4)
            }
            IpAddr::V6(address) => {
                v6 = libc::in6_pktinfo {
                    ipi6_addr: libc::in6_addr {
                        s6_addr: address.octets(),
                    },
                    ipi6_ifindex: interface,
                };
                ControlMessage::Ipv6PacketInfo(&v6)
            }
        };
        let to = SockaddrStorage::from(SocketAddr::new(probe.tuple.remote, 0));
        let parts = [IoSlice::new(&packet)];
        sendmsg(
            self.0.as_raw_fd(),
            &parts,
            &[source],
            MsgFlags::MSG_DONTWAIT,
            Some(&to),
        )?;
        Ok(())
    }
}
