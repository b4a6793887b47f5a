//! The supervisor's part in applying the host's firewall to services.
//!
//! A service's packets bypass the kernel, and with it netfilter, the routes and IPsec. So a worker
//! asks about each new flow, and a thread here does the steps that need privileges or could block.
//! It also has the kernel resolve services' next hops, and looks up sockets and routes. The thread
//! gets addresses and ports from the workers, never a packet.

mod filters;
mod ipsec;
mod prober;
mod routing;

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use usnet_devices::host::neighbours;
use usnet_packet::probe::Probe;
use usnet_packet::{Tuple, is_peer};
use usnet_sys::netlink::{NETLINK_SOCK_DIAG, Netlink};
use usnet_sys::{Context, Seqpacket};

use super::conntrack::{ConntrackUpdates, find_socket};
use crate::host::probe_socket::ProbeSocket;
use crate::ipc::Command;
use crate::ipc::firewall::{FlowCheck, Reply, Request, Rules, receive_batch, send_batch};
use crate::switch::Lookup;
pub(super) use filters::FilterInputs;
use filters::Filters;
pub use filters::has_netfilter_rules;
use prober::Prober;
use routing::RoutingPolicy;

/// How often the rules are polled. Legacy iptables announces no changes.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Whether the host has any IPsec policy that could cover a service's traffic.
pub fn has_ipsec_policies() -> io::Result<bool> {
    let mut policies = ipsec::IpsecPolicies::subscribe()?;
    policies.update().map(|_| policies.exist())
}

/// Starts the thread for one forwarder. Returns for each worker the command that connects it, with
/// its fds. The thread ends when the forwarder does.
pub(super) fn start(
    workers: usize,
    inputs: Arc<Mutex<FilterInputs>>,
) -> io::Result<Vec<(Command, Vec<OwnedFd>)>> {
    let (mut links, mut commands) = (Vec::new(), Vec::new());
    for worker in 0..workers {
        let key = RandomState::new().hash_one(worker) as u32;
        let opened = ProbeSocket::open_all(key).context("opening raw sockets")?;
        let (probe_sockets, mut fds): (Vec<_>, Vec<_>) = opened.into_iter().unzip();
        let (socket, workers_end) = Seqpacket::pair()?;
        fds.push(workers_end.into());
        links.push(WorkerLink { socket, sent: None });
        let command = Command::ConnectFirewall {
            worker,
            key,
            probe_sockets,
        };
        commands.push((command, fds));
    }
    let mut thread = FirewallThread {
        links,
        filters: Filters::new(inputs)?,
        neighbours: Netlink::route()?,
        sock_diag: Netlink::open(NETLINK_SOCK_DIAG)?,
        routing: RoutingPolicy::subscribe()?,
        conntrack: ConntrackUpdates::default(),
        prober: Prober::default(),
    };
    // The workers must know the rules before their first frame.
    thread.poll_rules();
    let builder = std::thread::Builder::new().name("usnetd-firewall".into());
    builder.spawn(move || {
        let Err(error) = thread.run();
        if ![ErrorKind::BrokenPipe, ErrorKind::ConnectionReset].contains(&error.kind()) {
            tracing::error!(
                "asking the host's firewall: {error}; services' new connections are dropped"
            );
        }
    })?;
    Ok(commands)
}

struct WorkerLink {
    socket: Seqpacket,
    /// The rules that the worker was last told of.
    sent: Option<Rules>,
}

struct FirewallThread {
    links: Vec<WorkerLink>,
    filters: Filters,
    neighbours: Netlink,
    sock_diag: Netlink,
    routing: RoutingPolicy,
    conntrack: ConntrackUpdates,
    prober: Prober,
}

impl FirewallThread {
    /// Runs until the forwarder exits or sends a malformed message.
    fn run(&mut self) -> io::Result<Infallible> {
        let mut next_poll = Instant::now() + POLL_INTERVAL;
        loop {
            let sockets = self.links.iter().map(|link| link.socket.as_fd());
            let mut fds = Vec::from_iter(sockets.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
            let timeout = next_poll.saturating_duration_since(Instant::now());
            let _ = poll(&mut fds, timeout.as_millis() as u16 + 1);
            for worker in 0..self.links.len() {
                match receive_batch(&self.links[worker].socket) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    requests => self.serve(worker, requests?)?,
                }
            }
            if Instant::now() >= next_poll {
                self.poll_rules();
                next_poll = Instant::now() + POLL_INTERVAL;
            }
        }
    }

    fn poll_rules(&mut self) {
        self.routing.update();
        let rules = Rules {
            filters: self.filters.exist(),
            routes: self.routing.has_rules(),
            route_changes: self.routing.changes,
        };
        for WorkerLink { socket, sent } in &mut self.links {
            if *sent != Some(rules) && send_batch(&*socket, &[Reply::Rules(rules)]).is_ok() {
                *sent = Some(rules);
            }
        }
    }

    fn serve(&mut self, worker: usize, requests: Vec<Request>) -> io::Result<()> {
        let mut replies = Vec::new();
        for request in requests {
            match request {
                Request::Check(check) => replies.extend(self.check(&check)),
                // The service asks again, and gives up in the end.
                Request::Resolve(hop) => _ = neighbours::mark_used(&mut self.neighbours, hop),
                Request::LookUp(Lookup::Route(route)) => {
                    replies.push(Reply::Route(route, self.routing.confirms(&route)))
                }
                Request::LookUp(Lookup::Socket(tuple)) => replies.push(Reply::Socket(
                    tuple,
                    find_socket(&mut self.sock_diag, tuple),
                )),
                Request::DeleteConntrack(tuple) => self.conntrack.delete(&tuple),
                Request::RefreshConntrack(tuple) => self.conntrack.refresh(&tuple),
            }
        }
        self.conntrack.flush();
        // A `Disconnect` must not be lost. Waiting cannot deadlock: a worker never waits for us.
        let socket = &self.links[worker].socket;
        while !replies.is_empty() {
            match send_batch(socket, &replies) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let writable = PollFd::new(socket.as_fd(), PollFlags::POLLOUT);
                    let _ = poll(&mut [writable], PollTimeout::NONE);
                }
                sent => return sent,
            }
        }
        Ok(())
    }

    fn check(&mut self, check: &FlowCheck) -> Option<Reply> {
        let (tuple, scope) = (check.tuple, scope(check));
        let is_allowed = self.routing.allows(&tuple, scope, check.credentials.0);
        let Some(token) = check.token else {
            // Failing to read the routes is no reason to cut an open connection.
            return (!is_allowed && self.routing.is_known).then_some(Reply::Disconnect(tuple));
        };
        if !is_allowed {
            return Some(Reply::Forbidden(token));
        }
        if let Some(kind) = check.probe {
            // An earlier flow's entry for this tuple must be deleted before the probe creates one.
            self.conntrack.flush();
            let probe = Probe {
                tuple,
                kind,
                token,
                hop_limit: 64,
            };
            if self.prober.send(&probe, scope, check.credentials).is_err() {
                return Some(Reply::Dropped(token));
            }
        }
        Some(Reply::Passed(token))
    }
}

/// The ifindex, if the flow's addresses need a scope. Otherwise 0: given an interface, the kernel
/// would send even where its routes forbid that.
fn scope(check: &FlowCheck) -> u32 {
    let is_link_local = |address| matches!(address, IpAddr::V6(it) if it.is_unicast_link_local());
    let Tuple { local, remote, .. } = check.tuple;
    let is_scoped = !is_peer(remote) || is_link_local(remote) || is_link_local(local);
    if is_scoped { check.interface } else { 0 }
}
