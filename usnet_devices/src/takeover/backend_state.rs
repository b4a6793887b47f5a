//! What each backend does to a NIC before its queues can be opened, and what it then holds.

use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::OwnedFd;

use netlink_packet_route::link::LinkFlags;
use usnet_sys::ethtool::Offloads;
use usnet_sys::netlink::tc::{self, Direction, Hook};
use usnet_sys::socket::QueueShare;
use usnet_sys::{Context, retry_while_busy};

use super::driven_nic::DrivenNic;
use super::nic_lock::{DIRECTIONS, NicLock};
use super::programs::HookMaps;
use super::xdp_redirect::XdpRedirect;
use super::{migration, programs, stand_in};
use crate::backend::macvtap::Macvtap;
use crate::backend::netmap::{self, PortKind, Registration};
use crate::backend::virtio::Controller;
use crate::backend::{Backend, BackendDetails, packet};
use crate::host::netdev::Netdev;
use crate::pci::Slot;

/// The extra netmap buffers for zero-copy. When all are in use, a frame is copied instead.
const SPARE_BUFFERS: u32 = 1024;

/// What the forwarder needs to open the queues.
type Prepared = io::Result<(BackendDetails, Vec<OwnedFd>)>;

/// The kernel objects of the prepared backend. They all go away with the process.
#[derive(Default)]
pub(super) enum BackendState {
    #[default]
    None,
    Packet,
    Xdp(XdpRedirect),
    Macvtap(Macvtap, OwnedFd),
    Virtio(Box<DrivenNic>),
    /// Our copies of the descriptors keep the NIC in netmap mode when the forwarder closes its own.
    Netmap {
        _descriptors: [OwnedFd; 2],
    },
}

impl BackendState {
    /// Whether our hooks carry the kernel's frames between the NIC and the TAP.
    pub(super) fn diverts_by_hooks(&self) -> bool {
        matches!(self, Self::Packet | Self::Xdp(_))
    }

    pub(super) fn prepare(
        &mut self,
        backend: Backend,
        lock: &mut NicLock,
        nic: &Netdev,
        maps: &HookMaps,
        workers: u32,
    ) -> Prepared {
        match backend {
            Backend::Packet => self.prepare_packet(lock, nic, workers),
            Backend::Xdp { zero_copy } => self.prepare_xdp(lock, nic, zero_copy),
            Backend::Macvtap => self.prepare_macvtap(lock, nic, maps),
            Backend::Netmap { zero_copy } => self.prepare_netmap(lock, nic, zero_copy),
            Backend::Virtio => self.prepare_virtio(lock, nic, workers),
        }
    }

    fn prepare_packet(&mut self, lock: &mut NicLock, nic: &Netdev, count: u32) -> Prepared {
        lock.disable_offloads(nic, Offloads::Gro)?;
        reinject_from_tap(lock)?;
        *self = Self::Packet;
        // A socket filter picks each worker's queues: `PACKET_FANOUT` fails on a link that is down.
        let sockets = (0..count).map(|index| {
            let share = (count > 1).then_some(QueueShare { index, count });
            packet::prepare(nic.index, nic.mtu, share).context("opening AF_PACKET")
        });
        let descriptors = sockets.chain([lock.device.try_clone()]);
        Ok((
            BackendDetails::Packet,
            descriptors.collect::<Result<_, _>>()?,
        ))
    }

    fn prepare_xdp(&mut self, lock: &mut NicLock, nic: &Netdev, zero_copy: bool) -> Prepared {
        lock.disable_offloads(nic, Offloads::Receive)?;
        reinject_from_tap(lock)?;
        // Keep an attached program, because many drivers reset the NIC when one is attached.
        let mut redirect = match mem::take(self) {
            Self::Xdp(redirect) => redirect,
            _ => XdpRedirect::attach(lock)?,
        };
        redirect.reset(zero_copy);
        let (queues, mut descriptors) = redirect.add_queues(nic)?.ok_or(ErrorKind::NotFound)?;
        *self = Self::Xdp(redirect);
        descriptors.push(lock.device.try_clone()?);
        Ok((BackendDetails::Xdp(queues), descriptors))
    }

