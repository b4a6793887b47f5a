//! A PCI device in sysfs: whether the IOMMU isolates it, and which driver has it.

use std::path::{Path, PathBuf};
use std::{fs, io};

use usnet_sys::Context;

const VFIO: &str = "vfio-pci";

/// The device at one PCI address.
#[derive(Clone, Debug)]
pub struct Slot {
    /// Such as `0000:01:00.0`.
    pub address: String,
    sysfs: PathBuf,
}

fn file_name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into()
}

/// The names in a directory, or none if it is missing.
fn names_in(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| file_name(&entry.path())).collect()
}

impl Slot {
    /// Fails unless there is a device at `address`.
    pub fn find(address: &str) -> io::Result<Self> {
        Self::under("/sys".into(), address)
    }

    /// As [`Self::find`], with sysfs at another place.
    pub fn under(sysfs: PathBuf, address: &str) -> io::Result<Self> {
        if !names_in(&sysfs.join("bus/pci/devices"))
            .iter()
            .any(|it| it == address)
        {
            let why = format!("there is no PCI device {address:?}; `lspci -D` lists them");
            return Err(io::Error::new(io::ErrorKind::NotFound, why));
        }
        let address = address.into();
        Ok(Self { address, sysfs })
    }

    fn path(&self, attribute: &str) -> PathBuf {
        self.sysfs
            .join("bus/pci/devices")
            .join(&self.address)
            .join(attribute)
    }

    /// One of the device's attributes. It is empty if there is none.
    pub(crate) fn read(&self, attribute: &str) -> String {
        fs::read_to_string(self.path(attribute))
            .unwrap_or_default()
            .trim()
            .into()
    }

    /// The names in one of the device's directories.
    pub(crate) fn list(&self, directory: &str) -> Vec<String> {
        names_in(&self.path(directory))
    }

    pub(super) fn iommu_group(&self) -> io::Result<String> {
        let why = "no IOMMU confines it; give the machine one, and boot with intel_iommu=on or amd_iommu=on";
        let link = fs::read_link(self.path("iommu_group")).map_err(|_| io::Error::other(why))?;
        Ok(file_name(&link))
    }

    /// Fails, with the remedy, unless the IOMMU can confine this device alone.
    pub(crate) fn check_isolation(&self) -> io::Result<()> {
        const BRIDGE: &str = "0x0604";
        let group = self.iommu_group()?;
        let mut others = self.list("iommu_group/devices");
        others.retain(|it| {
            *it != self.address
                && !self
                    .read(&format!("iommu_group/devices/{it}/class"))
                    .starts_with(BRIDGE)
        });
        if !others.is_empty() {
            let others = others.join(", ");
            return Err(io::Error::other(format!(
                "it shares IOMMU group {group} with {others}; put it behind a PCIe root port of its own"
            )));
        }
        // VFIO finds this out too, but only once the kernel's driver is gone. x86 puts `IR-` before a remapped chip's name.
        let chip = |irq: &String| {
            fs::read_to_string(self.sysfs.join(format!("kernel/irq/{irq}/chip_name")))
        };
        if self
            .list("msi_irqs")
            .iter()
            .flat_map(chip)
            .any(|it| it.starts_with("PCI-MSI"))
        {
            let why = "its interrupts are not remapped; turn interrupt remapping on, in QEMU with intremap=on";
            return Err(io::Error::other(why));
        }
        Ok(())
    }

    /// Fails if this process may not take the device and open it.
    pub(crate) fn check_access(&self) -> io::Result<()> {
        let rebinding = (!self.is_taken()).then(|| self.path("driver_override"));
        for path in rebinding.into_iter().chain(["/dev/vfio/vfio".into()]) {
            fs::File::options()
                .write(true)
                .open(&path)
                .context(path.display())?;
        }
        Ok(())
    }

    /// Whether the kernel's own driver has it.
    pub(crate) fn has_kernel_driver(&self) -> bool {
        self.path("driver").exists() && !self.is_taken()
    }

    /// Whether it is bound to `vfio-pci`.
    pub(crate) fn is_taken(&self) -> bool {
        fs::read_link(self.path("driver")).is_ok_and(|it| file_name(&it) == VFIO)
    }

    /// Binds it to `vfio-pci`. What the kernel's driver has made of it, such as an interface, disappears.
    pub(crate) fn take(&self) -> io::Result<()> {
        self.bind(true)
    }

    /// Binds it to the kernel's own driver. That waits until no process has it open.
    pub fn give_back(&self) -> io::Result<()> {
        self.bind(false)
    }

    fn bind(&self, to_vfio: bool) -> io::Result<()> {
        let write = |path: PathBuf, text: &str| fs::write(&path, text).context(path.display());
        let is_bound = fs::exists(self.path("driver"))?;
        if is_bound && to_vfio && self.is_taken() {
            return Ok(());
        }
        write(
            self.path("driver_override"),
            if to_vfio { VFIO } else { "\n" },
        )?;
        if is_bound && to_vfio != self.is_taken() {
            write(self.path("driver/unbind"), &self.address)?;
        }
        write(self.sysfs.join("bus/pci/drivers_probe"), &self.address)
    }
}
