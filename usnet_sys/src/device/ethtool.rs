//! A NIC's offloads and queue counts.

use std::io;
use std::iter::zip;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use libc::{EINVAL, EOPNOTSUPP, SIOCETHTOOL};
use nix::errno::Errno;

/// Sizes the buffer for the largest reply, that of `ETHTOOL_GFEATURES`: a block of four words for
/// every 32 features.
const BLOCKS: usize = 8;
const WORDS: usize = 2 + 4 * BLOCKS;

/// A `struct ifreq` that names an interface.
pub(super) fn ifreq(interface: &str) -> io::Result<libc::ifreq> {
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

/// The `ETHTOOL_*` commands that we use. None has a pointer in its structure.
#[derive(Clone, Copy)]
enum EthtoolCommand {
    SetReceiveChecksum = 0x15,
    SetTransmitChecksum = 0x17,
    SetTso = 0x1f,
    SetGso = 0x24,
    GetFlags = 0x25,
    SetFlags = 0x26,
    GetGro = 0x2b,
    SetGro = 0x2c,
    GetFeatures = 0x3a,
    SetFeatures = 0x3b,
    GetChannels = 0x3c,
}

/// Runs a command, and returns the words of its reply after the command number.
fn ethtool(interface: &str, command: EthtoolCommand, arguments: &[u32]) -> io::Result<Vec<u32>> {
    let mut words = [0; WORDS];
    words[0] = command as u32;
    words[1..=arguments.len()].copy_from_slice(arguments);
    let mut request = ifreq(interface)?;
    request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
    let socket = UnixDatagram::unbound()?;
    // SAFETY: `request` points at `words`, which is long enough for every command: the two that
    // carry a count of blocks are given at most `BLOCKS`.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), SIOCETHTOOL as _, &mut request) })?;
    Ok(words[1..].into())
}

/// Sets of offloads to turn off. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Offloads {
    /// Generic receive offload.
    Gro,
    /// LRO and VLAN tag stripping, which leave information only in the kernel's own metadata.
    Receive,
    /// Checksums and segmentation.
    All,
}

/// Turns offloads off, as far as the driver lets us.
pub fn disable(interface: &str, offloads: Offloads) -> io::Result<()> {
    const RX_VLAN_AND_LRO: [u32; 2] = [1 << 8, 1 << 15];
    let set = |command, value| match ethtool(interface, command, &[value]) {
        Err(error) if matches!(error.raw_os_error(), Some(EOPNOTSUPP | EINVAL)) => Ok(()),
        result => result.map(drop),
    };
    set(EthtoolCommand::SetGro, 0)?;
    if offloads >= Offloads::Receive {
        for flag in RX_VLAN_AND_LRO {
            let flags = ethtool(interface, EthtoolCommand::GetFlags, &[])?[0];
            set(EthtoolCommand::SetFlags, flags & !flag)?;
        }
    }
    if offloads == Offloads::All {
        set(EthtoolCommand::SetTso, 0)?;
        set(EthtoolCommand::SetGso, 0)?;
        set(EthtoolCommand::SetTransmitChecksum, 0)?;
        set(EthtoolCommand::SetReceiveChecksum, 0)?;
    }
    Ok(())
}

/// Whether generic receive offload is on.
pub fn gro(interface: &str) -> io::Result<bool> {
    Ok(ethtool(interface, EthtoolCommand::GetGro, &[])?[0] != 0)
}

/// The features that can be changed and are currently requested, as the kernel's bit set.
pub fn requested(interface: &str) -> io::Result<Vec<u32>> {
    let answer = ethtool(interface, EthtoolCommand::GetFeatures, &[BLOCKS as u32])?;
    let blocks = answer[1..].as_chunks().0.iter().take(answer[0] as usize);
    let changeable = blocks.map(|[available, requested, _, _]| available & requested);
    Ok(changeable.collect())
}

/// Turns back on the `features` that [`requested`] returned earlier. It turns nothing off.
pub fn restore(interface: &str, features: &[u32]) -> io::Result<()> {
    let now = requested(interface)?;
    let mut arguments = vec![now.len() as u32];
    arguments.extend(zip(&now, features).flat_map(|(now, before)| [before & !now; 2]));
    ethtool(interface, EthtoolCommand::SetFeatures, &arguments).map(drop)
}

/// The numbers of receive and transmit queues in use.
pub fn queues(interface: &str) -> io::Result<(u32, u32)> {
    let channels = match ethtool(interface, EthtoolCommand::GetChannels, &[]) {
        Err(error) if error.raw_os_error() == Some(EOPNOTSUPP) => return Ok((1, 1)),
        channels => channels?,
    };
    let (receive, transmit, both) = (channels[4], channels[5], channels[7]);
    Ok(((receive + both).max(1), (transmit + both).max(1)))
}
