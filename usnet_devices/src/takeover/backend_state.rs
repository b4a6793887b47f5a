//! What each backend does to a NIC before its queues can be opened, and what it then holds.

use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::{AsFd, OwnedFd};

use netlink_packet_route::link::{LinkAttribute, LinkFlags};
use usnet_sys::ethtool::Offloads;
use usnet_sys::netlink::tc::{self, Direction};
use usnet_sys::socket::QueueShare;
use usnet_sys::{Context, retry_while_busy};

use super::lease::Lease;
use super::migration;
use super::programs::{self, Sinks};
use super::xdp_redirect::XdpRedirect;
use crate::backend::macvtap::Macvtap;
use crate::backend::netmap::{self, PortKind, PortOptions, Registration};
use crate::backend::{Details, packet};
use crate::host::link::Link;

/// The extra netmap buffers for zero-copy. When all are in use, a frame is copied instead.
const SPARE_BUFFERS: u32 = 1024;

/// What the forwarder needs to open the queues.
type Prepared = io::Result<(Details, Vec<OwnedFd>)>;

/// The kernel objects of the prepared backend. They all go away with the process.
#[derive(Default)]
pub(super) enum BackendState {
    #[default]
    None,
    Packet,
    Xdp(XdpRedirect),
    Macvtap(Macvtap, OwnedFd),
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

    pub(super) fn prepare_packet(
        &mut self,
        lease: &mut Lease,
        nic: &Link,
        workers: u32,
    ) -> Prepared {
        lease.disable_offloads(nic, Offloads::Gro)?;
        reinject_from_tap(lease)?;
        *self = Self::Packet;
        // A socket filter picks each worker's queues: `PACKET_FANOUT` fails on a link that is down.
        let sockets = (0..workers).map(|index| {
            let count = workers;
            let share = (count > 1).then_some(QueueShare { index, count });
            packet::prepare(nic.index, nic.mtu, share).context("opening AF_PACKET")
        });
        let descriptors = sockets.chain([lease.tap_descriptor()]);
        Ok((Details::Packet, descriptors.collect::<Result<_, _>>()?))
    }

    pub(super) fn prepare_xdp(
        &mut self,
        lease: &mut Lease,
        nic: &Link,
        zero_copy: bool,
    ) -> Prepared {
        lease.disable_offloads(nic, Offloads::Receive)?;
        reinject_from_tap(lease)?;
        // Keep an attached program, because many drivers reset the NIC when one is attached.
        let mut redirect = match mem::take(self) {
            Self::Xdp(redirect) => redirect.without_sockets(zero_copy),
            _ => XdpRedirect::attach(nic, zero_copy)?,
        };
        let (queues, mut descriptors) = redirect.add_queues(nic)?.ok_or(ErrorKind::NotFound)?;
        *self = Self::Xdp(redirect);
        descriptors.push(lease.tap_descriptor()?);
        Ok((Details::Xdp(queues), descriptors))
    }

    pub(super) fn prepare_macvtap(
        &mut self,
        lease: &mut Lease,
        nic: &Link,
        sinks: &Sinks,
    ) -> Prepared {
        refuse_vlans(lease, nic)?;
        lease.disable_offloads(nic, Offloads::Gro)?;
        // Setting the TAP's Ethernet address again would flush the neighbours moved to it.
        if !lease.record().moved_addresses {
            let (netlink, tap) = lease.netlink_and_tap();
            tap.set(netlink, LinkAttribute::Address(nic.interface()?.mac.into()))?;
            tap.set(netlink, LinkAttribute::Mtu(nic.mtu as u32))?;
            migration::copy_settings(nic, tap);
            tap.bring_up(netlink, LinkFlags::empty())
                .context("bringing the TAP up")?;
        }
        hook_tap(lease, &programs::take_probes(sinks).context("loading BPF")?)?;
        let (macvtap, device) = match mem::take(self) {
            Self::Macvtap(macvtap, device) => (macvtap, device),
            _ => Macvtap::create(nic, None).context("creating a macvtap")?,
        };
        let descriptors = vec![device.try_clone()?, lease.tap_descriptor()?];
        *self = Self::Macvtap(macvtap, device);
        Ok((Details::Macvtap, descriptors))
    }

    pub(super) fn prepare_netmap(
        &mut self,
        lease: &mut Lease,
        nic: &Link,
        zero_copy: bool,
    ) -> Prepared {
        netmap::check_available()?;
        if !nic.is_up {
            let why = "it is down, and netmap would block until it is up";
            return Err(io::Error::other(why));
        }
        refuse_vlans(lease, nic)?;
        lease.disable_offloads(nic, Offloads::All)?;
        lease.save_qdisc()?;
        let open = |kind, spare_buffers| {
            let options = PortOptions {
                spare_buffers,
                poll_sends: false,
            };
            retry_while_busy(|| Registration::open(&nic.name, kind, options))
                .context("opening it in netmap")
        };
        let (nic, nic_device) = open(PortKind::All, if zero_copy { SPARE_BUFFERS } else { 0 })?;
        let (host, host_device) = open(PortKind::Host, 0)?;
        *self = Self::Netmap {
            _descriptors: [nic_device.try_clone()?, host_device.try_clone()?],
        };
        Ok((Details::Netmap { nic, host }, vec![nic_device, host_device]))
    }
}

/// Fails with `Unsupported` if the NIC has a VLAN device.
pub(super) fn refuse_vlans(lease: &mut Lease, nic: &Link) -> io::Result<()> {
    match nic.vlans(lease.netlink())?.first() {
        None => Ok(()),
        Some(Link { name, .. }) => Err(io::Error::new(
            ErrorKind::Unsupported,
            format!("{name} is a VLAN on it, which only xdp and packet can switch"),
        )),
    }
}

/// Puts a program on the TAP's ingress.
fn hook_tap(lease: &mut Lease, program: &OwnedFd) -> io::Result<()> {
    let (netlink, tap) = lease.netlink_and_tap();
    tc::ensure_qdisc(netlink, tap.index)?;
    tc::set_filter(netlink, tap.index, Direction::Ingress, program.as_fd())
}

/// Makes the frames that are written to the TAP arrive on the NIC.
fn reinject_from_tap(lease: &mut Lease) -> io::Result<()> {
    let program = programs::reinject(lease.nic()).context("loading BPF")?;
    hook_tap(lease, &program)?;
    // With no address and no ARP, the kernel sends nothing of its own on the TAP.
    let (netlink, tap) = lease.netlink_and_tap();
    tap.bring_up(netlink, LinkFlags::Noarp)
        .context("bringing the TAP up")
}
