//! Taking each NIC over, and following it as it changes, goes and comes back.

use std::any::Any;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use usnet_devices::backend::{Backend, Takeover};
use usnet_devices::control::Interface;
use usnet_devices::direct::accept_mac;
use usnet_devices::netmap;
use usnet_devices::os::Context;
use usnet_devices::packet::Vlan;

use super::Keeper;
use super::choice::{self, Circumstances};
use crate::config::Choice;
use crate::messages::{MAX_VLANS, Order};

/// The pause after a failure to take a NIC again doubles, from a second up to this. Each try is
/// itself a change that we hear of, and may reset the NIC.
const MAX_PAUSE: Duration = Duration::from_secs(16);

/// One of the configuration's interfaces.
#[derive(Default)]
pub(super) struct Nic {
    /// `None` while it is gone, or cannot be had.
    pub(super) takeover: Option<Takeover>,
    accepted_macs: Vec<Box<dyn Any + Send>>,
    /// As the forwarder knows them.
    interface: Option<Interface>,
    vlans: Vec<(Vlan, Interface)>,
    /// What was last logged, so that it is not logged again at every try.
    trouble: Option<String>,
    /// When taking it again last failed, and the pause before the next try.
    failure: Option<(Instant, Duration)>,
}

impl From<Takeover> for Nic {
    fn from(takeover: Takeover) -> Self {
        Self {
            takeover: Some(takeover),
            ..Self::default()
        }
    }
}

impl Nic {
    pub(super) fn needs_looking_at(&self) -> bool {
        self.trouble.is_some() || self.takeover.as_ref().is_some_and(Takeover::counts_queues)
    }

    /// The indexes of the interfaces on which the kernel may see its frames.
    pub(super) fn indexes(&self) -> impl Iterator<Item = u32> {
        let vlans = self.vlans.iter().map(|(_, vlan)| vlan.index);
        self.takeover
            .iter()
            .flat_map(Takeover::indexes)
            .chain(vlans)
    }
}

