//! The claims that this process wants. The daemon forgets them when a control connection closes, so
//! each new endpoint makes them again from here.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};

use usnet_control::{Claim, Protocol, Remote};
use usnet_stack::Path;

use super::ticket::{Outcome, Ticket};
use crate::events::UniqueKey;
use crate::runtime::shadow::Shadow;
use crate::runtime::stack::SharedConnection;

/// The claim on exactly one flow.
pub(crate) fn connection_claim(Path { tuple, .. }: &Path) -> Claim {
    let remote = Some(Remote {
        address: tuple.remote.into(),
        port: Some(tuple.remote_port),
    });
    Claim {
        remote,
        ..Claim::port(Protocol(tuple.protocol), tuple.local, tuple.local_port)
    }
}

/// What a lease is for.
#[derive(Clone)]
pub(crate) enum Purpose {
    /// The port of a listener or a UDP socket.
    Port {
        shadow: Shadow,
        /// Whether other processes may claim the port too.
        shared: bool,
    },
    /// A UDP socket's multicast group or peer on the interface with this index, and its shadow socket.
    Datagrams(u32, Weak<dyn AsFd + Send + Sync>),
    /// A connection from a port that the program has chosen, and that is not ephemeral.
    Connection(u32, Weak<SharedConnection>),
}

impl Purpose {
    /// The interface that the claims are for, unless they are for all.
    pub(super) fn interface(&self) -> Option<u32> {
        match *self {
            Self::Port { .. } => None,
            Self::Datagrams(iface, _) | Self::Connection(iface, _) => Some(iface),
        }
    }
}

/// What a lease's socket and its waiter must be told, once no lock is held.
pub(super) type Notice = (Purpose, Arc<Ticket>, Outcome);

/// The claims of one socket, which are granted and released together.
pub(super) struct LeaseState {
    pub(super) claims: Vec<Claim>,
    pub(super) purpose: Purpose,
    pub(super) ticket: Arc<Ticket>,
    pub(super) was_granted: bool,
    /// Whether its shadow socket is [suspended](Shadow::suspend).
    pub(super) is_suspended: bool,
}

#[derive(Default)]
pub(super) struct Leases {
    pub(super) by_key: HashMap<UniqueKey, LeaseState>,
    /// How many leases have each claim. It is released with the last.
    counts: BTreeMap<Claim, usize>,
    /// The leases whose sockets may have to be told of an answer.
    pub(super) changed: HashSet<UniqueKey>,
}

impl Leases {
    pub(super) fn add(&mut self, key: UniqueKey, lease: LeaseState) {
        for &claim in &lease.claims {
            *self.counts.entry(claim).or_default() += 1;
        }
        self.by_key.insert(key, lease);
    }

    /// Returns the lease with only those of its claims that are to be released.
    pub(super) fn remove(&mut self, key: UniqueKey) -> Option<LeaseState> {
        let mut lease = self.by_key.remove(&key)?;
        lease.claims.retain(|claim| {
            let count = self.counts.entry(*claim).or_insert(1);
            *count -= 1;
            *count == 0 && self.counts.remove(claim).is_some()
        });
        Some(lease)
    }

    pub(super) fn mark_all_changed(&mut self) {
        self.changed.extend(self.by_key.keys());
    }

    /// Suspends the shadow sockets that no daemon has filtered yet, since there is no daemon.
    pub(super) fn suspend_unfiltered(&mut self) {
        self.by_key.values_mut().for_each(LeaseState::suspend);
    }
}

impl LeaseState {
    pub(super) fn notice(&self, outcome: Outcome) -> Notice {
        (self.purpose.clone(), Arc::clone(&self.ticket), outcome)
    }

    pub(super) fn suspend(&mut self) {
        if let Purpose::Port { shadow, .. } = &self.purpose
            && !self.was_granted
            && !std::mem::replace(&mut self.is_suspended, true)
        {
            shadow.suspend();
        }
    }

    pub(super) fn resume(&mut self) {
        if let Purpose::Port { shadow, .. } = &self.purpose
            && std::mem::take(&mut self.is_suspended)
        {
            shadow.resume();
        }
    }
}
