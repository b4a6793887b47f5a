//! One configured NIC: its takeover, backend, hooks and VLANs.

use std::any::Any;
use std::io::{self, ErrorKind};

use usnet_devices::backend::{Backend, netmap};
use usnet_devices::direct::accept_mac;
use usnet_devices::takeover::{HookOrder, Takeover, guarded_interfaces};
use usnet_packet::host::Interface;
use usnet_packet::{Mac, Vlan};
use usnet_sys::Context;

use super::backend::Criteria;
use super::fallback::fallback;
use crate::config::{ForwarderOptions, OnCrash};
use crate::ipc::MAX_VLANS;
use crate::supervisor::firewall::has_netfilter_rules;
use crate::supervisor::settings::Settings;

/// Why the daemon ends, which decides what becomes of its NICs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shutdown {
    /// The host is restored as if the daemon had never run.
    Stop,
    /// Another daemon will take over. The NICs are left as `--on-crash` says.
    Restart,
    /// The NICs are left as they were found.
    FailedStart,
}

#[derive(Default)]
pub(super) struct Nic {
    name: String,
    /// `None` while the NIC is gone, or cannot be taken over.
    takeover: Option<Takeover>,
    /// Whether an earlier daemon had left it guarded.
    was_guarded: bool,
    backend: Option<Backend>,
    /// The NIC accepts the host's additional MAC addresses for as long as these live.
    accepted_macs: Vec<Box<dyn Any + Send>>,
    /// The NIC and its VLANs, as last sent to the forwarder.
    interface: Option<Interface>,
    vlans: Vec<(Vlan, Interface)>,
    /// The order of the tc hooks at the last check.
    hooks: HookOrder,
}

impl Nic {
    pub(super) fn absent(name: &str) -> Self {
        Self {
            name: name.into(),
            ..Self::default()
        }
    }

    pub(super) fn reserve(name: &str) -> io::Result<Self> {
        let takeover = Takeover::new(name)?;
        Ok(Self {
            was_guarded: takeover.stays_guarded(),
            takeover: Some(takeover),
            ..Self::absent(name)
        })
    }

    /// Reserves a NIC that has come back, and guards it at once, since opening it is slow and can
    /// fail.
    pub(super) fn reserve_again(&mut self, settings: &Settings) -> io::Result<()> {
        self.takeover = Some(Takeover::new(&self.name)?);
        self.update_fallback(settings)?;
        self.takeover_mut()?.apply_fallback()
    }

    pub(super) fn name(&self) -> &String {
        &self.name
    }

    pub(super) fn takeover(&self) -> Option<&Takeover> {
        self.takeover.as_ref()
    }

    pub(super) fn takeover_mut(&mut self) -> io::Result<&mut Takeover> {
        self.takeover.as_mut().ok_or_else(gone)
    }

    pub(super) fn vlans(&self) -> &[(Vlan, Interface)] {
        &self.vlans
    }

    /// The ifindexes of the NIC, its TAP and its VLANs, in that order.
    pub(super) fn ifindexes(&self) -> impl Iterator<Item = u32> {
        let own = self.takeover.iter().flat_map(Takeover::indexes);
        own.chain(self.vlans.iter().map(|(_, vlan)| vlan.index))
    }

    pub(super) fn backend_criteria(&mut self, options: &ForwarderOptions) -> io::Result<Criteria> {
        let takeover = self.takeover_mut()?;
        Ok(Criteria {
            has_egress_hooks: takeover.hook_order()?.others_on_egress,
            has_netmap: netmap::check_available().is_ok(),
            virtual_kind: takeover.virtual_kind().map(String::from),
            netmap_zero_copy: options.netmap_zero_copy,
            xdp_zero_copy: options.xdp_zero_copy,
        })
    }

    /// Records the backend that was opened, and makes the NIC accept `macs`.
    pub(super) fn set_backend(&mut self, backend: Backend, macs: &[Mac]) -> io::Result<()> {
        let [ifindex, _] = self.takeover_mut()?.indexes();
        let accepted = macs.iter().map(|&mac| accept_mac(ifindex, mac));
        self.accepted_macs = accepted.collect::<Result<_, _>>()?;
        self.backend = Some(backend);
        Ok(())
    }

    pub(super) fn update_fallback(&mut self, settings: &Settings) -> io::Result<()> {
        let (on_crash, permits) = (settings.config().on_crash, settings.permits());
        let fallback = fallback(on_crash, &permits, &self.name, &self.vlans);
        self.takeover_mut()?.set_fallback(fallback)
    }

    /// Attaches or replaces the hooks, with the fallback that the settings ask for.
    pub(super) fn activate(&mut self, settings: &Settings) -> io::Result<()> {
        self.update_fallback(settings)?;
        self.takeover_mut()?.activate()
    }

