//! Lists the kernel's TCP and UDP sockets with `sock_diag`, as `ss` does.

use std::io;

use netlink_packet_sock_diag::inet::{
    ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags,
};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, SockDiagMessage};
use usnet_sys::netlink::{NETLINK_SOCK_DIAG, Netlink};

/// Visits the IPv4 and IPv6 sockets in the given states. A non-zero `port` is only a hint: the
/// kernel may still list sockets on other ports.
pub(crate) fn visit(
    protocol: u8,
    states: StateFlags,
    port: u16,
    extensions: ExtensionFlags,
    mut visit: impl FnMut(InetResponse),
) -> io::Result<()> {
    let mut netlink = Netlink::open(NETLINK_SOCK_DIAG)?;
    let (v4, v6) = (SocketId::new_v4(), SocketId::new_v6());
    for (family, mut socket_id) in [(AF_INET, v4), (AF_INET6, v6)] {
        socket_id.source_port = port;
        let request = SockDiagMessage::InetRequest(InetRequest {
            family,
            protocol,
            extensions: extensions.clone(),
            states: states.clone(),
            socket_id,
        });
        netlink.dump_each(request, |answer| {
            if let SockDiagMessage::InetResponse(socket) = answer {
                visit(*socket);
            }
        })?;
    }
    Ok(())
}
