//! Keeps one endpoint on each of usnetd's interfaces that the configuration asks for, and attaches
//! again after usnetd has restarted. No step waits for usnetd.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use usnet_control::{Pipeline, Reply, Request};
use usnet_devices::host::Tables;
use usnet_packet::host::Interface;
use usnet_sys::{Context, Poller};

use super::endpoint::{Endpoint, WantedInterface};
use super::leases::{Leases, Purpose};
use crate::config::{Config, DeviceKind, InterfaceName};
use crate::runtime::interfaces::InterfaceChange;
use crate::runtime::loop_handle::token;

/// How soon we ask again for an endpoint or a port that we did not get.
const RETRY: Duration = Duration::from_secs(1);

pub(super) struct Attachment {
    config: Config,
    /// The number by which every daemon knows this stack.
    stack: u64,
    /// Until the first attachment is complete, any missing endpoint is an error.
    is_first: bool,
    /// The connection on which the daemon announces its interfaces.
    watcher: Option<Pipeline>,
    /// `None` until it has done so.
    interfaces: Option<Vec<Interface>>,
    /// The stack's index for each wanted interface, attached or not.
    ifaces: Vec<u32>,
    /// Every lease is claimed on each endpoint. Empty while there is no daemon.
    pub(super) endpoints: Vec<Endpoint>,
    pub(super) leases: Leases,
    /// When to ask again for missing endpoints and refused claims.
    retry_at: Option<Instant>,
    /// The interfaces whose failure to attach has been logged.
    failing: Vec<String>,
    /// What [`Self::advance`] has changed, for the caller to apply to the stack.
    pub(super) changes: Vec<InterfaceChange>,
}

impl Attachment {
    pub(super) fn new(config: Config) -> Self {
        Self {
            interfaces: (!config.uses_daemon()).then(Vec::new),
            config,
            stack: RandomState::new().hash_one(0),
            is_first: true,
            watcher: None,
            ifaces: Vec::new(),
            endpoints: Vec::new(),
            leases: Leases::default(),
            retry_at: None,
            failing: Vec::new(),
            changes: Vec::new(),
        }
    }

    /// Whether the daemon has told us its interfaces, and no endpoint is still attaching.
    pub(super) fn is_complete(&self) -> bool {
        self.interfaces.is_some() && self.endpoints.iter().all(Endpoint::is_serving)
    }

    /// Whether we have a connection to a daemon, which may not have answered yet.
    pub(super) fn is_connected(&self) -> bool {
        self.watcher.is_some()
    }

