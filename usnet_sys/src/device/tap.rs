//! Opens and configures TAP and macvtap devices.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;

use super::ethtool::ifreq;
use crate::Context;

/// Opens a device node without blocking.
pub fn open_node(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlag::O_RDWR | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
    nix::fcntl::open(path, flags, Mode::empty()).context(path.display())
}

/// Attaches to the TAP called `name`, and returns its descriptor and actual name. If it does not
/// exist it is created, with `index` unless that is zero. The kernel replaces `%d` by a free
/// number.
///
/// Each frame has a virtio-net header. The error is `ResourceBusy` if the TAP is in use.
pub fn open(name: &str, index: u32) -> io::Result<(OwnedFd, String)> {
    let device = open_node(Path::new("/dev/net/tun"))?;
    // SAFETY: This request reads one integer.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFINDEX, &index) })?;
    let mut request = ifreq(name)?;
    request.ifr_ifru.ifru_flags =
        (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as libc::c_short;
    // SAFETY: This request reads and writes one `ifreq`.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &mut request) })?;
    tune(device.as_fd())?;
    let name = request.ifr_name.iter().map(|&byte| char::from(byte as u8));
    Ok((device, name.take_while(|&it| it != '\0').collect()))
}

/// Turns on checksum and TCP segmentation offload for a TAP or macvtap, and enlarges its send
/// buffer.
pub fn tune(device: BorrowedFd<'_>) -> io::Result<()> {
    const SEND_BUFFER: libc::c_int = 8 << 20;
    // SAFETY: This request reads one integer.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETSNDBUF, &SEND_BUFFER) })?;
    let offloads = libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6);
    // SAFETY: This request takes its argument by value.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETOFFLOAD, offloads) })?;
    Ok(())
}

/// Sets whether the TAP's link is up.
pub fn set_carrier(device: BorrowedFd<'_>, on: bool) -> io::Result<()> {
    let on = libc::c_int::from(on);
    // SAFETY: This request reads one integer.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETCARRIER, &on) })?;
    Ok(())
}

/// Sets whether the TAP stays after its descriptor is closed.
pub fn persist(device: BorrowedFd<'_>, on: bool) -> io::Result<()> {
    let on = libc::c_ulong::from(on);
    // SAFETY: This request takes its argument by value.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETPERSIST, on) })?;
    Ok(())
}
