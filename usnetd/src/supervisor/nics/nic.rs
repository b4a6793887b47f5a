//! One configured NIC: its takeover, backend, hooks and VLANs.

use std::any::Any;
use std::io;
use std::time::{Duration, Instant};

use nix::net::if_::if_nametoindex;
use usnet_devices::backend::Backend;
use usnet_devices::takeover::{HookOrder, Takeover, guarded_interfaces};
use usnet_packet::Vlan;
use usnet_packet::host::{Interface, StackedDevice};

use crate::config::OnCrash;
use crate::supervisor::firewall::has_netfilter_rules;

#[derive(Default)]
pub(crate) struct ConfiguredNic {
    pub(crate) name: String,
    /// `None` while the NIC is gone, or cannot be taken over.
    pub(crate) takeover: Option<Takeover>,
    /// Whether an earlier daemon had left it guarded.
    pub(super) was_guarded: bool,
    pub(crate) backend: Option<Backend>,
    /// The NIC accepts the host's additional MAC addresses until these guards are dropped.
    pub(crate) accepted_macs: Vec<Box<dyn Any + Send>>,
    /// The NIC, its VLANs and the macvlans on them, as last sent to the forwarder.
    pub(crate) interface: Option<Interface>,
    pub(crate) vlans: Vec<(Vlan, Interface)>,
    pub(crate) stacked: Vec<StackedDevice>,
    /// The order of the tc hooks at the last check.
    pub(crate) hooks: HookOrder,
    /// The error of the last check. It is logged once, not at every check.
    pub(crate) error: Option<String>,
    /// When taking the NIC over last failed, and how long to wait from then.
    pub(crate) backoff: Option<(Instant, Duration)>,
}

impl ConfiguredNic {
    pub(crate) fn absent(name: &str) -> Self {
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

    /// The NIC's ifindex if it exists, whether or not it is held.
    pub(crate) fn ifindex(&self) -> Option<u32> {
        let by_name = || if_nametoindex(self.name.as_str()).ok();
        self.ifindexes().next().or_else(by_name)
    }

    /// The ifindexes of a held NIC, its TAP and the devices on it, in that order.
    pub(super) fn ifindexes(&self) -> impl Iterator<Item = u32> {
        let own = self.takeover.iter().flat_map(Takeover::indexes);
        // A shadow socket must go on serving the containers on a device's siblings.
        let stacked = self.stacked.iter().filter(|it| !it.has_siblings);
        let stacked = stacked.map(|it| it.interface.index);
        own.chain(self.vlans.iter().map(|(_, vlan)| vlan.index))
            .chain(stacked)
    }

    /// Call when the forwarder does not have the NIC open any more.
    pub(crate) fn clear_interfaces(&mut self) {
        (self.interface, self.vlans, self.stacked) = Default::default();
    }

    /// Warns of the backend's limits. netmap bypasses the qdisc. macvtap and virtio can only fail
    /// closed, and with macvtap netfilter sees only the TAP.
    pub(crate) fn warn(&self, on_crash: OnCrash, warnings: &mut Vec<String>) {
        if let Some(qdisc) = self.takeover.as_ref().and_then(Takeover::bypassed_qdisc) {
            let why =
                format!("netmap bypasses the qdisc {qdisc}; to keep it, use the backend packet");
            warnings.push(format!("{}: {why}", self.name));
        }
        let (Some(backend @ (Backend::Macvtap | Backend::Virtio)), Some(takeover)) =
            (self.backend, &self.takeover)
        else {
            return;
        };
        let (name, tap) = (&self.name, takeover.tap_name());
        if on_crash != OnCrash::Closed {
            warnings.push(format!(
                "{name}: {backend} can only do --on-crash closed: if the supervisor is killed, the \
                 host cannot be reached until the next start or `usnetd --release`"
            ));
        }
        if backend == Backend::Macvtap && has_netfilter_rules().unwrap_or(true) {
            let why = format!("firewall rules that name {name} match nothing; name {tap}");
            warnings.push(format!("{name}: on macvtap, {why}"));
        }
    }

    /// `shut` or `shielded`, if the NIC is guarded and no daemon holds it.
    pub(crate) fn guarded_state(&self) -> Option<&'static str> {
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
