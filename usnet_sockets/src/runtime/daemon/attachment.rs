//! The connections to usnetd, and the claims that must be made again on each new one.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use usnet_control::{Claim, Client};
use usnet_devices::host::Tables;
use usnet_packet::host::Interface;
use usnet_sys::{Context, Poller};

use super::Token;
use super::devices::Opened;
use super::endpoint::{Endpoint, Holder, Purpose};
use super::twin::Twin;
use super::upkeep::Standing;
use crate::config::{Config, Device, DeviceKind, InterfaceName};
use crate::events::Key;

/// How soon we try again for an endpoint or a port that we did not get.
const RETRY: Duration = Duration::from_secs(1);

/// What the stack must do to keep up with the attachment.
pub(super) enum Change {
    /// This link has lost its channel, and may get another.
    Cut(u32),
    /// The interface of this link is no longer switched.
    Gone(u32),
    /// A link has another MTU or Ethernet address.
    Altered(Interface),
    Added(Opened),
}

/// This process as an endpoint on each of the switch's interfaces that it wants.
pub(super) struct Attachment {
    /// Of its devices, only usnetd's matter here.
    config: Config,
    /// The connection on which the daemon tells of its interfaces, and what it told last.
    watcher: Option<Client>,
    held: Vec<Interface>,
    /// Empty while there is no daemon.
    pub(super) endpoints: Vec<Endpoint>,
    /// When to try again for those that are missing, and for the ports that they were refused.
    pub(super) retry_at: Option<Instant>,
    /// The links that the stack has, with or without a channel.
    links: Vec<u32>,
    /// The truth about our claims. The daemon's copy ends with each connection. One is released
    /// with its last holder.
    claims: BTreeMap<Claim, Vec<Holder>>,
    pub(super) standing: Standing,
    /// Whether the endpoints or their refusals may have changed since [`Self::take_news`].
    pub(super) has_news: bool,
}

/// The interface of the default route is looked up once, and wanted by its name from then on. The
/// one that we are on, by its `index`, may have been renamed.
fn choose(
    held: &[Interface],
    wanted: &mut Option<InterfaceName>,
    index: Option<u32>,
) -> io::Result<Vec<Interface>> {
    let (found, name) = match &*wanted {
        None => return Ok(held.into()),
        Some(_) if let Some(same) = held.iter().find(|held| Some(held.index) == index) => {
            return Ok(vec![same.clone()]);
        }
        Some(InterfaceName::Named(name)) => (
            held.iter().find(|interface| interface.name == *name),
            &name[..],
        ),
        Some(InterfaceName::Default) => {
            let index = Tables::open()?.default_interface()?;
            (
                held.iter().find(|interface| interface.index == index),
                "the interface of the default route",
            )
        }
    };
    let found = found.ok_or_else(|| {
        io::Error::new(ErrorKind::NotFound, format!("usnetd does not hold {name}"))
    })?;
    *wanted = Some(InterfaceName::Named(found.name.clone()));
    Ok(vec![found.clone()])
}

impl Attachment {
    pub(super) fn new(config: Config) -> Self {
        Self {
            config,
            watcher: None,
            held: Vec::new(),
            endpoints: Vec::new(),
            retry_at: None,
            links: Vec::new(),
            claims: BTreeMap::new(),
            standing: Standing::Alone,
            has_news: false,
        }
    }

    /// Follows the daemon's interfaces, or attaches to a new daemon, and notes in `changes` what
    /// that did. After an error there is no daemon.
    pub(super) fn refresh(&mut self, poller: &Poller, changes: &mut Vec<Change>) -> io::Result<()> {
        let uses_daemon = |device: &Device| matches!(device.kind, DeviceKind::Usnetd { .. });
        if !self.config.devices.iter().any(uses_daemon) {
            return Ok(());
        }
        let is_due = self.retry_at.is_some_and(|due| due <= Instant::now());
        match self.watcher.as_mut().map(Client::changed_interfaces) {
            Some(Ok(None)) if !is_due && !self.endpoints.iter().any(Endpoint::is_lost) => {
                return Ok(());
            }
            Some(Ok(news)) => {
                if let Some(held) = news {
                    self.held = held;
                }
                return self
                    .reconcile(poller, changes)
                    .inspect_err(|_| self.detach(changes));
            }
            Some(Err(_)) | None => {}
        }
        // A dying daemon's connections close one by one, so an endpoint may be the next one's
        // already. Giving that up would look like our death, and have our connections reset.
        self.watch(poller, changes)
            .inspect_err(|_| self.detach(changes))
    }

