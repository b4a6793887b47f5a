//! Lists the kernel's TCP and UDP sockets with `sock_diag`, as `ss` does.

use std::io;

use netlink_packet_core::{NetlinkDeserializable, NetlinkHeader, NetlinkSerializable};
use netlink_packet_sock_diag::inet::{
    ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags,
};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, SockDiagMessage, TCP_ESTABLISHED, TCP_SYN_SENT};
use usnet_packet::{Tuple, protocol};
use usnet_sys::netlink::{NETLINK_SOCK_DIAG, Netlink};

/// A message, followed by an `INET_DIAG_REQ_BYTECODE` attribute if there is a port. The kernel then
/// skips all sockets on other ports. The port in the request itself does not hold for bound sockets.
struct OnPort(SockDiagMessage, Option<u16>);

impl OnPort {
    fn attribute(&self) -> Vec<u8> {
        const BYTECODE: u16 = 1;
        const SOURCE_PORT_EQUALS: u8 = 11;
        // A match jumps 8 bytes to the program's end, and a mismatch beyond it.
        let (length, on_match, on_mismatch) = (12_u16, 8, 12_u16);
        let test = [[SOURCE_PORT_EQUALS, on_match], on_mismatch.to_ne_bytes()];
        let header = [length, BYTECODE].map(u16::to_ne_bytes);
        let words = |port: u16| {
            [header, test, [0, port].map(u16::to_ne_bytes)]
                .concat()
                .concat()
        };
        self.1.map(words).unwrap_or_default()
    }
}

impl NetlinkSerializable for OnPort {
    fn message_type(&self) -> u16 {
        self.0.message_type()
    }

    fn buffer_len(&self) -> usize {
        self.0.buffer_len() + self.attribute().len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        let (message, attribute) = buffer.split_at_mut(self.0.buffer_len());
        self.0.serialize(message);
        attribute.copy_from_slice(&self.attribute());
    }
}

impl NetlinkDeserializable for OnPort {
    type Error = <SockDiagMessage as NetlinkDeserializable>::Error;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, Self::Error> {
        SockDiagMessage::deserialize(header, payload).map(|message| Self(message, None))
    }
}

/// Whether a TCP socket is connecting on this tuple, or a UDP socket is connected on it. It takes a
/// `NETLINK_SOCK_DIAG` socket, and does not search the table.
pub(crate) fn awaits_reply(netlink: &mut Netlink, tuple: &Tuple) -> bool {
    // The kernel takes a UDP request's addresses the other way round.
    let (id, state) = match tuple.protocol {
        protocol::TCP => (*tuple, TCP_SYN_SENT),
        _ => (tuple.reversed(), TCP_ESTABLISHED),
    };
    let request = SockDiagMessage::InetRequest(InetRequest {
        family: if id.local.is_ipv4() {
            AF_INET
        } else {
            AF_INET6
        },
        protocol: id.protocol,
        extensions: ExtensionFlags::empty(),
        states: StateFlags::all(),
        socket_id: SocketId {
            source_port: id.local_port,
            destination_port: id.remote_port,
            source_address: id.local,
            destination_address: id.remote,
            interface_id: 0,
            // `INET_DIAG_NOCOOKIE`.
            cookie: [0xff; 8],
        },
    });
    let answer = netlink.request(request, 0).unwrap_or_default().pop();
    matches!(answer, Some(SockDiagMessage::InetResponse(socket)) if socket.header.state == state)
}

/// Visits the IPv4 and IPv6 sockets in the given states, on one local `port` or on all.
pub(crate) fn visit(
    protocol: u8,
    states: StateFlags,
    port: Option<u16>,
    extensions: ExtensionFlags,
    mut visit: impl FnMut(InetResponse),
) -> io::Result<()> {
    let mut netlink = Netlink::open(NETLINK_SOCK_DIAG)?;
    let (v4, v6) = (SocketId::new_v4(), SocketId::new_v6());
    for (family, mut socket_id) in [(AF_INET, v4), (AF_INET6, v6)] {
        socket_id.source_port = port.unwrap_or(0);
        let request = SockDiagMessage::InetRequest(InetRequest {
            family,
            protocol,
            extensions: extensions.clone(),
            states: states.clone(),
            socket_id,
        });
        netlink.dump_each(OnPort(request, port), |OnPort(answer, _)| {
            if let SockDiagMessage::InetResponse(socket) = answer {
                visit(*socket);
            }
        })?;
    }
    Ok(())
}
