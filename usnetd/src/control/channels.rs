//! Opens the channel that carries an endpoint's frames: a shared ring, a Unix socket or a netmap pipe.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::rc::Rc;

use usnet_control::{Channel, ChannelKind};
use usnet_devices::channel::{ring, unix};
use usnet_devices::queue::Queues;
use usnet_packet::Capabilities;

use super::client::{Client, ClientKind};
use super::interfaces::Interfaces;
use super::supervisor::SupervisorClient;
use crate::ipc::PrivilegedRequest;
use crate::switch::InterfaceId;

/// What a client asks of its channel.
pub(crate) struct ChannelOptions<'a> {
    /// In order of preference.
    pub(crate) kinds: &'a [ChannelKind],
    /// For a ring: how many queue pairs, and whether the client takes frames with offloads unfinished.
    pub(crate) pairs: usize,
    pub(crate) offloads: bool,
}

/// The client's end of a channel: its description and its fds.
pub(crate) type ClientEnd = (Channel, Vec<OwnedFd>);

pub(super) struct ChannelFactory {
    /// The users who may have netmap pipes.
    pipe_users: Vec<u32>,
    supervisor: Rc<SupervisorClient>,
}

impl ChannelFactory {
    pub(super) fn new(pipe_users: Vec<u32>, supervisor: Rc<SupervisorClient>) -> Self {
        Self {
            pipe_users,
            supervisor,
        }
    }

    /// Opens the first kind of channel that works, or returns the error of the last.
    pub(super) fn open(
        &self,
        client: &Client,
        interfaces: &Interfaces,
        id: InterfaceId,
        options: &ChannelOptions<'_>,
    ) -> io::Result<(ChannelKind, Queues, ClientEnd)> {
        let mtu = interfaces[id].mtu;
        let mut last_error = io::Error::other("no kind of channel was named");
        for &kind in options.kinds {
            let opened = match kind {
                ChannelKind::Ring => open_ring(options, mtu),
                ChannelKind::Socket => self.open_socket_pair(mtu),
                ChannelKind::Pipe => self.open_pipe(client, interfaces, id),
                _ => unsupported("that kind of channel is unknown"),
            };
            match opened {
                Ok((queues, end)) => return Ok((kind, queues, end)),
                Err(error) => last_error = error,
            }
            if last_error.kind() != ErrorKind::Unsupported {
                let name = &interfaces[id].name;
                tracing::warn!("{name}: no {kind} for an endpoint: {last_error}");
            }
        }
        Err(last_error)
    }

    /// Makes a channel of a connection to a static endpoint's socket.
    pub(super) fn open_connected(&self, socket: OwnedFd, mtu: usize) -> io::Result<Queues> {
        self.enlarge_buffers(&[socket.as_fd()])?;
        unix::open(socket, mtu)
    }

    fn open_socket_pair(&self, mtu: usize) -> io::Result<(Queues, ClientEnd)> {
        let (ours, theirs) = UnixDatagram::pair()?;
        self.enlarge_buffers(&[ours.as_fd(), theirs.as_fd()])?;
        let queues = unix::open(ours.into(), mtu)?;
        Ok((queues, (Channel::Socket, vec![theirs.into()])))
    }

    fn enlarge_buffers(&self, sockets: &[BorrowedFd<'_>]) -> io::Result<()> {
        let reply = self
            .supervisor
            .request(PrivilegedRequest::EnlargeBuffers, sockets);
        reply.map(drop).map_err(|it| io::Error::other(it.message))
    }

    fn open_pipe(
        &self,
        client: &Client,
        interfaces: &Interfaces,
        id: InterfaceId,
    ) -> io::Result<(Queues, ClientEnd)> {
        let Some(memory) = interfaces.netmap_memory(id) else {
            return unsupported("pipes need the netmap backend");
        };
        if self.pipe_users.is_empty() {
            return unsupported("this usnetd hands out no pipes (--isolate)");
        } else if !self.pipe_users.contains(&client.user) {
            return unsupported("pipes are for root, and for the users that --allow-pipe names");
        }
        let request = PrivilegedRequest::OpenPipe {
            nic: interfaces.nic_of(id).0,
            poll_sends: matches!(client.kind, ClientKind::Legacy { .. }),
        };
        let reply = self.supervisor.request(request, &[]);
        let (ports, fds) = reply.map_err(|it| io::Error::other(it.message))?;
        let mut ends = ports.into_iter().zip(fds);
        let (Some((ours, our_fd)), Some((nmreq, their_fd))) = (ends.next(), ends.next()) else {
            return Err(ErrorKind::InvalidData.into());
        };
        let queues = memory.open(&ours, our_fd, interfaces[id].mtu)?;
        Ok((queues, (Channel::Pipe { nmreq }, vec![their_fd])))
    }
}

fn open_ring(options: &ChannelOptions<'_>, mtu: usize) -> io::Result<(Queues, ClientEnd)> {
    let capabilities = match options.offloads {
        true => Capabilities::offloading(mtu),
        false => Capabilities::plain(mtu),
    };
    let (queues, layout, fds) = ring::create(options.pairs, capabilities)?;
    Ok((queues, (Channel::Ring(layout), fds)))
}

fn unsupported<T>(why: &str) -> io::Result<T> {
    Err(io::Error::new(ErrorKind::Unsupported, why))
}
