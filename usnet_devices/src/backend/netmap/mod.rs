//! netmap ports as queues: a NIC, its host rings, a pipe or a VALE port.
//!
//! Ports that share a region pass a frame on by trading buffers. Whoever can map one of them can
//! read and write the buffers of all, so a pipe is for trusted endpoints only.

mod port;
mod queues;
pub mod ring;

use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use netmap_sys::netmap::netmap_if;
use usnet_packet::ETHERNET_HEADER_LEN;
use usnet_sys::netmap;
use usnet_sys::netmap::{Lender, Region};

use crate::queue::{Queues, Transmit};
pub use port::PortOptions;
pub use port::{MAX_ID, PortKind, Registration, parse_name};
use queues::{Receiver, Sender};
use ring::Ring;

/// Fails, saying what is missing, unless netmap's device can be opened.
pub fn check_available() -> io::Result<()> {
    netmap::open_device().map(drop)
}

/// What moves slots between the two owners of a port's rings: the kernel, or a test's stand-in.
pub trait Driver: Send + Sync {
    fn receive(&self) -> io::Result<()>;
    fn transmit(&self) -> io::Result<()>;
    fn readiness(&self) -> BorrowedFd<'_>;
}

impl Driver for OwnedFd {
    fn receive(&self) -> io::Result<()> {
        netmap::synchronize(self.as_fd(), false)
    }

    fn transmit(&self) -> io::Result<()> {
        netmap::synchronize(self.as_fd(), true)
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.as_fd()
    }
}

/// A mapped region, in which ports are opened.
#[derive(Clone, Debug)]
pub struct Memory {
    pub region: Arc<Region>,
    lender: Option<Arc<Lender>>,
}

impl Memory {
    /// Maps the region of `port`. With `zero_copy`, frames leave the rings in that port's spare
    /// buffers for as long as there are any.
    pub fn map(port: &Registration, device: BorrowedFd<'_>, zero_copy: bool) -> io::Result<Self> {
        let mut memory = Self {
            region: Region::map(device, port.region_len())?,
            lender: None,
        };
        if zero_copy {
            let buffers = memory.rings(port, true)?[0].buffers;
            memory.lender = Some(Lender::new(
                Arc::clone(&memory.region),
                buffers,
                port.offset(),
            ));
        }
        Ok(memory)
    }

    /// The queues of a port in this region.
    pub fn open(&self, port: &Registration, device: OwnedFd, mtu: usize) -> io::Result<Queues> {
        self.open_with(port, Arc::new(device), mtu)
    }

    pub fn open_with(
        &self,
        port: &Registration,
        driver: Arc<dyn Driver>,
        mtu: usize,
    ) -> io::Result<Queues> {
        let transmit = self.rings(port, true)?;
        let room = transmit[0].buffers.len;
        if mtu + ETHERNET_HEADER_LEN > room {
            return Err(io::Error::other(format!(
                "an MTU of {mtu} does not fit netmap's buffers of {room} bytes"
            )));
        }
        let is_nic = matches!(port.part(), PortKind::All | PortKind::Queue(_));
        let sender = |ring| {
            Box::new(Sender {
                driver: Arc::clone(&driver),
                ring,
                mtu,
                is_nic,
                nudges: 0,
                lost: 0,
            }) as Box<dyn Transmit>
        };
        let transmit = transmit.into_iter().map(sender).collect();
        let rings = self
            .rings(port, false)?
            .into_iter()
            .map(|ring| (ring, false))
            .collect();
        let receiver = Receiver {
            driver,
            rings,
            lender: self.lender.clone(),
            lost: 0,
        };
        Ok(Queues {
            receive: vec![Box::new(receiver)],
            transmit,
        })
    }

    /// At least one ring. `netmap_sys` cannot find them, as it assumes a single host ring.
    pub fn rings(&self, port: &Registration, transmit: bool) -> io::Result<Vec<Ring>> {
        let invalid = || {
            io::Error::new(
                io::ErrorKind::InvalidData,
                "the netmap port has no such rings",
            )
        };
        let read = |field: usize| {
            let offset = port.offset() + field;
            (offset + 8 <= self.region.len())
                .then(|| self.region.read_array::<8>(offset))
                .ok_or_else(invalid)
        };
        // Each pair is a transmit count and a receive count. The host's took two spare words.
        let pair = |field| {
            read(field).map(|[a, b, c, d, rest @ ..]| {
                [[a, b, c, d], rest].map(|count| u32::from_ne_bytes(count) as usize)
            })
        };
        let (wire, host) = (
            pair(offset_of!(netmap_if, ni_tx_rings))?,
            pair(offset_of!(netmap_if, ni_spare1))?,
        );
        let (first, side) = if transmit {
            (0, 0)
        } else {
            (wire[0] + host[0], 1)
        };
        let indices: Range<usize> = match port.part() {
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

/// Opens a port that is alone in this process.
pub fn open(port: &Registration, device: OwnedFd, mtu: usize) -> io::Result<Queues> {
    Memory::map(port, device.as_fd(), false)?.open(port, device, mtu)
}
