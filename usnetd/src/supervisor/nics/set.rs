//! All NICs of the daemon: reserving, opening, activating and releasing them.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::net::if_::if_nametoindex;
use usnet_devices::backend::Backend;
use usnet_devices::takeover::{Takeover, guarded_interfaces};
use usnet_packet::host::Interface;
use usnet_sys::Context;

use super::backend;
use super::nic::{Nic, Shutdown, gone};
use crate::config::{BackendChoice, OnCrash};
use crate::ipc::{Command, MAX_VLANS};
use crate::supervisor::forwarder::Forwarder;
use crate::supervisor::privileged::HeldNics;
use crate::supervisor::settings::{OnError, Settings};

#[derive(Default)]
pub(crate) struct Nics {
    /// The forwarder's NICs. A `nic` argument, here and in a command, is an index into this list.
    current: Vec<Nic>,
    /// Reserved for settings that are not in force yet, or not any more.
    spare: Vec<Nic>,
    foreign_ingress_hooks: Arc<AtomicBool>,
}

impl HeldNics for Nics {
    fn switched_ifindexes(&self) -> Vec<u32> {
        self.current.iter().flat_map(Nic::ifindexes).collect()
    }

    fn takeover(&self, nic: usize) -> io::Result<&Takeover> {
        let takeover = self.current.get(nic).and_then(Nic::takeover);
        takeover.ok_or_else(gone)
    }

    fn max_queues(&self) -> usize {
        let queues = |nic: &Nic| nic.takeover()?.queues().ok();
        self.current.iter().filter_map(queues).max().unwrap_or(1) as usize
    }
}

impl Nics {
    pub(super) fn get(&mut self, nic: usize) -> &mut Nic {
        &mut self.current[nic]
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        self.current.iter().map(Nic::name)
    }

    /// The names of the NICs and of their VLANs.
    pub(crate) fn interface_names(&self) -> Vec<String> {
        let vlans = self
            .current
            .iter()
            .flat_map(Nic::vlans)
            .map(|it| &it.1.name);
        self.names().chain(vlans).cloned().collect()
    }

    /// One ifindex for each NIC that exists, whether or not it is held.
    pub(crate) fn nic_ifindexes(&self) -> Vec<u32> {
        let by_name = |nic: &Nic| if_nametoindex(nic.name().as_str()).ok();
        let ifindex = |nic: &Nic| nic.ifindexes().next().or_else(|| by_name(nic));
        self.current.iter().filter_map(ifindex).collect()
    }

