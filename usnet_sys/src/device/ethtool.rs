//! A NIC's offloads, queues and receive side scaling (RSS).

use std::io;
use std::iter::zip;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use libc::{EINVAL, EOPNOTSUPP, SIOCETHTOOL};
use nix::errno::Errno;

/// Features come in blocks of 32. Linux has fewer than 100.
const BLOCKS: usize = 8;
const NAME_WORDS: usize = 8;
/// Sizes the buffer for the names of all features, and for an RSS table of 2,048 entries with its key.
const WORDS: usize = 64 + 32 * BLOCKS * NAME_WORDS;

/// The features that merge received TCP segments: GRO, LRO and hardware GRO.
pub const MERGING: [&str; 3] = ["rx-gro", "rx-lro", "rx-gro-hw"];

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
    GetDriverInfo = 0x03,
    SetReceiveChecksum = 0x15,
    SetTransmitChecksum = 0x17,
    GetStrings = 0x1b,
    SetTso = 0x1f,
    SetGso = 0x24,
    GetHashedFields = 0x29,
    GetFeatures = 0x3a,
    SetFeatures = 0x3b,
    GetChannels = 0x3c,
    SetChannels = 0x3d,
    GetRss = 0x46,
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
    // carry a count of blocks are given at most `BLOCKS`, and `feature_names` and `toeplitz_rss`
    // check the sizes that they ask for.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), SIOCETHTOOL as _, &mut request) })?;
    Ok(words[1..].into())
}

/// Sets of offloads to turn off. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Offloads {
    /// The features in [`MERGING`].
    Gro,
    /// VLAN tag stripping, which leaves the tag only in the kernel's own metadata.
    Receive,
    /// Checksums and segmentation.
    All,
}

/// Turns offloads off, as far as the driver lets us.
pub fn disable(interface: &str, offloads: Offloads) -> io::Result<()> {
    let turn_off = |command| match ethtool(interface, command, &[0]) {
        Err(error) if matches!(error.raw_os_error(), Some(EOPNOTSUPP | EINVAL)) => Ok(()),
        result => result.map(drop),
    };
    set(interface, &MERGING, false)?;
    if offloads >= Offloads::Receive {
        set(interface, &["rx-vlan-hw-parse"], false)?;
    }
    if offloads == Offloads::All {
        turn_off(EthtoolCommand::SetTso)?;
        turn_off(EthtoolCommand::SetGso)?;
        turn_off(EthtoolCommand::SetTransmitChecksum)?;
        turn_off(EthtoolCommand::SetReceiveChecksum)?;
    }
    Ok(())
}

/// The names of all features, in the order of their bits. That order differs between kernels.
fn feature_names(interface: &str) -> io::Result<Vec<String>> {
    const ETH_SS_FEATURES: u32 = 4;
    if ethtool(interface, EthtoolCommand::GetFeatures, &[0])?[0] as usize > BLOCKS {
        return Err(Errno::EOVERFLOW.into());
    }
    let answer = ethtool(interface, EthtoolCommand::GetStrings, &[ETH_SS_FEATURES])?;
    let names = answer[2..].chunks(NAME_WORDS).take(answer[1] as usize);
    Ok(names.map(text).collect())
}

/// A C string in a reply.
fn text(words: &[u32]) -> String {
    let bytes = words.iter().flat_map(|word| word.to_ne_bytes());
    bytes
        .take_while(|&byte| byte != 0)
        .map(char::from)
        .collect()
}

/// Where the NIC is on its bus, such as its PCI address. It is empty for most software devices.
pub fn bus_address(interface: &str) -> io::Result<String> {
    let answer = ethtool(interface, EthtoolCommand::GetDriverInfo, &[])?;
    Ok(text(&answer[3 * NAME_WORDS..4 * NAME_WORDS]))
}

/// Whether each of these features is requested. One that cannot be changed counts as off.
pub fn are_on<const N: usize>(interface: &str, features: [&str; N]) -> io::Result<[bool; N]> {
    let (names, blocks) = (feature_names(interface)?, requested(interface)?);
    let is_on = |bit: usize| blocks[bit / 32] >> (bit % 32) & 1 != 0;
    Ok(features.map(|it| names.iter().position(|name| name == it).is_some_and(is_on)))
}

