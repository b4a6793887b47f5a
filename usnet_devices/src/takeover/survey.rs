//! Looks at what a takeover depends on, and changes nothing.

use std::fs::File;
use std::io;

use usnet_sys::netlink::Netlink;
use usnet_sys::tc::Direction;
use usnet_sys::{Context, ethtool, socket, tc, tcx};

use super::programs::Duty;
use super::{Backend, lease};
use crate::backend::netmap;
use crate::host::link::Link;

/// Fails, saying what is missing, unless this kernel lets this process use the backend on some NIC.
pub fn check_support(backend: Backend) -> io::Result<()> {
    const TUN: &str = "/dev/net/tun";
    File::open(TUN).context(TUN)?;
    Duty::DropAll
        .load(Direction::Ingress)
        .context("loading BPF")?;
    match backend {
        Backend::Packet => socket::raw(libc::AF_PACKET).map(drop).context("AF_PACKET"),
        Backend::Xdp { .. } => socket::raw(libc::AF_XDP).map(drop).context("AF_XDP"),
        Backend::Netmap { .. } => netmap::check_available(),
        Backend::Macvtap => {
            let devices = std::fs::read_to_string("/proc/devices")?;
            let is_there = devices.lines().any(|line| line.ends_with(" macvtap"));
            let why = "its module is not loaded";
            is_there.then_some(()).ok_or(io::Error::other(why))
        }
    }
}

/// Who has an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NicState {
    /// The kernel, as if usnetd had never run.
    Kernel,
    /// A running usnetd.
    Daemon,
    /// One that is gone has left its changes.
    Abandoned,
    /// One that is gone has left the kernel behind the shield.
    Shielded,
    /// One that is gone has left the kernel cut off.
    Shut,
}

impl NicState {
    fn of(netlink: &mut Netlink, nic: u32) -> Self {
        match lease::record(netlink, nic) {
            None => Self::Kernel,
            Some((tap, _)) if tap.has_carrier => Self::Daemon,
            Some((_, changes)) if changes.moved_addresses => Self::Shut,
            Some((_, changes)) if !changes.guarded => Self::Abandoned,
            Some((_, changes)) if changes.shield => Self::Shielded,
            Some(_) => Self::Shut,
        }
    }
}

/// An interface that no daemon holds, and that is not open to the wire.
pub struct Guarded {
    /// Its index.
    pub index: u32,
    /// Its name.
    pub name: String,
    /// `shut` or `shielded`.
    pub state: &'static str,
}

/// All such interfaces.
pub fn guarded_interfaces() -> io::Result<Vec<Guarded>> {
    let netlink = &mut Netlink::route()?;
    let guarded = |index| {
        let state = match NicState::of(netlink, index) {
            NicState::Shut => "shut",
            NicState::Shielded => "shielded",
            _ => return None,
        };
        let name = Link::by_index(netlink, index).ok()?.name;
        Some(Guarded { index, name, state })
    };
    Ok(lease::Lease::taken()?
        .into_iter()
        .filter_map(guarded)
        .collect())
}

/// The state of one Ethernet interface.
#[derive(Debug)]
pub struct NicReport {
    /// Who has it.
    pub state: NicState,
    /// Whether the operator has brought it up.
    pub is_up: bool,
    /// Whether it has a link.
    pub has_carrier: bool,
    /// Its MTU.
    pub mtu: usize,
    /// The bridge or bond that it is part of.
    pub master: Option<String>,
    /// The names of the VLAN devices on it.
    pub vlans: Vec<String>,
    /// Whether generic receive offload is on.
    pub gro: bool,
    /// What stands in the way of our filters.
    pub obstacle: Option<&'static str>,
}

impl NicReport {
    /// Looks at the interface called `name`.
    pub fn of(name: &str) -> io::Result<Self> {
        let netlink = &mut Netlink::route()?;
        let nic = Link::by_name(netlink, name)?;
        nic.interface()?;
        let on_it = Link::all(netlink)?.into_iter();
        let on_it = on_it.filter(|link| link.vlan.is_some() && link.parent == Some(nic.index));
        let master = nic.master.map(|index| Link::by_index(netlink, index));
        Ok(Self {
            state: NicState::of(netlink, nic.index),
            vlans: on_it.map(|link| link.name).collect(),
            is_up: nic.is_up,
            has_carrier: nic.has_carrier,
            mtu: nic.mtu,
            master: master.transpose()?.map(|master| master.name),
            gro: ethtool::gro(name)?,
            obstacle: match tcx::programs(nic.index, Direction::Ingress) {
                Ok(Some(_)) => None,
                _ => tc::obstacle(netlink, nic.index)?,
            },
        })
    }
}
