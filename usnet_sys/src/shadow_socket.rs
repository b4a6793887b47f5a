//! Keeps the wire away from the kernel socket that stands beside a userspace listener.

use std::io;
use std::os::fd::BorrowedFd;

use nix::sys::socket::{SockType, getsockopt, sockopt};

/// Makes a listening or UDP socket ignore all that arrives on `interfaces`, for the rest of its life.
///
/// It then serves no peer there, and resets none, even when nothing stands between the NIC and the
/// kernel. Recent kernels ask for `CAP_NET_ADMIN` to put a filter on a TCP socket.
pub fn ignore_interfaces(twin: BorrowedFd<'_>, interfaces: &[u32]) -> io::Result<()> {
    let datagrams = getsockopt(&twin, sockopt::SockType)? == SockType::Datagram;
    if !datagrams && !getsockopt(&twin, sockopt::AcceptConn)? {
        return Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            "the socket is not listening",
        ));
    }
    crate::socket::drop_where(twin, libc::SKF_AD_IFINDEX, interfaces, None)
}
