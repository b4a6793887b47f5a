//! netmap pipes without the module: a region laid out as netmap's, and a stand-in for the kernel.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use netmap_sys::netmap::{NS_BUF_CHANGED, netmap_if, netmap_ring, netmap_slot, nmreq};
use parking_lot::Mutex;
use usnet_devices::backend::netmap::ring::Ring;
use usnet_devices::backend::netmap::{Driver, Memory, PortKind, PortOptions, Registration};
use usnet_devices::queue::Queues;

const SLOTS: usize = 2048;
const BUFFER_LEN: usize = 2048;
const SPARES: usize = 100;
const PORT_LEN: usize = 256;
const RING_LEN: usize = 256 + 16 * SLOTS;

/// The two ends of each of `count` pipes, all in one region. It panics if a slot's buffer is
/// changed without the flag that says so, or if two slots that are in use name the same buffer.
pub fn simulated_pipes(count: usize, zero_copy: bool) -> io::Result<Vec<[Queues; 2]>> {
    let ports = 2 * count;
    let ring_at = |port: usize, side: usize| ports * PORT_LEN + (2 * port + side) * RING_LEN;
    let buffers = ring_at(ports, 0);
    let first_spare = 2 + ports * SLOTS;
    let len = buffers + (first_spare + SPARES) * BUFFER_LEN;
    let file = std::fs::File::from(usnet_sys::sealed_memory(c"usnet-pipes", len as u64)?);
    let put = |offset: usize, value: usize| {
        file.write_all_at(&(value as u32).to_ne_bytes(), offset as u64)
    };
    let put_wide = |offset: usize, value: usize| {
        file.write_all_at(&(value as u64).to_ne_bytes(), offset as u64)
    };

    let mut registrations = Vec::new();
    for port in 0..ports {
        let start = port * PORT_LEN;
        for side in 0..2 {
            // One ring each way, and two host rings each way that are not there.
            put(start + offset_of!(netmap_if, ni_tx_rings) + 4 * side, 1)?;
            put(start + offset_of!(netmap_if, ni_spare1) + 4 * side, 2)?;
            let ring = ring_at(port, side);
            put_wide(
                start + offset_of!(netmap_if, ring_ofs) + 8 * 3 * side,
                ring - start,
            )?;
            put_wide(ring + offset_of!(netmap_ring, buf_ofs), buffers - ring)?;
            put(ring + offset_of!(netmap_ring, num_slots), SLOTS)?;
            put(ring + offset_of!(netmap_ring, nr_buf_size), BUFFER_LEN)?;
        }
        put(ring_at(port, 0) + offset_of!(netmap_ring, tail), SLOTS - 1)?;
        for slot in 0..SLOTS {
            put(
                ring_at(port, 0) + offset_of!(netmap_ring, slot) + slot * size_of::<netmap_slot>(),
                2 + port * SLOTS + slot,
            )?;
        }
        let mut registration =
            Registration::request("simulated", PortKind::Master(0), PortOptions::default())?;
        registration.set(offset_of!(nmreq, nr_offset), &(start as u32).to_ne_bytes());
        registration.set(offset_of!(nmreq, nr_memsize), &(len as u32).to_ne_bytes());
        registrations.push(registration);
    }
    put(offset_of!(netmap_if, ni_bufs_head), first_spare)?;
    for spare in first_spare..first_spare + SPARES - 1 {
        put(buffers + spare * BUFFER_LEN, spare + 1)?;
    }

    let memory = Memory::map(&registrations[0], file.as_fd(), zero_copy)?;
    let lane = |from: usize, to: usize| -> io::Result<_> {
        let ring = |port: usize, transmit| {
            memory
                .rings(&registrations[port], transmit)
                .map(|mut rings| rings.remove(0))
        };
        let (sender, receiver) = (ring(from, true)?, ring(to, false)?);
        let known = (0..SLOTS as u32)
            .map(|slot| sender.slot(slot).0.load(Relaxed))
            .collect();
        Ok(Arc::new(Lane {
            rings: Mutex::new(Rings {
                sender,
                receiver,
                known,
            }),
            event: usnet_sys::eventfd()?,
        }))
    };
    let pipe = |pipe: usize| {
        let (one, other) = (2 * pipe, 2 * pipe + 1);
        let (there, back) = (lane(one, other)?, lane(other, one)?);
        let end = |port: usize, sends: &Arc<Lane>, receives: &Arc<Lane>| {
            let driver = End {
                sends: Arc::clone(sends),
                receives: Arc::clone(receives),
            };
            memory.open_with(&registrations[port], Arc::new(driver), 1500)
        };
        Ok([end(one, &there, &back)?, end(other, &back, &there)?])
    };
    (0..count).map(pipe).collect()
}

/// One direction of a pipe.
struct Lane {
    rings: Mutex<Rings>,
    event: OwnedFd,
}

/// Each ring's `head` is how far the stand-in has followed that side.
struct Rings {
    sender: Ring,
    receiver: Ring,
    /// The buffer that each slot had when it last changed hands.
    known: Vec<u32>,
}

/// Copies the slots that one side has finished with to the other, and says whether there were any.
fn hand_over(from: &mut Ring, to: &Ring, known: &mut [u32]) -> bool {
    let head = from.word(offset_of!(netmap_ring, head)).load(Acquire);
    assert_eq!(head, from.word(offset_of!(netmap_ring, cur)).load(Acquire));
    let any = from.head != head;
    while from.head != head {
        let (source, target) = (from.slot(from.head), to.slot(from.head));
        let (buffer, details) = (source.0.load(Relaxed), source.1.load(Relaxed));
        if buffer != known[from.head as usize] {
            let [_, _, flags @ ..] = details.to_ne_bytes();
            assert_eq!(u16::from_ne_bytes(flags), NS_BUF_CHANGED);
            assert!(!known.contains(&buffer), "buffer {buffer} is in two slots");
            known[from.head as usize] = buffer;
        }
        target.0.store(buffer, Relaxed);
        target.1.store(details, Relaxed);
        from.head = (from.head + 1) % from.slots;
    }
    any
}

struct End {
    sends: Arc<Lane>,
    receives: Arc<Lane>,
}

/// As in netmap, a side's `tail` moves only in its own call.
impl Driver for End {
    fn receive(&self) -> io::Result<()> {
        let Rings {
            sender,
            receiver,
            known,
        } = &mut *self.receives.rings.lock();
        hand_over(receiver, sender, known);
        receiver
            .word(offset_of!(netmap_ring, tail))
            .store(sender.head, Release);
        Ok(())
    }

    fn transmit(&self) -> io::Result<()> {
        let Rings {
            sender,
            receiver,
            known,
        } = &mut *self.sends.rings.lock();
        if hand_over(sender, receiver, known) {
            nix::unistd::write(&self.sends.event, &1_u64.to_ne_bytes())?;
        }
        sender
            .word(offset_of!(netmap_ring, tail))
            .store((receiver.head + sender.slots - 1) % sender.slots, Release);
        Ok(())
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.receives.event.as_fd()
    }
}
