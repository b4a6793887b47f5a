//! What each backend does to a NIC before its queues can be opened.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;

use netlink_packet_route::link::{LinkAttribute, LinkFlags};
use usnet_sys::ethtool;
use usnet_sys::ethtool::Offloads;
use usnet_sys::{Context, qdisc, retry_while_busy};

use super::programs::{self, Duty};
use super::{Backend, Handover, Hold, Takeover, hooks, migration, packet, xdp};
use crate::backend::handover::Details;
use crate::backend::macvtap::Macvtap;
use crate::backend::netmap::{self, PortKind, PortOptions, Registration};

/// netmap buffers that frames may be lent. Without one, a frame is copied.
const SPARE_BUFFERS: u32 = 1024;

type Prepared = io::Result<(Details, Vec<OwnedFd>)>;

impl Takeover {
    pub(super) fn set_up(&mut self, backend: Backend) -> io::Result<(Handover, Vec<OwnedFd>)> {
        self.lease
            .note(|changes| changes.backend = backend.to_string())?;
        if !self.is_guarded {
            // So that we learn now if another's filter is in the way.
            self.hooks.assign(&mut self.lease, Duty::Pass, Duty::Pass)?;
        }
        let (details, descriptors) = match backend {
            Backend::Packet => self.set_up_packet(),
            Backend::Xdp { zero_copy } => self.set_up_xdp(zero_copy),
            Backend::Macvtap => self.set_up_macvtap(),
            Backend::Netmap { zero_copy } => self.set_up_netmap(zero_copy),
        }?;
        let handover = Handover {
            interface: self.interface()?,
            backend,
            details,
        };
        Ok((handover, descriptors))
    }

    pub(super) fn disable(&mut self, offloads: Offloads) -> io::Result<()> {
        if self.lease.changes.offloads.is_empty() {
            let before = ethtool::requested(&self.nic.name).context("reading its offloads")?;
            self.lease.note(|changes| changes.offloads = before)?;
        }
        ethtool::disable(&self.nic.name, offloads).context("turning offloads off")
    }

    fn set_up_packet(&mut self) -> Prepared {
        self.disable(Offloads::Gro)?;
        hooks::join_tap(&mut self.lease.netlink, &self.nic, &self.lease.tap)?;
        self.hold = Some(Hold::Hooks(None));
        // A filter picks each socket's queues. `PACKET_FANOUT` cannot be set up on a link that is down.
        let share = |number| (self.workers > 1).then_some((number, self.workers));
        let sockets = (0..self.workers).map(|number| {
            packet::prepare(self.nic.index, self.nic.mtu, share(number))
                .context("opening AF_PACKET")
        });
        let descriptors = sockets.chain([self.lease.device.try_clone()]);
        Ok((Details::Packet, descriptors.collect::<Result<_, _>>()?))
    }

    fn set_up_xdp(&mut self, zero_copy: bool) -> Prepared {
        self.disable(Offloads::Receive)?;
        hooks::join_tap(&mut self.lease.netlink, &self.nic, &self.lease.tap)?;
        // Many drivers reset the NIC when a program is attached.
        let mut redirect = match self.hold.take() {
            Some(Hold::Hooks(Some(redirect))) => redirect.without_sockets(zero_copy),
            _ => xdp::Redirect::attach(&self.nic, zero_copy)?,
        };
        let (settings, mut descriptors) = redirect.extend(&self.nic)?.ok_or(ErrorKind::NotFound)?;
        self.hold = Some(Hold::Hooks(Some(redirect)));
        descriptors.push(self.lease.device.try_clone()?);
        Ok((Details::Xdp(settings), descriptors))
    }

    fn set_up_macvtap(&mut self) -> Prepared {
        self.refuse_vlans()?;
        self.disable(Offloads::Gro)?;
        // Setting its Ethernet address again would flush the neighbours that it has been given.
        if !self.lease.changes.moved_addresses {
            let (netlink, tap, nic) = (&mut self.lease.netlink, &self.lease.tap, &self.nic);
            tap.set(netlink, LinkAttribute::Address(nic.interface()?.mac.into()))?;
            tap.set(netlink, LinkAttribute::Mtu(nic.mtu as u32))?;
            migration::copy_settings(nic, tap);
            tap.bring_up(netlink, LinkFlags::empty())
                .context("bringing the TAP up")?;
        }
        let program = programs::take_probes(&self.sinks).context("loading BPF")?;
        hooks::hook_tap(&mut self.lease.netlink, &self.lease.tap, &program)?;
        let (macvtap, device) = match self.hold.take() {
            Some(Hold::Macvtap(macvtap, device)) => (macvtap, device),
            _ => Macvtap::create(&self.nic, None).context("creating a macvtap")?,
        };
        let descriptors = vec![device.try_clone()?, self.lease.device.try_clone()?];
        self.hold = Some(Hold::Macvtap(macvtap, device));
        Ok((Details::Macvtap, descriptors))
    }

    fn set_up_netmap(&mut self, zero_copy: bool) -> Prepared {
        netmap::check_available()?;
        if !self.nic.is_up {
            return Err(io::Error::other(
                "it is down, and netmap would block until it is up",
            ));
        }
        self.refuse_vlans()?;
        self.disable(Offloads::All)?;
        let root = qdisc::root(&mut self.lease.netlink, self.nic.index)?;
        self.lease.qdiscs = qdisc::Tree::save(&mut self.lease.netlink, self.nic.index)?;
        self.lease.note(|changes| changes.root_qdisc = Some(root))?;
        let open = |part, spare_buffers| {
            let wishes = PortOptions {
                spare_buffers,
                poll_sends: false,
            };
            retry_while_busy(|| Registration::open(&self.nic.name, part, wishes))
                .context("opening it in netmap")
        };
        let (nic, nic_device) = open(PortKind::All, if zero_copy { SPARE_BUFFERS } else { 0 })?;
        let (host, host_device) = open(PortKind::Host, 0)?;
        self.hold = Some(Hold::Netmap {
            _descriptors: vec![nic_device.try_clone()?, host_device.try_clone()?],
        });
        Ok((Details::Netmap { nic, host }, vec![nic_device, host_device]))
    }
}
