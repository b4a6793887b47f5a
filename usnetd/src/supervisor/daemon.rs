//! The running daemon: the operations that involve several of its parts, such as a reload.

use std::io;
use std::mem::replace;

use sd_notify::NotifyState;
use usnet_sys::Poller;

use super::forwarder::ForwarderHandle;
use super::listener_warnings::log_in_background;
use super::nics::{ConfiguredNic, Shutdown};
use super::recorder::Recorder;
use super::relays::Relays;
use super::settings::{ActiveSettings, OnError};
use super::sockets::ListeningSockets;
use super::{firewall, nic_setup};
use crate::admin::AdminReply;
use crate::host::owner_file::OwnerFile;
use crate::ipc::Command;
use crate::log;
use crate::permits::Permit;

/// A start and a reload take the same two steps. [`Self::apply_settings`] sets up what the settings
/// need, and only then does [`Self::commit_settings`] release what they do not need.
pub(super) struct Daemon {
    pub(super) settings: ActiveSettings,
    // Dropped in this order: the sockets must stay until the forwarder's NICs are released.
    pub(super) forwarder: ForwarderHandle,
    pub(super) relays: Relays,
    pub(super) recorder: Option<Recorder>,
    pub(super) sockets: ListeningSockets,
    /// Only wakes the event loop. Each iteration looks at every source, so all have the token 0.
    pub(super) poller: Poller,
}

impl Daemon {
    /// Sets up what the settings need, and keeps the NICs and sockets of earlier settings. After an
    /// error, applying the earlier settings again therefore restores them.
    pub(super) fn apply_settings(&mut self, on_error: OnError) -> io::Result<()> {
        log::set_filter(&self.settings.config().log);
        (self.forwarder.nics).reserve(self.settings.nic_names(), on_error)?;
        self.sockets.open(&self.settings.resolved, &self.poller)?;
        match self.update_recorder() {
            Err(error) if on_error == OnError::Continue => {
                tracing::error!("{error}; going on without that capture");
            }
            result => result?,
        }
        self.start_relay()?;
        match &self.forwarder.process {
            Some(process) if process.options == self.settings.config().forwarder => {
                self.forwarder.reconfigure(&self.settings)?;
                return nic_setup::activate_all(&mut self.forwarder, &self.settings);
            }
            // Only the old forwarder can tell whether a new rule takes a port from a service.
            Some(_) if on_error == OnError::Abort => self.forwarder.reconfigure(&self.settings)?,
            _ => {}
        }
        self.replace_forwarder(on_error)
    }

    /// Starts a relay if the settings need one. It is there before the first rule that leads to it.
    fn start_relay(&mut self) -> io::Result<()> {
        self.relays.start_if_needed(&self.settings, &self.poller)?;
        match self.forwarder.is_running() {
            true => self.relays.announce(&mut self.forwarder),
            false => Ok(()),
        }
    }

    /// Releases the NICs and sockets that the settings do not need, and writes the state file.
    /// Logs and returns warnings about the settings.
    pub(super) fn commit_settings(&mut self) -> Vec<String> {
        let (settings, nics) = (&mut self.settings, &mut self.forwarder.nics);
        nics.release_unused(settings);
        self.relays.retire_unless_needed(settings);
        self.sockets.close_unused(settings.config());
        let saved = settings.save(
            nics.current
                .iter()
                .filter_map(ConfiguredNic::ifindex)
                .collect(),
        );

        let (config, mut warnings) = (settings.config(), settings.warnings());
        for nic in &nics.current {
            nic.warn(config.on_crash, &mut warnings);
        }
        warnings.extend(config.capture_warning(&nics.interface_names()));
        warnings.extend(saved.err().map(|error| error.to_string()));
        warnings.iter().for_each(|it| tracing::warn!("{it}"));
        let status = format!("switching {}", settings.nic_names().join(", "));
        notify_systemd(NotifyState::Status(&status));
        log_in_background(settings, self.forwarder.privileged.shadow_ports.clone());
        warnings
    }

    /// Reads the configuration file again. After an error, the old settings are in force.
    pub(super) fn reload(&mut self) -> AdminReply {
        self.try_reload()
            .map_err(|error| format!("{error}; the old settings stay in force"))
            .inspect(|_| tracing::info!("the settings are reloaded"))
            .inspect_err(|error| tracing::error!("{error}"))
    }

    fn try_reload(&mut self) -> io::Result<Vec<String>> {
        let new = self.settings.read_again()?;
        let old = replace(&mut self.settings.resolved, new);
        let applied = self.apply_settings(OnError::Abort);
        if applied.is_err() {
            self.settings.resolved = old;
            if let Err(error) = self.apply_settings(OnError::Continue) {
                tracing::error!("going back to the old settings: {error}");
            }
        }
        let warnings = self.commit_settings();
        applied.map(|()| warnings)
    }

