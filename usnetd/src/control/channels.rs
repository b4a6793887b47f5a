//! Opens the channel that carries an endpoint's frames: a shared ring, a Unix socket or a netmap pipe.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;

use usnet_control::{Channel, ChannelKind};
use usnet_devices::channel::{ring, unix};
use usnet_devices::queue::Queues;
use usnet_packet::Capabilities;

use super::clients::{Client, ClientKind};
use super::interfaces::Interfaces;
use super::supervisor_client::SupervisorClient;
use crate::ipc::PrivilegedReply;
use crate::ipc::PrivilegedRequest::{EnlargeBuffers, OpenPipe};
use crate::switch::InterfaceId;

pub(crate) struct ChannelOptions<'a> {
    /// In order of preference.
    pub(crate) kinds: &'a [ChannelKind],
    /// A ring's number of queue pairs.
    pub(crate) pairs: usize,
    /// Whether a ring's client accepts GSO frames and partial checksums.
    pub(crate) offloads: bool,
}

/// The client's end of a channel: its description and its fds.
pub(crate) type ClientEnd = (Channel, Vec<OwnedFd>);
type Ends = (Queues, ClientEnd);

/// Opens a channel for `client` on the interface `id`.
pub(super) struct ChannelOpener<'a> {
    pub(super) client: &'a Client,
    pub(super) id: InterfaceId,
    pub(super) interfaces: &'a Interfaces,
    pub(super) pipe_users: &'a [u32],
    pub(super) supervisor: &'a SupervisorClient,
}

impl ChannelOpener<'_> {
    /// Opens the first kind of channel that works, or returns the error of the last.
    pub(super) fn open(&self, options: ChannelOptions) -> io::Result<(ChannelKind, Ends)> {
        let (name, mtu) = (&self.interfaces[self.id].name, self.interfaces[self.id].mtu);
        let mut last_error = io::Error::other("no kind of channel was named");
        for &kind in options.kinds {
            let opened = match kind {
                ChannelKind::Ring => open_ring(&options, mtu),
                ChannelKind::Socket => self.open_socket_pair(mtu),
                ChannelKind::Pipe => self.open_pipe(mtu),
                _ => unsupported("that kind of channel is unknown"),
            };
            match opened {
                Ok(ends) => return Ok((kind, ends)),
                Err(error) => last_error = error,
            }
            if last_error.kind() != ErrorKind::Unsupported {
                tracing::warn!("{name}: could not open a {kind} for an endpoint: {last_error}");
            }
        }
        Err(last_error)
    }

    fn open_socket_pair(&self, mtu: usize) -> io::Result<Ends> {
        let (ours, theirs) = UnixDatagram::pair()?;
        let both = [ours.as_fd(), theirs.as_fd()];
        self.supervisor.request_io(EnlargeBuffers, &both)?;
        let queues = unix::open(ours.into(), mtu)?;
        Ok((queues, (Channel::Socket, vec![theirs.into()])))
    }

    fn open_pipe(&self, mtu: usize) -> io::Result<Ends> {
        let Some(memory) = self.interfaces.netmap_memory(self.id) else {
            return unsupported("pipes need the netmap backend");
        };
        if self.pipe_users.is_empty() {
            return unsupported("this usnetd hands out no pipes (--isolate)");
        } else if !self.pipe_users.contains(&self.client.user) {
            return unsupported("pipes are for root, and for the users that --allow-pipe names");
        }
        let nic = self.interfaces.nic_of(self.id).0;
        let poll_sends = matches!(self.client.kind, ClientKind::Legacy(..));
        let request = OpenPipe { nic, poll_sends };
        let (PrivilegedReply::Pipe(ports), fds) = self.supervisor.request_io(request, &[])? else {
            return Err(ErrorKind::InvalidData.into());
        };
        let mut ends = ports.into_iter().zip(fds);
        let (ours, our_fd) = ends.next().ok_or(ErrorKind::InvalidData)?;
        let (nmreq, their_fd) = ends.next().ok_or(ErrorKind::InvalidData)?;
        let queues = memory.open(&ours, our_fd, mtu)?;
        Ok((queues, (Channel::Pipe { nmreq }, vec![their_fd])))
    }
}

fn open_ring(options: &ChannelOptions, mtu: usize) -> io::Result<Ends> {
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
