//! Creating a TAP device.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use nix::errno::Errno;

use super::Context;

/// Creates a TAP that lives as long as the descriptor. Each frame on it follows a virtio-net
/// header, and may have a partial checksum or be a large TCP segment. The error is `ResourceBusy`
/// if the name is taken.
pub(crate) fn create(name: &str) -> io::Result<OwnedFd> {
    const PATH: &str = "/dev/net/tun";
    let mut options = File::options();
    options
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK);
    let device = options.open(PATH).context(PATH)?;
    let mut request = super::ethtool::request(name)?;
    let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR | libc::IFF_TUN_EXCL;
    request.ifr_ifru.ifru_flags = flags as libc::c_short;
    // SAFETY: This request reads and writes one `ifreq`.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &mut request) })?;
    let offloads = libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6);
    // SAFETY: This request takes its argument by value.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETOFFLOAD, offloads) })?;
    Ok(device.into())
}
