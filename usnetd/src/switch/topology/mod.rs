//! What the switch connects: the host, its interfaces, and the endpoints attached to those.

mod addresses;
mod endpoint;
mod interface;

use std::net::IpAddr;
use std::ops::{Index, IndexMut};

use usnet_control::Claim;
use usnet_packet::host::Addresses;
use usnet_packet::{Mac, Tuple, is_peer};

use super::claims::{ClaimError, Holder, Match};
use super::{EndpointId, EndpointMac, InterfaceId, Link, Seconds};
pub(crate) use addresses::HostAddresses;
use endpoint::Endpoint;
pub use endpoint::Rights;
pub(crate) use interface::{Address, Interface};

/// Indexed by [`InterfaceId`] and by [`EndpointId`].
#[derive(Debug, Default)]
pub(crate) struct Topology {
    has_kernel: bool,
    host: HostAddresses,
    interfaces: Vec<Interface>,
    endpoints: Vec<Option<Endpoint>>,
    /// Learned by this worker, and not yet announced to the others.
    learned_mac: Option<EndpointMac>,
}

impl Topology {
    pub(crate) fn new(has_kernel: bool) -> Self {
        Self {
            has_kernel,
            ..Self::default()
        }
    }

    #[inline(always)]
    pub(crate) fn has_kernel(&self) -> bool {
        self.has_kernel
    }

    #[inline(always)]
    pub(crate) fn host(&self) -> &HostAddresses {
        &self.host
    }

    pub(crate) fn set_addresses(&mut self, addresses: Addresses) {
        self.host = HostAddresses::new(addresses);
    }

    /// Whether the address is the host's, or that of an endpoint on the interface.
    pub(crate) fn is_local(&self, interface: InterfaceId, address: IpAddr) -> bool {
        self.host.has(address) || self[interface].claims().owners(address).next().is_some()
    }

    pub(crate) fn has_interface(&self, id: InterfaceId) -> bool {
        id.0 < self.interfaces.len()
    }

    pub(crate) fn clear_interface(&mut self, id: InterfaceId) {
        let len = self.interfaces.len().max(id.0 + 1);
        self.interfaces.resize_with(len, Interface::default);
        self[id] = Interface::default();
    }

    pub(crate) fn attach(&mut self, interface: InterfaceId, rights: Rights) -> EndpointId {
        let free = self.endpoints.iter().position(Option::is_none);
        let index = free.unwrap_or_else(|| {
            self.endpoints.push(None);
            self.endpoints.len() - 1
        });
        self.endpoints[index] = Some(Endpoint { interface, rights });
        let id = EndpointId(index as u16);
        self[interface].attach(id);
        id
    }

    pub(crate) fn detach(&mut self, id: EndpointId, now: Seconds) {
        let interface = self[id].interface;
        self[interface].detach(id, now);
        self.endpoints[usize::from(id.0)] = None;
    }

    pub(crate) fn reset_endpoint(&mut self, id: EndpointId, rights: Rights) {
        let interface = self[id].interface;
        self[interface].remove_endpoint_mac(id);
        self.endpoints[usize::from(id.0)] = Some(Endpoint { interface, rights });
    }

    pub(crate) fn endpoints_of_other_users(&self, user: u32) -> impl Iterator<Item = EndpointId> {
        let numbered = (0..).map(EndpointId).zip(&self.endpoints);
        numbered.filter_map(move |(id, slot)| (slot.as_ref()?.rights.user != user).then_some(id))
    }

    /// The user whose limits a link's frames count against: root, unless it is an endpoint.
    pub(crate) fn user_of(&self, link: Link) -> u32 {
        match link {
            Link::Endpoint(id) => self[id].rights.user,
            Link::Nic | Link::Host => 0,
        }
    }

    pub(crate) fn learn_mac(&mut self, interface: InterfaceId, mac: Mac, owner: EndpointId) {
        self[interface].set_endpoint_mac(owner, mac);
        self.learned_mac = Some((interface, mac, owner));
    }

    #[inline]
    pub(crate) fn take_learned_mac(&mut self) -> Option<EndpointMac> {
        self.learned_mac.take()
    }

    /// The most specific claim that covers a unicast tuple.
    #[inline]
    pub(crate) fn claim_for(&self, interface: InterfaceId, tuple: &Tuple) -> Option<Match<'_>> {
        let claims = self[interface].claims();
        claims.covering(tuple, self.host.has(tuple.local)).next()
    }

    /// The link that the claims give a new flow with this tuple to.
    pub(crate) fn receiver(&self, interface: InterfaceId, tuple: &Tuple) -> Option<Link> {
        Some(self.claim_for(interface, tuple)?.pick(tuple).link)
    }

    /// The endpoint as the holder of a claim that it asks for.
    pub(crate) fn holder(&self, id: EndpointId, claim: &Claim, shared: bool) -> Holder {
        let (rights, address) = (&self[id].rights, claim.address);
        Holder {
            link: Link::Endpoint(id),
            user: rights.user,
            share_key: shared.then_some(rights.process),
            owns_address: is_peer(address) && !self.host.has(address) && rights.may_own(address),
        }
    }

    pub(crate) fn add_claim(
        &mut self,
        id: EndpointId,
        claim: Claim,
        shared: bool,
    ) -> Result<(), ClaimError> {
        let (holder, interface) = (self.holder(id, &claim, shared), self[id].interface);
        // All interfaces share the host's addresses, so another user's claim on any of them counts.
        for (index, other) in self.interfaces.iter().enumerate() {
            if index != interface.0
                && holder.takes_host_port(&claim)
                && let mut rivals = other.claims().conflicts(&claim, &holder)
                && let Some(rival) = rivals.find(|rival| rival.user != holder.user)
            {
                return Err(ClaimError::Conflict(rival.link));
            }
        }
        self[interface].claims_mut().add(claim, holder)
    }
}

impl Index<InterfaceId> for Topology {
    type Output = Interface;

    #[inline(always)]
    fn index(&self, id: InterfaceId) -> &Interface {
        &self.interfaces[id.0]
    }
}

impl IndexMut<InterfaceId> for Topology {
    fn index_mut(&mut self, id: InterfaceId) -> &mut Interface {
        &mut self.interfaces[id.0]
    }
}

impl Index<EndpointId> for Topology {
    type Output = Endpoint;

    #[inline]
    fn index(&self, id: EndpointId) -> &Endpoint {
        let endpoint = self.endpoints[usize::from(id.0)].as_ref();
        endpoint.expect("an id is used only while its endpoint is attached")
    }
}
