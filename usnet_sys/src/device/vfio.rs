//! A PCI device in userspace, confined by the IOMMU (VFIO).
//!
//! The device can reach only the memory that [`Device::map_dma`] is given. That is a [`Mapping`], whose bytes may
//! change at any time anyway, so nothing that the device does is unsound.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use nix::errno::Errno;
use vfio_bindings::bindings::vfio::*;

use super::tap::open_node;
use crate::{Context, Mapping, retry_while_busy};

/// The number of the region that is the configuration space. Those below 6 are the BARs.
pub const CONFIG_REGION: u32 = VFIO_PCI_CONFIG_REGION_INDEX;

/// The requests that we use, as offsets from `VFIO_BASE`.
#[derive(Clone, Copy)]
enum Request {
    SetIommu = 2,
    SetContainer = 4,
    GetDevice = 6,
    GetRegionInfo = 8,
    SetInterrupts = 10,
    MapDma = 13,
    AddIoEvent = 16,
}

/// # Safety
///
/// `argument` must be what the request takes: a number, or a pointer to its structure.
unsafe fn ioctl(
    file: &impl AsRawFd,
    request: Request,
    argument: *const libc::c_void,
) -> io::Result<i32> {
    let number = u32::from(VFIO_TYPE) << 8 | (VFIO_BASE + request as u32);
    // SAFETY: The caller vouches for the argument.
    Ok(Errno::result(unsafe {
        libc::ioctl(file.as_raw_fd(), number as _, argument)
    })?)
}

/// An open device. Closing it stops its DMA and resets it.
pub struct Device {
    // The kernel wants them closed in this order.
    device: File,
    _group: OwnedFd,
    container: OwnedFd,
}

impl Device {
    /// Opens the device with this PCI address, which is bound to `vfio-pci` and is in this IOMMU group.
    pub fn open(address: &str, group: &str) -> io::Result<Self> {
        let container = open_node(Path::new("/dev/vfio/vfio"))?;
        let group = retry_while_busy(|| open_node(&Path::new("/dev/vfio").join(group)))?;
        let descriptor = container.as_raw_fd();
        // SAFETY: This request reads one descriptor.
        unsafe {
            ioctl(
                &group,
                Request::SetContainer,
                (&raw const descriptor).cast(),
            )
        }
        .context("joining its IOMMU group")?;
        // SAFETY: This request takes its argument by value.
        unsafe {
            ioctl(
                &container,
                Request::SetIommu,
                std::ptr::without_provenance(VFIO_TYPE1v2_IOMMU as usize),
            )
        }
        .context("enabling the IOMMU, which needs interrupt remapping")?;
        let name = CString::new(address)?;
        // SAFETY: This request reads a string.
        let device = unsafe { ioctl(&group, Request::GetDevice, name.as_ptr().cast()) }
            .context("opening the device")?;
        Ok(Self {
            // SAFETY: The request has returned a new descriptor.
            device: unsafe { File::from_raw_fd(device) },
            _group: group,
            container,
        })
    }

    /// Where `len` bytes at `offset` of a region are in the device's file.
    fn position(&self, region: u32, offset: u64, len: usize) -> io::Result<u64> {
        let mut info = vfio_region_info {
            argsz: size_of::<vfio_region_info>() as u32,
            index: region,
            ..Default::default()
        };
        // SAFETY: This request writes at most `argsz` bytes.
        unsafe { ioctl(&self.device, Request::GetRegionInfo, (&raw mut info).cast()) }?;
        match offset.saturating_add(len as u64) <= info.size {
            true => Ok(info.offset + offset),
            false => Err(io::Error::other("a register lies outside its BAR")),
        }
    }

    /// Reads a register. An aligned one of up to four bytes is read in one access.
    pub fn read(&self, region: u32, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.device
            .read_exact_at(bytes, self.position(region, offset, bytes.len())?)
    }

    /// Writes a register.
    pub fn write(&self, region: u32, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.device
            .write_all_at(bytes, self.position(region, offset, bytes.len())?)
    }

    /// Lets the device read and write `memory` at the bus address `iova`. The pages stay locked, and are never
    /// reused, until the device is closed.
    pub fn map_dma(&self, memory: &Mapping, iova: u64) -> io::Result<()> {
        let map = vfio_iommu_type1_dma_map {
            argsz: size_of::<vfio_iommu_type1_dma_map>() as u32,
            flags: VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE,
            vaddr: memory.at(0, memory.size()) as u64,
            iova,
            size: memory.size() as u64,
        };
        // SAFETY: This request reads one structure, and the range in it is all of a `Mapping`.
        unsafe { ioctl(&self.container, Request::MapDma, (&raw const map).cast()) }.map(drop)
    }

    /// Enables MSI-X. Each vector signals the eventfd with its index.
    pub fn set_interrupts(&self, events: &[OwnedFd]) -> io::Result<()> {
        let len = size_of::<vfio_irq_set>() + 4 * events.len();
        let flags = VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER;
        let mut words = vec![
            len as u32,
            flags,
            VFIO_PCI_MSIX_IRQ_INDEX,
            0,
            events.len() as u32,
        ];
        words.extend(events.iter().map(|event| event.as_raw_fd() as u32));
        // SAFETY: This request reads a `vfio_irq_set` and the descriptors that it counts.
        unsafe { ioctl(&self.device, Request::SetInterrupts, words.as_ptr().cast()) }.map(drop)
    }

    /// Has the kernel write `value` to a 16-bit register whenever the eventfd is signalled.
    pub fn add_doorbell(
        &self,
        region: u32,
        offset: u64,
        value: u16,
        event: BorrowedFd<'_>,
    ) -> io::Result<()> {
        let doorbell = vfio_device_ioeventfd {
            argsz: size_of::<vfio_device_ioeventfd>() as u32,
            flags: VFIO_DEVICE_IOEVENTFD_16,
            offset: self.position(region, offset, 2)?,
            data: value.into(),
            fd: event.as_raw_fd(),
            ..Default::default()
        };
        // SAFETY: This request reads one structure.
        unsafe {
            ioctl(
                &self.device,
                Request::AddIoEvent,
                (&raw const doorbell).cast(),
            )
        }
        .map(drop)
    }
}