    /// A flag that is set while another program has a tc ingress hook on one of the NICs.
    pub(crate) fn foreign_ingress_hooks(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.foreign_ingress_hooks)
    }

    pub(crate) fn warnings(&self, on_crash: OnCrash) -> impl Iterator<Item = String> {
        let nics = || self.current.iter();
        let on_crash = nics().filter_map(move |nic| nic.on_crash_warning(on_crash));
        on_crash.chain(nics().filter_map(Nic::firewall_warning))
    }

    /// Reserves the named NICs that are new. They are spare until [`Self::make_current`].
    pub(crate) fn reserve(&mut self, names: &[String], on_error: OnError) -> io::Result<()> {
        for name in names {
            if (self.current.iter().chain(&self.spare)).all(|nic| nic.name() != name) {
                match Nic::reserve(name).context(name) {
                    Err(error) if on_error == OnError::Continue => tracing::error!("{error}"),
                    nic => self.spare.push(nic?),
                }
            }
        }
        Ok(())
    }

    /// Makes the named NICs those of the next forwarder, in this order, and all others spare.
    pub(crate) fn make_current(&mut self, names: &[String]) {
        self.spare.append(&mut self.current);
        for name in names {
            let known = self.spare.extract_if(.., |nic| nic.name() == name).next();
            let mut nic = known.unwrap_or_else(|| Nic::absent(name));
            nic.clear_interfaces();
            self.current.push(nic);
        }
    }

    /// Releases the spare NICs, and any that the state file lists but the settings do not name.
    pub(crate) fn release_unused(&mut self, settings: &Settings) {
        let (names, saved) = (settings.nic_names(), settings.saved_ifindexes());
        let mut left = guarded_interfaces().unwrap_or_default();
        left.retain(|it| saved.contains(&it.index) && !names.contains(&it.name));
        for mut nic in (self.spare.drain(..)).chain(left.iter().map(|it| Nic::absent(&it.name))) {
            nic.release();
        }
    }

    /// Opens and activates all reserved NICs for a new forwarder.
    pub(crate) fn open_all(
        &mut self,
        settings: &Settings,
        forwarder: &mut Forwarder,
        on_error: OnError,
    ) -> io::Result<()> {
        let mut log = Vec::new();
        for (nic, name) in self.held() {
            match self.open(nic, settings, forwarder).context(name) {
                Err(error) if on_error == OnError::Continue && forwarder.is_running() => {
                    tracing::error!("{error}");
                    self.close(nic, forwarder)?;
                }
                lines => log.extend(lines?),
            }
        }
        self.activate_all(settings, forwarder)?;
        log.iter().for_each(|line| tracing::info!("{line}"));
        Ok(())
    }

    /// Opens a reserved NIC. Returns lines to be logged once it is active.
    pub(super) fn open(
        &mut self,
        nic: usize,
        settings: &Settings,
        forwarder: &mut Forwarder,
    ) -> io::Result<Vec<String>> {
        let options = &settings.config().forwarder;
        let name = self.current[nic].name().clone();
        self.current[nic].update_fallback(settings)?;
        let criteria = self.current[nic].backend_criteria(options)?;
        let choice = match options.has_pipes() {
            true => BackendChoice::Netmap,
            false => options.backend,
        };
        let set_up = |backend| self.open_backend(nic, backend, forwarder);
        let (backend, reason) = backend::choose(choice, &criteria, set_up)?;
        self.current[nic].set_backend(backend, &options.macs)?;
        self.update_interfaces(nic, settings, forwarder)?;
        let mut log = vec![format!("{name}: backend {backend}: {reason}")];
        log.extend(forwarder.add_static_endpoints(nic, &name, self)?);
        Ok(log)
    }

    /// After an error, another backend can be tried.
    fn open_backend(
        &mut self,
        nic: usize,
        backend: Backend,
        forwarder: &mut Forwarder,
    ) -> io::Result<()> {
        let takeover = self.current[nic].takeover_mut()?;
        takeover.set_workers(forwarder.workers() as u32);
        let (handover, fds) = takeover.prepare(backend)?;
        let command = Command::OpenNic {
            nic,
            handover,
            inherited: takeover.is_inherited(),
        };
        let opened = forwarder.call(&command, fds, self);
        if opened.is_err() {
            self.current[nic].takeover_mut()?.tear_down()?;
        }
        opened
    }

    /// Reads an open NIC's properties and VLANs, and tells the forwarder if they have changed.
    pub(super) fn update_interfaces(
        &mut self,
        nic: usize,
        settings: &Settings,
        forwarder: &mut Forwarder,
    ) -> io::Result<()> {
        let takeover = self.current[nic].takeover_mut()?;
        let interface = takeover.interface()?;
        // If the backend cannot carry VLANs, the NIC itself is still updated before that is
        // reported.
        let (mut vlans, vlan_support) = match takeover.vlans() {
            Err(error) if error.kind() == ErrorKind::Unsupported => (Vec::new(), Err(error)),
            vlans => (vlans?, Ok(())),
        };
        // VLAN id 0 is no VLAN: such a tag carries only a priority.
        vlans.retain(|(vlan, _)| vlan.id != 0);
        for (_, Interface { name, .. }) in &vlans {
            if settings.nic_names().contains(name) {
                let why = format!("its VLAN {name} is switched with it; name only one of the two");
                return Err(io::Error::other(why));
            }
        }
        let total = self.current.iter().flat_map(Nic::vlans).count();
        let on_other_nics = total - self.current[nic].vlans().len();
        if self.current[nic].set_interfaces(&interface, vlans, MAX_VLANS - on_other_nics) {
            let command = Command::UpdateInterfaces {
                nic,
                interface,
                vlans: self.current[nic].vlans().to_vec(),
            };
            forwarder.call(&command, Vec::new(), self)?;
        }
        vlan_support
    }

    /// Activates all open NICs, with the current permits in their shields. Then adopts the kernel's
    /// connections, which may have bypassed the switch or use a port that is no longer open.
    pub(crate) fn activate_all(
        &mut self,
        settings: &Settings,
        forwarder: &mut Forwarder,
    ) -> io::Result<()> {
        for (nic, name) in self.held() {
            self.current[nic]
                .activate(settings)
                .and_then(|()| self.check_hooks(nic, settings, forwarder))
                .context(format_args!("{name}: diverting its traffic"))?;
        }
        forwarder.adopt_kernel_connections()
    }

    /// Checks for other programs' hooks on a NIC, and keeps ours in front of them.
    pub(super) fn check_hooks(
        &mut self,
        nic: usize,
        settings: &Settings,
        forwarder: &mut Forwarder,
    ) -> io::Result<()> {
        let were_moved = self.current[nic].keep_hooks_first(settings);
        let on_any = self.current.iter().any(Nic::has_foreign_ingress_hook);
        self.foreign_ingress_hooks.store(on_any, Ordering::Relaxed);
        if were_moved? {
            // The kernel may have accepted connections while the switch was bypassed.
            forwarder.adopt_kernel_connections()?;
        }
        Ok(())
    }

    /// Closes a NIC's queues and drops its takeover, which leaves it as `--on-crash` says.
    pub(super) fn close(&mut self, nic: usize, forwarder: &mut Forwarder) -> io::Result<()> {
        forwarder.call(&Command::CloseNic { nic }, Vec::new(), self)?;
        self.current[nic] = Nic::absent(self.current[nic].name());
        Ok(())
    }

    /// Releases the NICs that `shutdown` asks for. To lose no traffic, that happens before
    /// `stop_forwarder`, except where the forwarder's queues must be closed first.
    pub(crate) fn shut_down(&mut self, shutdown: Shutdown, stop_forwarder: impl FnOnce()) {
        let (after, before): (Vec<_>, Vec<_>) = (self.current.iter_mut().chain(&mut self.spare))
            .filter(|nic| nic.is_released_at(shutdown))
            .partition(|nic| nic.takeover().is_some_and(Takeover::is_held_by_queues));
        before.into_iter().for_each(Nic::release);
        stop_forwarder();
        after.into_iter().for_each(Nic::release);
    }

    /// The index and name of each current NIC that has a takeover.
    fn held(&self) -> Vec<(usize, String)> {
        let held = (self.current.iter().enumerate()).filter(|(_, nic)| nic.takeover().is_some());
        held.map(|(index, nic)| (index, nic.name().clone()))
            .collect()
    }
}
