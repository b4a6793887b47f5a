//! Brings the daemon in line with its settings, and changes those: by a reload, or by root's command.

use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;

use nix::errno::Errno;
use nix::net::if_::if_nametoindex;
use nix::poll::{PollFd, PollFlags, poll};
use nix::unistd::Pid;
use sd_notify::NotifyState;
use usnet_control::{VERSION, Versioned};
use usnet_devices::takeover::guarded_interfaces;
use usnet_sys::{Context, Seqpacket};

use super::launch::Rigour;
use super::nic::Nic;
use super::{Supervisor, notify};
use crate::admin::{self, AdminRequest, Outcome};
use crate::config::{Config, ConfigFile, OnCrash};
use crate::ipc::{Command, MAX_PERMITS};
use crate::log;
use crate::permits::{self, Origin, Permit, Target};

impl Supervisor {
    /// Sets up what the plan needs, and keeps what an earlier one did until [`Self::settle`]. So after
    /// an error, converging on the earlier plan puts that back.
    pub(super) fn converge(&mut self, rigour: Rigour) -> io::Result<()> {
        let plan = Rc::clone(&self.plan);
        log::set_filter(&plan.config.log);
        for name in &plan.config.forwarder.interfaces {
            if (self.nics.iter().chain(&self.spare)).all(|nic| nic.name != *name) {
                match Nic::reserve(name).context(name) {
                    Err(error) if rigour == Rigour::WhatCanBeHad => tracing::error!("{error}"),
                    nic => self.spare.push(nic?),
                }
            }
        }
        self.doors.open(&plan, &self.poller)?;
        match self.renew_recording() {
            Err(error) if rigour == Rigour::WhatCanBeHad => {
                tracing::error!("{error}; going on without that capture");
            }
            outcome => outcome?,
        }
        match &self.forwarder {
            Some(running) if running.layout == plan.config.forwarder => {
                self.instruct().and_then(|()| self.engage_all())
            }
            // Only the old forwarder knows whether a new rule takes a port from a service.
            Some(_) if rigour == Rigour::AllOrNothing => {
                self.instruct().and_then(|()| self.launch(rigour))
            }
            _ => self.launch(rigour),
        }
    }

    /// Lets go of what the plan does not need, and notes it for the next daemon. Returns warnings,
    /// which it has logged.
    pub(super) fn settle(&mut self) -> Vec<String> {
        let plan = Rc::clone(&self.plan);
        let (config, entries) = (&plan.config, &mut self.ledger.entries);
        let names = &config.forwarder.interfaces;
        let mut others = guarded_interfaces().unwrap_or_default();
        others.retain(|it| entries.interfaces.contains(&it.index) && !names.contains(&it.name));
        let others = others.iter().map(|it| Nic::absent(&it.name));
        (self.spare.drain(..).chain(others)).for_each(|mut nic| nic.hand_back());
        let index = |nic: &Nic| {
            nic.indexes()
                .next()
                .or_else(|| if_nametoindex(&*nic.name).ok())
        };
        entries.interfaces = self.nics.iter().filter_map(index).collect();
        self.doors.close_others(&plan);

        entries.closed = config.on_crash != OnCrash::Open;
        entries.document.clone_from(&config.file);
        entries.amendments = permits::prune(&config.permits(), &entries.amendments);
        let revoked = entries.amendments.iter().filter(|it| it.to.is_none());
        let revoked = revoked.map(|Permit { rule, .. }| {
            format!("{rule} stays revoked until `usnetctl allow {rule}`, or the daemon is stopped")
        });
        let mut warnings = Vec::from_iter(config.warnings.iter().cloned().chain(revoked));
        warnings.extend(
            self.nics
                .iter()
                .filter_map(|nic| nic.caveat(config.on_crash)),
        );
        warnings.extend(self.nics.iter().filter_map(Nic::firewall_caveat));
        let switched = Vec::from_iter(self.nics.iter().flat_map(Nic::names).cloned());
        warnings.extend(config.capture_warning(&switched));
        warnings.extend(self.ledger.write().err().map(|error| error.to_string()));
        warnings
            .iter()
            .for_each(|warning| tracing::warn!("{warning}"));
        notify(&[NotifyState::Status(&format!(
            "switching {}",
            names.join(", ")
        ))]);
        self.warn_of_listeners();
        warnings
    }

    /// Tells the forwarder all that can change while it runs.
    pub(super) fn instruct(&mut self) -> io::Result<()> {
        self.send_permits(&self.ledger.entries.amendments.clone())?;
        let config = &self.plan.config;
        let order = Command::Reconfigure {
            silent: config.silent,
            on_crash: config.on_crash,
            log: config.log.clone(),
        };
        self.order(&order, Vec::new())
    }

