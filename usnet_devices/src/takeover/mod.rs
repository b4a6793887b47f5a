//! Puts the switch between a NIC and the kernel, and undoes that.
//!
//! Two processes share the work. The supervisor, which is privileged, creates a [`Takeover`],
//! prepares a backend and sends the [`Handover`] to the forwarder. The forwarder calls
//! [`Handover::open`]. Only then does [`Takeover::activate`] divert the traffic, so that few frames
//! are lost at the start.
//!
//! A NIC is *guarded* while frames from the wire cannot reach the kernel unchecked: the switch, the
//! shield or a hook that drops everything is in the way.

mod backend_state;
mod driven_nic;
mod hooks;
mod lower;
mod migration;
mod nic_lock;
mod programs;
mod record;
mod report;
mod stand_in;
mod xdp_program;
mod xdp_redirect;

use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::OwnedFd;

use netlink_packet_route::link::LinkAttribute;
use usnet_packet::Vlan;
use usnet_packet::host::{Interface, StackedDevice};
use usnet_sys::Context;
use usnet_sys::ethtool::{self, Offloads};
use usnet_sys::netlink::Netlink;

use crate::backend::netmap::{PortKind, Registration};
use crate::backend::{Backend, Handover, XdpQueues};
use crate::host::limitations::refusal;
use crate::host::netdev::Netdev;
use backend_state::{BackendState, refuse_vlans};
use hooks::Hooks;
pub use hooks::{Fallback, HookOrder};
use nic_lock::NicLock;
use programs::{Classes, HookAction, HookMaps, Shield, Sinks};
pub use programs::{OpenPorts, RuleSet};
pub use report::{Guarded, NicReport, NicState, check_support, check_virtio, guarded_interfaces};

/// Whether a takeover still works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// It works.
    Good,
    /// Someone has deleted the TAP or set it down. Call [`Takeover::repair`].
    TapIsBroken,
    /// The NIC is gone.
    Gone,
}

/// The supervisor's control of one NIC.
///
/// Dropping it leaves the NIC to its [`Fallback`] if it was [activated](Self::activate), and
/// otherwise restores the NIC. On netmap, the queues must be closed first.
pub struct Takeover {
    // The fields drop in this order, so the backend is gone before the lock restores the NIC.
    hooks: Hooks,
    backend: BackendState,
    maps: HookMaps,
    fallback: Fallback,
    shield: Option<Shield>,
    lock: NicLock,
    nic: Netdev,
    /// Whether the NIC is guarded now. If so, it must stay guarded while the backend is replaced.
    is_guarded: bool,
    workers: u32,
}

impl Takeover {
    /// Reserves the interface called `name`. It changes nothing, except to undo what a killed
    /// usnetd with [`Fallback::Open`] has left.
    pub fn new(name: &str) -> io::Result<Self> {
        NicLock::recover_missing(name)?;
        let index = Netdev::by_name(&mut Netlink::route()?, name)?
            .interface()?
            .index;
        let mut lock = NicLock::take(index)?;
        let nic = Netdev::by_index(&mut lock.netlink, index)?;
        Ok(Self {
            hooks: Hooks::default(),
            backend: BackendState::None,
            maps: HookMaps {
                sinks: Sinks::open().context("opening the sinks for firewall probes")?,
                classes: Classes::new().context("creating a BPF map")?,
            },
            fallback: Fallback::Open,
            shield: None,
            is_guarded: lock.record().guarded,
            workers: 1,
            lock,
            nic,
        })
    }

    /// Restores the NIC to its state before any owner took it over.
    pub fn release(mut self) -> io::Result<()> {
        self.backend = BackendState::None;
        self.lock.undo()
    }

    /// Undoes what earlier owners have left on any interface. Returns the name of each interface
    /// that is or was taken over, with the outcome.
    pub fn release_all() -> io::Result<Vec<(String, io::Result<()>)>> {
        let mut netlink = Netlink::route()?;
        let release = |nic: u32| {
            let name = Netdev::by_index(&mut netlink, nic)
                .map_or_else(|_| format!("interface {nic}"), |netdev| netdev.name);
            (name, NicLock::take(nic).and_then(|mut lock| lock.undo()))
        };
        Ok(NicLock::locked_nics()?.into_iter().map(release).collect())
    }

    /// Whether an earlier switch had the NIC and did not release it.
    pub fn is_inherited(&self) -> bool {
        self.lock.inherited || self.is_guarded
    }

