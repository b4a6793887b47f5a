//! Keeps the switch and the kernel's connection state in step.
//!
//! This file lists the kernel's connections for the switch, from the socket table and from a `dump`
//! of conntrack. `update` goes the other way: it maintains conntrack's entries for services.

mod dump;
mod update;

use std::io;
use std::time::Duration;

use netlink_packet_sock_diag::constants::TCP_TIME_WAIT;
use netlink_packet_sock_diag::inet::{ExtensionFlags, StateFlags};
use usnet_packet::host::Addresses;
use usnet_packet::{Tuple, protocol};
use usnet_sys::Context;
use usnet_sys::netlink::Netlink;

use crate::host::socket_table;
use crate::ipc::{Command, MAX_CONNECTIONS};
use crate::switch::{KernelConnection, Seconds};
use dump::has_remote_peer;
pub(super) use dump::{netfilter, request};
pub(super) use update::ConntrackUpdates;

/// How often the sockets are listed. No flow has a shorter timeout.
pub(super) const SYNC_INTERVAL: Duration = Duration::from_secs(20);
/// How long a socket's flow lives after the socket was last listed.
const FLOW_TIMEOUT: Seconds = 3 * SYNC_INTERVAL.as_secs() as Seconds;

/// Calls `send` with the commands that list the kernel's connected sockets. `own` are the host's
/// addresses.
///
/// With `adopt`, the connections that only conntrack knows, such as those of containers behind NAT,
/// are listed too. Their flows need no refreshing, since they time out no sooner than in conntrack.
pub(super) fn list_connections(
    own: &Addresses,
    adopt: bool,
    mut send: impl FnMut(Command),
) -> io::Result<()> {
    let (mut page, mut of_services) = (Vec::new(), Vec::new());
    let mut add = |connection| {
        page.push(connection);
        if page.len() == MAX_CONNECTIONS {
            let list = std::mem::take(&mut page);
            send(Command::KernelConnections { list, adopt });
        }
    };
    let mut listed = connected_sockets(own, &mut add).context("reading the kernel's sockets");
    if adopt && listed.is_ok() {
        listed = dump::visit(|entry| match entry.service_tuples(own) {
            Some(tuples) => of_services.push(tuples),
            None => entry.inbound_flows(own, FLOW_TIMEOUT).for_each(&mut add),
        })
        .context("reading conntrack");
    }
    if !page.is_empty() {
        send(Command::KernelConnections { list: page, adopt });
    }
    // Each entry has two tuples, so half as many fit in a message.
    for page in of_services.chunks(MAX_CONNECTIONS / 2) {
        send(Command::ServiceConnections(page.into()));
    }
    listed
}

/// The connection of a socket that [waits for a reply](socket_table::awaits_reply) on this tuple.
pub(super) fn find_socket(sock_diag: &mut Netlink, tuple: Tuple) -> Option<KernelConnection> {
    socket_table::awaits_reply(sock_diag, &tuple).then_some(KernelConnection {
        tuple,
        timeout: FLOW_TIMEOUT,
        has_socket: true,
        is_time_wait: false,
    })
}

/// Visits the TCP and UDP sockets that are connected to another host.
fn connected_sockets(own: &Addresses, mut add: impl FnMut(KernelConnection)) -> io::Result<()> {
    // This includes TIME-WAIT, in which the kernel still acknowledges a retransmitted FIN.
    let tcp = StateFlags::all() - StateFlags::LISTEN - StateFlags::CLOSE;
    let udp = StateFlags::ESTABLISHED;
    for (protocol, states) in [(protocol::TCP, tcp), (protocol::UDP, udp)] {
        socket_table::visit(protocol, states, None, ExtensionFlags::empty(), |socket| {
            let id = socket.header.socket_id;
            let tuple = Tuple {
                protocol,
                local: id.source_address.to_canonical(),
                local_port: id.source_port,
                remote: id.destination_address.to_canonical(),
                remote_port: id.destination_port,
            };
            if has_remote_peer(&tuple, own) {
                add(KernelConnection {
                    tuple,
                    timeout: FLOW_TIMEOUT,
                    has_socket: true,
                    is_time_wait: socket.header.state == TCP_TIME_WAIT,
                });
            }
        })?;
    }
    Ok(())
}
