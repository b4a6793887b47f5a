//! The methods that Tokio's socket types have in common.

/// Adds the conversions to a type with the fields `io` and `socket`. `$inner` is the field of
/// the blocking type that holds its `Arc`.
macro_rules! conversions {
    ($name:ident, $inner:tt) => {
        impl $name {
            /// Converts one of this crate's blocking sockets, and sets it to non-blocking mode.
            ///
            /// # Panics
            ///
            /// If it is called outside a Tokio runtime that has I/O enabled.
            #[track_caller]
            pub fn from_std(socket: crate::$name) -> std::io::Result<$name> {
                socket.set_nonblocking(true)?;
                let io = Reactor::new(socket.$inner.clone())?;
                Ok(Self { io, socket })
            }

            /// Converts it to this crate's blocking type. The socket stays in non-blocking mode.
            pub fn into_std(self) -> std::io::Result<crate::$name> {
                Ok(self.socket)
            }

            fn socket(&self) -> &dyn crate::socket::Socket {
                self.socket.socket()
            }
        }

        impl TryFrom<crate::$name> for $name {
            type Error = std::io::Error;

            fn try_from(socket: crate::$name) -> std::io::Result<Self> {
                Self::from_std(socket)
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.socket.fmt(f)
            }
        }
    };
}

/// Adds the readiness methods of `TcpStream` and `UdpSocket`.
macro_rules! readiness_methods {
    () => {
        /// Waits until the socket is ready for any of `interest`, and returns its readiness.
        pub async fn ready(&self, interest: Interest) -> io::Result<tokio::io::Ready> {
            self.io.ready(interest).await
        }

        /// Waits until the socket is readable. The next `try_*` call may still return `WouldBlock`.
        pub async fn readable(&self) -> io::Result<()> {
            self.ready(Interest::READABLE).await.map(drop)
        }

        /// Waits until the socket is writable. The next `try_*` call may still return `WouldBlock`.
        pub async fn writable(&self) -> io::Result<()> {
            self.ready(Interest::WRITABLE).await.map(drop)
        }

        /// Calls `f` if the socket is ready for `interest`, and otherwise fails with `WouldBlock`.
        /// If `f` returns `WouldBlock`, the readiness is cleared.
        pub fn try_io<R>(
            &self,
            interest: Interest,
            f: impl FnOnce() -> io::Result<R>,
        ) -> io::Result<R> {
            self.io.try_if_ready(interest, f)
        }

        /// Calls `f` each time the socket is ready for `interest`, until it returns anything but
        /// `WouldBlock`.
        pub async fn async_io<R>(
            &self,
            interest: Interest,
            mut f: impl FnMut() -> io::Result<R>,
        ) -> io::Result<R> {
            let call = || self.io.try_if_ready(interest, &mut f);
            self.io.run(interest, call).await
        }
    };
}

pub(super) use {conversions, readiness_methods};