    /// Whether the NIC stays closed or shielded when this is dropped.
    pub fn stays_guarded(&self) -> bool {
        self.lock.record().guarded
    }

    /// Whether the NIC can be released only after the queues are closed, as on netmap.
    pub fn is_held_by_queues(&self) -> bool {
        matches!(self.backend, BackendState::Netmap { .. })
    }

    /// The NIC's name.
    pub fn name(&self) -> &str {
        &self.nic.name
    }

    /// The TAP's name.
    pub fn tap_name(&self) -> &str {
        &self.lock.tap.name
    }

    /// The interfaces on which the kernel may see the wire's frames: the NIC, then its TAP.
    pub fn indexes(&self) -> [u32; 2] {
        [self.nic.index, self.lock.tap.index]
    }

    /// The NIC's own root qdisc, if netmap has put it out of use.
    pub fn bypassed_qdisc(&self) -> Option<&str> {
        let saved = self.lock.record().root_qdisc.as_deref();
        saved.filter(|it| !it.is_empty())
    }

    /// How many receive queues the NIC has.
    pub fn queues(&self) -> io::Result<u32> {
        match &self.lock.record().pci {
            Some(pci) => Ok(pci.queues),
            None => ethtool::receive_queues(&self.nic.name),
        }
    }

    /// The interface as endpoints see it. Its index is the one that the kernel's routes use, which
    /// with macvtap is the TAP's.
    pub fn interface(&self) -> io::Result<Interface> {
        let mut interface = self.nic.interface()?;
        if let BackendState::Macvtap(..) = self.backend {
            interface.index = self.lock.tap.index;
        }
        Ok(interface)
    }

    /// The VLAN devices on the NIC. The error is `Unsupported` if the backend drops their frames.
    pub fn vlans(&mut self) -> io::Result<Vec<(Vlan, Interface)>> {
        if !self.backend.diverts_by_hooks() {
            return refuse_vlans(&mut self.lock, &self.nic).map(|()| Vec::new());
        }
        let netdevs = self.nic.vlans(&mut self.lock.netlink)?;
        let describe = |netdev: &Netdev| netdev.vlan.zip(netdev.interface().ok());
        Ok(netdevs.iter().filter_map(describe).collect())
    }

    /// The macvlans and ipvlans on the interfaces with these indexes.
    pub fn stacked_devices(&mut self, parents: &[u32]) -> io::Result<Vec<StackedDevice>> {
        let describe = |netdev: Netdev| {
            let (parent, _) = netdev.stacked_on().filter(|it| parents.contains(&it.0))?;
            let interface = netdev.interface().ok()?;
            Some(StackedDevice {
                parent,
                interface,
                has_siblings: netdev.has_siblings,
            })
        };
        let all = Netdev::all(&mut self.lock.netlink)?;
        Ok(all.into_iter().filter_map(describe).collect())
    }

    /// Whether our hooks run first; if not, call [`Self::activate`] again. The kernel announces no
    /// new tcx program, so this must be polled.
    pub fn hook_order(&mut self) -> io::Result<HookOrder> {
        hooks::order(&mut self.lock)
    }

    /// Sets how many threads will share the queues. `packet` opens a socket for each; the other
    /// backends use the NIC's own queues.
    pub fn set_workers(&mut self, workers: u32) {
        self.workers = workers.max(1);
    }

    /// Sets what the hooks do once this is dropped. It applies from the next [`Self::activate`].
    pub fn set_fallback(&mut self, fallback: Fallback) -> io::Result<()> {
        // An unchanged shield keeps the flows that it has learned.
        if fallback != self.fallback {
            self.shield = match &fallback {
                Fallback::Shield(rules) => Some(Shield::new(rules).context("loading the shield")?),
                _ => None,
            };
            self.fallback = fallback;
        }
        Ok(())
    }

    /// Sets a backend up. The queues of any earlier backend must be closed. A guarded NIC stays
    /// guarded throughout. An unguarded NIC is restored after an error.
    pub fn prepare(&mut self, backend: Backend) -> io::Result<(Handover, Vec<OwnedFd>)> {
        self.try_prepare(backend)
            .or_else(|error| self.tear_down().and(Err(error)))
    }

