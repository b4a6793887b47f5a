//! netmap ports as queues: a NIC, its host rings, a pipe or a VALE port.
//!
//! Ports in one memory region pass a frame on by swapping buffers. A process that can map one of
//! them can read and write the buffers of all, so a pipe is for trusted endpoints only.

mod port;
mod queues;
mod ring;

pub(crate) use port::parse_name;
pub use port::{PortKind, Registration};
pub use queues::Driver;

use std::io;
use std::io::ErrorKind::InvalidData;
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use netmap_sys::netmap::netmap_if;
use usnet_packet::ETHERNET_HEADER_LEN;
use usnet_sys::netmap::{Region, SpareBuffers};

use crate::queue::Queues;
use queues::{NetmapReceiver, NetmapSender};
use ring::NetmapRing;

/// A mapped region, in which ports are opened.
#[derive(Clone, Debug)]
pub struct Memory {
    region: Arc<Region>,
    spares: Option<Arc<SpareBuffers>>,
}

impl Memory {
    /// Maps the region of `port`. With `zero_copy`, a received frame keeps its buffer, and the ring
    /// gets one of that port's spare buffers instead, for as long as there are any.
    pub fn map(port: &Registration, device: BorrowedFd<'_>, zero_copy: bool) -> io::Result<Self> {
        let mut memory = Self {
            region: Region::map(device, port.region_len())?,
            spares: None,
        };
        if zero_copy {
            let buffers = memory.rings(port, true)?[0].buffers;
            let region = Arc::clone(&memory.region);
            memory.spares = Some(SpareBuffers::new(region, buffers, port.offset()));
        }
        Ok(memory)
    }

    /// The queues of a port in this region.
    pub fn open(&self, port: &Registration, device: OwnedFd, mtu: usize) -> io::Result<Queues> {
        self.open_with(port, Arc::new(device), mtu)
    }

    /// As [`Self::open`], with any [`Driver`].
    pub fn open_with(
        &self,
        port: &Registration,
        driver: Arc<dyn Driver>,
        mtu: usize,
    ) -> io::Result<Queues> {
        let transmit = self.rings(port, true)?;
        let room = transmit[0].buffers.len;
        if mtu + ETHERNET_HEADER_LEN > room {
            let why = format!("an MTU of {mtu} does not fit netmap's buffers of {room} bytes");
            return Err(io::Error::other(why));
        }
        let is_nic = matches!(port.kind(), PortKind::All | PortKind::Queue(_));
        let sender = |ring| Box::new(NetmapSender::new(driver.clone(), ring, mtu, is_nic)) as _;
        let transmit = transmit.into_iter().map(sender).collect();
        let rings = self.rings(port, false)?.into_iter();
        let receive = vec![Box::new(NetmapReceiver {
            driver,
            rings: rings.map(|ring| (ring, false)).collect(),
            spares: self.spares.clone(),
            lost: 0,
        }) as _];
        Ok(Queues { receive, transmit })
    }

    /// The port's rings in one direction; never empty. `netmap_sys` cannot find them, because it
    /// assumes a single host ring.
    fn rings(&self, port: &Registration, transmit: bool) -> io::Result<Vec<NetmapRing>> {
        let invalid = || io::Error::new(InvalidData, "the netmap port has no such rings");
        let read = |field: usize| {
            let offset = port.offset() + field;
            let is_inside = offset + 8 <= self.region.size();
            let bytes = is_inside.then(|| self.region.read_array::<8>(offset));
            bytes.ok_or_else(invalid)
        };
        // Each pair holds the counts of transmit and receive rings. `netmap_sys` calls the host
        // rings' pair `ni_spare1`.
        let pair = |[a, b, c, d, rest @ ..]: [u8; 8]| {
            [[a, b, c, d], rest].map(|count| u32::from_ne_bytes(count) as usize)
        };
        let wire = pair(read(offset_of!(netmap_if, ni_tx_rings))?);
        let host = pair(read(offset_of!(netmap_if, ni_spare1))?);
        // The table of offsets lists all transmit rings before the receive rings.
        let side = usize::from(!transmit);
        let first = side * (wire[0] + host[0]);
        let indices: Range<usize> = match port.kind() {
            PortKind::Host => wire[side]..wire[side] + host[side],
            PortKind::Queue(queue) => queue.into()..wire[side].min(usize::from(queue) + 1),
            _ => 0..wire[side],
        };
        if indices.is_empty() {
            return Err(invalid());
        }
        let ring = |index| {
            let distance =
                u64::from_ne_bytes(read(offset_of!(netmap_if, ring_ofs) + 8 * (first + index))?);
            NetmapRing::new(&self.region, port.offset().wrapping_add(distance as usize))
        };
        indices.map(ring).collect()
    }
}

/// Opens a port that shares its region with no other port in this process.
pub fn open(port: &Registration, device: OwnedFd, mtu: usize) -> io::Result<Queues> {
    Memory::map(port, device.as_fd(), false)?.open(port, device, mtu)
}

/// Checks that netmap's device can be opened. The error says what is missing.
pub fn check_available() -> io::Result<()> {
    usnet_sys::netmap::open_device().map(drop)
}
