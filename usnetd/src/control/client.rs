//! A client: a program, or an entry in the configuration, that has an endpoint or may get one.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use usnet_control::ChannelKind;
use usnet_packet::Cidr;
use usnet_sys::{PidFd, Seqpacket, SeqpacketListener};

use crate::switch::{EndpointId, InterfaceId, Rights};

/// The epoll tokens below this are for the control thread's own fds.
pub(crate) const FIRST_CLIENT_TOKEN: u64 = 4;

/// Identifies a client, and is its epoll token. Never reused.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClientId(pub u64);

/// How a client reaches the daemon, which also determines when it ends.
pub enum ClientKind {
    /// Ends with its connection to the control socket. A worker shuts that down if the channel fails.
    Control(Arc<Seqpacket>),
    /// Speaks the prototype's protocol from this address, and ends with its process. That has no pidfd
    /// if it is in another PID namespace.
    Legacy(String, Option<PidFd>),
    /// A static endpoint from the configuration, which never ends.
    Static(StaticClient),
}

pub struct StaticClient {
    pub(super) name: String,
    /// `None` if its channel is a netmap pipe.
    pub(super) listener: Option<SeqpacketListener>,
    /// The last connection that was accepted.
    pub(super) connection: Option<Seqpacket>,
}

#[derive(Clone, Copy)]
pub(crate) struct Endpoint {
    pub(crate) interface: InterfaceId,
    pub(crate) id: EndpointId,
    pub(crate) channel: ChannelKind,
}

pub struct Client {
    pub(crate) kind: ClientKind,
    pub(crate) process: Option<i32>,
    pub(crate) user: u32,
    pub(crate) endpoint: Option<Endpoint>,
    pub(super) watches_interfaces: bool,
    pub(super) is_capturing: bool,
}

impl Client {
    /// The fd that epoll watches for this client.
    pub(super) fn fd(&self) -> Option<BorrowedFd<'_>> {
        match &self.kind {
            ClientKind::Control(socket) => Some(socket.as_fd()),
            ClientKind::Legacy(_, pidfd) => pidfd.as_ref().map(AsFd::as_fd),
            ClientKind::Static(it) => it.listener.as_ref().map(AsFd::as_fd),
        }
    }

    /// `allowed` is the list from `--allow-address`.
    pub(super) fn rights(&self, allowed: &[(u32, Cidr)]) -> Rights {
        let peer = match &self.kind {
            ClientKind::Control(socket) => socket.peer().ok(),
            ClientKind::Static(it) => it.connection.as_ref().and_then(|it| it.peer().ok()),
            ClientKind::Legacy(..) => None,
        };
        let own = allowed.iter().filter(|(user, _)| *user == self.user);
        Rights {
            user: self.user,
            group: peer.map_or(Rights::of(self.user).group, |peer| peer.gid()),
            process: self.process.unwrap_or(0) as u32,
            learns_flows: !matches!(self.kind, ClientKind::Control(_)),
            addresses: own.map(|&(_, addresses)| addresses).collect(),
        }
    }

    /// Whether it has ended, even if epoll has not reported that yet.
    pub(super) fn has_ended(&self) -> bool {
        match &self.kind {
            ClientKind::Control(socket) => socket.is_hung_up(),
            ClientKind::Legacy(_, Some(pidfd)) => pidfd.ends_within(Duration::ZERO),
            _ => false,
        }
    }

    pub(super) fn static_name(&self) -> Option<String> {
        match &self.kind {
            ClientKind::Static(it) => Some(it.name.clone()),
            _ => None,
        }
    }

    pub(crate) fn is_on(&self, interface: InterfaceId) -> bool {
        self.endpoint.is_some_and(|it| it.interface == interface)
    }
}
