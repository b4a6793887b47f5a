//! `sendmmsg` and `recvmmsg`. Unlike nix's, these need no state on the heap.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;

use super::rights::ScmRights;

/// The most messages that [`send_many`] and [`receive_many`] move.
pub const MAX_MESSAGES: usize = 64;

/// Sends messages of two parts each without blocking, and returns how many were sent.
pub fn send_many(socket: BorrowedFd<'_>, messages: &[[IoSlice<'_>; 2]]) -> nix::Result<usize> {
    // SAFETY: It is a plain C structure, for which zero is a valid value of every field.
    let mut headers: [libc::mmsghdr; MAX_MESSAGES] = unsafe { std::mem::zeroed() };
    for (header, parts) in headers.iter_mut().zip(messages) {
        header.msg_hdr.msg_iov = parts.as_ptr().cast_mut().cast();
        header.msg_hdr.msg_iovlen = 2;
    }
    let (fd, count) = (socket.as_raw_fd(), messages.len().min(MAX_MESSAGES) as u32);
    // SAFETY: Each of the first `count` headers points at two `IoSlice`s, which are laid out as
    // `iovec` and are only read.
    let sent = unsafe {
        libc::sendmmsg(
            fd,
            headers.as_mut_ptr(),
            count,
            (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) as _,
        )
    };
    Ok(Errno::result(sent)? as usize)
}

/// Receives up to `rights.len()` messages without blocking, one into each buffer, and stores their
/// `lengths`. Returns how many arrived, and any descriptors that came with them.
pub fn receive_many(
    socket: BorrowedFd<'_>,
    buffers: &mut [IoSliceMut<'_>; MAX_MESSAGES],
    rights: &mut [ScmRights],
    lengths: &mut [usize; MAX_MESSAGES],
) -> nix::Result<(usize, Vec<OwnedFd>)> {
    // SAFETY: It is a plain C structure, for which zero is a valid value of every field.
    let mut headers: [libc::mmsghdr; MAX_MESSAGES] = unsafe { std::mem::zeroed() };
    for ((header, buffer), rights) in headers.iter_mut().zip(buffers).zip(&mut *rights) {
        rights.attach_to(&mut header.msg_hdr);
        header.msg_hdr.msg_iov = std::ptr::from_mut(buffer).cast();
        header.msg_hdr.msg_iovlen = 1;
    }
    let (fd, count, no_timeout) = (
        socket.as_raw_fd(),
        rights.len().min(MAX_MESSAGES) as u32,
        std::ptr::null_mut(),
    );
    // SAFETY: Each of the first `count` headers points at its `ScmRights` and at one `IoSliceMut`,
    // which is laid out as `iovec`.
    let received = unsafe {
        libc::recvmmsg(
            fd,
            headers.as_mut_ptr(),
            count,
            libc::MSG_DONTWAIT as _,
            no_timeout,
        )
    };
    *lengths = headers.map(|header| header.msg_len as usize);
    let received = Errno::result(received)? as usize;
    // SAFETY: The kernel has just filled these headers in.
    let descriptors = headers[..received]
        .iter()
        .zip(&*rights)
        .flat_map(|(header, rights)| unsafe { rights.take(&header.msg_hdr) });
    Ok((received, descriptors.collect()))
}
