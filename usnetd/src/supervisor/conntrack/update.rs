//! Deletes and refreshes the conntrack entries that firewall probes create.
//!
//! There is a request for every connection. For speed, the netlink messages are written straight
//! into one buffer, and sent together without asking for acknowledgements.

use std::net::IpAddr;

use socket2::Domain;
use usnet_packet::{Tuple, protocol};
use usnet_sys::netlink::Netlink;

use super::dump::{has_entries, netfilter};

/// The timeout in seconds that a refresh sets. The workers refresh each entry every 40 s.
const REFRESHED_TIMEOUT: u32 = 180;

/// `IPCTNL_MSG_CT_NEW`. Without `NLM_F_CREATE` it only changes an existing entry.
const CHANGE: u16 = 1 << 8;
/// `IPCTNL_MSG_CT_DELETE`.
const DELETE: u16 = 1 << 8 | 2;

/// `CTA_*` attribute types. A destination address has the type after that of the source.
const NESTED: u16 = 1 << 15;
const TUPLE: u16 = NESTED | 1;
const TIMEOUT: u16 = 7;
const TUPLE_IP: u16 = NESTED | 1;
const TUPLE_PROTO: u16 = NESTED | 2;
const V4_SOURCE: u16 = 1;
const V6_SOURCE: u16 = 3;
const PROTO_NUMBER: u16 = 1;
const SOURCE_PORT: u16 = 2;
const DESTINATION_PORT: u16 = 3;
/// The next two attribute types after each of these are the ICMP type and code.
const ICMP_ID: u16 = 4;
const ICMPV6_ID: u16 = 7;

/// Queues requests until [`Self::flush`].
#[derive(Default)]
pub(crate) struct ConntrackUpdates {
    socket: Option<Netlink>,
    requests: Vec<u8>,
}

/// Appends a netlink attribute whose payload `write` appends.
fn nest(buffer: &mut Vec<u8>, kind: u16, write: impl FnOnce(&mut Vec<u8>)) {
    let start = buffer.len();
    buffer.extend([0, kind].map(u16::to_ne_bytes).as_flattened());
    write(buffer);
    let len = (buffer.len() - start) as u16;
    buffer[start..][..2].copy_from_slice(&len.to_ne_bytes());
    buffer.resize(buffer.len().next_multiple_of(4), 0);
}

fn attribute(buffer: &mut Vec<u8>, kind: u16, value: &[u8]) {
    nest(buffer, kind, |buffer| buffer.extend(value));
}

/// Writes the tuple with the peer as source. Conntrack finds an entry by either direction.
fn write_tuple(buffer: &mut Vec<u8>, tuple: &Tuple) {
    nest(buffer, TUPLE_IP, |buffer| {
        for (offset, address) in [(0, tuple.remote), (1, tuple.local)] {
            match address {
                IpAddr::V4(it) => attribute(buffer, V4_SOURCE + offset, &it.octets()),
                IpAddr::V6(it) => attribute(buffer, V6_SOURCE + offset, &it.octets()),
            }
        }
    });
    nest(buffer, TUPLE_PROTO, |buffer| {
        attribute(buffer, PROTO_NUMBER, &[tuple.protocol]);
        let (identifier, echo_request) = match tuple.protocol {
            protocol::ICMP => (ICMP_ID, 8),
            protocol::ICMPV6 => (ICMPV6_ID, 128),
            _ => {
                attribute(buffer, SOURCE_PORT, &tuple.remote_port.to_be_bytes());
                return attribute(buffer, DESTINATION_PORT, &tuple.local_port.to_be_bytes());
            }
        };
        attribute(buffer, identifier, &tuple.remote_port.to_be_bytes());
        attribute(buffer, identifier + 1, &[echo_request]);
        attribute(buffer, identifier + 2, &[0]);
    });
}

impl ConntrackUpdates {
    pub(crate) fn delete(&mut self, tuple: &Tuple) {
        self.add(DELETE, tuple, None);
    }

    pub(crate) fn refresh(&mut self, tuple: &Tuple) {
        self.add(CHANGE, tuple, Some(REFRESHED_TIMEOUT));
    }

    fn add(&mut self, kind: u16, tuple: &Tuple, timeout: Option<u32>) {
        let buffer = &mut self.requests;
        let start = buffer.len();
        let family = Domain::for_address((tuple.local, 0).into());
        // `struct nlmsghdr`, whose length is not known yet, and `struct nfgenmsg`.
        buffer.extend([0; 4]);
        buffer.extend(kind.to_ne_bytes());
        buffer.extend((libc::NLM_F_REQUEST as u16).to_ne_bytes());
        buffer.extend([0; 8]);
        buffer.extend([i32::from(family) as u8, 0, 0, 0]);
        nest(buffer, TUPLE, |buffer| write_tuple(buffer, tuple));
        timeout.inspect(|seconds| attribute(buffer, TIMEOUT, &seconds.to_be_bytes()));
        let len = (buffer.len() - start) as u32;
        buffer[start..][..4].copy_from_slice(&len.to_ne_bytes());
    }

    pub(crate) fn flush(&mut self) {
        if !self.requests.is_empty() && has_entries() {
            self.socket = self.socket.take().or_else(|| netfilter().ok());
            let socket = self.socket.as_mut();
            if let Some(Err(error)) = socket.map(|it| it.send_unacknowledged(&self.requests)) {
                tracing::debug!("writing to conntrack: {error}");
            }
        }
        self.requests.clear();
    }
}
