//! Starting a forwarder and giving it the interfaces. Those that are shut stay so meanwhile.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::Arc;

use usnet_devices::backend::netmap::PortKind;
use usnet_packet::host::Addresses;
use usnet_sys::{Context, retry_while_busy};

use super::nic::Nic;
use super::relay::Relay;
use super::{Supervisor, firewall};
use crate::config::{ForwarderOptions, Workers};
use crate::host::child::Child;
use crate::ipc::{Command, ForwarderConfig, Start};
use crate::switch::MAX_WORKERS;
use crate::switch::Settings;

/// What an interface that cannot be had means for the others.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rigour {
    /// The settings are new, and whoever made them is to hear that they fail.
    AllOrNothing,
    /// They have worked before. It is logged, and tried again later.
    WhatCanBeHad,
}

/// A running forwarder, and what it has been given.
pub(super) struct Forwarder {
    pub(super) helper: Child,
    pub(super) layout: ForwarderOptions,
    pub(super) workers: usize,
    fixtures: BTreeSet<String>,
    _relay: Option<Relay>,
}

impl Supervisor {
    /// Replaces the forwarder, if there is one. After an error there is none.
    pub(super) fn launch(&mut self, rigour: Rigour) -> io::Result<()> {
        self.forwarder = None;
        self.spare.append(&mut self.nics);
        for name in &self.plan.config.forwarder.interfaces {
            let held = self.spare.extract_if(.., |nic| nic.name == *name).next();
            self.nics
                .push(held.map_or_else(|| Nic::absent(name), Nic::for_new_forwarder));
        }
        self.addresses = Addresses::default();
        self.set_forwarder_up(rigour)
            .inspect_err(|_| self.forwarder = None)
    }

    fn set_forwarder_up(&mut self, rigour: Rigour) -> io::Result<()> {
        let plan = Rc::clone(&self.plan);
        let layout = &plan.config.forwarder;
        let helper = Child::spawn("forwarder")?;
        self.poller.watch(helper.socket.as_fd(), 0)?;
        let old_socket = layout.prototype_socket.as_ref();
        let relay = old_socket.map(|path| Relay::start(self.doors.socket(path)?, plan.group));
        let (relay, relayed) = relay.transpose()?.unzip();
        let workers = match layout.workers {
            Workers::Count(count) => count,
            Workers::Auto => {
                let queues = self
                    .nics
                    .iter()
                    .filter_map(|nic| nic.takeover.as_ref()?.queues().ok());
                let processors = std::thread::available_parallelism().map_or(1, usize::from);
                (queues.max().unwrap_or(1) as usize)
                    .min(processors)
                    .min(MAX_WORKERS)
            }
        };
        self.forwarder = Some(Forwarder {
            workers,
            helper,
            layout: layout.clone(),
            fixtures: BTreeSet::new(),
            _relay: relay,
        });
        let policy = ForwarderConfig {
            settings: Settings {
                kernel: layout.kernel,
                workers,
                ..Settings::default()
            },
            pipe_users: plan.pipe_users.clone(),
            macs: layout.macs.clone(),
            allowed_addresses: plan.allowed_addresses.clone(),
            processors: layout.processors.clone(),
            busy_poll: layout.busy_poll,
            nics: layout.interfaces.clone(),
            crashes: self.crashes,
        };
        let account = plan.account;
        self.order(
            &Start {
                account,
                config: policy,
            },
            Vec::new(),
        )?;
        let hooks = Arc::clone(&self.other_hooks);
        for (order, sockets) in firewall::start(workers, &layout.interfaces, hooks)? {
            self.order(&order, sockets)?;
        }
        self.instruct()?;
        self.begin_recording()?;
        self.follow_addresses()?;
        self.take_census(true)?;

        let mut news = Vec::new();
        for (nic, name) in layout.interfaces.iter().enumerate() {
            let is_there = self.nics[nic].takeover.is_some();
            match is_there.then(|| self.open(nic).context(name)) {
                Some(Err(error)) if rigour == Rigour::WhatCanBeHad && self.forwarder.is_some() => {
                    tracing::error!("{error}");
                    self.close(nic)?;
                }
                outcome => news.extend(outcome.transpose()?.into_iter().flatten()),
            }
        }
        self.engage_all()?;
        news.iter().for_each(|line| tracing::info!("{line}"));
        let sockets = [self.doors.socket(&plan.config.control_socket)?].into_iter();
        let sockets = Vec::from_iter(sockets.chain(relayed));
        self.talk(|socket| socket.send_with_fds(&Command::Serve, &sockets))
    }

    /// Gives the forwarder the static endpoints of an open NIC. Returns lines for the log.
    pub(super) fn add_fixtures(&mut self, nic: usize) -> io::Result<Vec<String>> {
        let (plan, mut news) = (Rc::clone(&self.plan), Vec::new());
        for endpoint in plan.config.forwarder.static_endpoints() {
            let (name, pipe) = (endpoint.name.clone(), endpoint.pipe);
            let is_known = |forwarder: &Forwarder| forwarder.fixtures.contains(&name);
            if endpoint.interface != self.nics[nic].name || self.forwarder.iter().any(is_known) {
                continue;
            }
            let (pipe, descriptor) = match &endpoint.socket {
                Some(path) => (None, self.doors.socket(path)?),
                None => {
                    let takeover = self.takeover(nic)?;
                    let (registration, descriptor) =
                        retry_while_busy(|| takeover.open_pipe(PortKind::Slave(pipe), false))
                            .context(format_args!("static pipe {pipe}"))?;
                    news.push(format!("{}: static pipe {name}", endpoint.interface));
                    (Some(registration), descriptor)
                }
            };
            if let Some(forwarder) = &mut self.forwarder {
                forwarder.fixtures.insert(name.clone());
            }
            self.order(
                &Command::AddStaticEndpoint { nic, name, pipe },
                vec![descriptor],
            )?;
        }
        Ok(news)
    }
}
