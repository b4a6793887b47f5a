//! Netlink requests, dumps and notifications.

pub mod qdisc;
pub mod tc;

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
    NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload, NetlinkSerializable,
};
use netlink_packet_route::RouteNetlinkMessage;
pub use netlink_sys::protocols::{
    NETLINK_NETFILTER, NETLINK_ROUTE, NETLINK_SOCK_DIAG, NETLINK_XFRM,
};
use netlink_sys::{Socket, SocketAddr};

/// The kernel puts at most 32 KiB in one datagram.
const BUFFER_LEN: usize = 32 * 1024;
/// How often a dump is tried while the table keeps changing during it (`NLM_F_DUMP_INTR`).
const DUMP_ATTEMPTS: usize = 8;

/// One netlink message, not yet parsed. It has at least a whole header.
#[derive(Clone, Debug)]
pub struct RawMessage(Vec<u8>);

impl RawMessage {
    fn new(message: impl NetlinkSerializable) -> Self {
        let payload = NetlinkPayload::InnerMessage(message);
        let mut message = NetlinkMessage::new(NetlinkHeader::default(), payload);
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        Self(bytes)
    }

    fn view(&self) -> NetlinkBuffer<&Vec<u8>> {
        NetlinkBuffer::new(&self.0)
    }

    /// The message type, such as `RTM_NEWROUTE`.
    pub fn kind(&self) -> u16 {
        self.view().message_type()
    }

    /// The bytes at `offset` after the netlink header, or zeros if the message is too short.
    pub fn body_field<const N: usize>(&self, offset: usize) -> [u8; N] {
        let rest = self.view().payload().get(offset..).unwrap_or_default();
        rest.first_chunk().copied().unwrap_or([0; N])
    }

    /// Returns `None`, with a warning in the log, if the parser does not understand the message.
    pub fn parse<T: NetlinkDeserializable>(&self) -> Option<T> {
        let message = NetlinkMessage::deserialize(&self.0)
            .inspect_err(|error| tracing::warn!("ignoring a netlink message: {error}"));
        match message.ok()?.payload {
            NetlinkPayload::InnerMessage(message) => Some(message),
            _ => None,
        }
    }
}

/// A blocking netlink socket that matches replies to requests.
#[derive(Debug)]
pub struct Netlink {
    socket: Socket,
    buffer: Vec<u8>,
    sequence: u32,
}

impl Netlink {
    /// Opens a `NETLINK_ROUTE` socket.
    pub fn route() -> io::Result<Self> {
        Self::open(NETLINK_ROUTE)
    }

    /// As [`Self::route`], but the kernel applies the filters in a dump request, such as a table.
    pub fn route_with_filters() -> io::Result<Self> {
        let this = Self::route()?;
        this.socket.set_netlink_get_strict_chk(true).map(|()| this)
    }

    /// Opens a socket for one of the `NETLINK_*` protocols.
    pub fn open(protocol: isize) -> io::Result<Self> {
        Self::subscribe(protocol, 0)
    }

