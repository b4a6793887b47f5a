//! Opening a TAP device.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::errno::Errno;

use crate::Context;

pub fn open_node(path: &Path) -> io::Result<OwnedFd> {
    let mut options = File::options();
    options
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK);
    Ok(options.open(path).context(path.display())?.into())
}

/// Attaches to the TAP called `name`, which is made if it is not there, with the given index unless
/// that is zero. The kernel puts a free number in the place of `%d`. Returns the name.
///
/// Each frame follows a virtio-net header. The error is `ResourceBusy` if the TAP is in use.
pub fn open(name: &str, index: u32) -> io::Result<(OwnedFd, String)> {
    let device = open_node(Path::new("/dev/net/tun"))?;
    // SAFETY: This request reads one integer.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFINDEX, &index) })?;
    let mut request = crate::ethtool::request(name)?;
    request.ifr_ifru.ifru_flags =
        (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as libc::c_short;
    // SAFETY: This request reads and writes one `ifreq`.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &mut request) })?;
    tune(device.as_fd())?;
    let name = request
        .ifr_name
        .iter()
        .take_while(|&&byte| byte != 0)
        .map(|&byte| char::from(byte as u8));
    Ok((device, name.collect()))
}

/// Lets the kernel give us partial checksums and large TCP segments, and lets more than a few of ours be
/// under way, on a TAP or a macvtap.
pub fn tune(device: BorrowedFd<'_>) -> io::Result<()> {
    const SEND_BUFFER: libc::c_int = 8 << 20;
    // SAFETY: This request reads one integer.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETSNDBUF, &SEND_BUFFER) })?;
    let offloads = libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6);
    // SAFETY: This request takes its argument by value.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETOFFLOAD, offloads) })?;
    Ok(())
}

/// Says whether the TAP outlives its descriptor.
pub fn persist(device: BorrowedFd<'_>, on: bool) -> io::Result<()> {
    // SAFETY: This request takes its argument by value.
    Errno::result(unsafe {
        libc::ioctl(
            device.as_raw_fd(),
            libc::TUNSETPERSIST,
            libc::c_ulong::from(on),
        )
    })?;
    Ok(())
}
