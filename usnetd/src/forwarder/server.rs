//! The control thread's loop: the keeper, new connections, and one message from each client in turn.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use usnet_devices::control::{Code, Refusal, Reply};
use usnet_devices::netmap::Registration;
use usnet_devices::os::{self, Poller, Seqpacket, SeqpacketListener};

use super::clients::{Client, Tie};
use super::{Capture, Switched, Worker, out_of_turn};
use crate::messages::{Favour, Order, Report};

const KEEPER: u64 = 0;
const LISTENER: u64 = 1;
const RELAY: u64 = 2;
pub(super) const FIRST_CLIENT: u64 = 3;

type Granted = (Vec<Registration>, Vec<OwnedFd>);

pub(super) struct Server {
    keeper: Seqpacket,
    pub(super) poller: Poller,
    pub(super) worker: Worker,
    pub(super) switched: Vec<Switched>,
    pub(super) capture: Option<Capture>,
    pub(super) started: Instant,
    /// By token, which is never used twice.
    pub(super) clients: BTreeMap<u64, Client>,
    pub(super) next_token: u64,
    /// What came of the datagrams on the prototype's socket.
    pub(super) datagrams: BTreeMap<String, u64>,
}

impl Server {
    pub(super) fn new(
        keeper: Seqpacket,
        worker: Worker,
        switched: Vec<Switched>,
        capture: Option<Capture>,
    ) -> io::Result<Self> {
        Ok(Self {
            keeper,
            poller: Poller::new()?,
            worker,
            switched,
            capture,
            started: Instant::now(),
            clients: BTreeMap::new(),
            next_token: FIRST_CLIENT,
            datagrams: BTreeMap::new(),
        })
    }

    /// Takes one message from each socket that has any, round after round.
    pub(super) fn run(mut self) -> io::Result<()> {
        let (order, descriptors) = self.keeper.receive()?;
        let mut descriptors = descriptors.into_iter();
        let (Order::Serve, Some(listener)) =
            (&order, descriptors.next().map(SeqpacketListener::from))
        else {
            return Err(out_of_turn(&order));
        };
        let relay = descriptors.next().map(Seqpacket::from);
        self.poller.watch(self.keeper.as_fd(), KEEPER)?;
        self.poller.watch(listener.as_fd(), LISTENER)?;
        if let Some(relay) = &relay {
            self.poller.watch(relay.as_fd(), RELAY)?;
            self.datagrams = super::prototype::OUTCOMES
                .map(|outcome| (outcome.into(), 0))
                .into();
        }

        let mut ready = BTreeSet::new();
        loop {
            ready.extend(
                self.poller
                    .wait((!ready.is_empty()).then_some(Duration::ZERO))?,
            );
            for token in std::mem::take(&mut ready) {
                let more = match (token, &relay) {
                    (KEEPER, _) => self.keeper.is_readable() && self.hear_keeper()?.is_none(),
                    (LISTENER, _) => self.accept(&listener),
                    (RELAY, Some(relay)) => {
                        relay.is_readable() && self.hear_relay(relay).map(|()| true)?
                    }
                    _ => self.hear_client(token),
                };
                ready.extend(more.then_some(token));
            }
        }
    }

    /// Takes one message from the keeper, and returns it if it answers a request for a favour.
    fn hear_keeper(&mut self) -> io::Result<Option<Result<Granted, String>>> {
        match self.keeper.receive()? {
            (Order::Addresses(addresses), _) => {
                for interface in 0..self.switched.len() {
                    let addresses = addresses.clone();
                    self.worker.call(interface, move |plane, _| {
                        plane.switch.claims.set_addresses(&addresses)
                    });
                }
                Ok(None)
            }
            (Order::Granted(outcome), descriptors) => {
                Ok(Some(outcome.map(|ports| (ports, descriptors))))
            }
            (order, _) => Err(out_of_turn(&order)),
        }
    }

    /// Has the keeper do what takes privileges.
    pub(super) fn ask(
        &mut self,
        favour: Favour,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<Granted> {
        self.keeper.send(&Report::Asks(favour), descriptors)?;
        loop {
            if let Some(outcome) = self.hear_keeper()? {
                return outcome.map_err(io::Error::other);
            }
        }
    }

    /// Returns whether more connections may be waiting.
    fn accept(&mut self, listener: &SeqpacketListener) -> bool {
        match listener
            .accept()
            .and_then(|socket| Ok((socket.peer()?, Arc::new(socket))))
        {
            Ok((peer, socket)) => {
                if let Err(refusal) = self.admit(
                    Tie::Control(Arc::clone(&socket)),
                    Some(peer.pid()),
                    peer.uid(),
                ) {
                    let _ = socket.tell(&Reply::Refused(refusal));
                    os::discard(socket);
                }
                true
            }
            Err(error) => {
                if error.kind() != ErrorKind::WouldBlock {
                    tracing::warn!("could not accept a control connection: {error}");
                }
                false
            }
        }
    }

    /// Sees to one event of a client's, and returns whether more may be waiting.
    fn hear_client(&mut self, token: u64) -> bool {
        let alive = match self.clients.get(&token).map(|client| &client.tie) {
            Some(Tie::Control(socket)) => match self.hear_request(token, &Arc::clone(socket)) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                outcome => outcome.is_ok(),
            },
            Some(Tie::Static(_)) => return self.accept_static(token),
            // Its process has exited.
            Some(Tie::Prototype(..)) | None => false,
        };
        if !alive {
            self.dismiss(token);
        }
        alive
    }

    fn hear_request(&mut self, token: u64, socket: &Seqpacket) -> io::Result<()> {
        let mut descriptors = Vec::new();
        let answer = match socket.receive_into(&mut descriptors) {
            Ok(request) => self.answer(token, request, descriptors.last().map(AsFd::as_fd)),
            Err(error) if error.kind() == ErrorKind::InvalidData => Err(Refusal {
                code: Code::Invalid,
                message: error.to_string(),
            }),
            Err(error) => return Err(error),
        };
        // Before the reply: a copy of a twin would keep its port from being bound again.
        if !descriptors.is_empty() {
            os::discard(descriptors);
        }
        let (reply, descriptors) =
            answer.unwrap_or_else(|refusal| (Reply::Refused(refusal), Vec::new()));
        // This fails, and does not wait, for a client that leaves its replies unread.
        socket.send(&reply, &descriptors).map_err(io::Error::other)
    }
}
