//! `AF_XDP` sockets (the kernel's `Documentation/networking/af_xdp.rst`).

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use libc::{SOL_XDP, XDP_UMEM_COMPLETION_RING, XDP_UMEM_PGOFF_COMPLETION_RING};

use super::raw;
use crate::Mapping;

/// A socket's rings, numbered as in `struct xdp_mmap_offsets`.
#[derive(Clone, Copy)]
pub enum RingKind {
    /// Frames from the kernel.
    Receive = 0,
    /// Empty chunks for the kernel to receive into.
    Fill = 2,
    /// Chunks that the kernel has sent. It wants this ring even if the socket never sends.
    Completion = 3,
}

/// Opens a non-blocking socket.
pub fn open() -> io::Result<OwnedFd> {
    raw::open(libc::AF_XDP)
}

/// Gives the socket the memory for its frames, its UMEM.
pub fn register_umem(socket: BorrowedFd<'_>, memory: &Mapping, chunk_len: u32) -> io::Result<()> {
    // The kernel pins the pages and may write to them at any time, which a `Mapping` allows for.
    let region = libc::xdp_umem_reg_v1 {
        addr: memory.at(0, 0) as u64,
        len: memory.size() as u64,
        chunk_size: chunk_len,
        headroom: 0,
    };
    raw::set(socket, SOL_XDP, libc::XDP_UMEM_REG, &region)
}

/// Creates and maps a ring. Also returns the offsets in the mapping of the producer's index, the
/// consumer's index, the entries and the flags (`struct xdp_ring_offset`).
pub fn add_ring(
    socket: BorrowedFd<'_>,
    kind: RingKind,
    entries: u32,
    entry_len: usize,
) -> io::Result<(Mapping, [usize; 4])> {
    let (option, page) = match kind {
        RingKind::Receive => (libc::XDP_RX_RING, libc::XDP_PGOFF_RX_RING as u64),
        RingKind::Fill => (libc::XDP_UMEM_FILL_RING, libc::XDP_UMEM_PGOFF_FILL_RING),
        RingKind::Completion => (XDP_UMEM_COMPLETION_RING, XDP_UMEM_PGOFF_COMPLETION_RING),
    };
    raw::set(socket, SOL_XDP, option, &entries)?;
    let all: [u64; 16] = raw::get(socket, SOL_XDP, libc::XDP_MMAP_OFFSETS)?;
    let offsets @ [_, _, start, _] = all.as_chunks().0[kind as usize].map(|it| it as usize);
    let mapping = Mapping::shared(socket, page, start + entry_len * entries as usize)?;
    Ok((mapping, offsets))
}

/// Binds the socket to one queue of an interface.
pub fn bind(socket: BorrowedFd<'_>, interface: u32, queue: u32, flags: u16) -> io::Result<()> {
    let address = libc::sockaddr_xdp {
        sxdp_family: libc::AF_XDP as u16,
        sxdp_flags: flags,
        sxdp_ifindex: interface,
        sxdp_queue_id: queue,
        sxdp_shared_umem_fd: 0,
    };
    raw::bind(socket, &address)
}

/// How many arriving frames the kernel has dropped since the socket was opened.
pub fn dropped(socket: BorrowedFd<'_>) -> io::Result<u64> {
    let [rx_dropped, _, _, rx_ring_full, _, _]: [u64; 6] =
        raw::get(socket, SOL_XDP, libc::XDP_STATISTICS)?;
    Ok(rx_dropped + rx_ring_full)
}