    fn watch(&mut self, poller: &Poller, changes: &mut Vec<Change>) -> io::Result<()> {
        self.watcher = None;
        let mut watcher = Client::connect(&self.config.control_socket)?;
        self.held = watcher.watch()?;
        poller.watch(watcher.as_fd(), Token::DAEMON)?;
        self.reconcile(poller, changes)?;
        self.watcher = Some(watcher);
        Ok(())
    }

    fn detach(&mut self, changes: &mut Vec<Change>) {
        (self.watcher, self.retry_at) = (None, None);
        changes.extend(
            self.endpoints
                .drain(..)
                .map(|endpoint| Change::Cut(endpoint.link)),
        );
    }

    /// Has one endpoint on each wanted interface. Once we have been attached, trouble with one of
    /// them is an error only if it leaves us with none.
    fn reconcile(&mut self, poller: &Poller, changes: &mut Vec<Change>) -> io::Result<()> {
        let (mut wanted, is_retry) = (Vec::new(), self.retry_at.take().is_some());
        let (is_first, mut missing) = (self.standing == Standing::Alone, None);
        for (place, device) in self.config.devices.iter_mut().enumerate() {
            if let DeviceKind::Usnetd { interface, .. } = &mut device.kind {
                let mut own = self
                    .endpoints
                    .iter()
                    .filter(|endpoint| endpoint.place == place);
                let index = own.next().map(|endpoint| endpoint.under.index);
                match choose(&self.held, interface, index).context(self.config.origin) {
                    Ok(chosen) => wanted.extend(chosen.into_iter().map(|under| (place, under))),
                    Err(error) => missing = Some(error),
                }
            }
        }
        let is_new = self.watcher.is_none();
        match missing {
            Some(error) if is_first || (is_new && wanted.is_empty()) => return Err(error),
            Some(error) if wanted.len() < self.links.len() => {
                tracing::error!("{error}; its peers are left to the kernel")
            }
            _ => {}
        }
        let is_on = |endpoint: &Endpoint, (place, under): &(usize, Interface)| {
            (endpoint.place, endpoint.under.index) == (*place, under.index)
        };
        let ended = self.endpoints.extract_if(.., |endpoint| {
            endpoint.is_lost() || !wanted.iter().any(|wanted| is_on(endpoint, wanted))
        });
        changes.extend(ended.map(|endpoint| Change::Cut(endpoint.link)));
        let link_of = |(place, under): &(usize, Interface)| {
            self.config.devices[*place].interface(*place, under.clone())
        };
        let links: Vec<_> = wanted.iter().map(link_of).collect();
        let gone = self
            .links
            .iter()
            .filter(|&&old| links.iter().all(|link| link.index != old));
        changes.extend(gone.map(|&old| Change::Gone(old)));
        self.links = links.iter().map(|link| link.index).collect();

        let mut failures = Vec::new();
        for (wanted, link) in wanted.into_iter().zip(links) {
            match self
                .endpoints
                .iter_mut()
                .find(|endpoint| is_on(endpoint, &wanted))
            {
                Some(endpoint) if endpoint.under == wanted.1 => {}
                Some(endpoint) => {
                    endpoint.under = wanted.1;
                    changes.push(Change::Altered(link));
                }
                None => match self.attach(wanted, poller) {
                    Ok(opened) => changes.push(Change::Added(opened)),
                    Err(error) => failures.push((link.name, error)),
                },
            }
        }
        if !self.retry_refused(is_retry) || !failures.is_empty() {
            self.retry_at = Some(Instant::now() + RETRY);
        }
        for (name, error) in failures {
            if is_first || self.endpoints.is_empty() {
                return Err(error);
            } else if !is_retry {
                tracing::error!("nothing is served on {name} for now: {error}");
            }
        }
        self.has_news = true;
        Ok(())
    }

