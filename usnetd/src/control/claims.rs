//! Makes and releases claims. The supervisor first checks that the kernel would let the client bind
//! the port, and the switches then check that no other link holds it.

use std::os::fd::BorrowedFd;
use std::rc::Rc;

use usnet_control::{Claim, Code, Protocol, Refusal};

use super::client::ClientId;
use super::clients::Clients;
use super::supervisor::SupervisorClient;
use crate::dataplane::Workers;
use crate::ipc::{BindRequest, PrivilegedRequest};
use crate::switch::{ClaimError, EndpointId, Link};

pub(super) struct ClaimBroker {
    workers: Workers,
    supervisor: Rc<SupervisorClient>,
}

impl ClaimBroker {
    pub(super) fn new(workers: Workers, supervisor: Rc<SupervisorClient>) -> Self {
        Self {
            workers,
            supervisor,
        }
    }

    /// Gets the supervisor's authorisation, unless the endpoint has the port already and brings no
    /// shadow socket that needs its filter.
    pub(super) fn authorise(
        &self,
        clients: &Clients,
        client: ClientId,
        claim: Claim,
        shadow: Option<BorrowedFd<'_>>,
    ) -> Result<(), Refusal> {
        let id = clients.endpoint_of(client)?.id;
        let has_port = self
            .workers
            .one(0, move |worker, _| worker.switch().has_port(id, &claim));
        match has_port && shadow.is_none() {
            true => Ok(()),
            false => self.request_bind(clients, client, claim, shadow),
        }
    }

    fn request_bind(
        &self,
        clients: &Clients,
        client: ClientId,
        claim: Claim,
        shadow: Option<BorrowedFd<'_>>,
    ) -> Result<(), Refusal> {
        let request = PrivilegedRequest::AuthoriseBind(BindRequest {
            claim,
            user: clients[client].user,
            process: clients[client].process,
            may_own: clients.rights(client).may_own(claim.address),
        });
        self.supervisor
            .request(request, shadow.as_slice())
            .map(drop)
    }

    /// Inserts an authorised claim into all switches, or into none.
    pub(super) fn insert(
        &self,
        id: EndpointId,
        claim: Claim,
        shared: bool,
    ) -> Result<(), ClaimError> {
        let workers = &self.workers;
        if workers.count() == 1 {
            return workers.all(move |worker, _| worker.switch().claim(id, claim, shared));
        }
        // Each worker has different flows, so all must be checked before any is changed.
        let owners =
            workers.each(move |worker, _| worker.switch().conflicting_flow_owner(id, &claim));
        match owners.flatten().next() {
            Some(owner) => Err(ClaimError::Conflict(owner)),
            None => workers.all(move |worker, _| worker.switch().insert_claim(id, claim, shared)),
        }
    }

    pub(super) fn release(&self, id: EndpointId, claim: Claim) -> Result<(), Refusal> {
        self.workers.drain(id);
        if self
            .workers
            .all(move |worker, _| worker.switch().release(id, &claim))
        {
            return Ok(());
        }
        let why = format_args!("this endpoint does not hold {claim}");
        Err(Refusal::new(Code::NotFound, why))
    }

    /// Authorises or refuses one flow of each endpoint that has sent from an unclaimed port. Returns
    /// whether there were any.
    pub(super) fn resolve_pending_binds(&self, clients: &Clients) -> bool {
        let pending = Vec::from_iter(
            self.workers
                .each(|worker, _| worker.pending_binds())
                .flatten(),
        );
        for &flow @ (id, tuple) in &pending {
            if let Some((client, owner)) = clients.owner_of(Link::Endpoint(id))
                && let Some(endpoint) = owner.endpoint
            {
                let claim = Claim::port(Protocol(tuple.protocol), tuple.local, tuple.local_port);
                let is_authorised = self.request_bind(clients, client, claim, None).is_ok();
                self.workers.all(move |worker, now| {
                    worker.resolve_bind(endpoint.interface, flow, is_authorised, now)
                });
            }
        }
        !pending.is_empty()
    }
}
