//! Makes and ends an endpoint's claims. A batch of claims costs one request to the supervisor.

use std::collections::BTreeSet;
use std::os::fd::BorrowedFd;

use usnet_control::{Claim, Code, Protocol, Refusal, WantedClaim};

use super::clients::{ClientEndpoint, ClientId};
use super::registry::Registry;
use super::supervisor_client::OrRefusal;
use crate::dataplane::{Worker, Workers};
use crate::ipc::{BindRequest, BindRequests, PrivilegedReply, PrivilegedRequest};
use crate::switch::{ClaimError, EndpointId, InterfaceId, Link, Terms};

/// Why a claim was not made.
pub(crate) struct Failure {
    pub(crate) refusal: Refusal,
    /// The client that holds the port, if that is the reason.
    pub(super) rival: Option<ClientId>,
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let rival = None;
        Self { refusal, rival }
    }
}

/// Makes each claim that the supervisor authorises, unless another link holds its port. `sockets` are
/// the client's kernel sockets, to which the claims refer.
pub(crate) fn claim(
    registry: &mut Registry,
    client: ClientId,
    wanted: &[WantedClaim],
    sockets: &[BorrowedFd],
) -> OrRefusal<Vec<Result<(), Failure>>> {
    let ClientEndpoint { interface, id, .. } = registry.clients.endpoint_of(client)?;
    let authorised = authorise(registry, client, wanted, sockets)?;
    let with_terms = |(wanted, has_shadow): (&WantedClaim, OrRefusal<bool>)| {
        let terms = Terms {
            shared: wanted.shared,
            has_shadow: has_shadow.map_err(ClaimError::Refused)?,
            keeps_port: wanted.keep,
        };
        Ok((wanted.claim, terms))
    };
    let claims = Vec::from_iter(wanted.iter().zip(authorised).map(with_terms));
    let mut outcomes = insert(&registry.workers, id, claims.clone());
    // A restarted service can claim its port before we have seen its old process end.
    while let Some(dead) = outcomes.iter().find_map(|it| dead_rival(registry, it)) {
        registry.remove_client(dead);
        outcomes = insert(&registry.workers, id, claims.clone());
    }
    let groups = Vec::from_iter(wanted.iter().map(|it| it.claim).filter(Claim::joins_group));
    let joined = match groups.is_empty() {
        true => Ok(()),
        false => registry
            .interfaces
            .sync_groups(interface, &registry.supervisor),
    };
    if joined.is_err() {
        release(registry, client, &groups)?;
    }
    let explain = |(wanted, outcome): (&WantedClaim, Result<(), ClaimError>)| match outcome {
        Ok(()) if wanted.claim.joins_group() => Ok(joined.clone()?),
        Ok(()) => Ok(()),
        Err(ClaimError::Refused(refusal)) => Err(refusal.into()),
        Err(ClaimError::Conflict(holder)) => Err(Failure {
            refusal: in_use(wanted.claim, holder),
            rival: registry.clients.owner_of(holder),
        }),
    };
    Ok(wanted.iter().zip(outcomes).map(explain).collect())
}

/// As [`claim`], for a claim that is not shared and has no kernel socket.
pub(crate) fn claim_one(registry: &mut Registry, client: ClientId, claim: Claim) -> OrRefusal {
    let outcomes = self::claim(registry, client, &[claim.into()], &[])?;
    outcomes
        .into_iter()
        .try_for_each(|it| it.map_err(|it| it.refusal))
}

fn in_use(claim: Claim, holder: Link) -> Refusal {
    let remedy = match holder {
        Link::Kernel => "; pass a kernel socket on that port, or close it with `usnetctl revoke`",
        _ => "",
    };
    Refusal::new(
        Code::InUse,
        format_args!("{claim} is held by {holder}{remedy}"),
    )
}

fn dead_rival(registry: &Registry, outcome: &Result<(), ClaimError>) -> Option<ClientId> {
    let &Err(ClaimError::Conflict(holder)) = outcome else {
        return None;
    };
    (registry.clients.owner_of(holder)).filter(|&owner| registry.clients[owner].has_ended())
}

