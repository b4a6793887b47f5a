//! Gives ports to links and takes them away, across all of the switch's tables.

use std::sync::Arc;

use usnet_control::Claim;
use usnet_packet::is_peer;

use super::{ClaimError, EndpointId, Grants, Holder, InterfaceId, Link, Seconds, Switch};

impl Switch {
    /// Replaces what the operator has granted on an interface. No claim may be
    /// [in the way](super::Claims::conflict_with).
    pub fn set_grants(&mut self, interface: InterfaceId, grants: Arc<Grants>, now: Seconds) {
        let (id, interface) = (interface, &mut self.interfaces[interface.0]);
        // The kernel's connections on an open port have no flows. They must not be reset before
        // the supervisor has reported them.
        if interface.claims.set_grants(grants) {
            interface.revoked = Some(now);
        }
        self.reconcile(id, None);
    }

    /// Gives an endpoint what it asks for, as far as the switch's own tables decide that.
    pub fn claim(&mut self, id: EndpointId, claim: Claim, shared: bool) -> Result<(), ClaimError> {
        match self.conflicting_flow_owner(id, &claim) {
            Some(rival) => Err(ClaimError::Conflict(rival)),
            None => self.insert_claim(id, claim, shared),
        }
    }

    fn holder(&self, id: EndpointId, claim: &Claim, shared: bool) -> Holder {
        let rights = &self.endpoint(id).rights;
        Holder {
            link: Link::Endpoint(id),
            user: rights.user,
            share: shared.then_some(rights.process),
            own_address: is_peer(claim.address)
                && !self.host.has(claim.address)
                && rights.may_own(claim.address),
        }
    }

    /// The first half of [`Self::claim`], on which workers may differ: another user's endpoint whose
    /// flows would win over the claim.
    pub fn conflicting_flow_owner(&self, id: EndpointId, claim: &Claim) -> Option<Link> {
        let holder =
            Some(self.holder(id, claim, false)).filter(|it| it.is_on_the_hosts_port(claim))?;
        let port = Some((claim.protocol.0, claim.port?));
        (0..).zip(&self.endpoints).find_map(|(number, other)| {
            other
                .as_ref()
                .filter(|other| other.rights.user != holder.user)?;
            let id = EndpointId(number);
            self.flows.any_of(id, port).and(Some(Link::Endpoint(id)))
        })
    }

    /// The second half, on which they agree. All interfaces share the host's addresses, so another
    /// user's claim on any of them is in the way.
    pub fn insert_claim(
        &mut self,
        id: EndpointId,
        claim: Claim,
        shared: bool,
    ) -> Result<(), ClaimError> {
        let (holder, interface) = (
            self.holder(id, &claim, shared),
            self.endpoint(id).interface.0,
        );
        let others = (0..)
            .zip(&self.interfaces)
            .filter(|&(other, _)| other != interface);
        let mut others = others.filter(|_| holder.is_on_the_hosts_port(&claim));
        match others.find_map(|(_, other)| other.claims.rival(&claim, &holder, true)) {
            Some(rival) => Err(ClaimError::Conflict(rival)),
            None => (self.interfaces[interface].claims.add(claim, holder))
                .inspect(|()| self.reconcile(InterfaceId(interface), Some(&claim))),
        }
    }

    /// Whether the endpoint is known to have the claim's port and address, for some peers.
    pub fn has_port(&self, id: EndpointId, claim: &Claim) -> bool {
        let claims = self.claims(self.endpoint(id).interface);
        claims.has_port(Link::Endpoint(id), claim, self.host.has(claim.address))
    }

    /// Ends a claim, and says whether the endpoint had it.
    pub fn release(&mut self, id: EndpointId, claim: &Claim) -> bool {
        let interface = self.endpoint(id).interface.0;
        let claims = &mut self.interfaces[interface].claims;
        let holder = claims.remove(claim, Link::Endpoint(id));
        holder.inspect(|_| self.reconcile(InterfaceId(interface), Some(claim)));
        holder.is_some()
    }
}
