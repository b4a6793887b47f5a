//! Read-only checks of the kernel and of a NIC, for `usnetctl doctor` and for start-up.

use std::fs::File;
use std::io;

use usnet_sys::bpf::tcx;
use usnet_sys::netlink::Netlink;
use usnet_sys::netlink::tc::Direction::Ingress;
use usnet_sys::netlink::tc::{self, Hook};
use usnet_sys::socket::{packet, xdp};
use usnet_sys::{Context, ethtool};

use super::lower::Merging;
use super::nic_lock::{NicLock, find_tap};
use super::programs::HookAction;
use super::record::UndoRecord;
use crate::backend::{Backend, netmap};
use crate::host::limitations::refusal;
use crate::host::netdev::Netdev;

/// Checks that the kernel and our privileges allow this backend. The error says what is missing.
pub fn check_support(backend: Backend) -> io::Result<()> {
    const TUN: &str = "/dev/net/tun";
    File::open(TUN).context(TUN)?;
    HookAction::DropAll.load(Ingress).context("loading BPF")?;
    match backend {
        Backend::Packet => packet::open().map(drop).context("AF_PACKET"),
        Backend::Xdp { .. } => xdp::open().map(drop).context("AF_XDP"),
        Backend::Netmap { .. } => netmap::check_available(),
        Backend::Virtio => crate::pci::check_available(),
        Backend::Macvtap => {
            let devices = std::fs::read_to_string("/proc/devices")?;
            let is_there = devices.lines().any(|line| line.ends_with(" macvtap"));
            let why = "its module is not loaded";
            is_there.then_some(()).ok_or(io::Error::other(why))
        }
    }
}

/// Checks that the backend `virtio` can take the interface called `name`, or has it. The error has the remedy.
pub fn check_virtio(name: &str) -> io::Result<()> {
    let netlink = &mut Netlink::route()?;
    let nic = Netdev::by_name(netlink, name)?;
    match find_tap(netlink, nic.index).and_then(|tap| UndoRecord::of(&tap).pci) {
        Some(_) => Ok(()),
        None => super::stand_in::check(netlink, &nic, 1).map(drop),
    }
}

/// Who controls an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NicState {
    /// The kernel, as if usnetd had never run.
    Kernel,
    /// A running usnetd.
    Daemon,
    /// A dead usnetd has left its changes, and the kernel gets all frames.
    Abandoned,
    /// A dead usnetd has left the kernel behind the shield.
    Shielded,
    /// A dead usnetd has left the kernel cut off from the wire.
    Shut,
}

impl NicState {
    fn of(netlink: &mut Netlink, nic: u32) -> Self {
        match find_tap(netlink, nic).map(|tap| (UndoRecord::of(&tap), tap)) {
            None => Self::Kernel,
            Some((_, tap)) if tap.has_carrier => Self::Daemon,
            Some((record, _)) if record.moved_addresses || record.pci.is_some() => Self::Shut,
            Some((record, _)) if !record.guarded => Self::Abandoned,
            Some((record, _)) if record.shield => Self::Shielded,
            Some(_) => Self::Shut,
        }
    }
}

/// An interface that a dead usnetd has left shielded or cut off.
pub struct Guarded {
    /// The interface's index.
    pub index: u32,
    /// The interface's name.
    pub name: String,
    /// `shut` or `shielded`.
    pub state: &'static str,
}

/// Lists the interfaces that a dead usnetd has left shielded or cut off.
pub fn guarded_interfaces() -> io::Result<Vec<Guarded>> {
    let netlink = &mut Netlink::route()?;
    let guarded = |index| {
        let state = match NicState::of(netlink, index) {
            NicState::Shut => "shut",
            NicState::Shielded => "shielded",
            _ => return None,
        };
        let name = Netdev::by_index(netlink, index).ok()?.name;
        Some(Guarded { index, name, state })
    };
    let nics = NicLock::locked_nics()?;
    Ok(nics.into_iter().filter_map(guarded).collect())
}

/// The state of one Ethernet interface.
#[derive(Debug)]
#[allow(missing_docs, reason = "the names are plain")]
pub struct NicReport {
    pub state: NicState,
    /// Whether the operator has brought it up.
    pub is_up: bool,
    pub has_carrier: bool,
    pub mtu: usize,
    /// Why usnetd would refuse it, such as that it is part of a bond.
    pub refusal: Option<String>,
    /// The names of the VLAN devices on it.
    pub vlans: Vec<String>,
    /// The names of those devices, among it and the ones below it, that merge TCP segments.
    pub merging: Vec<String>,
    /// What would prevent our tc filters from being added, if anything.
    pub obstacle: Option<&'static str>,
}

impl NicReport {
    /// Looks at the interface called `name`.
    pub fn of(name: &str) -> io::Result<Self> {
        let netlink = &mut Netlink::route()?;
        let nic = Netdev::by_name(netlink, name)?;
        nic.interface()?;
        let merges = ethtool::are_on(name, ethtool::MERGING)?.contains(&true);
        let lower = Merging::find(netlink, &nic)?.into_iter().map(|it| it.1);
        Ok(Self {
            state: NicState::of(netlink, nic.index),
            vlans: Vec::from_iter(nic.vlans(netlink)?.into_iter().map(|netdev| netdev.name)),
            is_up: nic.is_up,
            has_carrier: nic.has_carrier,
            mtu: nic.mtu,
            refusal: refusal(netlink, &nic)?,
            merging: merges
                .then(|| name.into())
                .into_iter()
                .chain(lower)
                .collect(),
            obstacle: match tcx::programs(Hook(nic.index, Ingress)) {
                Ok(Some(_)) => None,
                _ => tc::obstacle(netlink, nic.index)?,
            },
        })
    }
}
