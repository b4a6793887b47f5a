//! The read and write halves of a [`TcpStream`], like [`tokio::net::tcp`].

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::BufMut;
use tokio::io::{Interest, ReadBuf, Ready};

use super::TcpStream;
use crate::reactor::{Reactor, impl_async_read, impl_async_write, shutdown_write};
use crate::socket::Stream;

/// The borrowed read half, created by [`TcpStream::split`].
#[derive(Debug)]
pub struct ReadHalf<'a>(&'a TcpStream);

/// The borrowed write half, created by [`TcpStream::split`].
#[derive(Debug)]
pub struct WriteHalf<'a>(&'a TcpStream);

/// The owned read half, created by [`TcpStream::into_split`].
#[derive(Debug)]
pub struct OwnedReadHalf(Arc<TcpStream>);

/// The owned write half, created by [`TcpStream::into_split`]. Dropping it shuts down writing.
#[derive(Debug)]
pub struct OwnedWriteHalf(
    Arc<TcpStream>,
    /// Whether to shut down on drop.
    bool,
);

/// The error from `reunite` if the halves belong to different streams.
#[derive(Debug, thiserror::Error)]
#[error("tried to reunite halves that are not from the same socket")]
pub struct ReuniteError(pub OwnedReadHalf, pub OwnedWriteHalf);

impl TcpStream {
    /// Borrows the stream as two halves, to read and write concurrently within one task.
    pub fn split(&mut self) -> (ReadHalf<'_>, WriteHalf<'_>) {
        (ReadHalf(self), WriteHalf(self))
    }

    /// Splits the stream into two halves that can move to different tasks.
    pub fn into_split(self) -> (OwnedReadHalf, OwnedWriteHalf) {
        let stream = Arc::new(self);
        (OwnedReadHalf(stream.clone()), OwnedWriteHalf(stream, true))
    }
}

impl OwnedReadHalf {
    /// Joins the two halves into the original stream.
    pub fn reunite(self, other: OwnedWriteHalf) -> Result<TcpStream, ReuniteError> {
        if !Arc::ptr_eq(&self.0, &other.0) {
            return Err(ReuniteError(self, other));
        }
        other.forget();
        Ok(Arc::into_inner(self.0).expect("a stream has two halves"))
    }
}

impl OwnedWriteHalf {
    /// Joins the two halves into the original stream.
    pub fn reunite(self, other: OwnedReadHalf) -> Result<TcpStream, ReuniteError> {
        other.reunite(self)
    }

    /// Drops the write half without shutting down writing.
    pub fn forget(mut self) {
        self.1 = false;
    }
}

impl Drop for OwnedWriteHalf {
    fn drop(&mut self) {
        if self.1 {
            let _ = shutdown_write(self.parts().1);
        }
    }
}

/// Defines methods that forward to the `TcpStream`.
macro_rules! forward {
    ($([$($async:ident)? $(. $await:ident)?] $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)+) => {$(
        #[doc = concat!("See [`TcpStream::", stringify!($name), "`].")]
        pub $($async)? fn $name(&self, $($argument: $type),*) -> io::Result<$result> {
            self.0.$name($($argument),*)$(.$await)?
        }
    )+};
}

/// Adds what read and write halves have in common, and then `$methods`.
macro_rules! half {
    ($type:ty, $($methods:tt)+) => {
        impl $type {
            forward! {
                [async.await] ready(interest: Interest) -> Ready;
                [] peer_addr() -> SocketAddr;
                [] local_addr() -> SocketAddr;
            }
            $($methods)+

            fn parts(&self) -> (&Reactor, &dyn Stream) {
                self.0.parts()
            }
        }

        impl AsRef<TcpStream> for $type {
            fn as_ref(&self) -> &TcpStream {
                &self.0
            }
        }
    };
}

macro_rules! halves {
    ($($read:ty, $write:ty);+) => {$(
        half! { $read,
            forward! {
                [async.await] readable() -> ();
                [] try_read(buf: &mut [u8]) -> usize;
                [] try_read_vectored(bufs: &mut [IoSliceMut<'_>]) -> usize;
            }

            /// See [`TcpStream::try_read_buf`].
            pub fn try_read_buf<B: BufMut>(&self, buf: &mut B) -> io::Result<usize> {
                self.0.try_read_buf(buf)
            }

            /// See [`TcpStream::peek`].
            pub async fn peek(&mut self, buf: &mut [u8]) -> io::Result<usize> {
                self.0.peek(buf).await
            }

            /// See [`TcpStream::poll_peek`].
            pub fn poll_peek(&mut self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<usize>> {
                self.0.poll_peek(cx, buf)
            }
        }
        half! { $write,
            forward! {
                [async.await] writable() -> ();
                [] try_write(buf: &[u8]) -> usize;
                [] try_write_vectored(bufs: &[IoSlice<'_>]) -> usize;
            }
        }
        impl_async_read!($read);
        impl_async_write!($write);
    )+};
}

halves!(ReadHalf<'_>, WriteHalf<'_>; OwnedReadHalf, OwnedWriteHalf);
