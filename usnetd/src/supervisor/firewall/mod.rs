//! The supervisor's part in applying the host's firewall to services: a thread that tells the workers
//! whether there are any rules, and does for them what takes privileges or could block.
//!
//! It gets addresses and ports from the workers, and never a packet.

mod bans;
mod conntrack;
mod filters;
mod ipsec;
mod prober;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use crate::host::probe_socket::ProbeSocket;
use crate::supervisor::firewall::bans::Bans;
use crate::supervisor::firewall::ipsec::IpsecPolicies;
use crate::supervisor::firewall::prober::Prober;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use usnet_packet::probe::{Kind, Probe};
use usnet_packet::{Tuple, is_peer};
use usnet_sys::{Context, Seqpacket};

use crate::ipc::Command;
use crate::ipc::firewall::{FlowCheck, Reply, Request, Rules, receive_batch, send_batch};
use conntrack::Conntrack;
use filters::Filters;
pub use filters::has_netfilter_rules;

/// How often the rules are looked for. Legacy iptables announces no change.
const LOOK_INTERVAL: Duration = Duration::from_millis(200);
/// The least time between two lines in the log about flows that IPsec covers.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// The most raw sockets that are kept, each for one user, group and IP version.
const MAX_PROBERS: usize = 256;

/// Whether another program has a tc or tcx hook on the ingress of one of our interfaces.
pub(super) type OtherHooks = Arc<AtomicBool>;

/// Starts the thread for one forwarder, with whose end it ends. Returns an order for each worker.
pub(super) fn start(
    workers: usize,
    interfaces: &[String],
    other_hooks: OtherHooks,
) -> io::Result<Vec<(Command, Vec<OwnedFd>)>> {
    let (mut links, mut orders) = (Vec::new(), Vec::new());
    for worker in 0..workers {
        let key = RandomState::new().hash_one(worker) as u32;
        let all = ProbeSocket::open_all(key).context("opening raw sockets")?;
        let (probe_sockets, mut descriptors): (Vec<_>, Vec<_>) = all.into_iter().unzip();
        let (ours, theirs) = Seqpacket::pair()?;
        descriptors.push(theirs.into());
        links.push((ours, None));
        orders.push((
            Command::ConnectFirewall {
                worker,
                key,
                probe_sockets,
            },
            descriptors,
        ));
    }
    let mut helper = Helper {
        links,
        filters: Filters::new(interfaces, other_hooks),
        bans: Bans::follow().context("following the routes")?,
        ipsec: IpsecPolicies::follow().context("following the IPsec policies")?,
        conntrack: Conntrack::default(),
        probers: BTreeMap::new(),
        rules: Rules::UNKNOWN,
        is_blind: false,
        logged: None,
    };
    // So the workers know before their first frame.
    helper.look();
    let thread = std::thread::Builder::new().name("usnetd-firewall".into());
    thread.spawn(move || {
        let Err(error) = helper.run();
        if !matches!(
            error.kind(),
            ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
        ) {
            tracing::error!("asking the host's firewall: {error}; services get no new peers");
        }
    })?;
    Ok(orders)
}

struct Helper {
    /// To each worker, with the rules that it was last told of.
    links: Vec<(Seqpacket, Option<Rules>)>,
    filters: Filters,
    bans: Bans,
    ipsec: IpsecPolicies,
    conntrack: Conntrack,
    /// By IP version, user and group.
    probers: BTreeMap<(bool, (u32, u32)), Prober>,
    rules: Rules,
    /// Whether the routes or policies could not be read, so that no flow may pass.
    is_blind: bool,
    logged: Option<Instant>,
}