impl Keeper<'_> {
    pub(super) fn takeover(&mut self, nic: usize) -> io::Result<&mut Takeover> {
        let held = self.nics.get_mut(nic).and_then(|nic| nic.takeover.as_mut());
        held.ok_or_else(|| io::Error::new(ErrorKind::NotFound, "the interface is gone"))
    }

    /// Has the forwarder open a NIC that is reserved. Returns a line for the log.
    pub(super) fn open(&mut self, nic: usize) -> io::Result<String> {
        let config = self.config;
        let kind = self.takeover(nic)?.virtual_kind().map(str::to_owned);
        let circumstances = Circumstances {
            has_netmap: netmap::check_available().is_ok(),
            virtual_kind: kind.as_deref(),
            netmap_zero_copy: config.netmap_zero_copy,
            xdp_zero_copy: config.xdp_zero_copy,
        };
        let choice = match config.has_pipes() {
            true => Choice::Netmap,
            false => config.backend,
        };
        let (backend, why) = choice::prepare(choice, circumstances, |backend| {
            self.hand_over(nic, backend).map(|()| backend)
        })?;
        let index = self.takeover(nic)?.indexes()[0];
        let accepted = config.macs.iter().map(|&mac| accept_mac(index, mac));
        self.nics[nic].accepted_macs = accepted.collect::<Result<_, _>>()?;
        self.describe(nic)?;
        Ok(format!(
            "{}: backend {backend}: {why}",
            config.interfaces[nic]
        ))
    }

    fn hand_over(&mut self, nic: usize, backend: Backend) -> io::Result<()> {
        let name = &self.config.interfaces[nic];
        let rules = self.config.allow_kernel.iter();
        let rules = rules.filter(|(only, _)| only.as_ref().is_none_or(|only| only == name));
        let takeover = self.takeover(nic)?;
        let (handover, descriptors) = takeover.prepare(backend)?;
        let order = Order::Open {
            nic,
            handover,
            allow_kernel: rules.map(|(_, rule)| rule.clone()).collect(),
            inherited: takeover.is_inherited(),
        };
        self.order(&order, descriptors)
            .or_else(|error| self.takeover(nic)?.retreat().and(Err(error)))
    }

    /// Tells the forwarder of an open NIC and its VLANs, if that is news.
    fn describe(&mut self, nic: usize) -> io::Result<()> {
        let takeover = self.takeover(nic)?;
        let (interface, (mut vlans, outcome)) = (
            takeover.interface()?,
            match takeover.vlans() {
                Err(error) if error.kind() == ErrorKind::Unsupported => (Vec::new(), Err(error)),
                vlans => (vlans?, Ok(())),
            },
        );
        // A tag with the number 0 gives only a priority.
        vlans.retain(|(vlan, _)| vlan.id != 0);
        let named = |name| self.config.interfaces.contains(name);
        if let Some((_, vlan)) = vlans.iter().find(|(_, vlan)| named(&vlan.name)) {
            let why = format!(
                "its VLAN {} is switched with it; name only one of the two",
                vlan.name
            );
            return Err(io::Error::other(why));
        }
        let others = self.nics.iter().map(|nic| nic.vlans.len()).sum::<usize>();
        let known = &mut self.nics[nic];
        // Those that are switched already stay so.
        vlans.sort_by_key(|(vlan, _)| (known.vlans.iter().all(|(other, _)| other != vlan), *vlan));
        let room = MAX_VLANS - (others - known.vlans.len());
        if let Some((_, vlan)) = vlans.get(room) {
            tracing::warn!(
                "{} is cut off: at most {MAX_VLANS} VLANs are switched",
                vlan.name
            );
        }
        vlans.truncate(room);
        vlans.sort_by_key(|&(vlan, _)| vlan);
        if (known.interface.as_ref(), &known.vlans) == (Some(&interface), &vlans) {
            return outcome;
        }
        (known.interface, known.vlans) = (Some(interface.clone()), vlans.clone());
        let order = Order::Describe {
            nic,
            interface,
            vlans,
        };
        self.order(&order, Vec::new()).and(outcome)
    }

    /// Sees to every NIC. Trouble with one is logged, and leaves the others alone.
    pub(super) fn follow_nics(&mut self, changed: bool) -> io::Result<()> {
        for (nic, name) in self.config.interfaces.iter().enumerate() {
            let trouble = match self.follow(nic, changed) {
                Err(error) if self.is_lost => return Err(error),
                outcome => outcome.err().map(|error| error.to_string()),
            };
            if let Some(error) = trouble
                .as_ref()
                .filter(|_| trouble != self.nics[nic].trouble)
            {
                tracing::error!("{name}: {error}");
            }
            self.nics[nic].trouble = trouble;
        }
        Ok(())
    }

    fn follow(&mut self, nic: usize, changed: bool) -> io::Result<()> {
        let name = &self.config.interfaces[nic];
        let again = changed || self.nics[nic].trouble.is_some();
        if let Some(takeover) = &mut self.nics[nic].takeover
            && again
            && !takeover.follow()?
        {
            tracing::warn!(
                "{name} or our hold on it is gone; it is taken again as soon as it can be"
            );
            self.close(nic)?;
        }
        let bearer = nix::net::if_::if_nametoindex(name.as_str()).ok();
        let Some(takeover) = &self.nics[nic].takeover else {
            return match (bearer, &self.nics[nic]) {
                (None, _) => {
                    self.nics[nic].failure = None;
                    Ok(())
                }
                (
                    _,
                    Nic {
                        failure: Some((at, pause)),
                        trouble: Some(trouble),
                        ..
                    },
                ) if at.elapsed() < *pause => Err(io::Error::other(trouble.clone())),
                _ => self
                    .take_again(nic)
                    .context("the kernel has it, unshielded"),
            };
        };
        let usurped = bearer.is_some_and(|index| index != takeover.indexes()[0]);
        let why = format!(
            "we hold it as {}, and what now has its name is unshielded",
            takeover.name()
        );
        let (grown, described) = (self.grow(nic), again.then(|| self.describe(nic)));
        grown.and(described.unwrap_or(Ok(())))?;
        (!usurped).then_some(()).ok_or(io::Error::other(why))
    }

    fn grow(&mut self, nic: usize) -> io::Result<()> {
        if let Some((growth, descriptors)) = self.takeover(nic)?.grow()? {
            self.order(&Order::Grow { nic, growth }, descriptors)?;
            self.takeover(nic)?.engage()?;
            tracing::info!("{}: its new queues are open", self.config.interfaces[nic]);
        }
        Ok(())
    }

    fn take_again(&mut self, nic: usize) -> io::Result<()> {
        let pause = self.nics[nic]
            .failure
            .take()
            .map(|(_, pause)| MAX_PAUSE.min(2 * pause));
        let taken = Takeover::new(&self.config.interfaces[nic]).and_then(|takeover| {
            self.nics[nic].takeover = Some(takeover);
            let line = self.open(nic)?;
            self.takeover(nic)?.engage()?;
            self.take_census(true).map(|()| tracing::info!("{line}"))
        });
        if taken.is_err() {
            self.close(nic)?;
            self.nics[nic].failure =
                Some((Instant::now(), pause.unwrap_or(Duration::from_secs(1))));
        }
        taken
    }

    fn close(&mut self, nic: usize) -> io::Result<()> {
        self.order(&Order::Close { nic }, Vec::new())?;
        let trouble = self.nics[nic].trouble.take();
        self.nics[nic] = Nic {
            trouble,
            ..Nic::default()
        };
        Ok(())
    }
}