    /// Carries out `usnetctl allow` or `usnetctl revoke`.
    pub(super) fn amend(&mut self, permits: Vec<Permit>) -> AdminReply {
        let (settings, forwarder) = (&mut self.settings, &mut self.forwarder);
        let mut names = permits.iter().filter_map(|it| it.interface.as_ref());
        if let Some(name) = names.find(|name| !forwarder.nics.interface_names().contains(name)) {
            return Err(format!("the switch holds no interface {name:?}"));
        }
        let amendments = settings.amendments_with(&permits)?;
        let old = replace(&mut settings.state.amendments, amendments);
        let started = self.start_relay();
        let (settings, forwarder) = (&mut self.settings, &mut self.forwarder);
        if let Err(error) = started.and_then(|()| forwarder.set_permits(&settings.permits())) {
            settings.state.amendments = old;
            return Err(error.to_string());
        }
        if let Err(error) = settings.state_file.write(&settings.state) {
            settings.state.amendments = old;
            let _ = forwarder.set_permits(&settings.permits());
            let outcome = "the rule cannot be saved, so nothing is changed";
            return Err(format!("{error}; {outcome}"));
        }
        for Permit { rule, to, .. } in permits {
            let verb = to.map_or("revoked", |_| "allowed");
            tracing::info!("usnetctl has {verb} {rule}");
        }
        self.relays.retire_unless_needed(settings);
        // This updates the shield, and keeps the kernel's connections on a revoked port.
        let activated = nic_setup::activate_all(forwarder, settings);
        Ok(Vec::from_iter(activated.err().map(|it| it.to_string())))
    }

    /// Starts a forwarder in place of the running one, if any. After an error none is running.
    /// NICs that are guarded stay so throughout.
    pub(super) fn replace_forwarder(&mut self, on_error: OnError) -> io::Result<()> {
        self.forwarder.process = None;
        self.forwarder.nics.make_current(self.settings.nic_names());
        let started = self.start_forwarder(on_error);
        started.inspect_err(|_| self.forwarder.process = None)
    }

    fn start_forwarder(&mut self, on_error: OnError) -> io::Result<()> {
        let (settings, forwarder) = (&self.settings, &mut self.forwarder);
        let client_sockets = forwarder.start(&settings.resolved, &self.sockets, &self.poller)?;
        let workers = forwarder.process()?.workers;
        forwarder.nics.publish_filter_inputs();
        for (command, fds) in firewall::start(workers, forwarder.nics.filter_inputs.clone())? {
            forwarder.call(&command, fds)?;
        }
        forwarder.reconfigure(settings)?;
        connect_recorder(forwarder, self.recorder.as_ref())?;
        forwarder.adopt_kernel_connections()?;
        self.relays.forget_forwarder();
        self.relays.announce(forwarder)?;
        nic_setup::open_all(forwarder, settings, on_error)?;
        // Until now, clients have waited in the control socket's backlog.
        forwarder.send(&Command::Serve, &client_sockets)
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
        let _old = replace(&mut self.recorder, wanted.map(Recorder::start).transpose()?);
        if self.forwarder.is_running() {
            connect_recorder(&mut self.forwarder, self.recorder.as_ref())?;
        }
        Ok(())
    }

    pub(super) fn shut_down(mut self, shutdown: Shutdown) {
        let forwarder = &mut self.forwarder;
        if shutdown == Shutdown::Stop {
            self.relays.stop();
            // The workers forward the last RSTs before they answer.
            let _ = forwarder.call(&Command::Ping, Vec::new());
        }
        // First, so that the kernel's IGMP and MLD reports still reach the wire.
        forwarder.privileged.memberships.clear();
        (forwarder.nics).shut_down(shutdown, || forwarder.process = None);
        forwarder.owners.iter().for_each(OwnerFile::remove_if_empty);
        if shutdown == Shutdown::Stop {
            self.settings.state_file.remove();
        }
    }
}

fn connect_recorder(
    forwarder: &mut ForwarderHandle,
    recorder: Option<&Recorder>,
) -> io::Result<()> {
    let (filter, sink) = recorder.map(Recorder::input).transpose()?.unzip();
    forwarder.call(&Command::Capture(filter), Vec::from_iter(sink))
}

/// Calls `sd_notify`, which does nothing unless systemd has started us.
pub(super) fn notify_systemd(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::debug!("notifying systemd: {error}");
    }
}
