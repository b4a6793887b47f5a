//! Connects `usnetctl` to the services whose sockets it lists, and keeps the counters that they report.
//! The daemon never waits for a service, and reads none of its answers.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;

use usnet_control::{COUNTERS, Code, Refusal, Reply};

use super::clients::{Client, ClientId, ClientKind, Clients};
use super::supervisor_client::OrRefusal;
use crate::switch::{EndpointId, Link};

/// The most `inspect` messages that a service may have left unread. Many more would fill its control
/// connection, and the next reply would then disconnect it.
const MAX_UNREAD: u8 = 8;

/// Takes a service's report. Counters with unknown names are ignored.
pub(super) fn take_report(
    client: &mut Client,
    inspections_read: u8,
    counters: &BTreeMap<String, u64>,
) {
    if let Some(state) = &mut client.inspectable {
        state.unread = state.unread.saturating_sub(inspections_read);
        state.counters = COUNTERS.map(|(name, _)| counters.get(name).copied());
    }
}

/// The counters of a client's latest report.
pub(super) fn counters(client: &Client) -> BTreeMap<String, u64> {
    let values = client.inspectable.iter().flat_map(|it| it.counters);
    let named = COUNTERS.iter().zip(values);
    named
        .filter_map(|(&(name, _), value)| Some((name.into(), value?)))
        .collect()
}

/// Passes `socket` to the service that has this endpoint. `process` guards against a reused number.
pub(super) fn connect(
    clients: &mut Clients,
    asker: ClientId,
    (endpoint, process): (u16, Option<i32>),
    socket: Option<BorrowedFd>,
) -> OrRefusal {
    let refuse = |code, why: &str| Err(Refusal::new(code, why));
    let Some(socket) = socket else {
        return refuse(Code::Invalid, "an inspect request needs a socket");
    };
    let (viewer, owner) = (
        clients[asker].user,
        clients.owner_of(Link::Endpoint(EndpointId(endpoint))),
    );
    let Some(service) = owner.filter(|&id| clients[id].process == process) else {
        return refuse(Code::NotFound, "that process has no such endpoint");
    };
    let service = clients.get_mut(service);
    if viewer != 0 && (viewer != service.user || service.relay.is_some()) {
        return refuse(
            Code::Denied,
            "only root may inspect another user's service; use sudo",
        );
    }
    let (Some(state), ClientKind::Control(control)) = (&mut service.inspectable, &service.kind)
    else {
        return refuse(Code::Invalid, "that endpoint cannot be inspected");
    };
    if state.unread == MAX_UNREAD || control.send_with_fds(&Reply::Inspect, &[socket]).is_err() {
        return refuse(
            Code::Limit,
            "that service has not read the earlier requests",
        );
    }
    state.unread += 1;
    Ok(())
}

/// Maps each endpoint that can be inspected to the lowest such endpoint of the same stack.
pub(super) fn first_endpoints(clients: &Clients) -> BTreeMap<EndpointId, u16> {
    let all = clients.table.values().filter(|it| it.inspectable.is_some());
    let all = all.filter_map(|it| Some((it.endpoint?.id, (it.user, it.process, it.stack_id))));
    let mut firsts = BTreeMap::new();
    let in_order = BTreeMap::from_iter(all).into_iter();
    in_order
        .map(|(id, stack)| (id, *firsts.entry(stack).or_insert(id.0)))
        .collect()
}
