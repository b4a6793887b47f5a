//! Makes and releases claims. The supervisor first checks that the kernel would let the client bind
//! the port, and the switches then check that no other link holds it.

use std::os::fd::BorrowedFd;

use usnet_control::{Claim, Code, Protocol, Refusal};

use super::clients::Clients;
use super::supervisor::SupervisorClient;
use crate::dataplane::Workers;
use crate::ipc::{BindRequest, PrivilegedRequest};
use crate::switch::{ClaimError, EndpointId, Link};

/// `shadow` is the client's kernel socket on the port, on which the supervisor puts its filter.
pub(super) fn authorise(
    supervisor: &SupervisorClient,
    request: BindRequest,
    shadow: Option<BorrowedFd<'_>>,
) -> Result<(), Refusal> {
    let request = PrivilegedRequest::AuthoriseBind(request);
    supervisor.request(request, shadow.as_slice()).map(drop)
}

/// Inserts an authorised claim into all switches, or into none.
pub(super) fn insert(
    workers: &Workers,
    id: EndpointId,
    claim: Claim,
    shared: bool,
) -> Result<(), ClaimError> {
    if workers.count() == 1 {
        return workers.all(move |worker, _| worker.switch().claim(id, claim, shared));
    }
    // Each worker has different flows, so all must be checked before any is changed.
    let owners = workers.each(move |worker, _| worker.switch().conflicting_flow_owner(id, &claim));
    match owners.flatten().next() {
        Some(owner) => Err(ClaimError::Conflict(owner)),
        None => workers.all(move |worker, _| worker.switch().insert_claim(id, claim, shared)),
    }
}

pub(super) fn release(workers: &Workers, id: EndpointId, claim: Claim) -> Result<(), Refusal> {
    workers.drain(id);
    if workers.all(move |worker, _| worker.switch().release(id, &claim)) {
        return Ok(());
    }
    let why = format_args!("this endpoint does not hold {claim}");
    Err(Refusal::new(Code::NotFound, why))
}

/// Authorises or refuses one flow of each endpoint that has sent from an unclaimed port. Returns
/// whether there were any.
pub(crate) fn resolve_pending_binds(
    workers: &Workers,
    supervisor: &SupervisorClient,
    clients: &Clients,
) -> bool {
    let pending = Vec::from_iter(workers.each(|worker, _| worker.pending_binds()).flatten());
    for &bind in &pending {
        if let Some((client, _)) = clients.owner_of(Link::Endpoint(bind.sender)) {
            let tuple = bind.tuple;
            let claim = Claim::port(Protocol(tuple.protocol), tuple.local, tuple.local_port);
            let allowed = authorise(supervisor, clients.bind_request(client, claim), None).is_ok();
            workers.all(move |worker, now| worker.resolve_bind(bind, allowed, now));
        }
    }
    !pending.is_empty()
}
