//! The registers of a virtio device on PCI (§4.1.4).

use std::io;

use super::features::Features;
use super::ring::{MAX_SIZE, RingLayout};
use crate::pci::{Function, Register, Space};

const VENDOR_CAPABILITY: u8 = 0x09;
/// The kinds of capability that we need.
const COMMON: u8 = 1;
const NOTIFICATIONS: u8 = 2;
const DEVICE_SPECIFIC: u8 = 4;

/// The fields of `struct virtio_pci_common_cfg`. The three addresses of a queue follow each other.
const DEVICE_FEATURE_SELECT: u64 = 0;
const DEVICE_FEATURE: u64 = 4;
const DRIVER_FEATURE_SELECT: u64 = 8;
const DRIVER_FEATURE: u64 = 12;
const DEVICE_STATUS: u64 = 20;
const QUEUE_SELECT: u64 = 22;
const QUEUE_SIZE: u64 = 24;
const QUEUE_VECTOR: u64 = 26;
const QUEUE_ENABLE: u64 = 28;
const QUEUE_NOTIFY_OFFSET: u64 = 30;
const QUEUE_AREAS: u64 = 32;

/// The bits of the device's status (§2.1). The first are ACKNOWLEDGE and DRIVER.
const FOUND: u8 = 1 | 2;
const DRIVER_OK: u8 = 4;
const FEATURES_OK: u8 = 8;
const RUNNING: u8 = FOUND | FEATURES_OK | DRIVER_OK;
const NO_VECTOR: u16 = 0xffff;

/// Dropping it resets the device.
pub(super) struct Transport {
    pub(super) pci: Box<dyn Function>,
    /// The start of `struct virtio_net_config`.
    pub(super) config: Register,
    common: Register,
    doorbells: Register,
    doorbell_stride: u64,
}

/// The first usable capability of this kind, and the registers that it points to.
fn find(pci: &dyn Function, wanted: u8) -> io::Result<(Register, Register)> {
    for capability in pci.capabilities(VENDOR_CAPABILITY)? {
        if let ([kind], [bar @ 0..6]) = (pci.read(capability.at(3))?, pci.read(capability.at(4))?)
            && kind == wanted
        {
            return Ok((
                capability,
                Register(Space::Bar(bar), pci.read_u32(capability.at(8))?.into()),
            ));
        }
    }
    Err(io::Error::other(
        "it lacks the registers of virtio 1; in QEMU, give it disable-legacy=on",
    ))
}

impl Transport {
    /// Resets the device, and negotiates its features (§3.1.1).
    pub(super) fn open(pci: Box<dyn Function>) -> io::Result<(Self, Features)> {
        let (notifications, doorbells) = find(&*pci, NOTIFICATIONS)?;
        let transport = Self {
            config: find(&*pci, DEVICE_SPECIFIC)?.1,
            common: find(&*pci, COMMON)?.1,
            doorbells,
            doorbell_stride: pci.read_u32(notifications.at(16))?.into(),
            pci,
        };
        transport.reset()?;
        transport.write(DEVICE_STATUS, [FOUND])?;
        let mut offered = 0;
        for half in 0..2_u32 {
            transport.write(DEVICE_FEATURE_SELECT, half.to_le_bytes())?;
            offered |= u64::from(
                transport
                    .pci
                    .read_u32(transport.common.at(DEVICE_FEATURE))?,
            ) << (32 * half);
        }
        let features = Features::negotiate(offered)?;
        for half in 0..2_u32 {
            transport.write(DRIVER_FEATURE_SELECT, half.to_le_bytes())?;
            transport.write(
                DRIVER_FEATURE,
                ((features.0 >> (32 * half)) as u32).to_le_bytes(),
            )?;
        }
        transport.write(DEVICE_STATUS, [FOUND | FEATURES_OK])?;
        match transport.status()? & FEATURES_OK {
            0 => Err(io::Error::other(
                "the device refuses the features that it has offered",
            )),
            _ => Ok((transport, features)),
        }
    }

    fn write<const N: usize>(&self, field: u64, bytes: [u8; N]) -> io::Result<()> {
        self.pci.write(self.common.at(field), &bytes)
    }

    fn status(&self) -> io::Result<u8> {
        self.pci
            .read(self.common.at(DEVICE_STATUS))
            .map(u8::from_le_bytes)
    }

    fn reset(&self) -> io::Result<()> {
        self.write(DEVICE_STATUS, [0])?;
        self.pci.wait("its reset", || Ok(self.status()? == 0))
    }

    /// How many of a queue's descriptors we use.
    pub(super) fn queue_size(&self, queue: u16) -> io::Result<u16> {
        self.write(QUEUE_SELECT, queue.to_le_bytes())?;
        match self.pci.read_u16(self.common.at(QUEUE_SIZE))? {
            size @ 2.. => Ok(1 << size.min(MAX_SIZE).ilog2()),
            _ => Err(io::Error::other(format!("the device has no queue {queue}"))),
        }
    }

    /// Enables a queue, with or without an MSI-X vector, and returns its doorbell.
    pub(super) fn enable_queue(
        &self,
        queue: u16,
        layout: RingLayout,
        vector: Option<u16>,
    ) -> io::Result<Register> {
        self.write(QUEUE_SELECT, queue.to_le_bytes())?;
        self.write(QUEUE_SIZE, layout.size.to_le_bytes())?;
        let vector = vector.unwrap_or(NO_VECTOR);
        self.write(QUEUE_VECTOR, vector.to_le_bytes())?;
        if self.pci.read_u16(self.common.at(QUEUE_VECTOR))? != vector {
            return Err(io::Error::other(format!(
                "the device refuses an interrupt for queue {queue}"
            )));
        }
        let halves = layout
            .areas()
            .into_iter()
            .flat_map(|it| [it as u32, (it >> 32) as u32]);
        for (field, half) in (QUEUE_AREAS..).step_by(4).zip(halves) {
            self.write(field, half.to_le_bytes())?;
        }
        self.write(QUEUE_ENABLE, 1_u16.to_le_bytes())?;
        let offset = self.pci.read_u16(self.common.at(QUEUE_NOTIFY_OFFSET))?;
        Ok(self.doorbells.at(u64::from(offset) * self.doorbell_stride))
    }

    pub(super) fn start(&self) -> io::Result<()> {
        self.write(DEVICE_STATUS, [RUNNING])
    }

    /// Whether the device has neither failed nor asked for a reset.
    pub(super) fn is_running(&self) -> io::Result<bool> {
        Ok(self.status()? == RUNNING)
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        // If this fails, closing the device still ends its DMA.
        let _ = self.reset();
    }
}
