//! netmap's port names, and the request that binds a descriptor to a port.

use std::io::{self, ErrorKind};
use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};

use netmap_sys::netmap::{
    NETMAP_NO_TX_POLL, NR_EXCLUSIVE, NR_REG_ALL_NIC, NR_REG_MASK, NR_REG_ONE_NIC,
    NR_REG_PIPE_MASTER, NR_REG_PIPE_SLAVE, NR_REG_SW, nmreq,
};
use serde::{Deserialize, Serialize};
use usnet_sys::netmap;
use usnet_sys::netmap::REQUEST_LEN;

/// netmap's API version. The module refuses the older one that `netmap_sys` defines.
const API: u32 = 14;
/// The highest pipe id. netmap silently truncates a higher id, and so opens another pipe.
const MAX_ID: u16 = 4095;

/// Which rings of an interface or VALE port to open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortKind {
    /// All hardware rings.
    All,
    /// One pair of hardware rings: `eth0-1`.
    Queue(u16),
    /// The host rings, which lead to the kernel.
    Host,
    /// The end of a pipe that is written `eth0{1`, which endpoints get.
    Master(u16),
    /// The end that is written `eth0}1`, which the switch keeps.
    Slave(u16),
}

/// Why a port name is refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum PortNameError {
    #[error("a pipe's number is from 0 to {MAX_ID}")]
    PipeNumber,
    #[error("{0} is neither an interface nor a VALE port")]
    NotFound(String),
}

impl From<PortNameError> for io::Error {
    fn from(error: PortNameError) -> Self {
        let kind = match error {
            PortNameError::PipeNumber => ErrorKind::InvalidInput,
            PortNameError::NotFound(_) => ErrorKind::NotFound,
        };
        Self::new(kind, error)
    }
}

/// Parses a port name as `nm_open` does, with or without `netmap:`. A suffix such as `-1` selects a
/// queue, unless an interface has that whole name.
pub(crate) fn parse_name(
    name: &str,
    is_interface: fn(&str) -> bool,
) -> Result<(&str, PortKind), PortNameError> {
    let name = name.strip_prefix("netmap:").unwrap_or(name);
    let number = |text: &str| text.parse().ok().filter(|&id| id <= MAX_ID);
    let pipe = |id| number(id).ok_or(PortNameError::PipeNumber);
    let (base, suffix) = name.rsplit_once('-').unwrap_or_default();
    let queue = number(suffix);
    let (base, kind) = match (name.split_once('{'), name.split_once('}'), queue) {
        (Some((base, id)), _, _) => (base, PortKind::Master(pipe(id)?)),
        (_, Some((base, id)), _) => (base, PortKind::Slave(pipe(id)?)),
        (_, _, Some(queue)) if !is_interface(name) => (base, PortKind::Queue(queue)),
        _ => (name, PortKind::All),
    };
    // For a pipe on an interface that is not there, netmap would quietly make a VALE port.
    if is_interface(base) || (base.starts_with("vale") && base.contains(':')) {
        Ok((base, kind))
    } else {
        Err(PortNameError::NotFound(base.into()))
    }
}

/// A `struct nmreq` with the kernel's reply in it. With this and the descriptor, a process can use
/// the port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<u8>", into = "Vec<u8>")]
pub struct Registration([u8; REQUEST_LEN]);

impl TryFrom<Vec<u8>> for Registration {
    type Error = &'static str;

    fn try_from(bytes: Vec<u8>) -> Result<Self, Self::Error> {
        let request = bytes.try_into().map_err(|_| "an nmreq has 60 bytes");
        request.map(Self)
    }
}

impl From<Registration> for Vec<u8> {
    fn from(registration: Registration) -> Self {
        registration.0.into()
    }
}

impl Registration {
    /// Opens a port exclusively (`NR_EXCLUSIVE`), with `spares` extra buffers for zero-copy.
    ///
    /// With `poll_sends`, `poll` also flushes the transmit rings. netmap's own programs expect
    /// that; in ours it would race with a thread that is sending.
    pub(crate) fn open(
        base: &str,
        kind: PortKind,
        spares: u32,
        poll_sends: bool,
    ) -> io::Result<(Self, OwnedFd)> {
        let device = netmap::open_device()?;
        if base.len() >= libc::IFNAMSIZ {
            let why = "the name is longer than 15 bytes";
            return Err(io::Error::new(ErrorKind::InvalidInput, why));
        }
        let (mode, id) = match kind {
            PortKind::All => (NR_REG_ALL_NIC, 0),
            PortKind::Queue(queue) => (NR_REG_ONE_NIC, queue),
            PortKind::Host => (NR_REG_SW, 0),
            PortKind::Master(id) => (NR_REG_PIPE_MASTER, id),
            PortKind::Slave(id) => (NR_REG_PIPE_SLAVE, id),
        };
        let id = id | (NETMAP_NO_TX_POLL as u16 * u16::from(!poll_sends));
        let flags = mode | NR_EXCLUSIVE;
        let mut request = [0; REQUEST_LEN];
        let mut set = |at, bytes: &[u8]| request[at..at + bytes.len()].copy_from_slice(bytes);
        set(offset_of!(nmreq, nr_name), base.as_bytes());
        set(offset_of!(nmreq, nr_version), &API.to_ne_bytes());
        set(offset_of!(nmreq, nr_ringid), &id.to_ne_bytes());
        set(offset_of!(nmreq, nr_arg3), &spares.to_ne_bytes());
        set(offset_of!(nmreq, nr_flags), &flags.to_ne_bytes());
        netmap::register(device.as_fd(), &mut request)?;
        Ok((Self(request), device))
    }

    fn field<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[offset + index])
    }

    /// The offset of the port's `netmap_if` in the region.
    pub(super) fn offset(&self) -> usize {
        u32::from_ne_bytes(self.field(offset_of!(nmreq, nr_offset))) as usize
    }

    pub(super) fn region_len(&self) -> usize {
        u32::from_ne_bytes(self.field(offset_of!(nmreq, nr_memsize))) as usize
    }

    pub(super) fn kind(&self) -> PortKind {
        let id = u16::from_ne_bytes(self.field(offset_of!(nmreq, nr_ringid))) & MAX_ID;
        match u32::from_ne_bytes(self.field(offset_of!(nmreq, nr_flags))) & NR_REG_MASK as u32 {
            NR_REG_ONE_NIC => PortKind::Queue(id),
            NR_REG_SW => PortKind::Host,
            NR_REG_PIPE_MASTER => PortKind::Master(id),
            NR_REG_PIPE_SLAVE => PortKind::Slave(id),
            _ => PortKind::All,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_netmaps_programs_read_them() {
        let parse = |name| parse_name(name, |name| ["eth0", "lan-1"].contains(&name));
        assert_eq!(parse("netmap:eth0"), Ok(("eth0", PortKind::All)));
        assert_eq!(parse("eth0-3"), Ok(("eth0", PortKind::Queue(3))));
        assert_eq!(parse("lan-1"), Ok(("lan-1", PortKind::All)));
        assert_eq!(
            parse("netmap:eth0{4094"),
            Ok(("eth0", PortKind::Master(4094)))
        );
        assert_eq!(parse("vale0:a}1"), Ok(("vale0:a", PortKind::Slave(1))));
        let [number, name] = ["eth0{4096", "eht0{1"].map(|name| parse(name).unwrap_err());
        assert_eq!(number, PortNameError::PipeNumber);
        assert!(number.to_string().contains("0 to 4095"));
        assert_eq!(name, PortNameError::NotFound("eht0".into()));
        assert!(name.to_string().contains("eht0 is neither"));
    }
}
