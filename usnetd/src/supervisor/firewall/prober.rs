//! Sends firewall probes through netfilter's output hook, as the service's user and group.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io::{self, ErrorKind, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};

use nix::sys::socket::{ControlMessage, MsgFlags, SockaddrStorage, sendmsg};
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use socket2::{Socket, Type};
use usnet_packet::probe::{Kind, Probe};
use usnet_packet::{ip_header_len, is_peer};
use usnet_sys::socket;

/// The most raw sockets that are kept open.
const MAX_SOCKETS: usize = 256;

#[derive(Default)]
pub(super) struct Prober {
    /// The key is `(is_ipv4, (uid, gid))`.
    sockets: BTreeMap<(bool, (u32, u32)), Socket>,
}

impl Prober {
    /// Sends as the uid and gid `owner`, by the kernel's routes or else on the ifindex `scope` if
    /// that is not 0. Fails with `EPERM` if a rule drops the probe.
    pub(super) fn send(&mut self, probe: &Probe, scope: u32, owner: (u32, u32)) -> io::Result<()> {
        if self.sockets.len() >= MAX_SOCKETS {
            self.sockets.clear();
        }
        let ipv4 = probe.tuple.local.is_ipv4();
        if !is_peer(probe.tuple.local) || probe.tuple.remote.is_ipv4() != ipv4 {
            return Err(ErrorKind::InvalidInput.into());
        }
        let socket = match self.sockets.entry((ipv4, owner)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(open(ipv4, owner)?),
        };
        send(socket, probe, scope)
    }
}

/// Opens a raw socket that `meta skuid` and `-m owner` rules see as this user's and group's.
fn open(ipv4: bool, (user, group): (u32, u32)) -> io::Result<Socket> {
    // setfsuid and setfsgid affect only the calling thread, and can drop its capabilities for
    // good. So they run on a thread that is thrown away.
    let opener = std::thread::Builder::new().spawn(move || {
        setfsuid(Uid::from_raw(user));
        setfsgid(Gid::from_raw(group));
        socket::ip(ipv4, Type::RAW, libc::IPPROTO_RAW as u8)
    })?;
    let raw = opener.join().map_err(|_| ErrorKind::Other)?;
    let raw = raw?.ok_or(ErrorKind::Unsupported)?;
    socket::drop_all(raw.as_fd())?;
    raw.set_broadcast(true)?;
    match ipv4 {
        true => raw.set_multicast_loop_v4(false)?,
        false => raw.set_multicast_loop_v6(false)?,
    }
    Ok(raw)
}

fn send(socket: &Socket, probe: &Probe, interface: u32) -> io::Result<()> {
    const UDP_CHECKSUM: usize = 6;
    let mut packet = vec![0; probe.packet_len()];
    probe.write(&mut packet);
    // The probe can reach the peer over an interface that is not switched. A bad checksum keeps
    // it from the peer's application.
    if probe.kind == Kind::Udp {
        let field = &mut packet[ip_header_len(probe.tuple.local) + UDP_CHECKSUM..][..2];
        let wrong = if field == [0, 1] { [0, 2] } else { [0, 1] };
        field.copy_from_slice(&wrong);
    }
    let (v4, v6);
    let source = match probe.tuple.local {
        IpAddr::V4(address) => {
            let s_addr = u32::from_ne_bytes(address.octets());
            v4 = libc::in_pktinfo {
                ipi_ifindex: interface as i32,
                ipi_spec_dst: libc::in_addr { s_addr },
                ipi_addr: libc::in_addr { s_addr },
            };
            ControlMessage::Ipv4PacketInfo(&v4)
        }
        IpAddr::V6(address) => {
            let s6_addr = address.octets();
            v6 = libc::in6_pktinfo {
                ipi6_addr: libc::in6_addr { s6_addr },
                ipi6_ifindex: interface,
            };
            ControlMessage::Ipv6PacketInfo(&v6)
        }
    };
    let to = SockaddrStorage::from(SocketAddr::new(probe.tuple.remote, 0));
    let (fd, parts) = (socket.as_raw_fd(), [IoSlice::new(&packet)]);
    sendmsg(fd, &parts, &[source], MsgFlags::MSG_DONTWAIT, Some(&to))?;
    Ok(())
}