    fn try_prepare(&mut self, backend: Backend) -> io::Result<(Handover, Vec<OwnedFd>)> {
        if let Some(why) = refusal(&mut self.lock.netlink, &self.nic)? {
            return Err(io::Error::new(ErrorKind::Unsupported, why));
        }
        if backend == Backend::Virtio && !stand_in::is_stand_in(self.lock.record(), &self.nic) {
            stand_in::check(&mut self.lock.netlink, &self.nic, self.workers as usize)?;
            let hooks = self.hook_order()?;
            if hooks.others_on_ingress || hooks.others_on_egress {
                return Err(stand_in::would_be_lost("another program's tc filter"));
            }
        }
        // If the backend is unchanged, reuse its set-up. Only netmap must be opened again.
        match backend {
            _ if !self.is_guarded => {}
            _ if self.lock.record().backend != backend.to_string() => self.tear_down()?,
            Backend::Netmap { .. } => self.drop_backend_guarded()?,
            _ => {}
        }
        let (state, lock, nic) = (&mut self.backend, &mut self.lock, &self.nic);
        lock.update_record(|record| record.backend = backend.to_string())?;
        if !self.is_guarded {
            // Install hooks that do nothing, to find out now if another filter is in their way.
            (self.hooks).install(lock, HookAction::Pass, HookAction::Pass)?;
        }
        let (details, descriptors) = state.prepare(backend, lock, nic, &self.maps, self.workers)?;
        if backend == Backend::Virtio {
            self.nic = Netdev::by_index(&mut self.lock.netlink, self.nic.index)?;
        }
        let handover = Handover {
            interface: self.interface()?,
            backend,
            details,
        };
        Ok((handover, descriptors))
    }

    /// Prepares the queues that the NIC has gained. Once they are open, [`Self::activate`] again.
    pub fn add_queues(&mut self) -> io::Result<Option<(XdpQueues, Vec<OwnedFd>)>> {
        match &mut self.backend {
            BackendState::Xdp(redirect) => redirect.add_queues(&self.nic),
            _ => Ok(None),
        }
    }

    /// Diverts all traffic to the queues, which must be open by now.
    pub fn activate(&mut self) -> io::Result<()> {
        // Without its driver, a NIC is shut whatever the fallback.
        let is_driven = matches!(self.backend, BackendState::Virtio(_));
        let (lock, guarded) = (&mut self.lock, self.fallback != Fallback::Open || is_driven);
        // Record `guarded` first: after a crash, the next usnetd removes hooks without that flag.
        lock.update_record(|record| record.guarded |= guarded)?;
        let fallback = match &self.shield {
            Some(shield) => HookAction::Shield(shield),
            None if guarded => HookAction::DropAll,
            None => HookAction::Pass,
        };
        let (now, afterwards) = match self.backend {
            BackendState::Packet | BackendState::Xdp(_) => {
                (HookAction::Divert(lock.tap.index, &self.maps), fallback)
            }
            // After a crash the addresses stay on the TAP, so the NIC is of no use to the kernel.
            BackendState::Macvtap(..) => {
                (HookAction::BesideMacvtap(&self.maps), HookAction::DropAll)
            }
            BackendState::Netmap { .. } => (HookAction::BesideNetmap(&self.maps), fallback),
            BackendState::Virtio(_) => (HookAction::OnStandIn(&self.maps), HookAction::DropAll),
            BackendState::None => return Err(io::Error::other("no backend is prepared")),
        };
        self.hooks.install(lock, now, afterwards)?;
        self.is_guarded = true;
        match &mut self.backend {
            BackendState::Xdp(redirect) => redirect.activate()?,
            BackendState::Macvtap(..) => {
                lock.update_record(|record| record.moved_addresses = true)?;
                let (netlink, tap) = (&mut lock.netlink, &lock.tap);
                migration::migrate(netlink, &self.nic, tap, migration::OnLoss::Fail)?;
                migration::move_multicast(netlink, &self.nic, tap)?;
            }
            _ => {}
        }
        let shield = self.shield.is_some() && !is_driven;
        lock.update_record(|record| (record.guarded, record.shield) = (guarded, shield))
    }

    /// Applies the fallback now, unless it is [`Fallback::Open`]. No backend may be prepared.
    pub fn apply_fallback(&mut self) -> io::Result<()> {
        if self.fallback == Fallback::Open {
            return Ok(());
        }
        let was_guarded = self.stays_guarded();
        self.lock.update_record(|record| record.guarded = true)?;
        if let Err(error) = self.drop_backend_guarded() {
            (self.lock).update_record(|record| record.guarded = was_guarded)?;
            return Err(error);
        }
        self.is_guarded = true;
        self.undo_backend_guarded()?;
        self.lock.disable_offloads(&self.nic, Offloads::Gro)
    }

