//! The port of a listener or a UDP socket: its shadow socket, its inbox, and its claims.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;

use socket2::Socket;
use usnet_control::{Claim, Protocol};

use super::daemon::{Lease, Purpose, Session, Urgency};
use super::shadow::{Shadow, ShadowKind};
use super::stack::Inbox;
use crate::socket::Bound;

/// `K` is the shadow socket's type, and `T` what the inbox holds.
pub(super) struct Port<K, T> {
    pub(super) socket: Arc<K>,
    pub(super) inbox: Arc<Inbox<T>>,
    /// The address that the program has bound.
    pub(super) address: SocketAddr,
    /// Whether other processes may have the port too.
    pub(super) is_shared: bool,
    pub(super) shadow: Shadow,
    /// Declared last, so that the shadow socket is closed before the claims end. Otherwise the kernel
    /// could pick that socket for a SYN that is meant for its own listener on the port.
    pub(super) lease: Option<Lease>,
}

/// The claims for a port.
pub(super) struct PortClaims<'a> {
    pub(super) kind: ShadowKind,
    pub(super) addresses: &'a [IpAddr],
    pub(super) is_shared: bool,
    pub(super) urgency: Urgency,
}

impl<K: AsFd + From<Socket> + Send + Sync + 'static, T: Send + 'static> Port<K, T> {
    /// Asks for the claims. The inbox reports nothing until they are granted or refused.
    pub(super) fn claim(
        session: &Arc<Session>,
        bound: Bound,
        inbox: Arc<Inbox<T>>,
        wanted: PortClaims<'_>,
    ) -> io::Result<Self> {
        bound.shadow.set_nonblocking(true)?;
        let (address, socket) = (bound.address, Arc::new(K::from(bound.shadow)));
        let shadow = Shadow {
            socket: Arc::downgrade(&socket) as _,
            inbox: Arc::clone(&inbox) as _,
            kind: wanted.kind,
            is_inherited: bound.is_inherited,
            is_on_loopback: session.ifaces.is_own(address.ip()),
        };
        let protocol = match wanted.kind {
            ShadowKind::Listener { .. } => Protocol::TCP,
            ShadowKind::Udp => Protocol::UDP,
        };
        let claims = wanted
            .addresses
            .iter()
            .map(|&it| Claim::port(protocol, it, address.port()));
        let purpose = Purpose::Port {
            shadow: shadow.clone(),
            shared: wanted.is_shared,
        };
        inbox.await_claim();
        Ok(Self {
            lease: Some(session.claim(claims.collect(), purpose, wanted.urgency)),
            socket,
            inbox,
            address,
            is_shared: wanted.is_shared,
            shadow,
        })
    }
}

impl<K: Send + Sync + 'static, T> Port<K, T> {
    /// Ends the claims with the next batch. The shadow socket stays open until then, or the kernel could
    /// give the port to a socket whose packets the switch would drop.
    pub(super) fn release_in_batch(&mut self) {
        if let Some(lease) = self.lease.take() {
            lease.release(Urgency::Batched, Arc::clone(&self.socket) as _);
        }
    }
}
