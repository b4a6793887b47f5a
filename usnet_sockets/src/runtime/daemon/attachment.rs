//! Keeps one endpoint on each of usnetd's interfaces that the configuration asks for, and attaches
//! again after usnetd has restarted.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use usnet_control::Client;
use usnet_devices::host::Tables;
use usnet_packet::host::Interface;
use usnet_sys::{Context, Poller};

use super::claims::Claims;
use super::endpoint::{Endpoint, WantedInterface};
use crate::config::{Config, Device, DeviceKind, InterfaceName};
use crate::runtime::devices::OpenInterface;
use crate::runtime::interfaces::InterfaceChange;
use crate::runtime::loop_handle::token;

/// How soon we ask again for an endpoint or a port that we did not get.
const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AttachState {
    /// Calls fail at once if there is no daemon, or if any endpoint is missing.
    NeverAttached,
    /// There is a daemon and at least one endpoint, or the devices need none.
    Attached,
    /// The daemon was lost at this time, and the sockets wait for it.
    Reconnecting(Instant),
    /// The wait has timed out, and the sockets fail until the daemon is back.
    TimedOut,
}

pub(super) struct Attachment {
    config: Config,
    pub(super) status: AttachState,
    /// The connection on which the daemon announces its interfaces.
    watcher: Option<Client>,
    interfaces: Vec<Interface>,
    /// The stack's index for each wanted interface, attached or not.
    ifaces: Vec<u32>,
    pub(super) claims: Claims,
    /// When to ask again for missing endpoints and refused claims.
    pub(super) retry_at: Option<Instant>,
    /// What [`Self::refresh`] has changed, for the caller to apply to the stack.
    pub(super) changes: Vec<InterfaceChange>,
    /// Whether the endpoints or their refusals may have changed since the sockets were last told.
    pub(super) has_changed: bool,
}

impl Attachment {
    pub(super) fn new(config: Config) -> Self {
        Self {
            config,
            status: AttachState::NeverAttached,
            watcher: None,
            interfaces: Vec::new(),
            ifaces: Vec::new(),
            claims: Claims::default(),
            retry_at: None,
            changes: Vec::new(),
            has_changed: false,
        }
    }

    /// Applies changes to the daemon's interfaces, or connects to a new daemon. An error drops the
    /// connection to the daemon and all endpoints.
    pub(super) fn refresh(&mut self, poller: &Poller) -> io::Result<()> {
        let uses_daemon = |device: &Device| matches!(device.kind, DeviceKind::Usnetd { .. });
        if !self.config.devices.iter().any(uses_daemon) {
            return Ok(());
        }
        let is_due = self.retry_at.is_some_and(|due| due <= Instant::now());
        let has_lost_one = || self.claims.endpoints.iter().any(|it| it.client.is_lost());
        let outcome = match self.watcher.as_mut().map(Client::changed_interfaces) {
            Some(Ok(None)) if !is_due && !has_lost_one() => Ok(()),
            Some(Ok(changed)) => {
                changed.into_iter().for_each(|it| self.interfaces = it);
                self.reconcile(poller)
            }
            // Keep the endpoints. A dying daemon's control connections close one by one, so we may
            // have attached an endpoint to the next daemon already. If we closed it, that daemon
            // would take us for dead, and reset our TCP connections.
            Some(Err(_)) | None => self.connect(poller),
        };
        if outcome.is_err() {
            (self.watcher, self.retry_at) = (None, None);
            let ended = self.claims.endpoints.drain(..);
            (self.changes).extend(ended.map(|endpoint| InterfaceChange::Detached(endpoint.iface)));
        }
        outcome
    }

    fn connect(&mut self, poller: &Poller) -> io::Result<()> {
        self.watcher = None;
        let mut watcher = Client::connect(&self.config.control_socket)?;
        self.interfaces = watcher.watch()?;
        poller.watch(watcher.as_fd(), token::DAEMON)?;
        self.reconcile(poller)?;
        self.watcher = Some(watcher);
        Ok(())
    }

