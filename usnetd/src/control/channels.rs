//! Making a client an endpoint, on a ring, a pipe or a socket.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use usnet_control::{Channel, ChannelKind, Code, Refusal};
use usnet_devices::backend::netmap::Registration;
use usnet_devices::channel::{ring, unix};
use usnet_devices::queue::Queues;
use usnet_packet::Capabilities;

use super::OnFailure;
use super::clients::{Client, Endpoint, Tie};
use super::server::Server;
use crate::ipc::PrivilegedRequest;
use crate::switch::{EndpointId, InterfaceId, Link};

/// What an endpoint asks of its channel.
pub(super) struct Wanted<'a> {
    pub(super) kinds: &'a [ChannelKind],
    pub(super) pairs: usize,
    pub(super) offloads: bool,
}

/// The most endpoints on one interface, and of one user other than root.
const MAX_ENDPOINTS: usize = 256;
const MAX_ENDPOINTS_EACH: usize = 64;

/// `users` are those of the interface's endpoints.
fn check_room(users: &[u32], user: u32) -> io::Result<()> {
    let own = users.iter().filter(|&&other| other == user).count();
    if users.len() >= MAX_ENDPOINTS || (user != 0 && own >= MAX_ENDPOINTS_EACH) {
        let message = format!(
            "at most {MAX_ENDPOINTS_EACH} endpoints for a user and {MAX_ENDPOINTS} in all on an interface"
        );
        return Err(io::Error::new(io::ErrorKind::QuotaExceeded, message));
    }
    Ok(())
}

fn unable(refusal: Refusal) -> io::Error {
    io::Error::other(refusal.message)
}

impl Server {
    /// Gives a client an endpoint, on the first kind of channel that can be had.
    pub(super) fn attach(
        &mut self,
        token: u64,
        interface: InterfaceId,
        wanted: &Wanted<'_>,
    ) -> Result<(Channel, Vec<OwnedFd>), Refusal> {
        if self.endpoint_of(token).is_ok() {
            return Err(Refusal::new(
                Code::Invalid,
                "this connection is attached already",
            ));
        }
        let mut why_not = io::Error::other("no kind of channel was named");
        for &kind in wanted.kinds {
            match self.open_channel(token, interface, kind, wanted) {
                Ok((queues, channel, descriptors)) => {
                    let id = self.add_endpoint(token, interface, kind, queues)?;
                    if let Err(error) = self.grant_to(token) {
                        tracing::warn!(
                            "endpoint {} lacks a port that it was allowed: {error}",
                            id.0
                        );
                    }
                    return Ok((channel, descriptors));
                }
                Err(error) if error.kind() == io::ErrorKind::Unsupported => why_not = error,
                Err(error) => {
                    tracing::warn!(
                        "{}: no {kind} for an endpoint: {error}",
                        self.switched[&interface].interface.name
                    );
                    why_not = error;
                }
            }
        }
        Err(why_not.into())
    }

    fn open_channel(
        &mut self,
        token: u64,
        interface: InterfaceId,
        kind: ChannelKind,
        wanted: &Wanted<'_>,
    ) -> io::Result<(Queues, Channel, Vec<OwnedFd>)> {
        let client = &self.clients[&token];
        let (user, poll_sends) = (client.user, matches!(client.tie, Tie::Prototype(..)));
        let (mtu, nic) = (
            self.switched[&interface].interface.mtu,
            self.switched[&interface].nic,
        );
        let memory = self
            .opened
            .get(&nic)
            .and_then(|opened| opened.memory.clone());
        let unsupported =
            |why: &str| Err(io::Error::new(io::ErrorKind::Unsupported, why.to_owned()));
        match (kind, memory) {
            (ChannelKind::Ring, _) => {
                let takes = if wanted.offloads {
                    Capabilities::offloading(mtu)
                } else {
                    Capabilities::plain(mtu)
                };
                let (queues, layout, descriptors) = ring::create(wanted.pairs, takes)?;
                Ok((queues, Channel::Ring(layout), descriptors))
            }
            (ChannelKind::Socket, _) => {
                let (ours, theirs) = UnixDatagram::pair()?;
                self.ask(
                    PrivilegedRequest::EnlargeBuffers,
                    &[ours.as_fd(), theirs.as_fd()],
                )
                .map_err(unable)?;
                Ok((
                    unix::open(ours.into(), mtu)?,
                    Channel::Socket,
                    vec![theirs.into()],
                ))
            }
            (ChannelKind::Pipe, None) => unsupported("pipes need the netmap backend"),
            (ChannelKind::Pipe, Some(_)) if self.policy.pipe_users.is_empty() => {
                unsupported("this usnetd hands out no pipes (--isolate)")
            }
            (ChannelKind::Pipe, Some(_)) if !self.policy.pipe_users.contains(&user) => {
                unsupported("pipes are for root, and for the users that --allow-pipe names")
            }
            (ChannelKind::Pipe, Some(memory)) => {
                let favour = PrivilegedRequest::OpenPipe {
                    nic: nic.0,
                    poll_sends,
                };
                let (ports, descriptors) = self.ask(favour, &[]).map_err(unable)?;
                let mut ends = ports.into_iter().zip(descriptors);
                let ((ours, device), (nmreq, theirs)) = ends
                    .next()
                    .zip(ends.next())
                    .ok_or(io::ErrorKind::InvalidData)?;
                Ok((
                    memory.open(&ours, device, mtu)?,
                    Channel::Pipe { nmreq },
                    vec![theirs],
                ))
            }
            _ => unsupported("that kind of channel is unknown"),
        }
    }

