//! Answers the requests for the daemon's status, ports, endpoints and flows. `viewer` is the uid of the
//! client that asks.

use std::collections::BTreeSet;
use std::iter::zip;

use usnet_control::{Claim, EndpointStatus, InterfaceStatus, Port, Refusal, Reply, Status};

use super::inspection;
use super::registry::Registry;
use crate::config::OnCrash;
use crate::dataplane::{InterfaceCounters, LinkCounters, Workers};
use crate::switch::{ClaimRow, InterfaceId, Link, MAX_FLOWS};

/// Page sizes, chosen so that a reply fits in one message even with the longest names.
const CLAIMS_PER_PAGE: usize = 200;
const ENDPOINTS_PER_PAGE: usize = 32;

pub(super) fn status(registry: &Registry) -> Status {
    let (workers, ids) = (&registry.workers, registry.interfaces.ids());
    let mut interfaces = Vec::from_iter(ids.iter().map(|&id| interface_status(registry, id)));
    // A configured NIC that has never appeared is listed by its name alone.
    for (index, name) in registry.config.nics.iter().enumerate() {
        if !ids.contains(&InterfaceId(index)) {
            let mut missing = InterfaceStatus::default();
            (missing.interface.name, missing.backend) = (name.clone(), "none".into());
            interfaces.push(missing);
        }
    }
    let flows = workers.each(|it, _| it.switch().flows.count());
    let connections = workers.each(|it, _| it.switch().connections.count());
    let relays = registry
        .clients
        .table
        .values()
        .filter(|it| it.relay.is_some());
    Status {
        release: env!("CARGO_PKG_VERSION").into(),
        uptime: registry.started.elapsed().as_secs(),
        supervisor: std::os::unix::process::parent_id(),
        forwarder: std::process::id(),
        user: nix::unistd::getuid().as_raw(),
        workers: workers.count(),
        flows: flows.sum(),
        connections: connections.sum(),
        interfaces,
        prototype: registry.legacy_outcomes.clone(),
        capture: workers.each(|worker, _| worker.capture().totals).sum(),
        confinement: registry.confinement,
        on_crash: match registry.on_crash {
            OnCrash::Shield => "shield".into(),
            OnCrash::Open => "open".into(),
            OnCrash::Closed => "closed".into(),
        },
        crashes: registry.config.crashes,
        relays: BTreeSet::from_iter(relays.filter_map(|it| it.stack_id)).len(),
        relay_outgoing: workers.one(0, |it, _| it.switch().topology.relays_outgoing),
    }
}

fn interface_status(registry: &Registry, id: InterfaceId) -> InterfaceStatus {
    let (interfaces, workers) = (&registry.interfaces, &registry.workers);
    let nic = interfaces.nic(id);
    let counters = workers.each(move |worker, _| worker.counters(id));
    let counters = counters.fold(Default::default(), InterfaceCounters::merge);
    let (endpoints, claims) = workers.one(0, move |worker, _| {
        let endpoints = worker.switch().topology[id].endpoints.len();
        (endpoints, worker.switch().claims(id).count())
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
        let client = registry.clients.owner_of(holder.link);
        let client = client.map(|id| &registry.clients[id]);
        let endpoint = client.and_then(|client| client.endpoint);
        Port {
            claim: range.first,
            last_port: range.last,
            endpoint: endpoint.map(|endpoint| endpoint.id.0.into()),
            channel: endpoint.map(|endpoint| endpoint.channel),
            process: client.and_then(|client| client.process),
            user: holder.user,
            granted_by: origin.map(|origin| origin.to_string()),
            is_relayed: holder.link == Link::Relay,
        }
    };
    let ports = page.into_iter().map(to_port).collect();
    Ok(Reply::Ports { ports })
}

pub(super) fn endpoints(registry: &Registry, after: Option<u16>) -> Reply {
    let clients = registry.clients.table.values();
    let attached = clients.filter_map(|client| Some((client.endpoint?, client)));
    let mut page = Vec::from_iter(attached.filter(|(endpoint, _)| Some(endpoint.id.0) > after));
    page.sort_by_key(|(endpoint, _)| endpoint.id);
    page.truncate(ENDPOINTS_PER_PAGE);
    let listed = Vec::from_iter(page.iter().map(|&(endpoint, _)| endpoint));
    // One job for the whole page. Each worker returns each endpoint's claim count and counters.
    let by_worker = Vec::from_iter(registry.workers.each(move |worker, _| {
        Vec::from_iter(listed.into_iter().map(|endpoint| {
            let (interface, link) = (endpoint.interface, Link::Endpoint(endpoint.id));
            let claims = worker.switch().claims(interface).count_of(link);
            (claims, *worker.link_counters(interface, link))
        }))
    }));
    let first_endpoints = inspection::first_endpoints(&registry.clients);
    let rows = zip(0.., page).map(|(row, (endpoint, client)): (usize, _)| {
        let counters = by_worker.iter().map(|rows| rows[row].1);
        let counters = counters.fold(Default::default(), LinkCounters::merge);
        EndpointStatus {
            endpoint: endpoint.id.0,
            interface: registry.interfaces[endpoint.interface].name.clone(),
            channel: endpoint.channel,
            process: client.process,
            user: client.user,
            static_endpoint: client.static_name(),
            relay: client.relay,
            claims: by_worker[0][row].0,
            frames: counters.frames,
            dropped: counters.dropped,
            first_endpoint: first_endpoints.get(&endpoint.id).copied(),
            counters: inspection::counters(client),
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