    /// When [`Self::advance`] has work even if no reply comes.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let sends = self.endpoints.iter().filter_map(|it| it.updates.deadline());
        sends.chain(self.retry_at).min()
    }

    /// Handles the daemon's replies, and takes the next steps. After an error, call [`Self::disconnect`].
    pub(super) fn advance(&mut self, poller: &Poller) -> io::Result<()> {
        if !self.config.uses_daemon() {
            return Ok(());
        }
        let is_new_daemon = self.interfaces.is_none();
        let is_retry = self
            .retry_at
            .take_if(|due| *due <= Instant::now())
            .is_some();
        let mut is_stale = self.watch(poller)? || is_retry;

        let mut failures = Vec::new();
        self.endpoints.retain_mut(|endpoint| {
            let outcome = endpoint.advance(&self.config, &mut self.leases);
            let is_alive = outcome.is_ok();
            match outcome {
                Ok(iface) => self.changes.extend(iface.map(InterfaceChange::Attached)),
                Err(_) if endpoint.is_serving() => {
                    self.changes.push(InterfaceChange::Detached(endpoint.iface));
                    is_stale = true;
                }
                Err(error) => failures.push((endpoint.target.interface.name.clone(), error)),
            }
            is_alive
        });
        if is_stale && let Some(interfaces) = self.interfaces.clone() {
            self.reconcile(&interfaces, is_new_daemon, poller, &mut failures)?;
        }
        if is_retry {
            self.retry_refused();
        }
        if !failures.is_empty()
            || self
                .endpoints
                .iter()
                .any(|it| it.updates.refused().next().is_some())
        {
            self.retry_at.get_or_insert(Instant::now() + RETRY);
        }
        if !failures.is_empty() || !self.changes.is_empty() {
            self.leases.mark_all_changed();
        }
        self.report(failures)?;
        self.is_first &= !self.is_complete();
        Ok(())
    }

    /// Fails if the stack cannot do without the interfaces that have failed. Otherwise logs each once.
    fn report(&mut self, failures: Vec<(String, io::Error)>) -> io::Result<()> {
        let serving = || self.endpoints.iter().filter(|it| it.is_serving());
        self.failing
            .retain(|name| serving().all(|it| it.target.interface.name != *name));
        for (name, error) in failures {
            if self.is_first || self.endpoints.is_empty() {
                return Err(error);
            } else if !self.failing.contains(&name) {
                tracing::error!("nothing is served on {name} for now: {error}");
                self.failing.push(name);
            }
        }
        Ok(())
    }

    /// Drops the connection to the daemon, and all endpoints.
    pub(super) fn disconnect(&mut self) {
        (self.watcher, self.interfaces, self.retry_at) = (None, None, None);
        let ended = self.endpoints.drain(..).filter(Endpoint::is_serving);
        (self.changes).extend(ended.map(|endpoint| InterfaceChange::Detached(endpoint.iface)));
        self.leases.suspend_unfiltered();
    }

    /// Reads the daemon's announcements, or connects to a new daemon. Returns whether there were any.
    fn watch(&mut self, poller: &Poller) -> io::Result<bool> {
        let mut has_changed = false;
        while let Some(watcher) = &self.watcher {
            match watcher.receive() {
                Ok(None) => return Ok(has_changed),
                Ok(Some((Reply::Interfaces { interfaces }, _))) => {
                    (self.interfaces, has_changed) = (Some(interfaces), true)
                }
                Ok(Some((Reply::Refused(refusal), _))) => return Err(refusal.into()),
                Ok(Some((reply, _))) => {
                    return Err(watcher.disconnect(format_args!("unexpected reply {reply:?}")));
                }
                Err(error) if self.interfaces.is_none() => return Err(error),
                // Keep the endpoints. A dying daemon's control connections close one by one, so we
                // may have attached an endpoint to the next daemon already. If we closed it, that
                // daemon would take us for dead, and reset our TCP connections.
                Err(_) => (self.watcher, self.interfaces) = (None, None),
            }
        }
        match Pipeline::connect(&self.config.control_socket) {
            // The backlog is full.
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            watcher => {
                let watcher = self.watcher.insert(watcher?);
                watcher.send(Request::Watch, &[] as &[OwnedFd])?;
                poller.watch(watcher.as_fd(), token::DAEMON)?;
            }
        }
        Ok(false)
    }

    /// Removes, updates and adds endpoints until they match the daemon's `interfaces`.
    fn reconcile(
        &mut self,
        interfaces: &[Interface],
        is_new_daemon: bool,
        poller: &Poller,
        failures: &mut Vec<(String, io::Error)>,
    ) -> io::Result<()> {
        let targets = self.targets(interfaces, is_new_daemon)?;
        let is_unwanted =
            |endpoint: &mut Endpoint| !targets.iter().any(|it| it.is_same(&endpoint.target));
        let ended = self.endpoints.extract_if(.., is_unwanted);
        (self.changes).extend(ended.map(|endpoint| InterfaceChange::Detached(endpoint.iface)));
        let ifaces = Vec::from_iter(targets.iter().map(|it| it.iface(&self.config).index));
        let removed = self.ifaces.iter().filter(|old| !ifaces.contains(old));
        (self.changes).extend(removed.map(|&old| InterfaceChange::Removed(old)));
        self.ifaces = ifaces;

        for target in targets {
            let iface = target.iface(&self.config);
            match self
                .endpoints
                .iter_mut()
                .find(|it| it.target.is_same(&target))
            {
                Some(endpoint) if endpoint.target == target => {}
                Some(endpoint) => {
                    endpoint.target = target;
                    self.changes.push(InterfaceChange::Updated(iface));
                }
                None => failures.extend(
                    self.add_endpoint(target, poller)
                        .err()
                        .map(|it| (iface.name, it)),
                ),
            }
        }
        Ok(())
    }

    /// Those of the daemon's interfaces that the configuration asks for.
    fn targets(
        &mut self,
        interfaces: &[Interface],
        is_new_daemon: bool,
    ) -> io::Result<Vec<WantedInterface>> {
        let (mut targets, mut missing) = (Vec::new(), None);
        for (position, device) in self.config.devices.iter_mut().enumerate() {
            let DeviceKind::Usnetd { interface, .. } = &mut device.kind else {
                continue;
            };
            let mut current = self.endpoints.iter().map(|it| &it.target);
            let current = current.find(|target| target.position == position);
            match select(interfaces, interface, current).context(self.config.origin) {
                Ok(found) => targets.extend(found.into_iter().map(|interface| WantedInterface {
                    position,
                    interface,
                })),
                Err(error) => missing = Some(error),
            }
        }
        match missing {
            Some(error) if self.is_first || (is_new_daemon && targets.is_empty()) => {
                return Err(error);
            }
            Some(error) if targets.len() < self.ifaces.len() => {
                tracing::error!("{error}; its peers are left to the kernel")
            }
            _ => {}
        }
        Ok(targets)
    }

    /// Starts to attach an endpoint, and to make all claims on it.
    fn add_endpoint(&mut self, target: WantedInterface, poller: &Poller) -> io::Result<()> {
        let iface = target.iface(&self.config);
        if self.endpoints.iter().any(|it| it.iface == iface.index) {
            let message = format!("{}: {} is named twice", self.config.origin, iface.name);
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        let mut endpoint = Endpoint::start(&self.config, self.stack, target)?;
        poller.watch(endpoint.pipeline.as_fd(), token::DAEMON)?;
        for (&key, lease) in &self.leases.by_key {
            // An open connection needs its claim no longer.
            if !(lease.was_granted && matches!(lease.purpose, Purpose::Connection(..))) {
                endpoint.claim(key, lease);
            }
        }
        endpoint.updates.send_by(Instant::now());
        self.endpoints.push(endpoint);
        Ok(())
    }

    fn retry_refused(&mut self) {
        for endpoint in &mut self.endpoints {
            for key in Vec::from_iter(endpoint.updates.refused()) {
                self.leases
                    .by_key
                    .get(&key)
                    .inspect(|lease| endpoint.claim(key, lease));
            }
            endpoint.updates.send_by(Instant::now());
        }
    }

    /// Sends what is queued on all endpoints: now, or with the next request but within `delay`.
    pub(super) fn send_within(&mut self, delay: Duration) {
        let now = Instant::now();
        for endpoint in &mut self.endpoints {
            endpoint.updates.send_by(now + delay);
            endpoint
                .updates
                .send(&endpoint.pipeline, &mut self.leases, now);
        }
    }
}

/// The interfaces that one device asks for: all, unless it names one. The `current` one is kept
/// even if it has been renamed. The default route's is looked up once, and asked for by name from
/// then on.
fn select(
    interfaces: &[Interface],
    wanted: &mut Option<InterfaceName>,
    current: Option<&WantedInterface>,
) -> io::Result<Vec<Interface>> {
    let by_index = |index| interfaces.iter().find(|it| it.index == index);
    let current = current.and_then(|it| by_index(it.interface.index));
    let (found, name) = match (&*wanted, current) {
        (None, _) => return Ok(interfaces.into()),
        (_, Some(current)) => return Ok(vec![current.clone()]),
        (Some(InterfaceName::Named(name)), _) => {
            (interfaces.iter().find(|it| it.name == *name), &name[..])
        }
        (Some(InterfaceName::Default), _) => {
            let index = Tables::open()?.default_interface()?;
            (by_index(index), "the interface of the default route")
        }
    };
    let not_held = || io::Error::new(ErrorKind::NotFound, format!("usnetd does not hold {name}"));
    let found = found.ok_or_else(not_held)?;
    *wanted = Some(InterfaceName::Named(found.name.clone()));
    Ok(vec![found.clone()])
}
