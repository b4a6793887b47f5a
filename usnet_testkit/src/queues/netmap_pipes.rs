//! netmap pipes without the kernel module: a region with netmap's layout, and a simulated kernel.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use netmap_sys::netmap::{
    NR_REG_PIPE_MASTER, NS_BUF_CHANGED, netmap_if, netmap_ring, netmap_slot, nmreq,
};
use parking_lot::Mutex;
use usnet_devices::backend::netmap::{Driver, Memory, Registration};
use usnet_devices::queue::Queues;
use usnet_sys::Mapping;

const SLOTS: usize = 2048;
const BUFFER_LEN: usize = 2048;
const SPARES: usize = 100;
const PORT_LEN: usize = 256;
const RING_LEN: usize = 256 + 16 * SLOTS;
const TRANSMIT: usize = 0;
const RECEIVE: usize = 1;

/// The two ends of each of `count` pipes, all in one region. The simulation panics if a slot's
/// buffer is changed without `NS_BUF_CHANGED`, or if two slots of a ring name the same buffer.
pub fn simulated_pipes(count: usize, zero_copy: bool) -> io::Result<Vec<[Queues; 2]>> {
    let layout = Layout { ports: 2 * count };
    let file = usnet_sys::sealed_memory(c"usnet-pipes", layout.len() as u64)?;
    let map = || Mapping::shared(file.as_fd(), 0, layout.len());
    layout.initialise(&mut map()?);
    let memory = Memory::map(&layout.registration(0), file.as_fd(), zero_copy)?;
    let direction = |from: usize, to: usize| -> io::Result<_> {
        let rings = Rings {
            region: map()?,
            rings: [layout.ring(from, TRANSMIT), layout.ring(to, RECEIVE)],
            positions: [0; 2],
            buffers: Vec::from_iter((0..SLOTS).map(|slot| first_buffer(from, slot) as u32)),
        };
        Ok(Arc::new(Direction {
            rings: Mutex::new(rings),
            event: usnet_sys::eventfd()?,
        }))
    };
    let end = |port: usize, sends: &Arc<Direction>, receives: &Arc<Direction>| {
        let (sends, receives) = (Arc::clone(sends), Arc::clone(receives));
        let driver = Arc::new(End { sends, receives });
        memory.open_with(&layout.registration(port), driver, 1500)
    };
    let pipe = |pipe: usize| {
        let (one, other) = (2 * pipe, 2 * pipe + 1);
        let (there, back) = (direction(one, other)?, direction(other, one)?);
        Ok([end(one, &there, &back)?, end(other, &back, &there)?])
    };
    (0..count).map(pipe).collect()
}

/// The buffer that a transmit slot has at first. netmap reserves buffers 0 and 1.
fn first_buffer(port: usize, slot: usize) -> usize {
    2 + port * SLOTS + slot
}

fn slot_offset(ring: usize, slot: usize) -> usize {
    ring + offset_of!(netmap_ring, slot) + slot * size_of::<netmap_slot>()
}

/// The region holds each port's `netmap_if`, then each port's two rings, then the buffers.
#[derive(Clone, Copy)]
struct Layout {
    ports: usize,
}

impl Layout {
    fn ring(self, port: usize, side: usize) -> usize {
        self.ports * PORT_LEN + (2 * port + side) * RING_LEN
    }

    fn buffer(self, index: usize) -> usize {
        self.ring(self.ports, 0) + index * BUFFER_LEN
    }

    fn len(self) -> usize {
        self.buffer(first_buffer(self.ports, SPARES))
    }