    fn prepare_macvtap(&mut self, lock: &mut NicLock, nic: &Netdev, maps: &HookMaps) -> Prepared {
        refuse_vlans(lock, nic)?;
        lock.disable_offloads(nic, Offloads::Gro)?;
        if !lock.record().moved_addresses {
            let nic = Netdev {
                is_up: true,
                ..nic.clone()
            };
            migration::imitate(&mut lock.netlink, &nic, &lock.tap)?;
        }
        for direction in DIRECTIONS {
            hook_tap(lock, direction, programs::beside_addresses(maps, direction))?;
        }
        let (macvtap, device) = match mem::take(self) {
            Self::Macvtap(macvtap, device) => (macvtap, device),
            _ => Macvtap::create(nic, None).context("creating a macvtap")?,
        };
        let descriptors = vec![device.try_clone()?, lock.device.try_clone()?];
        *self = Self::Macvtap(macvtap, device);
        Ok((BackendDetails::Macvtap, descriptors))
    }

    fn prepare_virtio(&mut self, lock: &mut NicLock, nic: &Netdev, pairs: u32) -> Prepared {
        // A running device is closed here, so each forwarder starts with empty rings. The stand-in keeps its link.
        let (slot, stand_in) = match (mem::take(self), lock.record().pci.clone()) {
            (Self::Virtio(driven), Some(pci)) => {
                drop(driven.controller);
                (Slot::find(&pci.address)?, driven.stand_in)
            }
            _ => stand_in::take(&mut lock.journal(), nic)?,
        };
        let (controller, queues, mut descriptors) = Controller::start(slot.open()?, pairs as u16)?;
        stand_in::unpark(&mut lock.journal(), nic)?;
        descriptors.push(stand_in.try_clone()?);
        let mut driven = DrivenNic {
            max_mtu: queues.max_mtu,
            controller,
            stand_in,
        };
        driven.synchronise(&mut lock.netlink, nic.index)?;
        *self = Self::Virtio(Box::new(driven));
        Ok((BackendDetails::Virtio(queues), descriptors))
    }

    fn prepare_netmap(&mut self, lock: &mut NicLock, nic: &Netdev, zero_copy: bool) -> Prepared {
        netmap::check_available()?;
        if !nic.is_up {
            let why = "it is down, and netmap would block until it is up";
            return Err(io::Error::other(why));
        }
        refuse_vlans(lock, nic)?;
        lock.disable_offloads(nic, Offloads::All)?;
        lock.save_qdisc()?;
        redirect_from_tap(lock, programs::route_only())?;
        let open = |kind, spares| {
            retry_while_busy(|| Registration::open(&nic.name, kind, spares, false))
                .context("opening it in netmap")
        };
        let (nic, nic_device) = open(PortKind::All, if zero_copy { SPARE_BUFFERS } else { 0 })?;
        let (host, host_device) = open(PortKind::Host, 0)?;
        *self = Self::Netmap {
            _descriptors: [nic_device.try_clone()?, host_device.try_clone()?],
        };
        Ok((
            BackendDetails::Netmap { nic, host },
            vec![lock.device.try_clone()?, nic_device, host_device],
        ))
    }
}

/// Fails with `Unsupported` if the NIC has a VLAN device.
pub(super) fn refuse_vlans(lock: &mut NicLock, nic: &Netdev) -> io::Result<()> {
    if let Some(Netdev { name, .. }) = nic.vlans(&mut lock.netlink)?.first() {
        let why = format!("{name} is a VLAN on it, which only xdp and packet can switch");
        return Err(io::Error::new(ErrorKind::Unsupported, why));
    }
    Ok(())
}

fn hook_tap(lock: &mut NicLock, at: Direction, program: io::Result<OwnedFd>) -> io::Result<()> {
    let (netlink, tap) = (&mut lock.netlink, lock.tap.index);
    tc::ensure_qdisc(netlink, tap)?;
    tc::set_filter(netlink, Hook(tap, at), &program.context("loading BPF")?)
}

/// Makes the frames that are written to the TAP arrive on the NIC.
fn reinject_from_tap(lock: &mut NicLock) -> io::Result<()> {
    redirect_from_tap(lock, programs::reinject(lock.nic))
}

/// Brings up a TAP whose `program` takes all that is written to it.
fn redirect_from_tap(lock: &mut NicLock, program: io::Result<OwnedFd>) -> io::Result<()> {
    hook_tap(lock, Direction::Ingress, program)?;
    // With no address and no ARP, the kernel sends nothing of its own on the TAP.
    let result = lock.tap.bring_up(&mut lock.netlink, LinkFlags::Noarp);
    result.context("bringing the TAP up")
}
