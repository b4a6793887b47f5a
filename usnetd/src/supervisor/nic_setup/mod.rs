//! Gives reserved NICs to the forwarder.
//!
//! *Opening* a NIC sets a backend up and gives the queues to the forwarder. *Activating* it
//! attaches the hooks that send its traffic to those queues.

mod backend;
pub(super) mod monitor;

use std::io::{self, ErrorKind};

use usnet_devices::backend::netmap;
use usnet_devices::direct::accept_mac;
use usnet_devices::takeover::Takeover;
use usnet_packet::host::Interface;
use usnet_sys::Context;

use super::forwarder::ForwarderHandle;
use super::nics::{ConfiguredNic, fallback};
use super::settings::{ActiveSettings, OnError};
use crate::ipc::{Command, MAX_STACKED, MAX_VLANS};

/// Opens and activates all reserved NICs for a new forwarder.
pub(super) fn open_all(
    forwarder: &mut ForwarderHandle,
    settings: &ActiveSettings,
    on_error: OnError,
) -> io::Result<()> {
    let mut log = Vec::new();
    for index in 0..forwarder.nics.current.len() {
        let mut setup = NicSetup::new(forwarder, settings, index);
        if setup.takeover().is_err() {
            continue;
        }
        match setup.open().context(&setup.name) {
            Err(error) if on_error == OnError::Continue && setup.forwarder.is_running() => {
                tracing::error!("{error}");
                setup.close()?;
            }
            lines => log.extend(lines?),
        }
    }
    activate_all(forwarder, settings)?;
    log.iter().for_each(|line| tracing::info!("{line}"));
    Ok(())
}

/// Activates all open NICs, with the current permits in their shields. Then adopts the kernel's
/// connections, which may have bypassed the switch or use a port that is no longer open.
pub(super) fn activate_all(
    forwarder: &mut ForwarderHandle,
    settings: &ActiveSettings,
) -> io::Result<()> {
    for index in 0..forwarder.nics.current.len() {
        let mut setup = NicSetup::new(forwarder, settings, index);
        if setup.takeover().is_ok() {
            let activated = setup.activate().and_then(|()| setup.keep_hooks_first());
            activated.context(format_args!("{}: diverting its traffic", setup.name))?;
        }
    }
    forwarder.adopt_kernel_connections()
}

/// The steps for one of the forwarder's NICs.
struct NicSetup<'a> {
    forwarder: &'a mut ForwarderHandle,
    settings: &'a ActiveSettings,
    index: usize,
    name: String,
}

impl<'a> NicSetup<'a> {
    fn new(forwarder: &'a mut ForwarderHandle, settings: &'a ActiveSettings, index: usize) -> Self {
        Self {
            name: forwarder.nics.current[index].name.clone(),
            forwarder,
            settings,
            index,
        }
    }

    fn nic(&mut self) -> &mut ConfiguredNic {
        &mut self.forwarder.nics.current[self.index]
    }

    fn takeover(&mut self) -> io::Result<&mut Takeover> {
        self.forwarder.nics.takeover(self.index)
    }

    /// Opens the NIC. Returns lines to log once the NIC is active.
    fn open(&mut self) -> io::Result<Vec<String>> {
        let options = &self.settings.config().forwarder;
        self.update_fallback()?;
        let (backend, reason) = backend::choose(options, netmap::check_available().is_ok());
        let workers = self.forwarder.process()?.workers;
        self.takeover()?.set_workers(workers as u32);
        let (handover, fds) = self.takeover()?.prepare(backend)?;
        let command = Command::OpenNic {
            nic: self.index,
            handover,
            inherited: self.takeover()?.is_inherited(),
        };
        let opened = self.forwarder.call(&command, fds);
        opened.or_else(|error| self.takeover()?.tear_down().and(Err(error)))?;
        let [ifindex, _] = self.takeover()?.indexes();
        let accepted = options.macs.iter().map(|&mac| accept_mac(ifindex, mac));
        self.nic().accepted_macs = accepted.collect::<Result<_, _>>()?;
        self.nic().backend = Some(backend);
        self.update_interfaces()?;
        let mut log = vec![format!("{}: backend {backend}: {reason}", self.name)];
        log.extend(self.forwarder.add_static_endpoints(self.index)?);
        Ok(log)
    }