    /// Undoes [`Self::prepare`], so that another backend can be tried. The queues must be closed.
    pub fn tear_down(&mut self) -> io::Result<()> {
        if self.is_guarded {
            self.drop_backend_guarded()?;
            return self.undo_backend_guarded();
        }
        self.backend = BackendState::None;
        self.lock.undo()
    }

    /// Call after [`Self::drop_backend_guarded`].
    fn undo_backend_guarded(&mut self) -> io::Result<()> {
        // The interface that a driver makes needs hooks before it comes up.
        if stand_in::give_back(&mut self.lock.journal())? {
            self.drop_backend_guarded()?;
        }
        self.lock.undo_backend(&self.nic)?;
        self.nic = Netdev::by_index(&mut self.lock.netlink, self.nic.index)?;
        Ok(())
    }

    /// Makes the hooks guard the NIC by themselves, and only then drops the backend.
    fn drop_backend_guarded(&mut self) -> io::Result<()> {
        let now = (self.shield.as_ref()).map_or(HookAction::DropAll, HookAction::Shield);
        let afterwards = match self.stays_guarded() {
            true => now,
            false => HookAction::Pass,
        };
        self.hooks.install(&mut self.lock, now, afterwards)?;
        (self.lock).update_record(|record| record.shield = self.shield.is_some())?;
        self.backend = BackendState::None;
        self.lock.restore_qdisc()
    }

    /// Reads the NIC's state again. With macvtap, the TAP gets any new MTU or Ethernet address.
    pub fn refresh(&mut self) -> io::Result<Health> {
        let (netlink, tap) = (&mut self.lock.netlink, &self.lock.tap);
        let Some(nic) = Netdev::find(netlink, self.nic.index).transpose() else {
            return Ok(Health::Gone);
        };
        let must_be_up = self.backend.diverts_by_hooks();
        if !Netdev::by_index(netlink, tap.index).is_ok_and(|tap| tap.is_up || !must_be_up) {
            return Ok(Health::TapIsBroken);
        }
        let before = mem::replace(&mut self.nic, nic?);
        if let (BackendState::Macvtap(macvtap, _), Some(mac)) = (&mut self.backend, self.nic.mac)
            && (before.mtu, before.mac) != (self.nic.mtu, self.nic.mac)
        {
            macvtap.set_mtu(self.nic.mtu)?;
            tap.set(netlink, LinkAttribute::Mtu(self.nic.mtu as u32))?;
            if before.mac != self.nic.mac {
                tap.set(netlink, LinkAttribute::Address(mac.into()))?;
            }
        }
        self.lock.disable_lower_merging(&self.nic)?;
        Ok(Health::Good)
    }

    /// With our own driver: passes the link state on to the kernel, and its addresses to the device. Returns `false`
    /// if the device has failed. Close the queues then, and [prepare](Self::prepare) it again.
    pub fn poll_device(&mut self) -> io::Result<bool> {
        match &mut self.backend {
            BackendState::Virtio(driven) if driven.controller.has_failed() => Ok(false),
            BackendState::Virtio(driven) => driven
                .synchronise(&mut self.lock.netlink, self.nic.index)
                .map(|()| true),
            _ => Ok(true),
        }
    }

    /// Replaces a deleted TAP and tears the backend down, whose queues must be closed. The NIC
    /// stays guarded meanwhile.
    pub fn repair(&mut self) -> io::Result<()> {
        self.lock.replace_lost_tap()?;
        self.tear_down()
    }

    /// Opens one end of a netmap pipe in the NIC's region. The error is `ResourceBusy` if anyone
    /// still has that end open.
    pub fn open_pipe(
        &self,
        end: PortKind,
        poll_sends: bool,
    ) -> io::Result<(Registration, OwnedFd)> {
        let BackendState::Netmap { .. } = self.backend else {
            let why = "pipes need the netmap backend";
            return Err(io::Error::new(ErrorKind::Unsupported, why));
        };
        Registration::open(&self.nic.name, end, 0, poll_sends)
    }
}

impl Drop for Takeover {
    fn drop(&mut self) {
        // `NicLock` undoes nothing on a guarded NIC, so close netmap and restore the qdisc here.
        if self.stays_guarded()
            && self.is_held_by_queues()
            && let Err(error) = self.drop_backend_guarded()
        {
            tracing::error!("{} might not stay guarded: {error}", self.nic.name);
        }
    }
}