/// Has the supervisor check that the kernel would let the client bind each port, and put its filter on
/// the `sockets`. Returns for each claim whether it has a socket on its port.
pub(super) fn authorise(
    registry: &Registry,
    client: ClientId,
    wanted: &[WantedClaim],
    sockets: &[BorrowedFd],
) -> OrRefusal<Vec<OrRefusal<bool>>> {
    let ClientEndpoint { interface, id, .. } = registry.clients.endpoint_of(client)?;
    let client = &registry.clients[client];
    // A further claim on a port that the endpoint holds needs no authorisation.
    if let &[
        WantedClaim {
            claim,
            socket: None,
            ..
        },
    ] = wanted
        && registry
            .workers
            .one(0, move |worker, _| worker.switch().has_port(id, &claim))
    {
        return Ok(vec![Ok(false)]);
    }
    let rights = client.rights(&registry.config.allowed_addresses);
    // On a port that is open to it, the kernel may have begun handshakes on the socket, which a filter
    // would leave hanging. An inherited socket may also have to serve the kernel again.
    let is_kernels_too = |&WantedClaim { claim, .. }: &WantedClaim| {
        let is_open = move |worker: &mut Worker, _| {
            worker.switch().claims(interface).is_open_to_kernel(&claim)
        };
        claim.protocol == Protocol::TCP && registry.workers.one(0, is_open)
    };
    let to_request = |wanted: &WantedClaim| BindRequest {
        needs_filter: !is_kernels_too(wanted),
        claim: wanted.claim,
        socket: wanted.socket,
        may_own: rights.may_own(wanted.claim.address),
    };
    let request = PrivilegedRequest::AuthoriseBinds(BindRequests {
        user: client.user,
        process: client.process,
        binds: wanted.iter().map(to_request).collect(),
    });
    match registry.supervisor.request(request, sockets)? {
        (PrivilegedReply::Binds(answers), _) if answers.len() == wanted.len() => Ok(answers),
        _ => Err(Refusal::new(
            Code::Failed,
            "the supervisor's reply does not fit",
        )),
    }
}

/// Inserts each authorised claim into all switches, or into none.
fn insert(
    workers: &Workers,
    id: EndpointId,
    mut claims: Vec<Result<(Claim, Terms), ClaimError>>,
) -> Vec<Result<(), ClaimError>> {
    let check = move |worker: &mut Worker, entry: Result<(Claim, Terms), ClaimError>| match worker
        .switch()
        .conflicting_flow_owner(id, &entry.clone()?.0)
    {
        Some(owner) => Err(ClaimError::Conflict(owner)),
        None => entry,
    };
    // Each worker has different flows, so all must be checked before any is changed.
    let is_alone = workers.count() == 1;
    for number in (0..workers.count()).filter(|_| !is_alone) {
        let check_all =
            move |worker: &mut Worker, _| claims.into_iter().map(|it| check(worker, it)).collect();
        claims = workers.one(number, check_all);
    }
    workers.all(move |worker, _| {
        Vec::from_iter(claims.into_iter().map(|entry| {
            let (claim, terms) = if is_alone {
                check(worker, entry)
            } else {
                entry
            }?;
            worker.switch().insert_claim(id, claim, terms)
        }))
    })
}

/// Ends claims, after forwarding what the endpoint has sent. Returns how many of them it had.
pub(crate) fn release(
    registry: &mut Registry,
    client: ClientId,
    claims: &[Claim],
) -> OrRefusal<usize> {
    let ClientEndpoint { interface, id, .. } = registry.clients.endpoint_of(client)?;
    if claims.is_empty() {
        return Ok(0);
    }
    registry.workers.drain(id);
    let with_listener = |&claim: &Claim| (claim, has_listener(registry, (interface, id), claim));
    let ending = Vec::from_iter(BTreeSet::from_iter(claims).into_iter().map(with_listener));
    let released = registry.workers.all(move |worker, now| {
        let switch = worker.switch();
        let held = ending.into_iter().filter(|&(claim, has_listener)| {
            let was_held = switch.release(id, &claim);
            if let Some(has_listener) = has_listener.filter(|_| was_held) {
                switch.settle_port(id, claim, has_listener, now);
            }
            was_held
        });
        held.count()
    });
    if claims.iter().any(Claim::joins_group) {
        registry.sync_groups_or_warn(interface);
    }
    Ok(released)
}

/// For a TCP claim that the endpoint shares, whether a kernel socket still listens there. It may be that of
/// the next process, whose `listen` has returned before its claim has reached us.
fn has_listener(
    registry: &Registry,
    (interface, id): (InterfaceId, EndpointId),
    claim: Claim,
) -> Option<bool> {
    let is_sharer = move |worker: &mut Worker, _| {
        let holders = worker.switch().claims(interface).holders(&claim);
        (holders.iter()).any(|it| it.link == Link::Endpoint(id) && it.is_shared())
    };
    (claim.protocol == Protocol::TCP && registry.workers.one(0, is_sharer)).then(|| {
        let reply = (registry.supervisor).request(PrivilegedRequest::FindListener(claim), &[]);
        matches!(reply, Ok((PrivilegedReply::HasListener(true), _)))
    })
}

/// For each endpoint that has sent from an unclaimed port, asks the supervisor whether it may bind that
/// port. Returns whether any endpoint was waiting.
pub(crate) fn resolve_pending_binds(registry: &Registry) -> bool {
    let workers = &registry.workers;
    let pending = Vec::from_iter(workers.each(|worker, _| worker.pending_binds()).flatten());
    for &bind @ (sender, tuple) in &pending {
        if let Some(client) = registry.clients.owner_of(Link::Endpoint(sender)) {
            let claim = Claim::port(Protocol(tuple.protocol), tuple.local, tuple.local_port);
            let answers = authorise(registry, client, &[claim.into()], &[]);
            let is_allowed = answers.is_ok_and(|all| all.iter().all(Result::is_ok));
            workers.all(move |worker, now| worker.resolve_bind(bind, is_allowed, now));
        }
    }
    !pending.is_empty()
}
