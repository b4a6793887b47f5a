//! What each request on the control socket does.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use usnet_devices::control::{
    Channel, Claim, Code, InterfaceStatus, Port, Refusal, Reply, Request, Status, VERSION,
    Versioned,
};
use usnet_devices::queue::Capabilities;
use usnet_devices::ring;

use super::server::{Client, Server};
use crate::switch::{Denied, EndpointId, Holder};

/// The most claims in one reply: they fit in a message even with the longest addresses.
const PAGE: usize = 200;

fn refusal(code: Code, message: impl ToString) -> Refusal {
    // It may quote the request, and must stay short enough to send.
    Refusal {
        code,
        message: message.to_string().chars().take(400).collect(),
    }
}

fn failure(error: io::Error) -> Refusal {
    let full = error.kind() == io::ErrorKind::QuotaExceeded;
    refusal(if full { Code::Limit } else { Code::Failed }, error)
}

impl Server {
    pub(super) fn answer(
        &mut self,
        token: u64,
        message: Value,
        mut descriptors: Vec<OwnedFd>,
    ) -> Result<(Reply, Vec<OwnedFd>), Refusal> {
        if message.get("version").and_then(Value::as_u64) != Some(VERSION.into()) {
            return Err(refusal(
                Code::Version,
                format_args!("this usnetd speaks \"version\": {VERSION}"),
            ));
        }
        let request = Versioned::<Request>::deserialize(message)
            .map_err(|error| refusal(Code::Invalid, error))?;
        let reply = match request.body {
            Request::Interfaces => Reply::Interfaces {
                interfaces: self
                    .switched
                    .iter()
                    .map(|switched| switched.interface.clone())
                    .collect(),
            },
            Request::Attach {
                interface,
                pairs,
                offloads,
            } => return self.attach(token, &interface, pairs, offloads),
            Request::Claim(claim) => self.claim(token, claim, descriptors.pop())?,
            Request::Release(claim) => self.release(token, claim)?,
            Request::Status => Reply::Status(self.status()),
            Request::Ports { interface, after } => self.ports(&interface, after)?,
            _ => return Err(refusal(Code::Invalid, "unknown request")),
        };
        Ok((reply, Vec::new()))
    }

    fn interface_named(&self, name: &str) -> Result<usize, Refusal> {
        let found = self
            .switched
            .iter()
            .position(|switched| switched.interface.name == name);
        found.ok_or_else(|| {
            refusal(
                Code::NotFound,
                format_args!("the switch holds no interface {name:?}"),
            )
        })
    }

    fn endpoint_of(&self, token: u64) -> Result<(usize, EndpointId), Refusal> {
        self.clients[&token]
            .endpoint
            .ok_or_else(|| refusal(Code::Invalid, "attach first"))
    }

    fn client_of(&self, interface: usize, endpoint: EndpointId) -> Option<(&u64, &Client)> {
        self.clients
            .iter()
            .find(|(_, client)| client.endpoint == Some((interface, endpoint)))
    }

    fn attach(
        &mut self,
        token: u64,
        name: &str,
        pairs: usize,
        offloads: bool,
    ) -> Result<(Reply, Vec<OwnedFd>), Refusal> {
        let interface = self.interface_named(name)?;
        let Some(client) = self
            .clients
            .get_mut(&token)
            .filter(|client| client.endpoint.is_none())
        else {
            return Err(refusal(
                Code::Invalid,
                "this connection is attached already",
            ));
        };
        let mtu = self.switched[interface].interface.mtu;
        let takes = if offloads {
            Capabilities::offloading(mtu)
        } else {
            Capabilities::plain(mtu)
        };
        let (channel, layout, descriptors) = ring::create(pairs, takes).map_err(failure)?;
        let (socket, process) = (Arc::clone(&client.socket), client.process);
        let on_failure = Box::new(move |error| {
            tracing::warn!("detaching process {process}: {error}");
            socket.hang_up();
        });
        let endpoint = self
            .worker
            .call(interface, |plane, _| plane.attach(channel, on_failure))
            .map_err(failure)?;
        client.endpoint = Some((interface, endpoint));
        tracing::info!(
            "{name}: process {process} of user {} is endpoint {}",
            client.user,
            endpoint.0
        );
        let reply = Reply::Attached {
            capabilities: Capabilities::offloading(mtu),
            channel: Channel::Ring(layout),
        };
        Ok((reply, descriptors))
    }