    /// The configuration's permits, and then those of `usnetctl`.
    pub(super) fn permits(&self) -> Vec<Permit> {
        [
            self.plan.config.permits(),
            self.ledger.entries.amendments.clone(),
        ]
        .concat()
    }

    fn send_permits(&mut self, amendments: &[Permit]) -> io::Result<()> {
        let all = [&self.plan.config.permits(), amendments].concat();
        let parts = all.chunks(MAX_PERMITS).map(|part| (part.to_vec(), false));
        (parts.chain([(Vec::new(), true)])).try_for_each(|(list, is_last)| {
            self.order(&Command::Permits { list, is_last }, Vec::new())
        })
    }

    /// Reads the file again. After an error, which it has logged, the old settings are in force.
    pub(super) fn reload(&mut self) -> Outcome {
        let outcome = self.try_reload();
        let outcome = outcome.map_err(|error| format!("{error}; the old settings stay in force"));
        match &outcome {
            Ok(_) => tracing::info!("the settings are reloaded"),
            Err(error) => tracing::error!("{error}"),
        }
        outcome
    }

    fn try_reload(&mut self) -> io::Result<Vec<String>> {
        let document = self.plan.config.file.as_ref().map(ConfigFile::read_again);
        let new = Config::load(document.transpose()?)?
            .reject_bare_ports()?
            .resolve()?;
        if new.config.control_socket != self.plan.config.control_socket {
            return Err(io::Error::other(
                "control_socket cannot change without a stop",
            ));
        }
        let old = std::mem::replace(&mut self.plan, Rc::new(new));
        let Err(error) = self.converge(Rigour::AllOrNothing) else {
            return Ok(self.settle());
        };
        self.plan = old;
        if let Err(error) = self.converge(Rigour::WhatCanBeHad) {
            tracing::error!("going back to the old settings: {error}");
        }
        self.settle();
        Err(error)
    }

    fn amend(&mut self, permit: Permit) -> Outcome {
        let names = Vec::from_iter(self.nics.iter().flat_map(Nic::names));
        if let Some(name) = permit
            .interface
            .as_ref()
            .filter(|name| !names.contains(name))
        {
            return Err(format!("the switch holds no interface {name:?}"));
        }
        if permit.to == Some(Target::Kernel) && !self.plan.config.forwarder.kernel {
            return Err("the kernel is to get nothing (no host rings)".into());
        }
        let (rule, revokes) = (permit.rule.clone(), permit.to.is_none());
        let before = self.ledger.entries.amendments.clone();
        let living = Vec::from_iter(before.iter().filter(|it| !has_lapsed(it)).cloned());
        let permit = Permit {
            origin: Origin::Usnetctl,
            ..permit
        };
        let amended = permits::amend(&self.plan.config.permits(), &living, permit)
            .map_err(|error| error.to_string())?;
        self.send_permits(&amended)
            .map_err(|error| error.to_string())?;
        self.ledger.entries.amendments = amended;
        if let Err(error) = self.ledger.write() {
            let _ = self.send_permits(&before);
            self.ledger.entries.amendments = before;
            return Err(format!(
                "{error}; nothing is changed, since it would not last"
            ));
        }
        tracing::info!(
            "usnetctl has {} {rule}",
            if revokes { "revoked" } else { "allowed" }
        );
        // The shield gets the new rules. The kernel's connections on revoked ports are adopted.
        let trouble = self.engage_all().err();
        Ok(Vec::from_iter(trouble.map(|error| error.to_string())))
    }

    /// Carries out the command that comes on a connection to the socket for those.
    pub(super) fn obey(&mut self, caller: &Seqpacket) {
        let outcome = if caller.peer().is_ok_and(|peer| peer.uid() == 0) {
            let _ = poll(
                &mut [PollFd::new(caller.as_fd(), PollFlags::POLLIN)],
                5000_u16,
            );
            match caller.receive().map(|(request, _)| request) {
                Ok(Versioned {
                    version: VERSION,
                    body,
                }) => match body {
                    AdminRequest::Amend(permit) => self.amend(permit),
                    AdminRequest::Reload => self.reload(),
                },
                Ok(_) => Err(format!("this usnetd speaks \"version\": {VERSION}")),
                Err(error) => Err(error.to_string()),
            }
        } else {
            Err(admin::ROOT_ONLY.into())
        };
        let _ = caller.send(&outcome);
    }
}

fn has_lapsed(permit: &Permit) -> bool {
    let is_gone = |id| nix::sys::signal::kill(Pid::from_raw(id), None) == Err(Errno::ESRCH);
    matches!(permit.to, Some(Target::Process { id, .. }) if is_gone(id))
}