    /// Reads an open NIC's properties and the devices on it, and tells the forwarder if they have changed.
    fn update_interfaces(&mut self) -> io::Result<()> {
        let interface = self.takeover()?.interface()?;
        // If the backend cannot carry VLANs, still update the NIC, and return that error last.
        let (mut vlans, vlan_support) = match self.takeover()?.vlans() {
            Err(error) if error.kind() == ErrorKind::Unsupported => (Vec::new(), Err(error)),
            vlans => (vlans?, Ok(())),
        };
        // VLAN id 0 is no VLAN: such a tag carries only a priority.
        vlans.retain(|(vlan, _)| vlan.id != 0);
        for (_, Interface { name, .. }) in &vlans {
            if self.settings.nic_names().contains(name) {
                let why = format!("its VLAN {name} is switched with it; name only one of the two");
                return Err(io::Error::other(why));
            }
        }
        let nics = &self.forwarder.nics.current;
        let total = nics.iter().flat_map(|nic| &nic.vlans).count();
        let stacked_total = nics.iter().flat_map(|nic| &nic.stacked).count();
        let nic = self.nic();
        let room = MAX_VLANS - (total - nic.vlans.len());
        // If there are too many, the VLANs that are switched already keep their places.
        vlans.sort_by_key(|&(vlan, _)| (nic.vlans.iter().all(|known| known.0 != vlan), vlan));
        if let Some((_, Interface { name, .. })) = vlans.get(room) {
            tracing::warn!("{name} is cut off: at most {MAX_VLANS} VLANs are switched");
        }
        vlans.truncate(room);
        vlans.sort_by_key(|&(vlan, _)| vlan);
        let room = MAX_STACKED - (stacked_total - nic.stacked.len());
        let parents = Vec::from_iter(vlans.iter().map(|it| it.1.index).chain([interface.index]));
        let mut stacked = self.takeover()?.stacked_devices(&parents)?;
        let left_out = stacked.split_off(room.min(stacked.len()));
        let nic = self.nic();
        if (nic.interface.as_ref(), &nic.vlans, &nic.stacked)
            != (Some(&interface), &vlans, &stacked)
        {
            if let Some(Interface { name, .. }) = left_out.first().map(|it| &it.interface) {
                tracing::warn!(
                    "services cannot use {name}: at most {MAX_STACKED} macvlans are followed"
                );
            }
            (nic.interface, nic.vlans) = (Some(interface.clone()), vlans.clone());
            nic.stacked.clone_from(&stacked);
            let command = Command::UpdateInterfaces {
                nic: self.index,
                interface,
                vlans,
                stacked,
            };
            self.forwarder.call(&command, Vec::new())?;
        }
        vlan_support
    }

    fn update_fallback(&mut self) -> io::Result<()> {
        let (config, permits) = (self.settings.config(), self.settings.permits());
        let (on_crash, rules) = (config.on_crash, (&permits[..], config.relay_outgoing));
        let nic = self.nic();
        let fallback = fallback(on_crash, rules, &nic.name, &nic.vlans);
        self.takeover()?.set_fallback(fallback)
    }

    /// Attaches or replaces the hooks, with the fallback that the settings ask for.
    fn activate(&mut self) -> io::Result<()> {
        self.update_fallback()?;
        self.takeover()?.activate()
    }

    /// Puts our hooks first again if needed: an earlier hook could pass frames to the kernel.
    fn keep_hooks_first(&mut self) -> io::Result<()> {
        let (now, name) = (self.takeover()?.hook_order()?, self.name.clone());
        let before = std::mem::replace(&mut self.nic().hooks, now);
        self.forwarder.nics.publish_filter_inputs();
        if !now.is_first {
            let risk = "our hook does not run first, so the kernel may be exposed";
            self.activate().context(risk)?;
            let cause = "another program had put a hook before ours, or removed ours";
            tracing::warn!("{name}: {cause}; ours runs first again");
            // The kernel may have accepted connections while the switch was bypassed.
            self.forwarder.adopt_kernel_connections()?;
        } else if now.others_on_ingress && !before.others_on_ingress {
            tracing::info!("{name}: another program has a hook there; ours runs first");
        }
        Ok(())
    }

    fn close_queues(&mut self) -> io::Result<()> {
        let nic = self.index;
        self.forwarder.call(&Command::CloseNic { nic }, Vec::new())
    }

    /// Closes the queues and drops the takeover, which leaves the NIC as `--on-crash` says.
    fn close(&mut self) -> io::Result<()> {
        self.close_queues()?;
        let mut absent = ConfiguredNic::absent(&self.name);
        absent.error = self.nic().error.take();
        *self.nic() = absent;
        Ok(())
    }
}
