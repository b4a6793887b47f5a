//! The NIC link on `AF_XDP`: one socket for each of the NIC's receive queues.

mod queues;
mod ring;

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use serde::{Deserialize, Serialize};

use super::programs;
use crate::os::bpf::{self, Map, MapKind};
use crate::os::link::Link;
use crate::os::{Context, ethtool, socket};
use crate::packet::ETHERNET_HEADER_LEN;
pub(super) use queues::open;

/// One message hands all the sockets over, and holds at most 253 descriptors.
const MAX_QUEUES: u32 = 250;
/// What a chunk holds beside the IP packet: `XDP_PACKET_HEADROOM`, Ethernet's header and two tags.
const OVERHEAD: usize = 256 + ETHERNET_HEADER_LEN + 8;

/// How the sockets are to be bound.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Settings {
    transmit_queues: u32,
    chunk_len: u32,
    zero_copy: bool,
    /// A veth peer leaves checksums partial, and XDP has no way to say so.
    veth: bool,
}

/// The XDP program on a NIC. Dropping it, or the death of the process, detaches it.
pub(super) struct Redirect {
    _link: OwnedFd,
    map: Map,
    sockets: Vec<OwnedFd>,
}

impl Redirect {
    /// Attaches the program, which passes every frame on until [`Self::engage`].
    ///
    /// The sockets are left for [`open`] to bind, as Linux 6.1 maps the rings of an unbound one only.
    pub(super) fn attach(
        nic: &Link,
        zero_copy: bool,
    ) -> io::Result<(Self, Settings, Vec<OwnedFd>)> {
        let unsupported = |why: String| io::Error::new(io::ErrorKind::Unsupported, why);
        let chunk_len = (nic.mtu + OVERHEAD).next_power_of_two().max(2048) as u32;
        if chunk_len > 4096 {
            return Err(unsupported(format!("its MTU is above {}", 4096 - OVERHEAD)));
        }
        let (receive_queues, transmit_queues) = ethtool::queues(&nic.name)?;
        if receive_queues > MAX_QUEUES {
            return Err(unsupported(format!("it has more than {MAX_QUEUES} queues")));
        }
        let sockets = (0..receive_queues).map(|_| socket::raw(libc::AF_XDP));
        let sockets: Vec<_> = sockets
            .collect::<Result<_, _>>()
            .context("opening AF_XDP")?;
        let copies = sockets
            .iter()
            .map(OwnedFd::try_clone)
            .collect::<Result<_, _>>()?;
        let map = Map::new(MapKind::XdpSockets, receive_queues).context("creating a BPF map")?;
        let program = programs::xdp(&map).context("loading BPF")?;
        // Never generic XDP: it drops large segments, and would see what we give the kernel.
        let link =
            bpf::attach_xdp(program.as_fd(), nic.index).context("attaching XDP in its driver")?;
        let veth = nic.kind.as_deref() == Some("veth");
        let settings = Settings {
            transmit_queues,
            chunk_len,
            zero_copy,
            veth,
        };
        Ok((
            Self {
                _link: link,
                map,
                sockets,
            },
            settings,
            copies,
        ))
    }

    /// Sends each queue's frames to its socket, which must be bound by now.
    pub(super) fn engage(&mut self) -> io::Result<()> {
        (0..)
            .zip(self.sockets.drain(..))
            .try_for_each(|(queue, socket)| self.map.set(queue, socket.as_fd()))
    }
}
