//! The NIC link on `AF_XDP`: one socket for each of the NIC's receive queues.
//!
//! Frames leave by `AF_PACKET`. `AF_XDP` would bypass the NIC's qdisc and egress hooks, and cannot leave
//! segmentation to the NIC.

mod receiver;

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use serde::{Deserialize, Serialize};
use usnet_packet::ETHERNET_HEADER_LEN;
use usnet_sys::socket::xdp;
use usnet_sys::{Context, Mapping, retry_while_busy};

use super::packet::{self, PacketSender};
use crate::host::netdev::Netdev;
use crate::queue::{Queues, Receive};
use receiver::XdpReceiver;

/// A chunk's bytes before the IP packet: `XDP_PACKET_HEADROOM`, Ethernet and two VLAN tags.
const OVERHEAD: usize = 256 + ETHERNET_HEADER_LEN + 8;
/// The longest chunk, and the only length that some drivers, such as ENA, accept for zero copy.
const PAGE: usize = 4096;
/// From Linux 6.6: a frame may span several chunks.
const XDP_USE_SG: u16 = 1 << 4;

/// Describes the unbound sockets for a range of a NIC's queues. It is sent with one descriptor for
/// each socket, one for their memory, and one for the socket that sends.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct XdpQueues {
    interface: u32,
    mtu: usize,
    first_queue: u32,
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
        zero_copy: bool,
    ) -> io::Result<(Self, Vec<OwnedFd>)> {
        let this = Self {
            interface: nic.index,
            mtu: nic.mtu,
            first_queue: queues.start,
            chunk_len: match zero_copy || nic.mtu + OVERHEAD > PAGE / 2 {
                true => PAGE,
                false => PAGE / 2,
            },
            zero_copy,
            is_veth: nic.kind.as_deref() == Some("veth"),
        };
        let len = this.memory_len();
        let file = usnet_sys::sealed_memory(c"usnet-xdp", (queues.len() * len) as u64)?;
        let mut descriptors = Vec::new();
        for index in 0..queues.len() {
            let socket = xdp::open().context("opening AF_XDP")?;
            let memory = Mapping::shared(file.as_fd(), (index * len) as u64, len)?;
            xdp::register_umem(socket.as_fd(), &memory, this.chunk_len as u32)
                .context("locking AF_XDP memory")?;
            descriptors.push(socket);
        }
        let sender = packet::prepare_sender(nic.index).context("opening AF_PACKET")?;
        descriptors.extend([file, sender]);
        Ok((this, descriptors))
    }

    /// Gives each socket its rings, and binds it to its queue. Also returns the largest MTU that
    /// the queues can carry, if there is a limit.
    pub fn open(self, mut sockets: Vec<OwnedFd>) -> io::Result<(Queues, Option<usize>)> {
        let mut pop = || sockets.pop().ok_or(ErrorKind::InvalidInput);
        let (sender, file) = (pop()?, pop()?);
        let (mut queues, mut max_mtu, len) = (Queues::default(), None, self.memory_len());
        for (index, socket) in sockets.into_iter().enumerate() {
            let queue = self.first_queue + index as u32;
            let memory = Mapping::shared(file.as_fd(), (index * len) as u64, len)?;
            let receiver = XdpReceiver::new(socket, memory, self.zero_copy, self.is_veth)?;
            if self.bind(receiver.readiness(), queue, XDP_USE_SG).is_err() {
                self.bind(receiver.readiness(), queue, 0)?;
                max_mtu = Some(self.chunk_len - OVERHEAD);
            }
            let sender = PacketSender::new(sender.try_clone()?, self.mtu);
            queues.transmit.push(Box::new(sender));
            queues.receive.push(Box::new(receiver));
        }
        if let Some(limit) = max_mtu.filter(|&limit| self.mtu > limit) {
            let why = format!("an MTU above {limit} needs Linux 6.6 and a driver that supports it");
            return Err(io::Error::new(ErrorKind::Unsupported, why));
        }
        Ok((queues, max_mtu))
    }

    /// The length of one socket's memory, its UMEM.
    fn memory_len(self) -> usize {
        receiver::ENTRIES as usize * self.chunk_len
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
