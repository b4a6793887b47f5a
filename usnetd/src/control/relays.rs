//! Gives each relay an endpoint on both sides of every interface.

use std::io;
use std::sync::Arc;

use usnet_control::{Channel, ChannelKind};
use usnet_packet::Side;
use usnet_sys::Seqpacket;

use super::channels::ChannelOptions;
use super::clients::{Client, ClientKind, Inspectable};
use super::registry::Registry;
use super::supervisor_client::OrRefusal;
use crate::relay::messages::{Identity, ToRelay};
use crate::switch::InterfaceId;

/// A relay, and the supervisor's connection to it.
pub(crate) struct RelayLink {
    pub(crate) socket: Seqpacket,
    pub(crate) identity: Identity,
    /// Whether it gets the new connections.
    pub(crate) is_current: bool,
}

/// The relays that the supervisor has announced.
#[derive(Default)]
pub(crate) struct Relays(Vec<RelayLink>);

impl Relays {
    pub(crate) fn add(&mut self, new: RelayLink) {
        self.0.retain(|it| it.identity.stack != new.identity.stack);
        (self.0.iter_mut()).for_each(|it| it.is_current &= !new.is_current);
        self.0.push(new);
    }

    /// Adds the endpoints that are missing. Call it after a relay or an interface has been added.
    pub(crate) fn attach_all(&mut self, registry: &mut Registry) {
        self.0.retain(|relay| !relay.socket.is_hung_up());
        for relay in &self.0 {
            for interface in registry.interfaces.ids() {
                let attached = Side::BOTH
                    .into_iter()
                    .try_for_each(|side| relay.attach(registry, interface, side));
                if let Err(refusal) = attached
                    && !relay.socket.is_hung_up()
                {
                    let name = &registry.interfaces[interface].name;
                    tracing::error!("{name}: attaching the relay: {}", refusal.message);
                }
            }
        }
    }
}

impl RelayLink {
    fn attach(&self, registry: &mut Registry, interface: InterfaceId, side: Side) -> OrRefusal {
        let Identity {
            process,
            user,
            stack,
        } = self.identity;
        let is_it = |it: &Client| {
            (it.relay, it.stack_id) == (Some(side), Some(stack)) && it.is_on(interface)
        };
        let client = match registry.clients.ids(is_it).pop() {
            Some(client) => client,
            None => {
                let (ours, theirs) = Seqpacket::nonblocking_pair()?;
                let kind = ClientKind::Control(Arc::new(ours));
                let id = registry.clients.add(kind, Some(process), user)?;
                let client = registry.clients.get_mut(id);
                (client.relay, client.stack_id) = (Some(side), Some(stack));
                client.inspectable = Some(Inspectable::default());
                let options = ChannelOptions {
                    kinds: &[ChannelKind::Ring],
                    pairs: 1,
                    offloads: true,
                };
                // After an error, closing `theirs` removes the client.
                let (Channel::Ring(ring), mut fds) = registry.attach(id, interface, options)?
                else {
                    return Err(io::Error::from(io::ErrorKind::Unsupported).into());
                };
                fds.push(theirs.into());
                let (name, mtu) = (
                    &registry.interfaces[interface].name,
                    registry.interfaces[interface].mtu,
                );
                let message = ToRelay::Attach {
                    interface: name.clone(),
                    side,
                    mtu,
                    ring,
                };
                self.socket.send_with_fds(&message, &fds)?;
                id
            }
        };
        if self.is_current {
            let id = registry.clients.endpoint_of(client)?.id;
            (registry.workers)
                .all(move |it, _| it.switch().topology[interface].relay[side] = Some(id));
        }
        Ok(())
    }
}
