//! The control socket's connections: admitting them, reading from each in turn, and ending them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use usnet_devices::control::{Code, Refusal, Reply};
use usnet_devices::os::{Poller, Seqpacket, SeqpacketListener};

use super::{Switched, Worker, out_of_turn};
use crate::messages::{Order, Report};
use crate::switch::EndpointId;

/// The most connections in all, and for one user other than root.
const MAX_CLIENTS: usize = 1024;
const MAX_CLIENTS_EACH: usize = 128;

const KEEPER: u64 = 0;
const LISTENER: u64 = 1;

pub(super) struct Client {
    /// The worker holds it too, to hang up on an endpoint whose channel is broken.
    pub(super) socket: Arc<Seqpacket>,
    pub(super) process: i32,
    pub(super) user: u32,
    /// The index of its interface, and its number there.
    pub(super) endpoint: Option<(usize, EndpointId)>,
}

pub(super) struct Server {
    listener: SeqpacketListener,
    keeper: Seqpacket,
    poller: Poller,
    pub(super) worker: Worker,
    pub(super) switched: Vec<Switched>,
    pub(super) started: Instant,
    /// By token, which is never used twice.
    pub(super) clients: BTreeMap<u64, Client>,
    next_token: u64,
}

impl Server {
    pub(super) fn new(
        listener: SeqpacketListener,
        keeper: Seqpacket,
        worker: Worker,
        switched: Vec<Switched>,
    ) -> io::Result<Self> {
        let poller = Poller::new()?;
        poller.watch(keeper.as_fd(), KEEPER)?;
        poller.watch(listener.as_fd(), LISTENER)?;
        Ok(Self {
            listener,
            keeper,
            poller,
            worker,
            switched,
            started: Instant::now(),
            clients: BTreeMap::new(),
            next_token: LISTENER + 1,
        })
    }

    /// Takes one message from each socket that has any, round after round.
    pub(super) fn run(mut self) -> io::Result<()> {
        let mut ready = BTreeSet::new();
        loop {
            ready.extend(
                self.poller
                    .wait((!ready.is_empty()).then_some(Duration::ZERO))?,
            );
            for token in std::mem::take(&mut ready) {
                let more = match token {
                    KEEPER => self.keeper.is_readable() && self.hear_keeper()?.is_none(),
                    LISTENER => self.admit(),
                    _ => self.hear_client(token),
                };
                ready.extend(more.then_some(token));
            }
        }
    }

    /// Takes one message from the keeper, and returns it if it answers a request to shield.
    fn hear_keeper(&mut self) -> io::Result<Option<Result<(), String>>> {
        match self.keeper.receive()?.0 {
            Order::Addresses(addresses) => {
                for interface in 0..self.switched.len() {
                    let addresses = addresses.clone();
                    self.worker.call(interface, move |plane, _| {
                        plane.switch.set_addresses(&addresses)
                    });
                }
                Ok(None)
            }
            Order::Shielded(outcome) => Ok(Some(outcome)),
            order => Err(out_of_turn(&order)),
        }
    }

    /// Has the keeper make a client's listening socket ignore the wire.
    pub(super) fn shield(&mut self, twin: OwnedFd) -> io::Result<()> {
        self.keeper.send(&Report::Shield, &[twin])?;
        loop {
            if let Some(outcome) = self.hear_keeper()? {
                return outcome.map_err(io::Error::other);
            }
        }
    }

    /// Returns whether more connections may be waiting.
    fn admit(&mut self) -> bool {
        let admitted = self.listener.accept().and_then(|socket| {
            let peer = socket.peer()?;
            let (process, user) = (peer.pid(), peer.uid());
            let own = self
                .clients
                .values()
                .filter(|client| client.user == user)
                .count();
            if self.clients.len() >= MAX_CLIENTS || (user != 0 && own >= MAX_CLIENTS_EACH) {
                let message = format!(
                    "at most {MAX_CLIENTS_EACH} connections for a user and {MAX_CLIENTS} in all"
                );
                let _ = socket.tell(&Reply::Refused(Refusal {
                    code: Code::Limit,
                    message,
                }));
                return Ok(());
            }
            self.poller.watch(socket.as_fd(), self.next_token)?;
            self.clients.insert(
                self.next_token,
                Client {
                    socket: socket.into(),
                    process,
                    user,
                    endpoint: None,
                },
            );
            self.next_token += 1;
            Ok(())
        });
        match &admitted {
            Err(error) if error.kind() != ErrorKind::WouldBlock => {
                tracing::warn!("could not accept a control connection: {error}");
            }
            _ => {}
        }
        admitted.is_ok()
    }

    /// Answers one request, and returns whether more may be waiting.
    fn hear_client(&mut self, token: u64) -> bool {
        let Some(socket) = self
            .clients
            .get(&token)
            .map(|client| Arc::clone(&client.socket))
        else {
            return false;
        };
        let answer = match socket.receive() {
            Ok((request, descriptors)) => self.answer(token, request, descriptors),
            Err(error) if error.kind() == ErrorKind::InvalidData => Err(Refusal {
                code: Code::Invalid,
                message: error.to_string(),
            }),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
            Err(_) => {
                self.dismiss(token);
                return false;
            }
        };
        let (reply, descriptors) =
            answer.unwrap_or_else(|refusal| (Reply::Refused(refusal), Vec::new()));
        // This fails, and does not wait, for a client that leaves its replies unread.
        let sent = socket.send(&reply, &descriptors).is_ok();
        if !sent {
            self.dismiss(token);
        }
        sent
    }

    /// Ends a connection, with its endpoint and claims.
    pub(super) fn dismiss(&mut self, token: u64) {
        let Some(client) = self.clients.remove(&token) else {
            return;
        };
        self.poller.forget(client.socket.as_fd());
        if let Some((interface, endpoint)) = client.endpoint {
            self.worker.call(interface, move |plane, now| {
                plane.drain(endpoint, now);
                plane.detach(endpoint)
            });
            let name = &self.switched[interface].interface.name;
            tracing::info!(
                "{name}: endpoint {} of process {} is gone",
                endpoint.0,
                client.process
            );
        }
    }
}
