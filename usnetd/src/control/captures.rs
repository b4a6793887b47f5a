//! Starts and stops packet captures on the workers.

use std::collections::BTreeSet;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use usnet_control::{CaptureCounts, Code, Filter, Refusal};

use super::client::ClientId;
use super::interfaces::Interfaces;
use crate::dataplane::Workers;

/// The most captures of clients at once.
const MAX_CAPTURES: usize = 8;
/// The id of the capture for `--pcap`. A client's capture has the client's id, which is never zero.
const PCAP_ID: u64 = 0;

pub(crate) struct Captures {
    clients: BTreeSet<ClientId>,
    workers: Workers,
}

impl Captures {
    pub(super) fn new(workers: Workers) -> Self {
        let clients = BTreeSet::new();
        Self { clients, workers }
    }

    /// Ends the capture for `--pcap`, and starts `new` in its place.
    pub(crate) fn set_pcap(&self, new: Option<(Filter, OwnedFd)>) {
        self.workers.all(|worker, _| worker.capture().stop(PCAP_ID));
        if let Some((filter, socket)) = new {
            self.start_on_workers(PCAP_ID, filter, socket);
        }
    }

    pub(super) fn start(
        &mut self,
        client: ClientId,
        filter: Filter,
        socket: Option<BorrowedFd<'_>>,
        interfaces: &Interfaces,
    ) -> Result<(), Refusal> {
        let Some(socket) = socket.filter(|_| !self.clients.contains(&client)) else {
            let why = "a connection has one capture, whose socket must come along";
            return Err(Refusal::new(Code::Invalid, why));
        };
        if self.clients.len() >= MAX_CAPTURES {
            let why = format_args!("at most {MAX_CAPTURES} captures at once");
            return Err(Refusal::new(Code::Limit, why));
        }
        for name in &filter.interfaces {
            interfaces.find(name)?;
        }
        self.start_on_workers(client.0, filter, socket.try_clone_to_owned()?);
        self.clients.insert(client);
        Ok(())
    }

    fn start_on_workers(&self, id: u64, filter: Filter, socket: OwnedFd) {
        let socket = Arc::new(socket);
        self.workers
            .all(move |worker, _| worker.capture().start(id, filter, socket));
    }

    pub(super) fn stop(&mut self, client: ClientId) -> Result<CaptureCounts, Refusal> {
        if !self.clients.remove(&client) {
            return Err(Refusal::new(
                Code::NotFound,
                "this connection has no capture",
            ));
        }
        let stopped = self
            .workers
            .each(move |worker, _| worker.capture().stop(client.0));
        let (counts, sockets): (Vec<_>, Vec<_>) = stopped.flatten().unzip();
        usnet_sys::close_with_timeout(sockets);
        Ok(counts.into_iter().sum())
    }
}
