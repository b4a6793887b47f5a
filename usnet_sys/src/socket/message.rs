//! Sends and receives messages on Unix and packet sockets, with any descriptors that they carry.
//!
//! nix's `sendmmsg` and `recvmmsg` need state on the heap. Its `recvmsg` hides the descriptors of a
//! truncated control message, which would let a sender leak descriptors into this process.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;

/// The most descriptors in a message: the kernel's `SCM_MAX_FD`.
const MAX_DESCRIPTORS: usize = 253;

/// An `SCM_RIGHTS` control message with room for the most descriptors that a sender can attach.
///
/// The kernel closes descriptors that do not fit, and does so on the receiving thread. A sender
/// could make that close block.
#[repr(C)]
pub struct ScmRights {
    header: libc::cmsghdr,
    descriptors: [RawFd; MAX_DESCRIPTORS],
}

impl Default for ScmRights {
    fn default() -> Self {
        // SAFETY: It is a plain C structure, for which zero is a valid value of every field.
        unsafe { std::mem::zeroed() }
    }
}

impl ScmRights {
    /// Makes `message` receive into this and into `buffer`, which is laid out as `iovec`.
    fn attach_with(&mut self, buffer: &mut IoSliceMut<'_>, message: &mut libc::msghdr) {
        (message.msg_iov, message.msg_iovlen) = (std::ptr::from_mut(buffer).cast(), 1);
        message.msg_control = std::ptr::from_mut(self).cast();
        message.msg_controllen = (size_of::<libc::cmsghdr>() + size_of_val(&self.descriptors)) as _;
    }

    /// Takes ownership of the received descriptors.
    ///
    /// # Safety
    ///
    /// This buffer must have been attached to `message`, the kernel must have received into that
    /// message, and this must be the first call since.
    unsafe fn take(&self, message: &libc::msghdr) -> Vec<OwnedFd> {
        // No socket of ours asks for other ancillary data, so `SCM_RIGHTS` can only come first.
        let header = &self.header;
        let is_rights =
            (header.cmsg_level, header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS);
        if message.msg_controllen == 0 || !is_rights {
            return Vec::new();
        }
        #[allow(clippy::unnecessary_cast, reason = "the length has 32 bits in musl")]
        let count = (header.cmsg_len as usize - size_of_val(header)) / size_of::<RawFd>();
        // SAFETY: The kernel has just opened each of these for us, and nothing else knows of them.
        let own = |&raw| unsafe { OwnedFd::from_raw_fd(raw) };
        self.descriptors[..count].iter().map(own).collect()
    }
}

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
    let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
    // SAFETY: Each of the first `count` headers points at two `IoSlice`s, which are laid out as
    // `iovec` and are only read.
    let sent = unsafe { libc::sendmmsg(fd, headers.as_mut_ptr(), count, flags as _) };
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
        rights.attach_with(buffer, &mut header.msg_hdr);
    }
    let (fd, count) = (socket.as_raw_fd(), rights.len().min(MAX_MESSAGES) as u32);
    let (flags, no_timeout) = (libc::MSG_DONTWAIT as _, std::ptr::null_mut());
    // SAFETY: Each of the first `count` headers points at its `ScmRights` and at one `IoSliceMut`,
    // which is laid out as `iovec`.
    let received = unsafe { libc::recvmmsg(fd, headers.as_mut_ptr(), count, flags, no_timeout) };
    *lengths = headers.map(|header| header.msg_len as usize);
    let received = Errno::result(received)? as usize;
    let filled = headers[..received].iter().zip(&*rights);
    // SAFETY: The kernel has just filled these headers in.
    let descriptors = filled.flat_map(|(header, rights)| unsafe { rights.take(&header.msg_hdr) });
    Ok((received, descriptors.collect()))
}

/// Receives one message, and adds its descriptors to `descriptors`. Returns its length and flags.
pub(super) fn receive(
    socket: BorrowedFd<'_>,
    bytes: &mut [u8],
    descriptors: &mut Vec<OwnedFd>,
) -> nix::Result<(usize, i32)> {
    // SAFETY: It is a plain C structure, for which zero is a valid value of every field.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    let (mut buffer, mut rights) = (IoSliceMut::new(bytes), ScmRights::default());
    rights.attach_with(&mut buffer, &mut message);
    // SAFETY: `message` points only at `buffer` and `rights`, with their true lengths.
    let len = unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, libc::MSG_CMSG_CLOEXEC) };
    let len = Errno::result(len)? as usize;
    // SAFETY: The kernel has just filled `message` in.
    descriptors.extend(unsafe { rights.take(&message) });
    Ok((len, message.msg_flags))
}
