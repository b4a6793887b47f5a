//! Answers the requests for the daemon's status, ports, endpoints and flows. `viewer` is the uid of the
//! client that asks.

use std::collections::BTreeMap;
use std::iter::zip;
use std::time::Instant;

use usnet_control::{
    Claim, Confinement, EndpointStatus, InterfaceStatus, Port, Refusal, Reply, Status,
};

use super::registry::Registry;
use crate::config::OnCrash;
use crate::dataplane::{InterfaceCounters, LinkCounters, Workers};
use crate::switch::{ClaimRow, InterfaceId, Link, MAX_FLOWS};

/// The most claims, and endpoints, in one reply. These fit in a message even with the longest names.
const CLAIMS_PER_PAGE: usize = 200;
const ENDPOINTS_PER_PAGE: usize = 48;

/// Facts about the daemon that clients are told, and that the registry has no use for.
pub(crate) struct DaemonInfo {
    pub(crate) started: Instant,
    pub(crate) confinement: Confinement,
    pub(crate) on_crash: OnCrash,
    pub(crate) crashes: u64,
    /// Whether the kernel's traffic passes through the switch.
    pub(crate) has_kernel: bool,
    /// The configured NICs, indexed by their ids.
    pub(crate) nic_names: Vec<String>,
    /// How many datagrams on the prototype's socket had each outcome.
    pub(crate) legacy_outcomes: BTreeMap<String, u64>,
}

pub(super) fn status(registry: &Registry, info: &DaemonInfo) -> Status {
    let (workers, ids) = (&registry.workers, registry.interfaces.ids());
    let mut interfaces = Vec::from_iter(ids.iter().map(|&id| interface_status(registry, id)));
    // A configured NIC that has never appeared is listed by its name alone.
    for (index, name) in info.nic_names.iter().enumerate() {
        if !ids.contains(&InterfaceId(index)) {
            let mut missing = InterfaceStatus::default();
            (missing.interface.name, missing.backend) = (name.clone(), "none".into());
            interfaces.push(missing);
        }
    }
    Status {
        release: env!("CARGO_PKG_VERSION").into(),
        uptime: info.started.elapsed().as_secs(),
        supervisor: std::os::unix::process::parent_id(),
        forwarder: std::process::id(),
        user: nix::unistd::getuid().as_raw(),
        workers: workers.count(),
        flows: workers
            .each(|worker, _| worker.switch().flows.table.len())
            .sum(),
        connections: workers
            .each(|it, _| it.switch().connections.table.len())
            .sum(),
        interfaces,
        prototype: info.legacy_outcomes.clone(),
        capture: workers.each(|worker, _| worker.capture().totals()).sum(),
        confinement: info.confinement,
        on_crash: match info.on_crash {
            OnCrash::Shield => "shield".into(),
            OnCrash::Open => "open".into(),
            OnCrash::Closed => "closed".into(),
        },
        crashes: info.crashes,
    }
}

fn interface_status(registry: &Registry, id: InterfaceId) -> InterfaceStatus {
    let (interfaces, workers) = (&registry.interfaces, &registry.workers);
    let nic = interfaces.nic(interfaces.nic_of(id));
    let counters: InterfaceCounters = workers.each(move |worker, _| worker.counters(id)).sum();
    let (endpoints, claims) = workers.one(0, move |worker, _| {
        let switch = worker.switch();
        (
            switch.topology[id].endpoints.len(),
            switch.claims(id).count(),
        )
    });
    let link_names = ["nic", "host", "endpoints"].map(String::from);
    InterfaceStatus {
        interface: interfaces[id].clone(),
        backend: nic.map_or("none", |nic| &nic.backend).into(),
        queues: nic.map_or(0, |nic| nic.queue_count),
        endpoints,
        claims,
        frames: zip(link_names, counters.traffic).collect(),
        answered: counters.answered,
        dropped: counters.drops().map(|(name, n)| (name.into(), n)).collect(),
    }
}

