//! One of the configuration's interfaces, and the supervisor's hold on it.

use std::any::Any;
use std::io;
use std::time::{Duration, Instant};

use usnet_devices::backend::Backend;
use usnet_devices::takeover::{HookOrder, Takeover, guarded_interfaces};
use usnet_packet::Vlan;
use usnet_packet::host::Interface;

use super::has_netfilter_rules;
use crate::config::OnCrash;

#[derive(Default)]
pub(super) struct Nic {
    pub(super) name: String,
    /// `None` while it is gone, or cannot be had.
    pub(super) takeover: Option<Takeover>,
    /// Whether an earlier daemon had left it shut.
    pub(super) was_guarded: bool,
    pub(super) backend: Option<Backend>,
    pub(super) accepted_macs: Vec<Box<dyn Any + Send>>,
    /// As the forwarder knows them.
    pub(super) interface: Option<Interface>,
    pub(super) vlans: Vec<(Vlan, Interface)>,
    /// Where our hooks stood at the last look.
    pub(super) standing: HookOrder,
    /// What was last logged, so that it is not logged again at every try.
    pub(super) trouble: Option<String>,
    /// When taking it again last failed, and the pause before the next try.
    pub(super) failure: Option<(Instant, Duration)>,
}

/// `shut` or `shielded`, if no daemon holds the interface and it is not open.
pub(super) fn guarded_state(name: &str) -> Option<&'static str> {
    let mut all = guarded_interfaces().ok()?.into_iter();
    all.find(|it| it.name == name).map(|it| it.state)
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

    pub(super) fn for_new_forwarder(self) -> Self {
        Self {
            interface: None,
            vlans: Vec::new(),
            ..self
        }
    }

    /// Gives it to the kernel, even if it is an earlier daemon that has left it shut.
    pub(super) fn hand_back(&mut self) {
        let left = || guarded_state(&self.name).map(|_| Takeover::new(&self.name));
        let takeover = self.takeover.take().map(Ok).or_else(left);
        if let Some(Err(error)) = takeover.map(|held| held?.release()) {
            let name = &self.name;
            tracing::error!("{name} is not as it was ({error}); `usnetd --release` tries again");
        }
    }

    /// Its own name, and those of its VLANs.
    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        let vlans = self.vlans.iter().map(|(_, vlan)| &vlan.name);
        [&self.name].into_iter().chain(vlans)
    }

    /// The indexes of the interfaces on which the kernel may see its frames.
    pub(super) fn indexes(&self) -> impl Iterator<Item = u32> {
        let vlans = self.vlans.iter().map(|(_, vlan)| vlan.index);
        self.takeover
            .iter()
            .flat_map(Takeover::indexes)
            .chain(vlans)
    }

    /// Where its backend cannot do as `--on-crash` says.
    pub(super) fn caveat(&self, on_crash: OnCrash) -> Option<String> {
        (self.backend? == Backend::Macvtap && on_crash != OnCrash::Closed).then(|| {
            format!(
                "{}: macvtap can only do --on-crash closed: if the supervisor is killed, the host \
                 cannot be reached until the next start or `usnetd --release`",
                self.name
            )
        })
    }

    /// Where the host's rules may name an interface that the traffic no longer comes by.
    pub(super) fn firewall_caveat(&self) -> Option<String> {
        let (name, tap) = (&self.name, self.takeover.as_ref()?.tap_name());
        (self.backend? == Backend::Macvtap && has_netfilter_rules().unwrap_or(true)).then(|| {
            format!("{name}: on macvtap, firewall rules that name {name} match nothing; name {tap}")
        })
    }
}
