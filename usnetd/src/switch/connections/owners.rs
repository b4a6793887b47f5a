//! Who owns a connection, also across a restart of the switch.

use std::collections::BTreeMap;
use std::fmt::Debug;

use usnet_packet::Tuple;

use crate::switch::table::Slot;
use crate::switch::topology::Topology;
use crate::switch::{EndpointId, InterfaceId, Stack};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Owner {
    Endpoint(EndpointId),
    /// A stack that is expected to attach again, as its index in [`Owners`].
    Awaited(u16),
    /// The first endpoint that holds the port and sends on the connection will become the owner.
    #[default]
    Unknown,
    /// The endpoint has gone, so the peer is to be reset.
    Dead,
}

/// Keeps the owners of TCP connections for the next switch, which gets them through
/// `Connections::restore`.
pub trait OwnerStore: Debug + Send {
    /// Sets or clears the record with this index. Indices are below the table's capacity.
    fn set(&mut self, index: usize, record: Option<(&Tuple, Stack)>);
}

#[derive(Debug, Default)]
pub(super) struct Owners {
    pub(super) store: Option<Box<dyn OwnerStore>>,
    /// A connection has no room for a whole [`Stack`], and so refers to one in this list.
    awaited: Vec<Stack>,
    indices: BTreeMap<Stack, u16>,
}

impl Owners {
    pub(super) fn record(&mut self, slot: Slot, record: Option<(&Tuple, Stack)>) {
        if let Some(store) = &mut self.store {
            store.set(slot.index(), record);
        }
    }

    /// The owner that stands for `stack` while that has no endpoint. At most 65,536 are told apart.
    pub(super) fn awaiting(&mut self, stack: Stack) -> Owner {
        let Ok(next) = u16::try_from(self.awaited.len()) else {
            return (self.indices.get(&stack)).map_or(Owner::Unknown, |&it| Owner::Awaited(it));
        };
        Owner::Awaited(*self.indices.entry(stack).or_insert_with(|| {
            self.awaited.push(stack);
            next
        }))
    }

    /// The owner's endpoint on an interface. A stack has its connections on all its interfaces.
    pub(super) fn endpoint(
        &self,
        owner: Owner,
        topology: &Topology,
        on: InterfaceId,
    ) -> Option<EndpointId> {
        let stack = match owner {
            Owner::Endpoint(id) if topology[id].interface == on => return Some(id),
            Owner::Endpoint(id) => topology[id].rights.stack()?,
            Owner::Awaited(index) => self.awaited[usize::from(index)],
            Owner::Unknown | Owner::Dead => return None,
        };
        topology[on].stacks.get(&stack).copied()
    }
}
