//! Resolves host names, and tries the resulting addresses in turn.

#[cfg(all(target_os = "linux", feature = "resolver"))]
mod dns;

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::vec;

use crate::global::GLOBAL_STACK;
use crate::socket::StackRef;

/// Resolves a host name in the same way as this crate's `bind`, `connect` and `send_to`.
///
/// By default that is the system resolver, as in std. With the feature `resolver`, names are looked
/// up in `/etc/hosts` and then at the servers in `/etc/resolv.conf`, over this crate's sockets, so
/// that no C code parses the reply. The feature applies to `str`, `String`, `(&str, u16)` and
/// `(String, u16)`. Other types use their own [`ToSocketAddrs`] implementation.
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
    /// Returns the socket addresses that `self` resolves to.
    fn usnet_to_socket_addrs(&self) -> io::Result<vec::IntoIter<SocketAddr>>;
}

impl<T: ToSocketAddrs + ?Sized> UsnetToSocketAddrs for T {
    fn usnet_to_socket_addrs(&self) -> io::Result<vec::IntoIter<SocketAddr>> {
        Ok(Vec::from_iter(resolve(&GLOBAL_STACK, self)?).into_iter())
    }
}

/// Gives the results of both resolvers one type, without allocating for a literal address.
fn either<I: Iterator>(system: Option<I>, ours: Vec<I::Item>) -> impl Iterator<Item = I::Item> {
    system.into_iter().flatten().chain(ours)
}

/// Resolves `name` with our DNS client if that applies, and otherwise with std.
pub(crate) fn resolve<A: ToSocketAddrs + ?Sized>(
    _stack: &StackRef,
    name: &A,
) -> io::Result<impl Iterator<Item = SocketAddr> + use<A>> {
    #[cfg(all(target_os = "linux", feature = "resolver"))]
    if let Some(lookup) = dns::Lookup::new(_stack, name)? {
        return Ok(either(None, lookup.run_on_new_thread()?));
    }
    Ok(either(Some(name.to_socket_addrs()?), Vec::new()))
}

/// As [`resolve`], with Tokio's lookup in place of std's.
#[cfg(feature = "tokio")]
pub(crate) async fn resolve_async<A: tokio::net::ToSocketAddrs>(
    _stack: StackRef,
    name: A,
) -> io::Result<impl Iterator<Item = SocketAddr>> {
    #[cfg(all(target_os = "linux", feature = "resolver"))]
    if let Some(lookup) = dns::Lookup::new(&_stack, &name)? {
        let found = tokio::task::spawn_blocking(|| lookup.run()).await??;
        return Ok(either(None, found));
    }
    let found = tokio::net::lookup_host(name).await?;
    Ok(either(Some(found), Vec::new()))
}

/// Calls `attempt` for each address of `name`. Returns the first success, or the last error.
pub(crate) fn each_address<T>(
    stack: &StackRef,
    name: impl ToSocketAddrs,
    attempt: impl FnMut(SocketAddr) -> io::Result<T>,
) -> io::Result<T> {
    first_success(resolve(stack, &name)?, attempt)
}

/// As [`each_address`], for a task.
#[cfg(feature = "tokio")]
pub(crate) async fn each_address_async<T, F: Future<Output = io::Result<T>>>(
    stack: StackRef,
    name: impl tokio::net::ToSocketAddrs,
    attempt: impl Fn(SocketAddr) -> F,
) -> io::Result<T> {
    let mut last_error = invalid_input("could not resolve to any address");
    for address in Vec::from_iter(resolve_async(stack, name).await?) {
        match attempt(address).await {
            Ok(socket) => return Ok(socket),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

fn first_success<T>(
    addresses: impl Iterator<Item = SocketAddr>,
    mut attempt: impl FnMut(SocketAddr) -> io::Result<T>,
) -> io::Result<T> {
    let mut last_error = None;
    for address in addresses {
        match attempt(address) {
            Ok(socket) => return Ok(socket),
            Err(error) => last_error = Some(error),
        }
    }
    Err(last_error.unwrap_or_else(|| invalid_input("could not resolve to any addresses")))
}

/// The address that `send_to` uses.
pub(crate) fn first_address(mut found: impl Iterator<Item = SocketAddr>) -> io::Result<SocketAddr> {
    (found.next()).ok_or_else(|| invalid_input("no addresses to send data to"))
}

fn invalid_input(message: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, message)
}
