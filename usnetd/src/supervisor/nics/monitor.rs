//! Follows each NIC as it changes, disappears and comes back.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use nix::net::if_::if_nametoindex;
use usnet_devices::takeover::Health;
use usnet_sys::Context;

use super::set::Nics;
use crate::ipc::Command;
use crate::supervisor::forwarder::Forwarder;
use crate::supervisor::settings::Settings;

/// The delay between attempts to take a NIC over again doubles from the first value to the second.
/// Each attempt may reset the NIC, and causes netlink notifications that would trigger the next.
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(16);

#[derive(Default)]
pub(crate) struct NicMonitor {
    /// By the NIC's name.
    status: BTreeMap<String, Status>,
}

#[derive(Default)]
struct Status {
    /// The error of the last check. It is logged once, not at every check.
    error: Option<String>,
    /// When taking the NIC over last failed, and how long to wait from then.
    backoff: Option<(Instant, Duration)>,
}

impl NicMonitor {
    /// Checks every NIC. An error with one is logged, and is returned only if the forwarder has
    /// died.
    pub(crate) fn check(
        &mut self,
        nics: &mut Nics,
        settings: &Settings,
        forwarder: &mut Forwarder,
        host_changed: bool,
    ) -> io::Result<()> {
        let names = Vec::from_iter(nics.names().cloned());
        self.status.retain(|name, _| names.contains(name));
        for (nic, name) in names.iter().enumerate() {
            let status = self.status.entry(name.clone()).or_default();
            let reread = host_changed || status.error.is_some();
            let mut check = Check {
                nic,
                name,
                status,
                nics,
                settings,
                forwarder,
            };
            let error = match check.run(reread) {
                Err(error) if !forwarder.is_running() => return Err(error),
                result => result.err().map(|error| error.to_string()),
            };
            if let Some(new) = error.as_ref().filter(|_| error != status.error) {
                tracing::error!("{name}: {new}");
            }
            status.error = error;
        }
        Ok(())
    }
}

/// One check of one NIC.
struct Check<'a> {
    nic: usize,
    name: &'a str,
    status: &'a mut Status,
    nics: &'a mut Nics,
    settings: &'a Settings,
    forwarder: &'a mut Forwarder,
}

impl Check<'_> {
    /// With `reread`, the NIC's link state and VLANs are read from the kernel again.
    fn run(&mut self, reread: bool) -> io::Result<()> {
        if reread {
            self.check_health()?;
        }
        let ifindex = if_nametoindex(self.name).ok();
        let Some(takeover) = self.nics.get(self.nic).takeover() else {
            return self.retake(ifindex.is_some());
        };
        let name_is_reused = ifindex.is_some_and(|it| it != takeover.indexes()[0]);
        let held_as = takeover.name().to_owned();
        self.follow_changes(reread)?;
        if name_is_reused {
            let why = format!("we hold it as {held_as}, and what now has its name is unshielded");
            return Err(io::Error::other(why));
        }
        Ok(())
    }

    /// Closes a NIC that is gone, and repairs one whose TAP is broken.
    fn check_health(&mut self) -> io::Result<()> {
        let (nic, name) = (self.nic, self.name);
        let Ok(takeover) = self.nics.get(nic).takeover_mut() else {
            return Ok(());
        };
        match takeover.refresh()? {
            Health::Good => Ok(()),
            Health::Gone => {
                tracing::warn!("{name} is gone; it is taken again as soon as it is back");
                self.nics.close(nic, self.forwarder)
            }
            Health::TapIsBroken => {
                tracing::warn!("{name}: its TAP was deleted or taken down; setting it up again");
                self.forwarder
                    .call(&Command::CloseNic { nic }, Vec::new(), self.nics)?;
                self.nics.get(nic).clear_interfaces();
                let repaired = self.nics.get(nic).takeover_mut()?.repair();
                repaired
                    .and_then(|()| self.reopen())
                    .or_else(|error| self.back_off(error))
            }
        }
    }

    /// Takes over a NIC that we do not hold, if it exists and the backoff has passed.
    fn retake(&mut self, exists: bool) -> io::Result<()> {
        if !exists {
            self.status.backoff = None;
            return Ok(());
        }
        if let (Some((since, delay)), Some(error)) = (self.status.backoff, &self.status.error)
            && since.elapsed() < delay
        {
            return Err(io::Error::other(error.clone()));
        }
        let reserved = self.nics.get(self.nic).reserve_again(self.settings);
        reserved
            .and_then(|()| self.reopen())
            .or_else(|error| self.back_off(error))
    }

    fn reopen(&mut self) -> io::Result<()> {
        let log = self.nics.open(self.nic, self.settings, self.forwarder)?;
        self.nics.get(self.nic).activate(self.settings)?;
        log.iter().for_each(|line| tracing::info!("{line}"));
        self.forwarder.adopt_kernel_connections()?;
        self.status.backoff = None;
        Ok(())
    }

    /// Gives the NIC up until the next attempt, and adds to `error` what state it is left in.
    fn back_off(&mut self, error: io::Error) -> io::Result<()> {
        let last = self.status.backoff.take();
        let delay = last.map_or(MIN_BACKOFF, |(_, delay)| MAX_BACKOFF.min(2 * delay));
        self.nics.close(self.nic, self.forwarder)?;
        self.status.backoff = Some((Instant::now(), delay));
        Err(error).context(match self.nics.get(self.nic).guarded_state() {
            Some(state) => format!("it stays {state}"),
            None => "the kernel has it, unshielded".into(),
        })
    }

    /// Follows the queues, VLANs and hooks of a held NIC. The hooks protect the kernel, so they are
    /// checked even after an error with the others.
    fn follow_changes(&mut self, reread: bool) -> io::Result<()> {
        let (nic, settings) = (self.nic, self.settings);
        let old_vlans = self.nics.get(nic).vlans().to_vec();
        let mut result = self.add_new_queues();
        if reread {
            result = result.and(self.nics.update_interfaces(nic, settings, self.forwarder));
        }
        // The shield has rules for each VLAN.
        if self.nics.get(nic).vlans() != old_vlans {
            self.nics.get(nic).activate(settings)?;
        }
        self.nics
            .check_hooks(nic, settings, self.forwarder)
            .and(result)
    }

    fn add_new_queues(&mut self) -> io::Result<()> {
        let nic = self.nic;
        if let Some((growth, fds)) = self.nics.get(nic).takeover_mut()?.add_queues()? {
            self.forwarder
                .call(&Command::AddQueues { nic, growth }, fds, self.nics)?;
            self.nics.get(nic).activate(self.settings)?;
            tracing::info!("{}: its new queues are open", self.name);
        }
        Ok(())
    }
}