    fn add_endpoint(
        &mut self,
        token: u64,
        interface: InterfaceId,
        channel: ChannelKind,
        queues: Queues,
    ) -> io::Result<EndpointId> {
        let rights = self.rights(&self.clients[&token]);
        let is_there =
            |other: &&Client| other.endpoint.is_some_and(|its| its.interface == interface);
        let users = Vec::from_iter(
            self.clients
                .values()
                .filter(is_there)
                .map(|other| other.user),
        );
        check_room(&users, rights.user)?;
        let client = self
            .clients
            .get_mut(&token)
            .ok_or(io::ErrorKind::NotFound)?;
        let who = client
            .process
            .map_or("the configuration".into(), |process| {
                format!("process {process} of user {}", client.user)
            });
        let on_failure = match &client.tie {
            Tie::Control(socket) => {
                let (socket, who) = (Arc::clone(socket), who.clone());
                Some(Arc::new(move |error| {
                    tracing::warn!("detaching {who}: {error}");
                    socket.hang_up();
                }) as OnFailure)
            }
            _ => None,
        };
        let id = self
            .workers
            .all(move |plane, _| plane.attach(interface, rights, on_failure));
        // Several pairs are to meet their flows' workers, and lone ones are spread.
        let first = if queues.receive.len() > 1 {
            0
        } else {
            id.0.into()
        };
        if let Err(error) = self
            .workers
            .add(interface, Link::Endpoint(id), queues, first)
        {
            self.workers
                .each(move |plane, now| plane.detach(interface, id, now));
            return Err(error);
        }
        client.endpoint = Some(Endpoint {
            interface,
            id,
            channel,
        });
        tracing::info!(
            "{}: endpoint {} is a {channel} for {who}",
            self.switched[&interface].interface.name,
            id.0
        );
        Ok(id)
    }

    /// Adds one of the configuration's endpoints. `descriptor` is the pipe's, or a listening socket.
    pub(super) fn add_static(
        &mut self,
        interface: InterfaceId,
        name: String,
        pipe: Option<Registration>,
        descriptor: OwnedFd,
    ) -> io::Result<()> {
        let switched = &self.switched[&interface];
        let (tie, channel, queues) = match pipe.zip(self.opened[&interface].memory.as_ref()) {
            Some((pipe, memory)) => (
                Tie::Static(name, None),
                ChannelKind::Pipe,
                memory.open(&pipe, descriptor, switched.interface.mtu)?,
            ),
            None => (
                Tie::Static(name, Some((descriptor.into(), None))),
                ChannelKind::Socket,
                Queues::default(),
            ),
        };
        let token = self.admit(tie, None, 0).map_err(unable)?;
        self.add_endpoint(token, interface, channel, queues)?;
        self.grant_to(token)
    }

    /// Makes a new connection a static endpoint's channel, unless the last one is still open.
    /// Returns whether more may be waiting.
    pub(super) fn accept_static(&mut self, token: u64) -> bool {
        let Some(Client {
            tie: Tie::Static(_, Some((listener, latest))),
            endpoint: Some(endpoint),
            process,
            user,
            ..
        }) = self.clients.get_mut(&token)
        else {
            return false;
        };
        let (Ok(socket), Endpoint { interface, id, .. }) = (listener.accept(), *endpoint) else {
            return false;
        };
        if latest.as_ref().is_some_and(|latest| !latest.is_hung_up()) {
            usnet_sys::close_with_timeout(socket);
            return true;
        }
        let peer = socket.peer().ok();
        (*process, *user) = (
            peer.map(|peer| peer.pid()),
            peer.map_or(u32::MAX, |peer| peer.uid()),
        );
        let copy = socket.as_fd().try_clone_to_owned();
        let previous = latest.replace(socket);
        let rights = self.rights(&self.clients[&token]);
        let connected = copy.and_then(|socket| {
            self.ask(PrivilegedRequest::EnlargeBuffers, &[socket.as_fd()])
                .map_err(unable)?;
            let queues = unix::open(socket, self.switched[&interface].interface.mtu)?;
            let old = self.workers.each(move |plane, now| {
                plane.switch().reset_endpoint(id, rights, now);
                plane.remove(interface, Link::Endpoint(id))
            });
            (self
                .workers
                .add(interface, Link::Endpoint(id), queues, id.0.into()))
            .map(|()| old)
        });
        usnet_sys::close_with_timeout((
            previous,
            connected.inspect_err(|error| tracing::warn!("static endpoint {}: {error}", id.0)),
        ));
        true
    }
}

#[test]
fn a_user_has_64_endpoints_on_an_interface_and_all_together_256() {
    let mut users = Vec::new();
    let counts = [1000, 1001, 0].map(|user| {
        let attach = |_: &u16| check_room(&users, user).map(|()| users.push(user)).is_ok();
        (0..300).filter(attach).count()
    });
    assert_eq!(counts, [64, 64, 128]);
}
