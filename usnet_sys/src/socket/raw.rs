//! Untyped socket calls, on which the typed ones in this folder are built.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;

use nix::errno::Errno;
use socket2::{Socket, Type};

/// Opens a non-blocking raw socket. With protocol 0 it receives nothing until it is bound.
pub(super) fn open(family: i32) -> io::Result<OwnedFd> {
    Socket::new(family.into(), Type::RAW.nonblocking(), None).map(Into::into)
}

/// `setsockopt`. It stays private because some options hold a pointer that the kernel follows.
pub(super) fn set<T>(socket: BorrowedFd<'_>, level: i32, name: i32, value: &T) -> io::Result<()> {
    let (pointer, len) = (ptr::from_ref(value).cast(), size_of::<T>() as _);
    // SAFETY: The kernel reads at most `len` bytes at `pointer`.
    Errno::result(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, len) })?;
    Ok(())
}

/// `getsockopt`, for an option that consists of up to `N` integers. The rest stay zero.
pub(super) fn get<T: Integer, const N: usize>(
    socket: BorrowedFd<'_>,
    level: i32,
    name: i32,
) -> io::Result<[T; N]> {
    let mut value = [T::default(); N];
    let (mut len, pointer) = (size_of_val(&value) as _, value.as_mut_ptr().cast());
    // SAFETY: The kernel writes at most `len` bytes at `pointer`, and any bytes are valid integers.
    Errno::result(unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, pointer, &mut len) })?;
    Ok(value)
}

/// A type for which every bit pattern is valid.
pub(super) trait Integer: Copy + Default {}
impl Integer for u32 {}
impl Integer for u64 {}

/// `bind`, with any kind of `sockaddr`.
pub(super) fn bind<T>(socket: BorrowedFd<'_>, address: &T) -> io::Result<()> {
    let (pointer, len) = (ptr::from_ref(address).cast(), size_of::<T>() as _);
    // SAFETY: The kernel reads at most `len` bytes at `pointer`.
    Errno::result(unsafe { libc::bind(socket.as_raw_fd(), pointer, len) })?;
    Ok(())
}

/// The memory used by messages that a Unix socket has sent and its receivers have not read
/// (`SIOCOUTQ`).
pub fn unread_bytes(socket: BorrowedFd<'_>) -> io::Result<usize> {
    queue_len(socket, Queue::Send)
}

pub(super) enum Queue {
    Receive,
    Send,
}

/// `SIOCINQ` or `SIOCOUTQ`, which libc has by other names.
pub(super) fn queue_len(socket: BorrowedFd<'_>, queue: Queue) -> io::Result<usize> {
    let request = match queue {
        Queue::Receive => libc::FIONREAD,
        Queue::Send => libc::TIOCOUTQ,
    };
    let mut bytes: libc::c_int = 0;
    // SAFETY: Both requests write one integer.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), request, &mut bytes) })?;
    Ok(bytes as usize)
}
