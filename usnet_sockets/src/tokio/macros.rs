//! The methods that Tokio's socket types have in common.

/// Adds the conversions to a type that is made of the blocking one and a `Reactor`.
macro_rules! conversions {
    ($name:ident, $inner:tt) => {
        impl $name {
            /// Takes over a blocking socket of this crate, and makes it non-blocking.
            ///
            /// # Panics
            ///
            /// As Tokio's does, outside a runtime that has I/O enabled.
            #[track_caller]
            pub fn from_std(socket: crate::$name) -> std::io::Result<$name> {
                socket.set_nonblocking(true)?;
                let reactor = Reactor::new(socket.$inner.clone())?;
                Ok(Self { reactor, socket })
            }

            /// Gives the socket back. It stays non-blocking.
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

/// Adds the calls for readiness that streams and UDP sockets have alike.
macro_rules! readiness_methods {
    () => {
        /// Waits until any of `interest` holds, and returns what does.
        pub async fn ready(&self, interest: Interest) -> io::Result<tokio::io::Ready> {
            self.reactor.ready(interest).await
        }

        /// Waits until a `try_` call that receives may succeed.
        pub async fn readable(&self) -> io::Result<()> {
            self.ready(Interest::READABLE).await.map(drop)
        }

        /// Waits until a `try_` call that sends may succeed.
        pub async fn writable(&self) -> io::Result<()> {
            self.ready(Interest::WRITABLE).await.map(drop)
        }

        /// Calls `f` if `interest` holds, and otherwise fails with `WouldBlock`.
        pub fn try_io<R>(
            &self,
            interest: Interest,
            f: impl FnOnce() -> io::Result<R>,
        ) -> io::Result<R> {
            self.reactor.try_if_ready(interest, f)
        }

        /// Calls `f` whenever `interest` holds, until it returns anything but `WouldBlock`.
        pub async fn async_io<R>(
            &self,
            interest: Interest,
            mut f: impl FnMut() -> io::Result<R>,
        ) -> io::Result<R> {
            self.reactor
                .run(interest, || self.reactor.try_if_ready(interest, &mut f))
                .await
        }
    };
}

pub(super) use {conversions, readiness_methods};
