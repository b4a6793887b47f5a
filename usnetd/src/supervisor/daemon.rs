//! The running daemon: the operations that involve several of its parts, such as a reload.

use std::io;

use sd_notify::NotifyState;
use usnet_sys::Poller;

use super::forwarder::Forwarder;
use super::listener_warnings::ListenerWarnings;
use super::nics::{Nics, Shutdown};
use super::recorder::Recorder;
use super::settings::{OnError, Settings};
use super::sockets::ListeningSockets;
use super::{firewall, systemd};
use crate::admin::Outcome;
use crate::log;
use crate::permits::Permit;

/// Everything that must outlive a forwarder is here, so the forwarder can be replaced at any time.
///
/// A start and a reload take the same two steps. [`Self::apply_settings`] sets up what the settings
/// need, and only then does [`Self::commit_settings`] release what they do not need.
pub(super) struct Daemon<'a> {
    pub(super) settings: Settings,
    // Dropped in this order: the forwarder's queues keep a NIC in netmap mode, and the sockets must
    // stay until the NICs are released.
    pub(super) forwarder: Forwarder,
    pub(super) nics: Nics,
    recorder: Option<Recorder>,
    pub(super) sockets: ListeningSockets,
    listener_warnings: ListenerWarnings,
    /// The event loop's, which must wake for the admin socket and for each new forwarder.
    poller: &'a Poller,
}

impl<'a> Daemon<'a> {
    pub(super) fn new(settings: Settings, poller: &'a Poller) -> io::Result<Self> {
        let listener_warnings = ListenerWarnings::default();
        Ok(Self {
            settings,
            forwarder: Forwarder::new(listener_warnings.clone())?,
            nics: Nics::default(),
            recorder: None,
            sockets: ListeningSockets::default(),
            listener_warnings,
            poller,
        })
    }

    /// Sets up what the settings need, and keeps the NICs and sockets of earlier settings. After an
    /// error, applying the earlier settings again therefore restores them.
    pub(super) fn apply_settings(&mut self, on_error: OnError) -> io::Result<()> {
        let resolved = self.settings.resolved();
        log::set_filter(&resolved.config.log);
        self.nics.reserve(self.settings.nic_names(), on_error)?;
        self.sockets.open(resolved, self.poller)?;
        match self.update_recorder() {
            Err(error) if on_error == OnError::Continue => {
                tracing::error!("{error}; going on without that capture");
            }
            result => result?,
        }
        if self.forwarder.options() == Some(&self.settings.config().forwarder) {
            self.forwarder.reconfigure(&self.settings, &self.nics)?;
            return self.nics.activate_all(&self.settings, &mut self.forwarder);
        }
        if self.forwarder.is_running() && on_error == OnError::Abort {
            // Only the old forwarder can tell whether a new rule takes a port from a service.
            self.forwarder.reconfigure(&self.settings, &self.nics)?;
        }
        self.replace_forwarder(on_error)
    }

    /// Releases the NICs and sockets that the settings do not need, and writes the state file.
    /// Logs and returns warnings about the settings.
    pub(super) fn commit_settings(&mut self) -> Vec<String> {
        self.nics.release_unused(&self.settings);
        self.sockets.close_unused(self.settings.resolved());
        let saved = self.settings.save(self.nics.nic_ifindexes());

        let config = self.settings.config();
        let mut warnings = self.settings.warnings();
        warnings.extend(self.nics.warnings(config.on_crash));
        warnings.extend(config.capture_warning(&self.nics.interface_names()));
        warnings.extend(saved.err().map(|error| error.to_string()));
        for warning in &warnings {
            tracing::warn!("{warning}");
        }
        let status = format!("switching {}", config.forwarder.interfaces.join(", "));
        systemd::notify(NotifyState::Status(&status));
        self.listener_warnings.log_in_background(&self.settings);
        warnings
    }

    /// Reads the configuration file again. After an error, the old settings are in force.
    pub(super) fn reload(&mut self) -> Outcome {
        self.try_reload()
            .map_err(|error| format!("{error}; the old settings stay in force"))
            .inspect(|_| tracing::info!("the settings are reloaded"))
            .inspect_err(|error| tracing::error!("{error}"))
    }