    /// Asks again for the ports that were refused, if that `is_due`. Returns whether all are had.
    fn retry_refused(&mut self, is_due: bool) -> bool {
        for endpoint in self.endpoints.iter_mut().filter(|_| is_due) {
            for claim in Vec::from_iter(endpoint.refused.keys().copied()) {
                // The poller tells of a lost daemon.
                let _ = endpoint.reclaim(claim, &self.claims[&claim]);
            }
        }
        self.endpoints.iter().all(|it| it.refused.is_empty())
    }

    /// Adds an endpoint, and makes all claims on it.
    fn attach(
        &mut self,
        (place, under): (usize, Interface),
        poller: &Poller,
    ) -> io::Result<Opened> {
        let (mut endpoint, link) = Endpoint::attach(place, &self.config, under)?;
        if self
            .endpoints
            .iter()
            .any(|other| other.link == endpoint.link)
        {
            return Err(io::Error::new(
                ErrorKind::InvalidInput,
                format!(
                    "{}: {} is named twice",
                    self.config.origin, link.interface.name
                ),
            ));
        }
        for (&claim, holders) in &self.claims {
            endpoint.reclaim(claim, holders)?;
        }
        poller.watch_hangup(endpoint.client.as_fd(), Token::DAEMON)?;
        self.endpoints.push(endpoint);
        Ok(link)
    }

    /// Makes all of `claims` for `holder`, or none.
    pub(super) fn claim(
        &mut self,
        claims: &[Claim],
        holder: Option<Key>,
        purpose: &Purpose,
    ) -> io::Result<()> {
        for (place, &claim) in claims.iter().enumerate() {
            self.claims
                .entry(claim)
                .or_default()
                .push((holder, purpose.clone()));
            match self
                .endpoints
                .iter_mut()
                .try_for_each(|endpoint| endpoint.claim(claim, purpose))
            {
                Ok(()) => {}
                // It is made when the next daemon comes. But an unshielded twin would serve the wire.
                Err(error)
                    if error.kind() == ErrorKind::NotConnected
                        && !matches!(purpose, Purpose::Bound { .. }) => {}
                Err(error) => {
                    self.release(&claims[..=place], holder);
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    pub(super) fn release(&mut self, claims: &[Claim], holder: Option<Key>) {
        for claim in claims {
            let Some(holders) = self.claims.get_mut(claim) else {
                continue;
            };
            holders.extract_if(.., |(key, _)| *key == holder).next();
            if holders.is_empty() {
                self.claims.remove(claim);
                self.endpoints
                    .iter_mut()
                    .for_each(|endpoint| endpoint.release(*claim));
            }
        }
    }

    /// The ports for outgoing connections that any endpoint was refused.
    pub(super) fn refused_pool_ports(&self) -> BTreeSet<u16> {
        let refused = self.endpoints.iter().flat_map(|it| it.refused.keys());
        let is_for_dialling = |claim: &&Claim| {
            let mut holders = self.claims.get(claim).into_iter().flatten();
            holders.any(|(_, purpose)| matches!(purpose, Purpose::Dialling))
        };
        refused
            .filter(is_for_dialling)
            .filter_map(|claim| claim.port)
            .collect()
    }

    /// Why no endpoint has `claim`, if they were all refused.
    fn refusal(&self, claim: &Claim) -> Option<io::Error> {
        let mut each = (self.endpoints.iter()).map(|it| it.refused.get(claim)?.as_ref());
        let error = each.try_fold(None, |_, error| error.map(Some))??;
        Some(io::Error::new(error.kind(), error.to_string()))
    }

    /// Each listener and UDP socket, with the refusal of one of its claims if there is any.
    pub(super) fn take_news(&mut self) -> Vec<(Twin, Option<io::Error>)> {
        self.has_news = false;
        let mut ports = HashMap::new();
        for (claim, holders) in &self.claims {
            for (key, purpose) in holders {
                if let Purpose::Bound { twin, .. } = purpose {
                    let (_, refusal) = ports.entry(key).or_insert_with(|| (twin.clone(), None));
                    *refusal = refusal.take().or_else(|| self.refusal(claim));
                }
            }
        }
        ports.into_values().collect()
    }
}