    fn claim(&mut self, token: u64, claim: Claim, twin: Option<OwnedFd>) -> Result<Reply, Refusal> {
        let (interface, endpoint) = self.endpoint_of(token)?;
        let holder = Holder {
            endpoint,
            user: self.clients[&token].user,
        };
        if let Some(twin) = twin {
            let cause = |error| {
                refusal(
                    Code::Failed,
                    format_args!("{claim}: shielding its kernel socket: {error}"),
                )
            };
            self.shield(twin).map_err(cause)?;
        }
        loop {
            let rival = match self.worker.call(interface, move |plane, _| {
                plane.switch.claims.add(claim, holder)
            }) {
                Ok(()) => return Ok(Reply::Done),
                Err(Denied::Refused(refusal)) => return Err(refusal),
                Err(Denied::Held(rival)) => rival,
            };
            // A service that was killed and started again can get here before its death does.
            match self.client_of(interface, rival) {
                Some((&dead, client)) if client.socket.is_hung_up() => self.dismiss(dead),
                _ => {
                    return Err(refusal(
                        Code::InUse,
                        format_args!("{claim} is held by endpoint {}", rival.0),
                    ));
                }
            }
        }
    }

    fn release(&mut self, token: u64, claim: Claim) -> Result<Reply, Refusal> {
        let (interface, endpoint) = self.endpoint_of(token)?;
        let released = self.worker.call(interface, move |plane, now| {
            plane.drain(endpoint, now);
            plane.switch.claims.remove(&claim, endpoint)
        });
        let not_held = || {
            refusal(
                Code::NotFound,
                format_args!("this endpoint does not hold {claim}"),
            )
        };
        released.then_some(Reply::Done).ok_or_else(not_held)
    }

    fn status(&self) -> Status {
        let interfaces = self.switched.iter().enumerate().map(|(index, switched)| {
            let (interface, backend, queues) = (
                switched.interface.clone(),
                switched.backend.clone(),
                switched.queues,
            );
            self.worker.call(index, move |plane, _| InterfaceStatus {
                interface,
                backend,
                queues,
                endpoints: plane.endpoints(),
                claims: plane.switch.claims.count(),
                flows: plane.switch.flows(),
                frames: ["nic", "host", "endpoints"]
                    .map(String::from)
                    .into_iter()
                    .zip(plane.traffic())
                    .collect(),
                dropped: plane
                    .drops()
                    .by_name()
                    .map(|(name, count)| (name.into(), count))
                    .collect(),
            })
        });
        Status {
            release: env!("CARGO_PKG_VERSION").into(),
            uptime: self.started.elapsed().as_secs(),
            keeper: std::os::unix::process::parent_id(),
            forwarder: std::process::id(),
            user: nix::unistd::getuid().as_raw(),
            interfaces: interfaces.collect(),
        }
    }

    fn ports(&self, name: &str, after: Option<Claim>) -> Result<Reply, Refusal> {
        let interface = self.interface_named(name)?;
        let page: Vec<_> = self.worker.call(interface, move |plane, _| {
            plane.switch.claims.after(after).take(PAGE).collect()
        });
        let port = |(claim, holder): (Claim, Holder)| Port {
            claim,
            endpoint: holder.endpoint.0.into(),
            process: self
                .client_of(interface, holder.endpoint)
                .map_or(0, |(_, client)| client.process),
            user: holder.user,
        };
        Ok(Reply::Ports {
            ports: page.into_iter().map(port).collect(),
        })
    }
}
