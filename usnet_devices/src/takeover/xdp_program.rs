//! Attaches and detaches the XDP program. It outlives its process, since many drivers reset the link
//! when they get their first program or lose it, but not when one replaces another.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use netlink_packet_route::link::{LinkAttribute, LinkXdp};
use usnet_sys::netlink::Netlink;

use crate::host::netdev::Netdev;

const XDP_FLAGS_UPDATE_IF_NOEXIST: u32 = 1;
/// Never generic XDP: it drops large segments, and would see the frames that we reinject.
const XDP_FLAGS_DRV_MODE: u32 = 1 << 2;

/// Attaches `program`. It replaces one whose id is in `ours`, and fails if there is another.
pub(super) fn attach(
    netlink: &mut Netlink,
    nic: &Netdev,
    program: BorrowedFd<'_>,
    ours: &[u32],
) -> io::Result<()> {
    let flags = match nic.xdp_program.is_some_and(|id| ours.contains(&id)) {
        true => XDP_FLAGS_DRV_MODE,
        false => XDP_FLAGS_DRV_MODE | XDP_FLAGS_UPDATE_IF_NOEXIST,
    };
    let attributes = vec![LinkXdp::Fd(program.as_raw_fd()), LinkXdp::Flags(flags)];
    nic.set(netlink, LinkAttribute::Xdp(attributes))
}

/// Detaches the NIC's program if its id is in `ours`.
pub(super) fn detach(netlink: &mut Netlink, nic: u32, ours: &[u32]) -> io::Result<()> {
    let is_ours = |nic: &Netdev| nic.xdp_program.is_some_and(|id| ours.contains(&id));
    let attributes = vec![LinkXdp::Fd(-1), LinkXdp::Flags(XDP_FLAGS_DRV_MODE)];
    let nic = Netdev::find(netlink, nic)?.filter(is_ours);
    nic.map_or(Ok(()), |it| it.set(netlink, LinkAttribute::Xdp(attributes)))
}
