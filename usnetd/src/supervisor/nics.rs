//! Taking each NIC over, and following it as it changes, goes and comes back.

use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use usnet_devices::backend::Backend;
use usnet_devices::backend::netmap;
use usnet_devices::direct::accept_mac;
use usnet_devices::takeover::{Health, Takeover};
use usnet_sys::Context;

use super::choice::{self, Circumstances};
use super::nic::{Nic, guarded_state};
use super::{Supervisor, shield};
use crate::config::BackendChoice;
use crate::ipc::{Command, MAX_VLANS};

/// The pause after a failure to take a NIC again doubles, from a second up to this. Each try is
/// itself a change that we hear of, and may reset the NIC.
const MAX_PAUSE: Duration = Duration::from_secs(16);

impl Supervisor {
    pub(super) fn takeover(&mut self, nic: usize) -> io::Result<&mut Takeover> {
        let held = self.nics.get_mut(nic).and_then(|nic| nic.takeover.as_mut());
        held.ok_or_else(|| io::Error::new(ErrorKind::NotFound, "the interface is gone"))
    }

    /// Has the forwarder open a NIC that is reserved. Returns lines for the log.
    pub(super) fn open(&mut self, nic: usize) -> io::Result<Vec<String>> {
        let plan = Rc::clone(&self.plan);
        let config = &plan.config.forwarder;
        self.renew_fallback(nic)?;
        let kind = self.takeover(nic)?.virtual_kind().map(str::to_owned);
        let circumstances = Circumstances {
            has_egress_hooks: self.takeover(nic)?.hook_order()?.others_on_egress,
            has_netmap: netmap::check_available().is_ok(),
            virtual_kind: kind.as_deref(),
            netmap_zero_copy: config.netmap_zero_copy,
            xdp_zero_copy: config.xdp_zero_copy,
        };
        let choice = match config.has_pipes() {
            true => BackendChoice::Netmap,
            false => config.backend,
        };
        let (backend, why) = choice::prepare(choice, circumstances, |backend| {
            self.hand_over(nic, backend).map(|()| backend)
        })?;
        let index = self.takeover(nic)?.indexes()[0];
        let accepted = config.macs.iter().map(|&mac| accept_mac(index, mac));
        self.nics[nic].accepted_macs = accepted.collect::<Result<_, _>>()?;
        self.nics[nic].backend = Some(backend);
        self.describe(nic)?;
        let line = format!("{}: backend {backend}: {why}", self.nics[nic].name);
        Ok([vec![line], self.add_fixtures(nic)?].concat())
    }

    fn renew_fallback(&mut self, nic: usize) -> io::Result<()> {
        let Nic { name, vlans, .. } = &self.nics[nic];
        let fallback = shield::fallback(self.plan.config.on_crash, &self.permits(), name, vlans);
        self.takeover(nic)?.set_fallback(fallback)
    }

    fn engage(&mut self, nic: usize) -> io::Result<()> {
        self.renew_fallback(nic)?;
        self.takeover(nic)?.activate()
    }

    /// Diverts the traffic of the NICs that are open, and adopts the kernel's connections that were
    /// made while it went past us, or through a port that is open no longer.
    pub(super) fn engage_all(&mut self) -> io::Result<()> {
        for nic in 0..self.nics.len() {
            if self.nics[nic].takeover.is_some() {
                let name = self.nics[nic].name.clone();
                (self.engage(nic).and_then(|()| self.stay_first(nic)))
                    .context(format_args!("{name}: diverting its traffic"))?;
            }
        }
        self.take_census(true)
    }

    fn hand_over(&mut self, nic: usize, backend: Backend) -> io::Result<()> {
        let workers = self.forwarder.as_ref().map_or(1, |it| it.workers);
        let takeover = self.takeover(nic)?;
        takeover.set_workers(workers as u32);
        let (handover, descriptors) = takeover.prepare(backend)?;
        let order = Command::OpenNic {
            nic,
            handover,
            inherited: takeover.is_inherited(),
        };
        self.order(&order, descriptors)
            .or_else(|error| self.takeover(nic)?.tear_down().and(Err(error)))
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
        let named = |name| self.plan.config.forwarder.interfaces.contains(name);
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
        let order = Command::UpdateInterfaces {
            nic,
            interface,
            vlans,
        };
        self.order(&order, Vec::new()).and(outcome)
    }

    /// Sees to every NIC. Trouble with one is logged, and leaves the others alone.
    pub(super) fn follow_nics(&mut self, changed: bool) -> io::Result<()> {
        for nic in 0..self.nics.len() {
            let trouble = match self.follow(nic, changed) {
                Err(error) if self.forwarder.is_none() => return Err(error),
                outcome => outcome.err().map(|error| error.to_string()),
            };
            if let Some(error) = trouble
                .as_ref()
                .filter(|_| trouble != self.nics[nic].trouble)
            {
                tracing::error!("{}: {error}", self.nics[nic].name);
            }
            self.nics[nic].trouble = trouble;
        }
        Ok(())
    }