    /// Opens a socket that gets the notifications of the multicast groups in the mask `groups`.
    pub fn subscribe(protocol: isize, groups: u32) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind(&SocketAddr::new(0, groups))?;
        Ok(Self {
            socket,
            buffer: Vec::with_capacity(BUFFER_LEN),
            sequence: 0,
        })
    }

    /// Sends a request, and returns the replies that came before its acknowledgement.
    pub fn request<T>(&mut self, request: T, flags: u16) -> io::Result<Vec<T>>
    where
        T: NetlinkSerializable + NetlinkDeserializable,
    {
        let replies = self.collect(RawMessage::new(request), flags | NLM_F_ACK)?;
        Ok(replies.iter().filter_map(RawMessage::parse).collect())
    }

    /// Sends a request that changes something, and waits for its acknowledgement.
    pub fn execute(&mut self, request: RouteNetlinkMessage, flags: u16) -> io::Result<()> {
        let request = RawMessage::new(request);
        self.collect(request, flags | NLM_F_ACK).map(drop)
    }

    /// Lists a table, and starts again if the table changes meanwhile.
    pub fn dump(&mut self, request: RouteNetlinkMessage) -> io::Result<Vec<RouteNetlinkMessage>> {
        let entries = self.dump_raw(request)?;
        Ok(entries.iter().filter_map(RawMessage::parse).collect())
    }

    fn dump_raw(&mut self, request: RouteNetlinkMessage) -> io::Result<Vec<RawMessage>> {
        let request = RawMessage::new(request);
        let is_interrupted = |entry: &RawMessage| entry.view().flags() & NLM_F_DUMP_INTR != 0;
        for _ in 1..DUMP_ATTEMPTS {
            let entries = self.collect(request.clone(), NLM_F_DUMP)?;
            if !entries.iter().any(is_interrupted) {
                return Ok(entries);
            }
        }
        self.collect(request, NLM_F_DUMP)
    }

    /// Lists a table one entry at a time, for tables that are too large to hold in memory or that
    /// never stop changing.
    pub fn dump_each<T: NetlinkSerializable + NetlinkDeserializable>(
        &mut self,
        request: T,
        mut visit: impl FnMut(T),
    ) -> io::Result<()> {
        let visit = |entry: RawMessage| {
            entry.parse().into_iter().for_each(&mut visit);
            false
        };
        self.exchange(RawMessage::new(request), NLM_F_DUMP, visit)
            .map(drop)
    }

    /// Whether `wanted` is true for any entry of a table. It stops at the first match and leaves
    /// the dump unfinished, so it consumes the socket.
    pub fn dump_any(
        mut self,
        request: impl NetlinkSerializable,
        wanted: impl Fn(&RawMessage) -> bool,
    ) -> io::Result<bool> {
        self.exchange(RawMessage::new(request), NLM_F_DUMP, |entry| wanted(&entry))
    }

    /// Sends serialised messages that ask for no acknowledgement, and discards any error replies.
    pub fn send_unacknowledged(&mut self, messages: &[u8]) -> io::Result<()> {
        self.socket.send(messages, 0)?;
        self.drain_notifications(|_| false);
        Ok(())
    }

    /// Reads all waiting notifications. Returns whether `matters` is true for any, or some were
    /// lost because the socket's buffer overflowed.
    pub fn drain_notifications(&mut self, mut matters: impl FnMut(&RawMessage) -> bool) -> bool {
        let mut has_changed = false;
        loop {
            match self.receive(libc::MSG_DONTWAIT) {
                Ok(messages) => messages.iter().for_each(|it| has_changed |= matters(it)),
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => has_changed = true,
                Err(_) => return has_changed,
            }
        }
    }

    fn collect(&mut self, request: RawMessage, flags: u16) -> io::Result<Vec<RawMessage>> {
        let mut replies = Vec::new();
        self.exchange(request, flags, |reply| {
            replies.push(reply);
            false
        })?;
        Ok(replies)
    }

    /// Sends a request, and passes each reply to `stop_at`. Returns `true` as soon as that does.
    fn exchange(
        &mut self,
        RawMessage(mut request): RawMessage,
        flags: u16,
        mut stop_at: impl FnMut(RawMessage) -> bool,
    ) -> io::Result<bool> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut header = NetlinkBuffer::new(&mut request);
        header.set_flags(flags | NLM_F_REQUEST);
        header.set_sequence_number(self.sequence);
        self.socket.send(&request, 0)?;
        loop {
            for reply in self.receive(0)? {
                if reply.view().sequence_number() != self.sequence {
                    continue;
                }
                // Both begin with a negative errno, or with zero for success.
                if let NLMSG_DONE | NLMSG_ERROR = reply.kind() {
                    return match i32::from_ne_bytes(reply.body_field(0)) {
                        0.. => Ok(false),
                        code => Err(io::Error::from_raw_os_error(-code)),
                    };
                }
                if stop_at(reply) {
                    return Ok(true);
                }
            }
        }
    }

    /// Receives one datagram, and splits it into messages.
    fn receive(&mut self, flags: i32) -> io::Result<Vec<RawMessage>> {
        self.buffer.clear();
        while let Err(error) = self.socket.recv(&mut self.buffer, flags) {
            if error.kind() != ErrorKind::Interrupted {
                return Err(error);
            }
        }
        let (mut rest, mut messages) = (&self.buffer[..], Vec::new());
        while let Ok(message) = NetlinkBuffer::new_checked(rest) {
            let len = message.length() as usize;
            messages.push(RawMessage(rest[..len].into()));
            rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
        }
        Ok(messages)
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
