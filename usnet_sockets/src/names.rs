//! From what a program names to addresses, and trying those in turn.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::vec;

use crate::Stack;

/// Resolves a name as this crate's `bind`, `connect` and `send_to` do.
///
/// That is by the system's resolver, as in std. With the feature `resolver` it is from `/etc/hosts`,
/// and then from the servers in `/etc/resolv.conf` over our own sockets, so that no C parses the
/// answer. That covers `str`, `String` and their pairs with a port; a type of your own resolves as
/// its [`ToSocketAddrs`] does.
///
/// ```no_run
/// use usnet_sockets::UsnetToSocketAddrs;
///
/// for address in "example.org:443".usnet_to_socket_addrs()? {
///     println!("{address}");
/// }
/// # Ok::<(), std::io::Error>(())
/// ```
pub trait UsnetToSocketAddrs: ToSocketAddrs {
    /// The addresses that this stands for.
    fn usnet_to_socket_addrs(&self) -> io::Result<vec::IntoIter<SocketAddr>>;
}

impl<T: ToSocketAddrs + ?Sized> UsnetToSocketAddrs for T {
    fn usnet_to_socket_addrs(&self) -> io::Result<vec::IntoIter<SocketAddr>> {
        Ok(Vec::from_iter(resolve(&Stack::global(), self)?).into_iter())
    }
}

pub(crate) fn resolve<A: ToSocketAddrs + ?Sized>(
    _stack: &Stack,
    name: &A,
) -> io::Result<impl Iterator<Item = SocketAddr> + use<A>> {
    #[cfg(all(target_os = "linux", feature = "resolver"))]
    if let Some(question) = crate::resolver::Question::new(_stack, name)? {
        return Ok(None.into_iter().flatten().chain(question.ask_blocking()?));
    }
    Ok(Some(name.to_socket_addrs()?)
        .into_iter()
        .flatten()
        .chain(Vec::new()))
}

/// Returns the first success, or the last error.
pub(crate) fn each_address<T>(
    stack: &Stack,
    name: impl ToSocketAddrs,
    attempt: impl FnMut(SocketAddr) -> io::Result<T>,
) -> io::Result<T> {
    first_success(resolve(stack, &name)?, attempt)
}

pub(crate) fn first_success<T>(
    addresses: impl Iterator<Item = SocketAddr>,
    mut attempt: impl FnMut(SocketAddr) -> io::Result<T>,
) -> io::Result<T> {
    let mut failure = None;
    for address in addresses {
        match attempt(address) {
            Ok(socket) => return Ok(socket),
            Err(error) => failure = Some(error),
        }
    }
    Err(failure.unwrap_or_else(|| {
        io::Error::new(
            ErrorKind::InvalidInput,
            "could not resolve to any addresses",
        )
    }))
}

/// Where a datagram goes.
pub(crate) fn first_address(
    mut addresses: impl Iterator<Item = SocketAddr>,
) -> io::Result<SocketAddr> {
    addresses
        .next()
        .ok_or_else(|| io::Error::new(ErrorKind::InvalidInput, "no addresses to send data to"))
}
