//! `AsyncRead` and `AsyncWrite` for any type that has `fn parts(&self) -> (&Reactor, &dyn Stream)`.

use std::io::{self, ErrorKind};
use std::net::Shutdown;

use crate::socket::Stream;

/// Sends a FIN. As in Tokio, it is no error if the connection is already closed.
pub(crate) fn shutdown_write(stream: &dyn Stream) -> io::Result<()> {
    match stream.shutdown(Shutdown::Write) {
        Err(error) if error.kind() == ErrorKind::NotConnected => Ok(()),
        outcome => outcome,
    }
}

macro_rules! impl_async_read {
    ($type:ty) => {
        impl tokio::io::AsyncRead for $type {
            fn poll_read(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                buf: &mut tokio::io::ReadBuf<'_>,
            ) -> Poll<io::Result<()>> {
                let (reactor, stream) = self.parts();
                let read = || stream.read_into(buf.remaining(), &mut |bytes| buf.put_slice(bytes));
                reactor
                    .poll(cx, $crate::reactor::READABLE, read)
                    .map_ok(drop)
            }
        }
    };
}

macro_rules! impl_async_write {
    ($type:ty) => {
        impl tokio::io::AsyncWrite for $type {
            fn poll_write(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                buf: &[u8],
            ) -> Poll<io::Result<usize>> {
                let (reactor, stream) = self.parts();
                reactor.poll(cx, $crate::reactor::WRITABLE, || stream.write(buf))
            }

            fn poll_write_vectored(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                bufs: &[io::IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                let (reactor, stream) = self.parts();
                reactor.poll(cx, $crate::reactor::WRITABLE, || {
                    stream.write_vectored(bufs)
                })
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(Ok(()))
            }

            fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready($crate::reactor::shutdown_write(self.parts().1))
            }
        }
    };
}

pub(crate) use {impl_async_read, impl_async_write};