    fn follow(&mut self, nic: usize, changed: bool) -> io::Result<()> {
        let name = &self.nics[nic].name.clone();
        let again = changed || self.nics[nic].trouble.is_some();
        let takeover = self.nics[nic].takeover.as_mut().filter(|_| again);
        match takeover.map(Takeover::refresh).transpose()? {
            Some(Health::Gone) => {
                tracing::warn!("{name} is gone; it is taken again as soon as it is back");
                self.close(nic)?;
            }
            Some(Health::TapIsBroken) => {
                tracing::warn!("{name}: its TAP was deleted or taken down; setting it up again");
                self.order(&Command::CloseNic { nic }, Vec::new())?;
                self.nics[nic] = std::mem::take(&mut self.nics[nic]).for_new_forwarder();
                self.take_again(nic, |supervisor| supervisor.takeover(nic)?.repair())?;
            }
            _ => {}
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
                _ => self.take_again(nic, |supervisor| supervisor.reserve_and_guard(nic)),
            };
        };
        let usurped = bearer.is_some_and(|index| index != takeover.indexes()[0]);
        let why = format!(
            "we hold it as {}, and what now has its name is unshielded",
            takeover.name()
        );
        let vlans = self.nics[nic].vlans.clone();
        let (grown, described) = (self.grow(nic), again.then(|| self.describe(nic)));
        // The shield must know the VLANs.
        if vlans != self.nics[nic].vlans {
            self.engage(nic)?;
        }
        self.stay_first(nic)?;
        grown.and(described.unwrap_or(Ok(())))?;
        (!usurped).then_some(()).ok_or(io::Error::other(why))
    }

    /// A hook that runs before ours can hand the wire's frames to the kernel.
    fn stay_first(&mut self, nic: usize) -> io::Result<()> {
        let standing = self.takeover(nic)?.hook_order()?;
        let before = std::mem::replace(&mut self.nics[nic].standing, standing);
        let on_any = self.nics.iter().any(|nic| nic.standing.others_on_ingress);
        self.other_hooks.store(on_any, Ordering::Relaxed);
        let name = self.nics[nic].name.clone();
        if !standing.is_first {
            (self.engage(nic))
                .context("our hook does not run first, so the kernel may be exposed")?;
            tracing::warn!(
                "{name}: another program had put a hook before ours, or removed ours; ours runs first again"
            );
            // The kernel may have made connections meanwhile.
            self.take_census(true)?;
        } else if standing.others_on_ingress && !before.others_on_ingress {
            tracing::info!("{name}: another program has a hook there; ours runs first");
        }
        let is_xdp = matches!(self.nics[nic].backend, Some(Backend::Xdp { .. }));
        if is_xdp && standing.others_on_egress && !before.others_on_egress {
            tracing::warn!(
                "{name}: another program has a hook on the egress, which AF_XDP sends past; \
                 use the backend packet, which auto takes from the next start"
            );
        }
        Ok(())
    }

    /// The interface is guarded before anything else, since setting a backend up is slow and can fail.
    fn reserve_and_guard(&mut self, nic: usize) -> io::Result<()> {
        self.nics[nic].takeover = Some(Takeover::new(&self.nics[nic].name)?);
        self.renew_fallback(nic)?;
        self.takeover(nic)?.apply_fallback()
    }

    fn grow(&mut self, nic: usize) -> io::Result<()> {
        if let Some((growth, descriptors)) = self.takeover(nic)?.add_queues()? {
            self.order(&Command::AddQueues { nic, growth }, descriptors)?;
            self.engage(nic)?;
            tracing::info!("{}: its new queues are open", self.nics[nic].name);
        }
        Ok(())
    }

    /// Opens and engages a NIC that `reserve` has made ready.
    fn take_again(
        &mut self,
        nic: usize,
        reserve: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        let pause = self.nics[nic]
            .failure
            .take()
            .map(|(_, pause)| MAX_PAUSE.min(2 * pause));
        let taken = reserve(self).and_then(|()| {
            let news = self.open(nic)?;
            self.engage(nic)?;
            news.iter().for_each(|line| tracing::info!("{line}"));
            self.take_census(true)
        });
        let Err(error) = taken else { return Ok(()) };
        self.close(nic)?;
        self.nics[nic].failure = Some((Instant::now(), pause.unwrap_or(Duration::from_secs(1))));
        Err(error).context(match guarded_state(&self.nics[nic].name) {
            Some(state) => format!("it stays {state}"),
            None => "the kernel has it, unshielded".into(),
        })
    }

    pub(super) fn close(&mut self, nic: usize) -> io::Result<()> {
        self.order(&Command::CloseNic { nic }, Vec::new())?;
        let trouble = self.nics[nic].trouble.take();
        self.nics[nic] = Nic {
            trouble,
            ..Nic::absent(&self.nics[nic].name)
        };
        Ok(())
    }
}
