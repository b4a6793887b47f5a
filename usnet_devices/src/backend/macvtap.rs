//! Creates and opens macvtap devices. Their queues are those of a [TAP](super::tap).

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::{fs, io};

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::link::LinkAttribute::{self, Mtu};
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoMacVtap, LinkFlags, LinkInfo, LinkMessage, MacVtapMode,
};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use usnet_packet::Mac;
use usnet_sys::netlink::Netlink;
use usnet_sys::{Context, retry_while_busy, tap};

use crate::host::namespace::{new_namespace, on_new_thread};
use crate::host::netdev::{self, Netdev};

const NAME: &str = "usnet";

/// A macvtap that we created. Dropping it removes the device.
///
/// It lives in its own network namespace, which only our descriptors keep alive, so the kernel also
/// removes it if the process is killed. The kernel has no IP address in that namespace.
#[derive(Debug)]
pub(crate) struct Macvtap {
    netlink: Netlink,
    netdev: Netdev,
}

impl Macvtap {
    /// Without `mac`, creates a passthru macvtap, which takes all of `parent`'s frames. With `mac`,
    /// it takes only the frames for that address, and the kernel keeps the rest.
    pub(crate) fn create(parent: &Netdev, mac: Option<Mac>) -> io::Result<(Self, OwnedFd)> {
        // The kernel needs a moment to remove the macvtap of a killed owner.
        let busy = |why| io::Error::new(io::ErrorKind::ResourceBusy, why);
        retry_while_busy(|| {
            Self::try_create(parent, mac).map_err(|error| match error.raw_os_error() {
                Some(libc::EINVAL | libc::EBUSY) => {
                    busy("another macvlan, a bridge or a bond has the interface")
                }
                Some(libc::EADDRINUSE) => busy("another device has that Ethernet address"),
                _ => error,
            })
        })
    }

    /// Sets the MTU. The kernel lowers a macvtap's MTU with its parent's, but never raises it.
    pub(crate) fn set_mtu(&mut self, mtu: usize) -> io::Result<()> {
        self.netdev.set(&mut self.netlink, Mtu(mtu as u32))
    }

    fn try_create(parent: &Netdev, mac: Option<Mac>) -> io::Result<(Self, OwnedFd)> {
        let namespace = new_namespace()?;
        let mode = mac.map_or(MacVtapMode::Passthrough, |_| MacVtapMode::Bridge);
        let details = [
            LinkInfo::Kind(InfoKind::MacVtap),
            LinkInfo::Data(InfoData::MacVtap(vec![InfoMacVtap::Mode(mode)])),
        ];
        let mut request = LinkMessage::default();
        request.attributes = vec![
            LinkAttribute::IfName(NAME.into()),
            LinkAttribute::Link(parent.index),
            LinkAttribute::NetNsFd(namespace.as_raw_fd()),
            LinkAttribute::TxQueueLen(4096),
            LinkAttribute::LinkInfo(details.into()),
        ];
        let address = mac.map(|mac| LinkAttribute::Address(mac.into()));
        request.attributes.extend(address);
        let request = RouteNetlinkMessage::NewLink(request);
        Netlink::route()?.execute(request, NLM_F_CREATE | NLM_F_EXCL)?;

        on_new_thread(|| {
            setns(&namespace, CloneFlags::CLONE_NEWNET)?;
            let mut netlink = Netlink::route()?;
            let netdev = Netdev::by_name(&mut netlink, NAME)?;
            let mut macvtap = Self { netlink, netdev };
            let device = open(&macvtap.netdev)?;
            // Neighbour discovery needs multicast groups that the kernel has not joined on this
            // device.
            let flags = LinkFlags::Noarp | LinkFlags::Allmulti;
            macvtap.netdev.bring_up(&mut macvtap.netlink, flags)?;
            Ok((macvtap, device))
        })
    }
}

impl Drop for Macvtap {
    fn drop(&mut self) {
        // This fails if the parent was deleted, which deletes the macvtap too.
        let request = RouteNetlinkMessage::DelLink(netdev::message(self.netdev.index));
        let _ = self.netlink.execute(request, 0);
    }
}

/// Opens a macvtap in this thread's network namespace.
///
/// `/dev/tapN` may belong to another namespace's device with the same index, and `/sys` may show
/// another namespace. So if permitted, both are mounted afresh in a private mount namespace.
pub(crate) fn open(netdev: &Netdev) -> io::Result<OwnedFd> {
    let device = on_new_thread(|| {
        let node = format!("/dev/tap{}", netdev.index);
        if unshare(CloneFlags::CLONE_NEWNS).is_ok() {
            let none = None::<&str>;
            mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)
                .context("making mounts private")?;
            let mount_new =
                |kind: &str, path, flags| mount(Some(kind), path, Some(kind), flags, none);
            mount_new("tmpfs", "/dev", MsFlags::empty())?;
            fs::create_dir("/dev/sys")?;
            mount_new("sysfs", "/dev/sys", MsFlags::MS_RDONLY)?;
            let text =
                fs::read_to_string(format!("/dev/sys/class/macvtap/tap{}/dev", netdev.index))?;
            let number = device_number(&text).ok_or(io::ErrorKind::InvalidData)?;
            let mode = Mode::S_IRUSR | Mode::S_IWUSR;
            mknod(&*node, SFlag::S_IFCHR, mode, number)?;
        }
        tap::open_node(Path::new(&node))
    })?;
    tap::tune(device.as_fd())?;
    Ok(device)
}

/// Parses `major:minor`.
fn device_number(text: &str) -> Option<libc::dev_t> {
    let (major, minor) = text.trim().split_once(':')?;
    Some(makedev(major.parse().ok()?, minor.parse().ok()?))
}