    fn try_reload(&mut self) -> io::Result<Vec<String>> {
        let old = self.settings.replace(self.settings.read_again()?);
        let applied = self.apply_settings(OnError::Abort);
        if applied.is_err() {
            self.settings.replace(old);
            if let Err(error) = self.apply_settings(OnError::Continue) {
                tracing::error!("going back to the old settings: {error}");
            }
        }
        let warnings = self.commit_settings();
        applied.map(|()| warnings)
    }

    /// Carries out `usnetctl allow` or `usnetctl revoke`.
    pub(super) fn amend(&mut self, permit: Permit) -> Outcome {
        if let Some(name) = &permit.interface
            && !self.nics.interface_names().contains(name)
        {
            return Err(format!("the switch holds no interface {name:?}"));
        }
        let verb = permit.to.as_ref().map_or("revoked", |_| "allowed");
        let rule = permit.rule.clone();
        let amendments = self.settings.amendments_with(permit)?;
        let permits = self.settings.permits_with(&amendments);
        let accepted = self.forwarder.set_permits(&permits, &self.nics);
        accepted.map_err(|error| error.to_string())?;
        if let Err(error) = self.settings.save_amendments(amendments) {
            let old = self.settings.permits();
            let _ = self.forwarder.set_permits(&old, &self.nics);
            return Err(format!(
                "{error}; nothing is changed, since it would not last"
            ));
        }
        tracing::info!("usnetctl has {verb} {rule}");
        // This gives the shield the new rules, and keeps the kernel's connections on a revoked
        // port.
        let activated = self.nics.activate_all(&self.settings, &mut self.forwarder);
        Ok(Vec::from_iter(activated.err().map(|it| it.to_string())))
    }

    /// Starts a forwarder in place of the running one, if any. After an error none is running.
    /// NICs that are guarded stay so throughout.
    pub(super) fn replace_forwarder(&mut self, on_error: OnError) -> io::Result<()> {
        self.forwarder.stop();
        self.nics.make_current(self.settings.nic_names());
        self.start_forwarder(on_error)
            .inspect_err(|_| self.forwarder.stop())
    }

    fn start_forwarder(&mut self, on_error: OnError) -> io::Result<()> {
        let (settings, forwarder, nics) = (&self.settings, &mut self.forwarder, &mut self.nics);
        forwarder.start(settings, &self.sockets, self.poller, nics)?;
        let (workers, names) = (forwarder.workers(), settings.nic_names());
        for (command, fds) in firewall::start(workers, names, nics.foreign_ingress_hooks())? {
            forwarder.call(&command, fds, nics)?;
        }
        forwarder.reconfigure(settings, nics)?;
        forwarder.set_recorder(self.recorder.as_ref(), nics)?;
        forwarder.update_addresses()?;
        forwarder.adopt_kernel_connections()?;
        nics.open_all(settings, forwarder, on_error)?;
        forwarder.serve_clients()
    }

    /// Starts, replaces or stops the recorder to match the settings.
    fn update_recorder(&mut self) -> io::Result<()> {
        let wanted = self.settings.config().pcap.as_ref();
        let is_current = match &mut self.recorder {
            Some(recorder) => wanted.is_some_and(|pcap| recorder.is_recording(pcap)),
            None => wanted.is_none(),
        };
        if is_current {
            return Ok(());
        }
        // The old recorder can finish only after the forwarder has closed its socket to it.
        let new = wanted.map(Recorder::start).transpose()?;
        let _old = std::mem::replace(&mut self.recorder, new);
        if self.forwarder.is_running() {
            self.forwarder
                .set_recorder(self.recorder.as_ref(), &self.nics)?;
        }
        Ok(())
    }

    pub(super) fn shut_down(mut self, shutdown: Shutdown) {
        self.forwarder.leave_multicast_groups();
        self.nics.shut_down(shutdown, || self.forwarder.stop());
        if shutdown == Shutdown::Stop {
            self.settings.remove_state_file();
        }
    }
}
