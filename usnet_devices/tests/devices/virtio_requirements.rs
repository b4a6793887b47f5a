//! The checks before a NIC is taken from its driver, on a copy of sysfs.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use usnet_devices::backend::virtio::check_device;
use usnet_devices::pci::Slot;

const DEVICE: &str = "bus/pci/devices/0000:01:00.0";
const GROUP: &str = "kernel/iommu_groups/5";

fn put(root: &Path, path: &str, text: &str) {
    fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
    fs::write(root.join(path), format!("{text}\n")).unwrap();
}

fn check_after(change: impl FnOnce(&Path)) -> Result<(), String> {
    let sysfs = tempfile::tempdir().unwrap();
    let root = sysfs.path();
    put(root, &format!("{DEVICE}/vendor"), "0x1af4");
    put(root, &format!("{DEVICE}/device"), "0x1041");
    put(
        root,
        &format!("{DEVICE}/virtio3/features"),
        &format!("{:0>34}", "11"),
    );
    put(root, &format!("{DEVICE}/msi_irqs/30"), "msix");
    put(root, "kernel/irq/30/chip_name", "IR-PCI-MSI");
    put(
        root,
        &format!("{GROUP}/devices/0000:01:00.0/class"),
        "0x020000",
    );
    put(
        root,
        &format!("{GROUP}/devices/0000:00:02.0/class"),
        "0x060400",
    );
    symlink(root.join(GROUP), root.join(DEVICE).join("iommu_group")).unwrap();
    change(root);
    let checked = Slot::under(root.into(), "0000:01:00.0").and_then(|slot| check_device(&slot));
    checked.map_err(|error| error.to_string())
}

#[test]
fn each_obstacle_is_named_with_its_remedy() {
    assert_eq!(check_after(|_| ()), Ok(()));
    let no_iommu =
        check_after(|root| fs::remove_file(root.join(DEVICE).join("iommu_group")).unwrap());
    assert!(no_iommu.unwrap_err().contains("intel_iommu=on"));
    for (path, text, remedy) in [
        (
            format!("{DEVICE}/vendor"),
            "0x8086".into(),
            "use the backend packet",
        ),
        (
            "kernel/irq/30/chip_name".into(),
            "PCI-MSIX-0000:01:00.0".into(),
            "intremap=on",
        ),
        (
            format!("{DEVICE}/virtio3/features"),
            format!("{:0>34}", "10"),
            "iommu_platform=on",
        ),
        (
            format!("{GROUP}/devices/0000:01:00.1/class"),
            "0x010000".into(),
            "group 5 with 0000:01:00.1; put it",
        ),
    ] {
        let error = check_after(|root| put(root, &path, &text)).unwrap_err();
        assert!(error.contains(remedy), "{error}");
    }
}