/// Turns these features on or off, as far as the driver lets us.
pub fn set(interface: &str, features: &[&str], is_on: bool) -> io::Result<()> {
    let names = feature_names(interface)?;
    let mut arguments = vec![names.len().div_ceil(32) as u32];
    for block in names.chunks(32) {
        let bits = (0..)
            .zip(block)
            .filter(|(_, it)| features.contains(&it.as_str()));
        let mask = bits.fold(0, |mask, (bit, _)| mask | 1 << bit);
        arguments.extend([mask, if is_on { mask } else { 0 }]);
    }
    ethtool(interface, EthtoolCommand::SetFeatures, &arguments).map(drop)
}

/// The features that can be changed and are currently requested, as the kernel's bit set.
pub fn requested(interface: &str) -> io::Result<Vec<u32>> {
    let answer = ethtool(interface, EthtoolCommand::GetFeatures, &[BLOCKS as u32])?;
    let blocks = answer[1..].as_chunks().0.iter().take(answer[0] as usize);
    let changeable = blocks.map(|[available, requested, _, _]| available & requested);
    Ok(changeable.collect())
}

/// Turns back on the `features` that [`requested`] returned earlier. Only if `is_exact` does it turn
/// the others off.
pub fn restore(interface: &str, features: &[u32], is_exact: bool) -> io::Result<()> {
    let now = requested(interface)?;
    let mut arguments = vec![now.len() as u32];
    for (now, &before) in zip(&now, features) {
        let changed = if is_exact {
            before ^ now
        } else {
            before & !now
        };
        arguments.extend([changed, changed & before]);
    }
    ethtool(interface, EthtoolCommand::SetFeatures, &arguments).map(drop)
}

/// The RSS key and indirection table. It fails unless the NIC hashes with plain Toeplitz.
pub fn toeplitz_rss(interface: &str) -> io::Result<(Vec<u8>, Vec<u16>)> {
    /// The words of `struct ethtool_rxfh` between the command and the table.
    const HEADER: usize = 5;
    /// `hfunc` is `ETH_RSS_HASH_TOP`, and `input_xfrm` is none.
    const PLAIN_TOEPLITZ: [u8; 2] = [1, 0];
    let sizes = ethtool(interface, EthtoolCommand::GetRss, &[])?;
    let (entries, key_len) = (sizes[1] as usize, sizes[2] as usize);
    if key_len == 0 || HEADER + entries + key_len.div_ceil(4) >= WORDS {
        return Err(Errno::EOPNOTSUPP.into());
    }
    let answer = ethtool(interface, EthtoolCommand::GetRss, &sizes[..3])?;
    if answer[3].to_ne_bytes()[..2] != PLAIN_TOEPLITZ {
        return Err(Errno::EOPNOTSUPP.into());
    }
    let (table, key) = answer[HEADER..].split_at(entries);
    let key = key.iter().flat_map(|word| word.to_ne_bytes()).take(key_len);
    Ok((key.collect(), table.iter().map(|&it| it as u16).collect()))
}

/// Whether the NIC says that its hash of UDP over IPv4 covers the ports.
pub fn hashes_udp_ports(interface: &str) -> bool {
    const UDP_V4_FLOW: u32 = 2;
    /// `RXH_L4_B_0_1` and `RXH_L4_B_2_3`.
    const PORTS: u32 = 0xc0;
    // `data` has 64 bits, and only its low ones are in use.
    let fields = ethtool(interface, EthtoolCommand::GetHashedFields, &[UDP_V4_FLOW]);
    fields.is_ok_and(|words| (words[1] | words[2]) & PORTS == PORTS)
}

/// Sets the number of queues on a NIC whose queues all come in pairs.
pub fn set_combined_queues(interface: &str, count: u32) -> io::Result<()> {
    if receive_queues(interface)? == count {
        return Ok(());
    }
    let mut channels = ethtool(interface, EthtoolCommand::GetChannels, &[])?;
    channels[7] = count;
    ethtool(interface, EthtoolCommand::SetChannels, &channels[..8]).map(drop)
}

/// The number of receive queues in use.
pub fn receive_queues(interface: &str) -> io::Result<u32> {
    let channels = match ethtool(interface, EthtoolCommand::GetChannels, &[]) {
        Err(error) if error.raw_os_error() == Some(EOPNOTSUPP) => return Ok(1),
        channels => channels?,
    };
    let (receive_only, combined) = (channels[4], channels[7]);
    Ok((receive_only + combined).max(1))
}