pub(super) fn ports(
    registry: &Registry,
    interface: &str,
    after: Option<Claim>,
    viewer: u32,
) -> Result<Reply, Refusal> {
    let interface = registry.interfaces.find(interface)?;
    // A claim for one remote port reveals a connection, so only its owner and root may see it.
    let is_visible = move |(range, holder, _): &ClaimRow| {
        let is_connection = range.first.remote.is_some_and(|peer| peer.port.is_some());
        !is_connection || viewer == 0 || viewer == holder.user
    };
    let page = registry.workers.one(0, move |worker, _| {
        let mut page = Vec::new();
        // All holders of a claim go on one page, because the next page starts after that claim.
        for rows in worker.switch().claims(interface).list_after(after) {
            if page.len() + rows.len() > CLAIMS_PER_PAGE {
                break;
            }
            page.extend(rows.into_iter().filter(is_visible));
        }
        page
    });
    let to_port = |(range, holder, origin): ClaimRow| {
        let client = registry.clients.owner_of(holder.link).map(|(_, it)| it);
        let endpoint = client.and_then(|client| client.endpoint);
        Port {
            claim: range.first,
            last_port: range.last,
            endpoint: endpoint.map(|endpoint| endpoint.id.0.into()),
            channel: endpoint.map(|endpoint| endpoint.channel),
            process: client.and_then(|client| client.process),
            user: holder.user,
            granted_by: origin.map(|origin| origin.name().into()),
        }
    };
    let ports = page.into_iter().map(to_port).collect();
    Ok(Reply::Ports { ports })
}

pub(super) fn endpoints(registry: &Registry, after: Option<u16>) -> Reply {
    let clients = registry.clients.iter();
    let attached = clients.filter_map(|(_, client)| Some((client.endpoint?, client)));
    let mut page = Vec::from_iter(attached.filter(|(endpoint, _)| Some(endpoint.id.0) > after));
    page.sort_by_key(|(endpoint, _)| endpoint.id);
    page.truncate(ENDPOINTS_PER_PAGE);
    let links = Vec::from_iter(
        page.iter()
            .map(|(it, _)| (it.interface, Link::Endpoint(it.id))),
    );
    // One job for the whole page. Each worker returns each endpoint's claim count and counters.
    let by_worker = Vec::from_iter(registry.workers.each(move |worker, _| {
        Vec::from_iter(links.into_iter().map(|(interface, link)| {
            let claims = worker.switch().claims(interface).count_of(link);
            (claims, *worker.link_counters(interface, link))
        }))
    }));
    let rows = page
        .into_iter()
        .enumerate()
        .map(|(row, (endpoint, client))| {
            let counters: LinkCounters = by_worker.iter().map(|rows| rows[row].1).sum();
            EndpointStatus {
                endpoint: endpoint.id.0,
                interface: registry.interfaces[endpoint.interface].name.clone(),
                channel: endpoint.channel,
                process: client.process,
                user: client.user,
                static_endpoint: client.static_name(),
                claims: by_worker[0][row].0,
                frames: counters.frames,
                dropped: counters.dropped,
            }
        });
    let endpoints = rows.collect();
    Reply::Endpoints { endpoints }
}

/// The cursor `from` is `MAX_FLOWS` times the worker's number, plus the position in that worker's table.
pub(super) fn flows(workers: &Workers, from: usize, viewer: u32) -> Reply {
    let number = (from / MAX_FLOWS).min(workers.count() - 1);
    let (flows, next) = workers.one(number, move |worker, now| {
        worker.switch().flows.page(from % MAX_FLOWS, viewer, now)
    });
    let next = number * MAX_FLOWS + next.unwrap_or(MAX_FLOWS);
    let next = (next < workers.count() * MAX_FLOWS).then_some(next);
    Reply::Flows { flows, next }
}
