//! The model's configuration space and its one BAR.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use usnet_devices::pci::{Function, Register, Space};
use usnet_sys::Mapping;

use super::device::{MAC, State};

/// The BAR, and where it has the registers of virtio-net and the doorbells. The common ones come first.
pub const BAR: Space = Space::Bar(4);
const NET: usize = 0x40;
const DOORBELLS: usize = 0x80;

pub(super) struct Registers(pub(super) Arc<Mutex<State>>);

impl State {
    /// All that can be read in an address space.
    fn image(&self, space: Space) -> [u8; 256] {
        let mut image = [0; 256];
        let mut put = |at: usize, bytes: &[u8]| image[at..at + bytes.len()].copy_from_slice(bytes);
        if space == Space::Config {
            put(0x34, &[0x40]);
            put(0x40, &[0x11, 0x50, self.offer.pairs as u8 - 1, 0]);
            // Each has its id, the next one, its length, its kind, its BAR, and at 8 its offset.
            put(0x50, &[9, 0x60, 16, 1, 4, 0, 0, 0, 0]);
            put(0x60, &[9, 0x70, 16, 4, 4, 0, 0, 0, NET as u8]);
            put(0x70, &[9, 0, 20, 2, 4, 0, 0, 0, DOORBELLS as u8]);
            put(0x80, &[4]);
        } else if space == BAR {
            put(
                4,
                &((self.offer.features >> (32 * self.feature_half)) as u32).to_le_bytes(),
            );
            put(20, &[self.status]);
            if let Some(queue) = self.queues.get(self.selected_queue) {
                let fields = [
                    queue.size,
                    queue.vector,
                    queue.is_enabled.into(),
                    self.selected_queue as u16,
                ];
                put(24, fields.map(u16::to_le_bytes).as_flattened());
            }
            put(NET, &MAC);
            put(
                NET + 6,
                [self.has_link.into(), self.offer.pairs, 9000]
                    .map(u16::to_le_bytes)
                    .as_flattened(),
            );
        }
        image
    }

    fn write(&mut self, offset: usize, value: u64, len: usize) {
        let half = 32 * self.feature_half;
        match (offset, len, self.queues.get_mut(self.selected_queue)) {
            (0 | 8, 4, _) => self.feature_half = value as usize,
            (12, 4, _) => self.features = self.features & !(0xffff_ffff << half) | value << half,
            (20, 1, _) => self.status = value as u8,
            (22, 2, _) => self.selected_queue = value as usize,
            (24, 2, Some(queue)) => queue.size = value as u16,
            (26, 2, Some(queue)) => queue.vector = value as u16,
            (28, 2, Some(queue)) => queue.is_enabled = value == 1,
            (32..56, 4, Some(queue)) => queue.areas[offset / 8 - 4] |= value << (8 * (offset % 8)),
            _ if offset == DOORBELLS + 4 * value as usize && len == 2 && self.lies.is_empty() => {
                self.run_commands(value as usize)
            }
            _ => assert!(!self.lies.is_empty(), "a write of {len} bytes at {offset}"),
        }
        assert!(self.features & !self.offer.features == 0 || !self.lies.is_empty());
    }
}

impl Function for Registers {
    fn read_bytes(
        &self,
        register @ Register(space, offset): Register,
        bytes: &mut [u8],
    ) -> io::Result<()> {
        let state = self.0.lock();
        let (image, range) = (
            state.image(space),
            offset as usize..offset as usize + bytes.len(),
        );
        bytes.copy_from_slice(image.get(range).ok_or(io::ErrorKind::InvalidInput)?);
        if let Some(&(_, lie)) = state.lies.iter().find(|it| it.0 == register) {
            bytes.fill(lie);
        }
        Ok(())
    }

    fn write(&self, Register(space, offset): Register, bytes: &[u8]) -> io::Result<()> {
        let (mut state, value) = (
            self.0.lock(),
            bytes
                .iter()
                .rev()
                .fold(0, |all, &it| all << 8 | u64::from(it)),
        );
        match (space, offset) {
            (Space::Config, 4) => state.is_bus_master = value & 4 != 0,
            (BAR, _) if state.lies.is_empty() || offset % 2 == 0 => {
                state.write(offset as usize, value, bytes.len())
            }
            _ => return Err(io::ErrorKind::InvalidInput.into()),
        }
        Ok(())
    }

    fn map_dma(&mut self, memory: BorrowedFd<'_>, len: usize) -> io::Result<()> {
        self.0.lock().memory = Some(Mapping::shared(memory, 0, len)?);
        Ok(())
    }

    fn set_interrupts(&self, events: &[OwnedFd]) -> io::Result<()> {
        self.0.lock().interrupts = events
            .iter()
            .map(OwnedFd::try_clone)
            .collect::<Result<_, _>>()?;
        Ok(())
    }

    fn add_doorbell(
        &self,
        register: Register,
        value: u16,
        event: BorrowedFd<'_>,
    ) -> io::Result<()> {
        let (mut state, queue) = (self.0.lock(), usize::from(value));
        let is_right = register == Register(BAR, (DOORBELLS + 4 * queue) as u64);
        let queue = state.queues.get_mut(queue).filter(|_| is_right);
        queue.ok_or(io::ErrorKind::InvalidInput)?.doorbell = Some(event.try_clone_to_owned()?);
        Ok(())
    }

    /// The model answers at once or never.
    fn timeout(&self) -> Duration {
        Duration::ZERO
    }
}