    fn initialise(self, region: &mut Mapping) {
        let put = |region: &Mapping, at, value: usize| region.word(at).store(value as u32, Relaxed);
        for port in 0..self.ports {
            let start = port * PORT_LEN;
            for side in [TRANSMIT, RECEIVE] {
                // One ring each way, and two host rings each way that are counted but never used.
                put(
                    region,
                    start + offset_of!(netmap_if, ni_tx_rings) + 4 * side,
                    1,
                );
                put(
                    region,
                    start + offset_of!(netmap_if, ni_spare1) + 4 * side,
                    2,
                );
                let ring = self.ring(port, side);
                for (at, distance) in [
                    (
                        start + offset_of!(netmap_if, ring_ofs) + 8 * 3 * side,
                        ring - start,
                    ),
                    (
                        ring + offset_of!(netmap_ring, buf_ofs),
                        self.buffer(0) - ring,
                    ),
                ] {
                    region.write(at, &(distance as u64).to_ne_bytes());
                }
                put(region, ring + offset_of!(netmap_ring, num_slots), SLOTS);
                put(
                    region,
                    ring + offset_of!(netmap_ring, nr_buf_size),
                    BUFFER_LEN,
                );
            }
            let ring = self.ring(port, TRANSMIT);
            put(region, ring + offset_of!(netmap_ring, tail), SLOTS - 1);
            for slot in 0..SLOTS {
                put(region, slot_offset(ring, slot), first_buffer(port, slot));
            }
        }
        let first_spare = first_buffer(self.ports, 0);
        put(region, offset_of!(netmap_if, ni_bufs_head), first_spare);
        for spare in first_spare..first_spare + SPARES - 1 {
            put(region, self.buffer(spare), spare + 1);
        }
    }

    /// What `NIOCREGIF` would return for a port.
    fn registration(self, port: usize) -> Registration {
        let mut request = vec![0; size_of::<nmreq>()];
        for (field, value) in [
            (offset_of!(nmreq, nr_flags), NR_REG_PIPE_MASTER),
            (offset_of!(nmreq, nr_offset), (port * PORT_LEN) as u32),
            (offset_of!(nmreq, nr_memsize), self.len() as u32),
        ] {
            request[field..][..4].copy_from_slice(&value.to_ne_bytes());
        }
        request.try_into().expect("a whole nmreq")
    }
}

/// One direction of a pipe.
struct Direction {
    rings: Mutex<Rings>,
    event: OwnedFd,
}

/// The sender's transmit ring and the receiver's receive ring, indexed by `TRANSMIT` and `RECEIVE`.
struct Rings {
    region: Mapping,
    /// Each ring's offset in the region.
    rings: [usize; 2],
    /// How far the simulation has followed each ring's `head`.
    positions: [usize; 2],
    /// The buffer that each slot had when it last changed sides.
    buffers: Vec<u32>,
}

impl Rings {
    fn word(&self, side: usize, field: usize) -> &AtomicU32 {
        self.region.word(self.rings[side] + field)
    }

    /// Copies the slots that `side` has finished with to the other ring, and moves the `tail` of
    /// `side`. Returns whether there were any such slots.
    fn synchronise(&mut self, side: usize) -> bool {
        let head = self.word(side, offset_of!(netmap_ring, head)).load(Acquire);
        assert_eq!(
            head,
            self.word(side, offset_of!(netmap_ring, cur)).load(Acquire)
        );
        let has_moved = self.positions[side] != head as usize;
        while self.positions[side] != head as usize {
            let slot = self.positions[side];
            let [source, target] = [side, 1 - side].map(|it| slot_offset(self.rings[it], slot));
            let [buffer, len_and_flags] =
                [0, 4].map(|at| self.region.word(source + at).load(Relaxed));
            if buffer != self.buffers[slot] {
                let [_, _, flags @ ..] = len_and_flags.to_ne_bytes();
                assert_eq!(u16::from_ne_bytes(flags), NS_BUF_CHANGED);
                assert!(
                    !self.buffers.contains(&buffer),
                    "buffer {buffer} is in two slots"
                );
                self.buffers[slot] = buffer;
            }
            self.region.word(target).store(buffer, Relaxed);
            self.region.word(target + 4).store(len_and_flags, Relaxed);
            self.positions[side] = (slot + 1) % SLOTS;
        }
        // As in netmap, a ring's `tail` moves only in its owner's own system call.
        let tail = match side {
            TRANSMIT => (self.positions[RECEIVE] + SLOTS - 1) % SLOTS,
            _ => self.positions[TRANSMIT],
        };
        self.word(side, offset_of!(netmap_ring, tail))
            .store(tail as u32, Release);
        has_moved
    }
}

struct End {
    sends: Arc<Direction>,
    receives: Arc<Direction>,
}

impl Driver for End {
    fn receive(&self) -> io::Result<()> {
        self.receives.rings.lock().synchronise(RECEIVE);
        Ok(())
    }

    fn transmit(&self) -> io::Result<()> {
        if self.sends.rings.lock().synchronise(TRANSMIT) {
            nix::unistd::write(&self.sends.event, &1_u64.to_ne_bytes())?;
        }
        Ok(())
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.receives.event.as_fd()
    }
}