    /// Removes, updates and adds endpoints until they match the daemon's interfaces.
    fn reconcile(&mut self, poller: &Poller) -> io::Result<()> {
        let is_first = self.status == AttachState::NeverAttached;
        let is_retry = self.retry_at.take().is_some();
        let targets = self.targets(is_first)?;
        let ended = self.claims.endpoints.extract_if(.., |endpoint| {
            endpoint.client.is_lost() || !targets.iter().any(|it| it.is_same(&endpoint.target))
        });
        (self.changes).extend(ended.map(|endpoint| InterfaceChange::Detached(endpoint.iface)));
        let ifaces = Vec::from_iter(targets.iter().map(|it| it.iface(&self.config).index));
        let removed = self.ifaces.iter().filter(|old| !ifaces.contains(old));
        (self.changes).extend(removed.map(|&old| InterfaceChange::Removed(old)));
        self.ifaces = ifaces;

        let mut failures = Vec::new();
        for target in targets {
            let iface = target.iface(&self.config);
            let endpoints = &mut self.claims.endpoints;
            match endpoints.iter_mut().find(|it| it.target.is_same(&target)) {
                Some(endpoint) if endpoint.target == target => {}
                Some(endpoint) => {
                    endpoint.target = target;
                    self.changes.push(InterfaceChange::Updated(iface));
                }
                None => match self.add_endpoint(target, poller) {
                    Ok(iface) => self.changes.push(InterfaceChange::Attached(iface)),
                    Err(error) => failures.push((iface.name, error)),
                },
            }
        }
        if is_retry {
            self.claims.retry_refused();
        }
        if !failures.is_empty() || self.claims.refused().next().is_some() {
            self.retry_at = Some(Instant::now() + RETRY);
        }
        for (name, error) in failures {
            if is_first || self.claims.endpoints.is_empty() {
                return Err(error);
            } else if !is_retry {
                tracing::error!("nothing is served on {name} for now: {error}");
            }
        }
        self.has_changed = true;
        Ok(())
    }

    /// Those of the daemon's interfaces that the configuration asks for.
    fn targets(&mut self, is_first: bool) -> io::Result<Vec<WantedInterface>> {
        let (mut targets, mut missing) = (Vec::new(), None);
        for (position, device) in self.config.devices.iter_mut().enumerate() {
            let DeviceKind::Usnetd { interface, .. } = &mut device.kind else {
                continue;
            };
            let mut current = self.claims.endpoints.iter().map(|it| &it.target);
            let current = current.find(|target| target.position == position);
            match select(&self.interfaces, interface, current).context(self.config.origin) {
                Ok(found) => targets.extend(found.into_iter().map(|interface| WantedInterface {
                    position,
                    interface,
                })),
                Err(error) => missing = Some(error),
            }
        }
        let is_new_daemon = self.watcher.is_none();
        match missing {
            Some(error) if is_first || (is_new_daemon && targets.is_empty()) => return Err(error),
            Some(error) if targets.len() < self.ifaces.len() => {
                tracing::error!("{error}; its peers are left to the kernel")
            }
            _ => {}
        }
        Ok(targets)
    }

    /// Attaches an endpoint, and makes all claims on it.
    fn add_endpoint(
        &mut self,
        target: WantedInterface,
        poller: &Poller,
    ) -> io::Result<OpenInterface> {
        let (mut endpoint, iface) = Endpoint::attach(&self.config, target)?;
        if self.claims.endpoint(endpoint.iface).is_some() {
            let (origin, name) = (self.config.origin, &iface.interface.name);
            let message = format!("{origin}: {name} is named twice");
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        self.claims.restore(&mut endpoint)?;
        poller.watch_hangup(endpoint.client.as_fd(), token::DAEMON)?;
        self.claims.endpoints.push(endpoint);
        Ok(iface)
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
