//! A real device, through VFIO.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use caps::{CapSet, Capability};
use nix::sys::resource::{Resource, getrlimit};
use usnet_sys::{Context, Mapping, vfio};

use super::{DMA_BASE, Function, Register, Slot, Space};

/// Fails unless the kernel can hand PCI devices to userspace.
pub(crate) fn check_available() -> io::Result<()> {
    match std::fs::exists("/sys/bus/pci/drivers/vfio-pci")? {
        true => Ok(()),
        false => Err(io::Error::other(
            "VFIO is not loaded; run `modprobe vfio-pci`",
        )),
    }
}

/// Fails unless this process may lock `len` bytes, as DMA does.
pub(crate) fn check_locked_memory(len: usize) -> io::Result<()> {
    let is_unlimited = caps::has_cap(None, CapSet::Effective, Capability::CAP_IPC_LOCK);
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    if is_unlimited.map_err(io::Error::other)? || limit >= len as u64 {
        return Ok(());
    }
    let (needed, limit) = (len / 1024, limit / 1024);
    Err(io::Error::other(format!(
        "its buffers need up to {needed} KiB of locked memory, and the limit is {limit}; raise it with \
         `ulimit -l` or LimitMEMLOCK="
    )))
}

struct Vfio {
    device: vfio::Device,
    memory: Option<Mapping>,
}

impl Slot {
    /// Opens the device, once vfio-pci is its driver.
    pub fn open(&self) -> io::Result<Box<dyn Function>> {
        let device = vfio::Device::open(&self.address, &self.iommu_group()?)?;
        Ok(Box::new(Vfio {
            device,
            memory: None,
        }))
    }
}

fn region(space: Space) -> u32 {
    match space {
        Space::Config => vfio::CONFIG_REGION,
        Space::Bar(number) => number.into(),
    }
}

impl Function for Vfio {
    fn read_bytes(&self, Register(space, offset): Register, bytes: &mut [u8]) -> io::Result<()> {
        self.device.read(region(space), offset, bytes)
    }

    fn write(&self, Register(space, offset): Register, bytes: &[u8]) -> io::Result<()> {
        self.device.write(region(space), offset, bytes)
    }

    fn map_dma(&mut self, memory: BorrowedFd<'_>, len: usize) -> io::Result<()> {
        let memory = self.memory.insert(Mapping::shared(memory, 0, len)?);
        self.device
            .map_dma(memory, DMA_BASE)
            .context("locking its buffers")
    }

    fn set_interrupts(&self, events: &[OwnedFd]) -> io::Result<()> {
        self.device.set_interrupts(events).context("enabling MSI-X")
    }

    fn add_doorbell(
        &self,
        Register(space, offset): Register,
        value: u16,
        event: BorrowedFd<'_>,
    ) -> io::Result<()> {
        (self
            .device
            .add_doorbell(region(space), offset, value, event))
        .context("adding a doorbell")
    }

    fn timeout(&self) -> Duration {
        Duration::from_secs(2)
    }
}