impl Helper {
    /// Ends when the forwarder does, or sends nonsense.
    fn run(&mut self) -> io::Result<Infallible> {
        let mut next_look = Instant::now() + LOOK_INTERVAL;
        loop {
            let readable = self
                .links
                .iter()
                .map(|link| PollFd::new(link.0.as_fd(), PollFlags::POLLIN));
            let left = next_look
                .saturating_duration_since(Instant::now())
                .as_millis() as u16;
            let _ = poll(&mut Vec::from_iter(readable), PollTimeout::from(left + 1));
            for worker in 0..self.links.len() {
                match receive_batch(&self.links[worker].0) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    requests => self.serve(worker, requests?)?,
                }
            }
            if Instant::now() >= next_look {
                self.look();
                next_look = Instant::now() + LOOK_INTERVAL;
            }
        }
    }

    fn look(&mut self) {
        let changes = self
            .bans
            .update()
            .and_then(|banned| Ok(self.ipsec.update()? || banned));
        if let (Err(error), false) = (&changes, self.is_blind) {
            tracing::error!(
                "reading the routes and IPsec policies: {error}; services get no new peers until that works"
            );
        }
        self.is_blind = changes.is_err();
        self.rules = Rules {
            filters: self.filters.exist(),
            routes: self.is_blind || self.bans.exist() || !self.ipsec.is_empty(),
            route_changes: (self.rules.route_changes).wrapping_add(changes.unwrap_or(false).into()),
        };
        for (link, told) in &mut self.links {
            if *told != Some(self.rules) && send_batch(&*link, &[Reply::Rules(self.rules)]).is_ok()
            {
                *told = Some(self.rules);
            }
        }
    }

    fn serve(&mut self, worker: usize, requests: Vec<Request>) -> io::Result<()> {
        let mut replies = Vec::new();
        for request in requests {
            match request {
                Request::Check(check) => replies.extend(self.check(&check)),
                Request::DeleteConntrack(tuple) => self.conntrack.forget(&tuple),
                Request::RefreshConntrack(tuple) => self.conntrack.refresh(&tuple),
            }
        }
        self.conntrack.flush();
        // A worker never waits for us, so we can wait for it. No cut must be lost.
        let link = &self.links[worker].0;
        while !replies.is_empty() {
            match send_batch(link, &replies) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let writable = PollFd::new(link.as_fd(), PollFlags::POLLOUT);
                    let _ = poll(&mut [writable], PollTimeout::NONE);
                }
                sent => return sent,
            }
        }
        Ok(())
    }

    fn check(&mut self, check: &FlowCheck) -> Option<Reply> {
        let is_allowed = !self.rules.routes || self.routes_allow(check);
        let Some(token) = check.token else {
            return (!is_allowed && !self.is_blind).then_some(Reply::Disconnect(check.tuple));
        };
        Some(match check.probe {
            _ if !is_allowed => Reply::Forbidden(token),
            Some(kind) if self.probe(check, kind, token).is_err() => Reply::Dropped(token),
            _ => Reply::Passed(token),
        })
    }

    fn routes_allow(&mut self, check: &FlowCheck) -> bool {
        let tuple = &check.tuple;
        if self.ipsec.cover(tuple) {
            if self.logged.is_none_or(|at| at.elapsed() > LOG_INTERVAL) {
                self.logged = Some(Instant::now());
                let (local, remote) = (tuple.local, tuple.remote);
                tracing::warn!(
                    "an IPsec policy covers the traffic between {local} and {remote}, so services on usnet \
                     are kept from it; run those that need it with USNET_SOCKETS=host"
                );
            }
            return false;
        }
        // A datagram to a group is answered from another address, and one from 0.0.0.0 not at all.
        let source = Some(tuple.local).filter(|&it| is_peer(it));
        let user = check.credentials.0;
        let is_routed = self.bans.exist() && !tuple.remote.is_unspecified();
        !self.is_blind && (!is_routed || self.bans.allow(tuple, source, scope(check), user))
    }

    fn probe(&mut self, check: &FlowCheck, kind: Kind, token: u64) -> io::Result<()> {
        // An earlier flow's entry for this tuple must be gone before the probe makes a new one.
        self.conntrack.flush();
        if self.probers.len() >= MAX_PROBERS {
            self.probers.clear();
        }
        let (tuple, (user, group)) = (check.tuple, check.credentials);
        if !is_peer(tuple.local) || tuple.local.is_ipv4() != tuple.remote.is_ipv4() {
            return Err(ErrorKind::InvalidInput.into());
        }
        let prober = match self
            .probers
            .entry((tuple.local.is_ipv4(), check.credentials))
        {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(Prober::open(tuple.local.is_ipv4(), user, group)?),
        };
        let probe = Probe {
            tuple,
            kind,
            token,
            hop_limit: 64,
        };
        prober.send(&probe, scope(check))
    }
}

/// The interface, if the addresses mean nothing without one. Otherwise zero: given an interface, the
/// kernel sends even where its routes forbid that.
fn scope(
    FlowCheck {
        tuple, interface, ..
    }: &FlowCheck,
) -> u32 {
    let is_link_local = |address| matches!(address, IpAddr::V6(it) if it.is_unicast_link_local());
    let Tuple { local, remote, .. } = *tuple;
    interface * u32::from(!is_peer(remote) || is_link_local(remote) || is_link_local(local))
}
