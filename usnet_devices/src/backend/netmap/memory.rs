//! Maps a netmap region, and finds the rings of the ports in it.

use std::io::{self, ErrorKind::InvalidData};
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use netmap_sys::netmap::netmap_if;
use usnet_packet::ETHERNET_HEADER_LEN;
use usnet_sys::netmap::{Region, SpareBuffers};

use super::queues::{Receiver, Sender};
use super::ring::Ring;
use super::{Driver, PortKind, Registration};
use crate::queue::{Queues, Transmit};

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
            let buffers = memory.rings(port, true)?[0].buffers();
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
        let room = transmit[0].buffers().len;
        if mtu + ETHERNET_HEADER_LEN > room {
            return Err(io::Error::other(format!(
                "an MTU of {mtu} does not fit netmap's buffers of {room} bytes"
            )));
        }
        let is_nic = matches!(port.kind(), PortKind::All | PortKind::Queue(_));
        let sender =
            |ring| Box::new(Sender::new(driver.clone(), ring, mtu, is_nic)) as Box<dyn Transmit>;
        let transmit = transmit.into_iter().map(sender).collect();
        let receiver = Receiver::new(driver, self.rings(port, false)?, self.spares.clone());
        Ok(Queues {
            receive: vec![Box::new(receiver)],
            transmit,
        })
    }

    /// The port's rings in one direction; never empty. `netmap_sys` cannot find them, because it
    /// assumes a single host ring.
    fn rings(&self, port: &Registration, transmit: bool) -> io::Result<Vec<Ring>> {
        let invalid = || io::Error::new(InvalidData, "the netmap port has no such rings");
        let read = |field: usize| {
            let offset = port.offset() + field;
            (offset + 8 <= self.region.size())
                .then(|| self.region.read_array::<8>(offset))
                .ok_or_else(invalid)
        };
        // Each pair is the number of transmit rings and of receive rings. `netmap_sys` knows the
        // host's pair only as `ni_spare1`.
        let pair = |field| {
            read(field).map(|[a, b, c, d, rest @ ..]| {
                [[a, b, c, d], rest].map(|count| u32::from_ne_bytes(count) as usize)
            })
        };
        let wire = pair(offset_of!(netmap_if, ni_tx_rings))?;
        let host = pair(offset_of!(netmap_if, ni_spare1))?;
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
            Ring::new(&self.region, port.offset().wrapping_add(distance as usize))
        };
        indices.map(ring).collect()
    }
}

/// Opens a port that shares its region with no other port in this process.
pub fn open(port: &Registration, device: OwnedFd, mtu: usize) -> io::Result<Queues> {
    Memory::map(port, device.as_fd(), false)?.open(port, device, mtu)
}