    /// Makes sure that our hooks run first: one that runs earlier can pass the wire's frames
    /// straight to the kernel. Returns whether they had to be moved.
    pub(super) fn keep_hooks_first(&mut self, settings: &Settings) -> io::Result<bool> {
        let now = self.takeover_mut()?.hook_order()?;
        let (before, name) = (std::mem::replace(&mut self.hooks, now), self.name.clone());
        if !now.is_first {
            self.activate(settings)
                .context("our hook does not run first, so the kernel may be exposed")?;
            tracing::warn!(
                "{name}: another program had put a hook before ours, or removed ours; ours runs first again"
            );
        } else if now.others_on_ingress && !before.others_on_ingress {
            tracing::info!("{name}: another program has a hook there; ours runs first");
        }
        let is_xdp = matches!(self.backend, Some(Backend::Xdp { .. }));
        if is_xdp && now.others_on_egress && !before.others_on_egress {
            tracing::warn!(
                "{name}: another program has a hook on the egress, which AF_XDP sends past; \
                 use the backend packet, which auto takes from the next start"
            );
        }
        Ok(!now.is_first)
    }

    pub(super) fn has_foreign_ingress_hook(&self) -> bool {
        self.hooks.others_on_ingress
    }

    /// Records the NIC's properties and at most `max_vlans` of its VLANs. Returns whether the
    /// forwarder must be told.
    pub(super) fn set_interfaces(
        &mut self,
        interface: &Interface,
        mut vlans: Vec<(Vlan, Interface)>,
        max_vlans: usize,
    ) -> bool {
        // If there are too many, the VLANs that are switched already keep their places.
        let is_new = |vlan: &Vlan| self.vlans.iter().all(|(known, _)| known != vlan);
        vlans.sort_by_key(|(vlan, _)| (is_new(vlan), *vlan));
        if let Some((_, Interface { name, .. })) = vlans.get(max_vlans) {
            tracing::warn!("{name} is cut off: at most {MAX_VLANS} VLANs are switched");
        }
        vlans.truncate(max_vlans);
        vlans.sort_by_key(|&(vlan, _)| vlan);
        let has_changed = self.interface.as_ref() != Some(interface) || self.vlans != vlans;
        (self.interface, self.vlans) = (Some(interface.clone()), vlans);
        has_changed
    }

    /// Call when the forwarder does not have the NIC open any more.
    pub(super) fn clear_interfaces(&mut self) {
        (self.interface, self.vlans) = (None, Vec::new());
    }

    /// Warns if the backend is macvtap and `--on-crash` asks for what that cannot do.
    pub(super) fn on_crash_warning(&self, on_crash: OnCrash) -> Option<String> {
        (self.backend? == Backend::Macvtap && on_crash != OnCrash::Closed).then(|| {
            format!(
                "{}: macvtap can only do --on-crash closed: if the supervisor is killed, the host \
                 cannot be reached until the next start or `usnetd --release`",
                self.name
            )
        })
    }

    /// Warns if the backend is macvtap, with which netfilter sees the traffic on the TAP.
    pub(super) fn firewall_warning(&self) -> Option<String> {
        let (name, tap) = (&self.name, self.takeover()?.tap_name());
        (self.backend? == Backend::Macvtap && has_netfilter_rules().unwrap_or(true)).then(|| {
            format!("{name}: on macvtap, firewall rules that name {name} match nothing; name {tap}")
        })
    }

    pub(super) fn is_released_at(&self, shutdown: Shutdown) -> bool {
        match shutdown {
            Shutdown::Stop => true,
            Shutdown::Restart => self.takeover().is_some_and(|it| !it.stays_guarded()),
            Shutdown::FailedStart => self.takeover.is_some() && !self.was_guarded,
        }
    }

    /// `shut` or `shielded`, if the NIC is guarded and no daemon holds it.
    pub(super) fn guarded_state(&self) -> Option<&'static str> {
        let mut all = guarded_interfaces().ok()?.into_iter();
        all.find(|it| it.name == self.name).map(|it| it.state)
    }

    /// Returns the NIC to the kernel, even if we do not hold it and it was left guarded.
    pub(super) fn release(&mut self) {
        let takeover = match self.takeover.take() {
            Some(takeover) => Ok(takeover),
            None if self.guarded_state().is_some() => Takeover::new(&self.name),
            None => return,
        };
        if let Err(error) = takeover.and_then(Takeover::release) {
            let name = &self.name;
            tracing::error!("{name} is not as it was ({error}); `usnetd --release` tries again");
        }
    }
}

/// The error for a NIC that is not held.
pub(super) fn gone() -> io::Error {
    io::Error::new(ErrorKind::NotFound, "the interface is gone")
}
