//! The NICs that the daemon holds: reserving and releasing them.
//!
//! A NIC is *guarded* if its hooks keep the wire from the kernel while no switch runs. It is then
//! either shut (`--on-crash closed`) or shielded.

mod fallback;
mod nic;

use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex, PoisonError};

use nix::net::if_::if_indextoname;
use usnet_devices::takeover::{Takeover, guarded_interfaces};
use usnet_sys::Context;

use super::firewall::FilterInputs;
use super::settings::{ActiveSettings, OnError};
use crate::config::WorkerCount;
use crate::switch::MAX_WORKERS;
pub(super) use fallback::fallback;
pub(super) use nic::ConfiguredNic;

/// Why the daemon ends, which decides what becomes of its NICs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shutdown {
    /// The host is restored as if the daemon had never run.
    Stop,
    /// Another daemon will take over. The NICs are left as `--on-crash` says.
    Restart,
    /// The NICs are left as they were found.
    FailedStart,
}

#[derive(Default)]
pub(super) struct Nics {
    /// The forwarder's NICs. A command's `nic` is an index into this list.
    pub(super) current: Vec<ConfiguredNic>,
    /// Reserved for settings that are not in force yet, or not any more.
    spare: Vec<ConfiguredNic>,
    /// Shared with the firewall thread.
    pub(super) filter_inputs: Arc<Mutex<FilterInputs>>,
}

impl Nics {
    /// The takeover of the NIC with this index. Fails if that NIC is not held at present.
    pub(super) fn takeover(&mut self, nic: usize) -> io::Result<&mut Takeover> {
        let held = self
            .current
            .get_mut(nic)
            .and_then(|it| it.takeover.as_mut());
        held.ok_or_else(|| io::Error::new(ErrorKind::NotFound, "the interface is gone"))
    }

    /// Every interface on which the kernel may see frames from the switch: NICs, TAPs, VLANs
    /// and macvlans.
    pub(super) fn switched_ifindexes(&self) -> Vec<u32> {
        self.current
            .iter()
            .flat_map(ConfiguredNic::ifindexes)
            .collect()
    }

    /// The names of the NICs and of their VLANs.
    pub(super) fn interface_names(&self) -> Vec<String> {
        let vlans = self.current.iter().flat_map(|nic| &nic.vlans);
        let nics = self.current.iter().map(|nic| &nic.name);
        nics.chain(vlans.map(|it| &it.1.name)).cloned().collect()
    }

    /// Tells the firewall thread of the NICs' hooks, and of the devices on them.
    pub(super) fn publish_filter_inputs(&self) {
        let mut devices = self.interface_names();
        for nic in &self.current {
            let stacked = nic.stacked.iter().map(|it| &it.interface);
            // On macvtap, the first is the TAP.
            let indexes = nic.interface.iter().chain(stacked).map(|it| it.index);
            let names = indexes.flat_map(if_indextoname);
            devices.extend(names.map(|it| it.to_string_lossy().into_owned()));
        }
        devices.sort();
        devices.dedup();
        let mut inputs = self
            .filter_inputs
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        *inputs = FilterInputs {
            has_foreign_hooks: self.current.iter().any(|nic| nic.hooks.others_on_ingress),
            devices,
        };
    }

    /// For `auto`, one worker for each receive queue of the NIC that has the most.
    pub(super) fn worker_count(&self, workers: WorkerCount) -> usize {
        if let WorkerCount::Count(count) = workers {
            return count;
        }
        let queues = |nic: &ConfiguredNic| nic.takeover.as_ref()?.queues().ok();
        let most = self.current.iter().filter_map(queues).max().unwrap_or(1);
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        cpus.min(most as usize).min(MAX_WORKERS)
    }

    /// Reserves the named NICs that are new, which locks other daemons out and changes nothing
    /// else. They are spare until [`Self::make_current`].
    pub(super) fn reserve(&mut self, names: &[String], on_error: OnError) -> io::Result<()> {
        for name in names {
            if (self.current.iter().chain(&self.spare)).all(|nic| nic.name != *name) {
                match ConfiguredNic::reserve(name).context(name) {
                    Err(error) if on_error == OnError::Continue => tracing::error!("{error}"),
                    nic => self.spare.push(nic?),
                }
            }
        }
        Ok(())
    }

    /// Makes the named NICs those of the next forwarder, in this order, and all others spare.
    pub(super) fn make_current(&mut self, names: &[String]) {
        self.spare.append(&mut self.current);
        for name in names {
            let known = self.spare.extract_if(.., |nic| nic.name == *name).next();
            let mut nic = known.unwrap_or_else(|| ConfiguredNic::absent(name));
            nic.clear_interfaces();
            self.current.push(nic);
        }
    }

    /// Releases the spare NICs, and any that the state file lists but the settings do not name.
    pub(super) fn release_unused(&mut self, settings: &ActiveSettings) {
        let (names, saved) = (settings.nic_names(), &settings.state.interfaces);
        let mut left = guarded_interfaces().unwrap_or_default();
        left.retain(|it| saved.contains(&it.index) && !names.contains(&it.name));
        for mut nic in
            (self.spare.drain(..)).chain(left.iter().map(|it| ConfiguredNic::absent(&it.name)))
        {
            nic.release();
        }
    }

    /// Releases NICs as `shutdown` says. To lose no traffic, each is released before
    /// `stop_forwarder`, except where the forwarder's queues must be closed first.
    pub(super) fn shut_down(&mut self, shutdown: Shutdown, stop_forwarder: impl FnOnce()) {
        let (after, before): (Vec<_>, Vec<_>) = (self.current.iter_mut().chain(&mut self.spare))
            .filter(|nic| match shutdown {
                Shutdown::Stop => true,
                Shutdown::Restart => nic.takeover.as_ref().is_some_and(|it| !it.stays_guarded()),
                Shutdown::FailedStart => nic.takeover.is_some() && !nic.was_guarded,
            })
            .partition(|nic| (nic.takeover.as_ref()).is_some_and(Takeover::is_held_by_queues));
        before.into_iter().for_each(ConfiguredNic::release);
        stop_forwarder();
        after.into_iter().for_each(ConfiguredNic::release);
    }
}
