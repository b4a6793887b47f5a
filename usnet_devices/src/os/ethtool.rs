//! A NIC's offloads and queue counts.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use nix::errno::Errno;

/// A `struct ifreq` that names an interface.
pub(super) fn request(interface: &str) -> io::Result<libc::ifreq> {
    // SAFETY: It is a plain C structure, for which zero is a valid value of every field.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    if interface.len() >= request.ifr_name.len() {
        return Err(Errno::ENODEV.into());
    }
    for (slot, byte) in request.ifr_name.iter_mut().zip(interface.bytes()) {
        *slot = byte as libc::c_char;
    }
    Ok(request)
}

/// The commands that we use. None has a structure longer than nine words, or with a pointer in it.
#[derive(Clone, Copy)]
enum Command {
    GetGro = 0x2b,
    SetGro = 0x2c,
    GetChannels = 0x3c,
}

fn ethtool(interface: &str, command: Command, value: u32) -> io::Result<[u32; 9]> {
    let mut words = [command as u32, value, 0, 0, 0, 0, 0, 0, 0];
    let mut request = request(interface)?;
    request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
    let socket = UnixDatagram::unbound()?;
    // SAFETY: `request` points at `words`, which is long enough for every `Command`.
    Errno::result(unsafe {
        libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request)
    })?;
    Ok(words)
}

/// Whether generic receive offload is on.
pub(crate) fn gro(interface: &str) -> io::Result<bool> {
    Ok(ethtool(interface, Command::GetGro, 0)?[1] != 0)
}

pub(crate) fn set_gro(interface: &str, on: bool) -> io::Result<()> {
    ethtool(interface, Command::SetGro, on.into()).map(drop)
}

/// The numbers of receive and transmit queues in use.
pub(crate) fn queues(interface: &str) -> io::Result<(u32, u32)> {
    match ethtool(interface, Command::GetChannels, 0) {
        Ok([.., receive, transmit, _, both]) => {
            Ok(((receive + both).max(1), (transmit + both).max(1)))
        }
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok((1, 1)),
        Err(error) => Err(error),
    }
}
