//! What any userspace driver for a PCI device needs: taking the device from the kernel ([`Slot`]), and then its
//! registers, DMA and interrupts ([`Function`]). Nothing here knows a particular device.

mod slot;
mod vfio;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

pub use slot::Slot;
pub(crate) use vfio::{check_available, check_locked_memory};

/// Where the device sees the memory that it is given: clear of the addresses that platforms keep for interrupts.
pub const DMA_BASE: u64 = 0x1000_0000;

const COMMAND: u64 = 0x04;
const FIRST_CAPABILITY: u64 = 0x34;
/// The configuration space has room for no more.
const MAX_CAPABILITIES: usize = 48;
const MSI_X: u8 = 0x11;

/// An address space of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    /// The configuration space.
    Config,
    /// The base address register (BAR) with this number.
    Bar(u8),
}

/// The place of a register, or of a block of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register(pub Space, pub u64);

impl Register {
    /// The register that is `offset` bytes further on.
    pub fn at(self, offset: u64) -> Self {
        Self(self.0, self.1 + offset)
    }
}

/// An open device, or a model of one. Nothing that it returns is trusted.
pub trait Function: Send {
    /// Reads a register in one access.
    fn read_bytes(&self, register: Register, bytes: &mut [u8]) -> io::Result<()>;

    /// Writes a register in one access.
    fn write(&self, register: Register, bytes: &[u8]) -> io::Result<()>;

    /// Lets the device reach `len` bytes of this file at [`DMA_BASE`], and no other memory. Call it once.
    fn map_dma(&mut self, memory: BorrowedFd<'_>, len: usize) -> io::Result<()>;

    /// Makes each MSI-X vector signal the eventfd with its index.
    fn set_interrupts(&self, events: &[OwnedFd]) -> io::Result<()>;

    /// Makes the eventfd write `value` to a register. Whoever has only the eventfd can touch no other register.
    fn add_doorbell(&self, register: Register, value: u16, event: BorrowedFd<'_>)
    -> io::Result<()>;

    /// How long the device may take for a reset or a command.
    fn timeout(&self) -> Duration;
}

impl dyn Function + '_ {
    pub(crate) fn read<const N: usize>(&self, register: Register) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_bytes(register, &mut bytes).map(|()| bytes)
    }

    pub(crate) fn read_u16(&self, register: Register) -> io::Result<u16> {
        self.read(register).map(u16::from_le_bytes)
    }

    pub(crate) fn read_u32(&self, register: Register) -> io::Result<u32> {
        self.read(register).map(u32::from_le_bytes)
    }

    /// Where each capability with this id starts. A list that loops is cut off.
    pub(crate) fn capabilities(&self, wanted: u8) -> io::Result<Vec<Register>> {
        let ([mut next], mut found) = (
            self.read(Register(Space::Config, FIRST_CAPABILITY))?,
            Vec::new(),
        );
        for _ in 0..MAX_CAPABILITIES {
            let start = Register(Space::Config, (next & !3).into());
            if start.1 == 0 {
                break;
            }
            let id;
            [id, next] = self.read(start)?;
            found.extend((id == wanted).then_some(start));
        }
        Ok(found)
    }

    pub(crate) fn msi_x_vectors(&self) -> io::Result<u16> {
        match self.capabilities(MSI_X)?.first() {
            Some(capability) => Ok((self.read_u16(capability.at(2))? & 0x7ff) + 1),
            None => Ok(0),
        }
    }

    /// Lets the device start DMA.
    pub(crate) fn enable_bus_mastering(&self) -> io::Result<()> {
        const BUS_MASTER: u16 = 4;
        let command = Register(Space::Config, COMMAND);
        self.write(
            command,
            &(self.read_u16(command)? | BUS_MASTER).to_le_bytes(),
        )
    }

    /// Waits until the device `is_done` with `what`.
    pub(crate) fn wait(
        &self,
        what: &str,
        mut is_done: impl FnMut() -> io::Result<bool>,
    ) -> io::Result<()> {
        let start = std::time::Instant::now();
        while !is_done()? {
            if start.elapsed() >= self.timeout() {
                let why = format!("the device has not finished {what}");
                return Err(io::Error::new(io::ErrorKind::TimedOut, why));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}
