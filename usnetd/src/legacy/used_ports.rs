//! Answers `QueryUsedPorts` from the switches' claims and flows.

use std::net::IpAddr;

use usnet_control::Protocol;

use super::messages::{Address, Answer, UsedPorts};
use crate::control::Registry;
use crate::port_map::PortRange;
use crate::switch::{InterfaceId, Switch};

/// The most entries in each of the two lists, so that the answer fits in one message.
const MAX_LISTED: usize = 450;

pub(super) fn answer(registry: &Registry) -> Answer {
    let mut all = [UsedPorts::new(), UsedPorts::new()];
    for id in registry.interfaces.ids() {
        for [listening, connected] in registry.workers.each(move |it, _| collect(it.switch(), id)) {
            all[0].extend(listening);
            all[1].extend(connected);
        }
    }
    let [listening, connected] = all.map(|list| list.into_iter().take(MAX_LISTED).collect());
    Answer::QueryUsedPortsAnswer {
        listening,
        connected,
    }
}

/// The listening ports are those of claims for any peer. The connected ones are those of claims for
/// certain peers, and of flows.
fn collect(switch: &Switch, interface: InterfaceId) -> [UsedPorts; 2] {
    let mut used = [UsedPorts::new(), UsedPorts::new()];
    let own = &switch.topology.host.all.own;
    let rows = switch.claims(interface).list_after(None).flatten();
    let claims = rows.flat_map(|(range, ..)| {
        let single = move |port| PortRange::new(range.first, &(port..=port)).first;
        range.ports().map(single)
    });
    for claim in claims.take(4 * MAX_LISTED) {
        // A wildcard address is listed as each of the host's addresses of its IP version.
        let is_wildcard = claim.address.is_unspecified();
        let is_covered = |it: &IpAddr| is_wildcard && it.is_ipv4() == claim.address.is_ipv4();
        let covered = own.iter().copied().filter(is_covered);
        let addresses = covered.chain((!is_wildcard).then_some(claim.address));
        let entries = addresses.flat_map(|it| Some((claim.protocol.0, Address(it), claim.port?)));
        let list = &mut used[usize::from(claim.remote.is_some())];
        list.extend(entries.take(MAX_LISTED.saturating_sub(list.len())));
    }
    let flows = switch.flows.table.iter().map(|(_, tuple, _)| tuple);
    let flows = flows.filter(|flow| Protocol(flow.protocol).has_ports());
    let entries = flows.map(|flow| (flow.protocol, Address(flow.local), flow.local_port));
    used[1].extend(entries.take(MAX_LISTED));
    used
}
