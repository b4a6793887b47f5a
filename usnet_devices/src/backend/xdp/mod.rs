//! The NIC link on `AF_XDP`: one socket for each of the NIC's receive queues.
//!
//! The first half of a socket's memory (its UMEM) is for receiving and the second half for sending,
//! so the two directions share nothing.

mod queues;

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use serde::{Deserialize, Serialize};
use usnet_packet::ETHERNET_HEADER_LEN;
use usnet_sys::socket::xdp;
use usnet_sys::{Context, Mapping, retry_while_busy};

use crate::host::netdev::Netdev;
use crate::queue::{Queues, Receive};
use queues::{XdpReceiver, XdpSender};

/// A chunk's bytes before the IP packet: `XDP_PACKET_HEADROOM`, Ethernet and two VLAN tags.
const OVERHEAD: usize = 256 + ETHERNET_HEADER_LEN + 8;
/// From Linux 6.6: a frame may span several chunks.
const XDP_USE_SG: u16 = 1 << 4;

/// Describes the unbound sockets for a range of a NIC's queues. It is sent with one descriptor for
/// each socket, and a last one for their memory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct XdpQueues {
    interface: u32,
    mtu: usize,
    first_queue: u32,
    transmit_queues: u32,
    chunk_len: usize,
    zero_copy: bool,
    is_veth: bool,
}

impl XdpQueues {
    /// Opens a socket for each of `queues` and locks its memory, which needs privileges.
    ///
    /// Binding is left to [`Self::open`], because Linux 6.1 maps only an unbound socket's rings.
    pub(crate) fn prepare(
        nic: &Netdev,
        queues: Range<u32>,
        transmit_queues: u32,
        zero_copy: bool,
    ) -> io::Result<(Self, Vec<OwnedFd>)> {
        let this = Self {
            interface: nic.index,
            mtu: nic.mtu,
            first_queue: queues.start,
            transmit_queues,
            chunk_len: (nic.mtu + OVERHEAD).next_power_of_two().clamp(2048, 4096),
            zero_copy,
            is_veth: nic.kind.as_deref() == Some("veth"),
        };
        let len = 2 * this.half_len();
        let file = usnet_sys::sealed_memory(c"usnet-xdp", (queues.len() * len) as u64)?;
        let mut descriptors = Vec::new();
        for index in 0..queues.len() {
            let socket = xdp::open().context("opening AF_XDP")?;
            let memory = Mapping::shared(file.as_fd(), (index * len) as u64, len)?;
            xdp::register_umem(socket.as_fd(), &memory, this.chunk_len as u32)
                .context("locking AF_XDP memory")?;
            descriptors.push(socket);
        }
        descriptors.push(file);
        Ok((this, descriptors))
    }

    /// Gives each socket its rings, and binds it to its queue. Also returns the largest MTU that
    /// the queues can carry, if there is a limit.
    pub fn open(self, mut sockets: Vec<OwnedFd>) -> io::Result<(Queues, Option<usize>)> {
        let file = sockets.pop().ok_or(ErrorKind::InvalidInput)?;
        let (mut queues, mut max_mtu, len) = (Queues::default(), None, self.half_len());
        for (index, socket) in sockets.into_iter().enumerate() {
            let queue = self.first_queue + index as u32;
            let map = |half| Mapping::shared(file.as_fd(), ((2 * index + half) * len) as u64, len);
            let mut sender = XdpSender::new(socket.try_clone()?, map(1)?, self.mtu)?;
            let receiver = XdpReceiver::new(socket, map(0)?, self.zero_copy, self.is_veth)?;
            if self.bind(receiver.readiness(), queue, XDP_USE_SG).is_err() {
                self.bind(receiver.readiness(), queue, 0)?;
                sender.max_frame_len = self.chunk_len;
                max_mtu = Some(self.chunk_len - OVERHEAD);
            }
            if queue < self.transmit_queues {
                queues.transmit.push(Box::new(sender));
            }
            queues.receive.push(Box::new(receiver));
        }
        if let Some(limit) = max_mtu.filter(|&limit| self.mtu > limit) {
            let why = format!("an MTU above {limit} needs Linux 6.6 and a driver that supports it");
            return Err(io::Error::new(ErrorKind::Unsupported, why));
        }
        Ok((queues, max_mtu))
    }

    /// The length of each half of a socket's memory.
    fn half_len(self) -> usize {
        queues::ENTRIES as usize * self.chunk_len
    }

    fn bind(self, socket: BorrowedFd<'_>, queue: u32, flags: u16) -> io::Result<()> {
        let (mode, name) = match self.zero_copy {
            true => (libc::XDP_ZEROCOPY, "zero-copy"),
            false => (libc::XDP_COPY, "copy"),
        };
        let flags = flags | mode | libc::XDP_USE_NEED_WAKEUP;
        // A queue stays busy for some milliseconds after its last socket was closed.
        retry_while_busy(|| xdp::bind(socket, self.interface, queue, flags))
            .context(format!("binding AF_XDP to queue {queue} in {name} mode"))
    }
}
