//! What the forwarder tells about itself: its status, ports, endpoints and flows.

use usnet_control::{Claim, EndpointStatus, InterfaceStatus, Port, Refusal, Reply, Status};
use usnet_packet::host::Interface;

use super::clients::Tie;
use super::counts::{Counts, LinkCounts};
use super::server::Server;
use crate::config::OnCrash;
use crate::switch::{ClaimRow, InterfaceId, Link, MAX_FLOWS};

/// The most claims, and endpoints, in one reply: they fit in a message even with the longest names.
const PAGE: usize = 200;
const ENDPOINT_PAGE: usize = 48;

/// Such a claim tells as much as a flow does.
fn is_connection(claim: &Claim) -> bool {
    claim.remote.is_some_and(|peer| peer.port.is_some())
}

impl Server {
    pub(super) fn status(&self) -> Status {
        let interfaces = self.switched.iter().map(|(&id, switched)| {
            let (interface, opened) = (switched.interface.clone(), self.opened.get(&switched.nic));
            let (backend, queues) = opened.map_or(("none".into(), 0), |opened| {
                (opened.backend.clone(), opened.queues)
            });
            let counts: Counts = self
                .workers
                .each(move |plane, _| plane.counts(id))
                .into_iter()
                .sum();
            self.workers.one(0, move |plane, _| {
                let switch = plane.switch();
                InterfaceStatus {
                    interface,
                    backend,
                    queues,
                    endpoints: switch.endpoints(id).count(),
                    claims: switch.claims(id).count(),
                    frames: ["nic", "host", "endpoints"]
                        .map(String::from)
                        .into_iter()
                        .zip(counts.traffic)
                        .collect(),
                    answered: counts.answered,
                    dropped: counts
                        .drops()
                        .map(|(name, count)| (name.into(), count))
                        .collect(),
                }
            })
        });
        let nics = (0..).map(InterfaceId).zip(&self.policy.nics);
        let never_had = nics.filter(|(id, _)| !self.switched.contains_key(id));
        let never_had = never_had.map(|(_, name)| InterfaceStatus {
            interface: Interface {
                name: name.clone(),
                ..Interface::default()
            },
            backend: "none".into(),
            ..InterfaceStatus::default()
        });
        Status {
            release: env!("CARGO_PKG_VERSION").into(),
            uptime: self.started.elapsed().as_secs(),
            supervisor: std::os::unix::process::parent_id(),
            forwarder: std::process::id(),
            user: nix::unistd::getuid().as_raw(),
            workers: self.workers.count(),
            flows: self
                .workers
                .each(|plane, _| plane.switch().flow_count())
                .into_iter()
                .sum(),
            connections: (self
                .workers
                .each(|plane, _| plane.switch().connection_count()))
            .into_iter()
            .sum(),
            interfaces: interfaces.chain(never_had).collect(),
            prototype: self.datagrams.clone(),
            capture: self
                .workers
                .each(|plane, _| plane.captures().counts)
                .into_iter()
                .sum(),
            confinement: self.confinement,
            on_crash: match self.on_crash {
                OnCrash::Shield => "shield".into(),
                OnCrash::Open => "open".into(),
                OnCrash::Closed => "closed".into(),
            },
            crashes: self.policy.crashes,
        }
    }

    pub(super) fn ports(
        &self,
        name: &str,
        after: Option<Claim>,
        viewer: u32,
    ) -> Result<Reply, Refusal> {
        let interface = self.interface_named(name)?;
        let page = self.workers.one(0, move |plane, _| {
            let mut page = Vec::new();
            // The holders of one claim stay together, since the next page starts after it.
            for rows in plane.switch().claims(interface).list_after(after) {
                if page.len() + rows.len() > PAGE {
                    break;
                }
                page.extend(rows.into_iter().filter(|(range, holder, _)| {
                    [0, holder.user].contains(&viewer) || !is_connection(&range.first)
                }));
            }
            page
        });
        let port = |(range, holder, origin): ClaimRow| {
            let client = self.client_of(holder.link).map(|(_, client)| client);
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
        Ok(Reply::Ports {
            ports: page.into_iter().map(port).collect(),
        })
    }

    pub(super) fn endpoints(&self, after: Option<u16>) -> Reply {
        let attached =
            (self.clients.values()).filter_map(|client| Some((client.endpoint?, client)));
        let mut page = Vec::from_iter(attached.filter(|(own, _)| Some(own.id.0) > after));
        page.sort_by_key(|(own, _)| own.id);
        page.truncate(ENDPOINT_PAGE);
        let links =
            Vec::from_iter((page.iter()).map(|(own, _)| (own.interface, Link::Endpoint(own.id))));
        let each = self.workers.each(move |plane, _| {
            Vec::from_iter(links.into_iter().map(|(interface, link)| {
                let claims = plane.switch().claims(interface).count_of(link);
                (claims, *plane.counts_of(interface, link))
            }))
        });
        let counts = |place: usize| {
            (
                each[0][place].0,
                each.iter().map(|its| its[place].1).sum::<LinkCounts>(),
            )
        };
        let endpoints = page.into_iter().zip((0..).map(counts));
        let endpoints = endpoints.map(|((own, client), (claims, counts))| EndpointStatus {
            endpoint: own.id.0,
            interface: self.switched[&own.interface].interface.name.clone(),
            channel: own.channel,
            process: client.process,
            user: client.user,
            static_endpoint: match &client.tie {
                Tie::Static(name, _) => Some(name.clone()),
                _ => None,
            },
            claims,
            frames: counts.frames,
            dropped: counts.dropped,
        });
        Reply::Endpoints {
            endpoints: endpoints.collect(),
        }
    }

    /// The place in the listing has the worker's number above the place in its table.
    pub(super) fn flows(&self, from: usize, viewer: u32) -> Reply {
        let (worker, place) = (
            (from / MAX_FLOWS).min(self.workers.count() - 1),
            from % MAX_FLOWS,
        );
        let (flows, next) = (self.workers).one(worker, move |plane, now| {
            plane.switch().flow_page(place, viewer, now)
        });
        let next = worker * MAX_FLOWS + next.unwrap_or(MAX_FLOWS);
        Reply::Flows {
            flows,
            next: (next < self.workers.count() * MAX_FLOWS).then_some(next),
        }
    }
}
