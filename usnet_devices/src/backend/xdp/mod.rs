//! The NIC link on `AF_XDP`: one socket for each of the NIC's receive queues.

mod queues;
mod ring;

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use serde::{Deserialize, Serialize};
use usnet_packet::ETHERNET_HEADER_LEN;
use usnet_sys::bpf;
use usnet_sys::bpf::{Map, MapKind};
use usnet_sys::{Context, Mapping, ethtool, socket};

use crate::host::link::Link;
use crate::takeover::programs;

/// One message hands all the sockets over, and holds at most 253 descriptors.
const MAX_QUEUES: u32 = 250;
/// What a chunk holds beside the IP packet: `XDP_PACKET_HEADROOM`, Ethernet's header and two tags.
const OVERHEAD: usize = 256 + ETHERNET_HEADER_LEN + 8;

/// How the sockets for some of a NIC's queues are to be bound. Their descriptors are followed by
/// that of their memory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Settings {
    interface: u32,
    mtu: usize,
    first_queue: u32,
    transmit_queues: u32,
    chunk_len: u32,
    zero_copy: bool,
    /// A veth peer leaves checksums partial, and XDP has no way to say so.
    veth: bool,
}

impl Settings {
    /// The length of each half of a socket's memory.
    fn half(self) -> usize {
        ring::ENTRIES as usize * self.chunk_len as usize
    }
}

/// The XDP program on a NIC. Dropping it, or the death of the process, detaches it.
pub(crate) struct Redirect {
    _link: OwnedFd,
    map: Map,
    zero_copy: bool,
    /// How many queues have a socket, and the last of those, which get no frames yet.
    queues: u32,
    waiting: Vec<OwnedFd>,
}

impl Redirect {
    /// Attaches the program, which passes every frame on until [`Self::engage`].
    pub(crate) fn attach(nic: &Link, zero_copy: bool) -> io::Result<Self> {
        let map =
            Map::of_descriptors(MapKind::XdpSockets, MAX_QUEUES).context("creating a BPF map")?;
        let program = programs::xdp(&map).context("loading BPF")?;
        // Never generic XDP: it drops large segments, and would see what we give the kernel.
        let link =
            bpf::attach_xdp(program.as_fd(), nic.index).context("attaching XDP in its driver")?;
        Ok(Self {
            _link: link,
            map,
            zero_copy,
            queues: 0,
            waiting: Vec::new(),
        })
    }

    /// Starts again, after all sockets have been closed, which takes them out of the map.
    pub(crate) fn without_sockets(self, zero_copy: bool) -> Self {
        Self {
            zero_copy,
            queues: 0,
            waiting: Vec::new(),
            ..self
        }
    }

    /// Makes a socket for each queue that has none, and locks its memory, which takes privileges.
    ///
    /// The sockets are left for [`Settings::open`] to bind, as Linux 6.1 maps the rings of an unbound
    /// one only.
    pub(crate) fn extend(&mut self, nic: &Link) -> io::Result<Option<(Settings, Vec<OwnedFd>)>> {
        self.queues -= self.waiting.drain(..).len() as u32;
        let (receive_queues, transmit_queues) = ethtool::queues(&nic.name)?;
        if receive_queues > MAX_QUEUES {
            let why = format!("it has more than {MAX_QUEUES} queues");
            return Err(io::Error::new(io::ErrorKind::Unsupported, why));
        }
        let count = receive_queues.saturating_sub(self.queues) as usize;
        if count == 0 {
            return Ok(None);
        }
        let settings = Settings {
            interface: nic.index,
            mtu: nic.mtu,
            first_queue: self.queues,
            transmit_queues,
            chunk_len: (nic.mtu + OVERHEAD).next_power_of_two().clamp(2048, 4096) as u32,
            zero_copy: self.zero_copy,
            veth: nic.kind.as_deref() == Some("veth"),
        };
        let len = 2 * settings.half();
        let file = usnet_sys::sealed_memory(c"usnet-xdp", (count * len) as u64)?;
        let mut descriptors = Vec::new();
        for place in 0..count {
            let socket = socket::raw(libc::AF_XDP).context("opening AF_XDP")?;
            let memory = Mapping::shared(file.as_fd(), (place * len) as u64, len)?;
            socket::register_umem(socket.as_fd(), &memory, settings.chunk_len)
                .context("locking AF_XDP memory")?;
            descriptors.push(socket.try_clone()?);
            self.waiting.push(socket);
            self.queues += 1;
        }
        descriptors.push(file);
        Ok(Some((settings, descriptors)))
    }

    /// Sends each queue's frames to its socket, which must be bound by now.
    pub(crate) fn activate(&mut self) -> io::Result<()> {
        (self.queues - self.waiting.len() as u32..)
            .zip(self.waiting.drain(..))
            .try_for_each(|(queue, socket)| self.map.set(queue, socket.as_fd()))
    }
}
