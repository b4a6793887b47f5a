//! `AF_PACKET` sockets (`packet(7)`).

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use libc::SOL_PACKET;

use super::raw;

/// Opens a non-blocking socket, which receives nothing until [`bind`].
pub fn open() -> io::Result<OwnedFd> {
    raw::open(libc::AF_PACKET)
}

/// Makes every frame, in both directions, have a virtio-net header.
pub fn use_vnet_header(socket: BorrowedFd<'_>) -> io::Result<()> {
    raw::set(socket, SOL_PACKET, libc::PACKET_VNET_HDR, &1)
}

/// Gives the socket a `TPACKET_V2` receive ring of `ring_len` bytes, for arriving frames only.
///
/// A frame that is too long for a slot is put on the socket's ordinary queue.
pub fn add_receive_ring(socket: BorrowedFd<'_>, ring_len: u32, slot_len: u32) -> io::Result<()> {
    const BLOCK_LEN: u32 = 64 << 10;
    let version = libc::tpacket_versions::TPACKET_V2 as u32;
    raw::set(socket, SOL_PACKET, libc::PACKET_VERSION, &version)?;
    raw::set(socket, SOL_PACKET, libc::PACKET_COPY_THRESH, &1)?;
    raw::set(socket, SOL_PACKET, libc::PACKET_IGNORE_OUTGOING, &1)?;
    let ring = libc::tpacket_req {
        tp_block_size: BLOCK_LEN,
        tp_block_nr: ring_len / BLOCK_LEN,
        tp_frame_size: slot_len,
        tp_frame_nr: ring_len / slot_len,
    };
    raw::set(socket, SOL_PACKET, libc::PACKET_RX_RING, &ring)
}

/// Binds the socket to one interface. It receives the frames of that `ethertype`: all for `ETH_P_ALL`,
/// and none for zero.
pub fn bind(socket: BorrowedFd<'_>, interface: u32, ethertype: u16) -> io::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: ethertype.to_be(),
        sll_ifindex: interface as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    raw::bind(socket, &address)
}

/// How many frames the kernel has dropped for lack of room since the last call.
pub fn take_dropped(socket: BorrowedFd<'_>) -> io::Result<u32> {
    raw::get(socket, SOL_PACKET, libc::PACKET_STATISTICS).map(|[_packets, drops]| drops)
}

/// Adds a unicast address to an interface's receive filter, for as long as the socket is open.
pub fn add_mac(socket: BorrowedFd<'_>, interface: u32, mac: [u8; 6]) -> io::Result<()> {
    const PACKET_MR_UNICAST: u16 = 3;
    let [a, b, c, d, e, f] = mac;
    let request = libc::packet_mreq {
        mr_ifindex: interface as i32,
        mr_type: PACKET_MR_UNICAST,
        mr_alen: 6,
        mr_address: [a, b, c, d, e, f, 0, 0],
    };
    raw::set(socket, SOL_PACKET, libc::PACKET_ADD_MEMBERSHIP, &request)
}
