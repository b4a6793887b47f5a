//! Requests to the kernel over netlink, and its notifications.

use std::io;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader,
    NetlinkMessage, NetlinkPayload, NetlinkSerializable,
};
use netlink_packet_route::RouteNetlinkMessage;
use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType,
};

/// The kernel puts at most 32 KiB in one datagram.
const BUFFER_LEN: usize = 32 * 1024;
/// How often a dump is started again because the table changed under it.
const DUMP_ATTEMPTS: usize = 8;
/// The length of `struct nlmsghdr`, and the offsets of its fields.
const HEADER_LEN: usize = 16;
const KIND: usize = 4;
const FLAGS: usize = 6;
const SEQUENCE: usize = 8;

/// One message, with at least a whole header.
#[derive(Clone, Debug)]
pub struct Raw(Vec<u8>);

impl Raw {
    fn new(message: impl NetlinkSerializable) -> Self {
        let mut message = NetlinkMessage::new(
            NetlinkHeader::default(),
            NetlinkPayload::InnerMessage(message),
        );
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        Self(bytes)
    }

    fn field<const N: usize>(&self, offset: usize) -> [u8; N] {
        self.0
            .get(offset..)
            .and_then(<[u8]>::first_chunk)
            .copied()
            .unwrap_or([0; N])
    }

    /// Overwrites the first place that holds `old` with as many other bytes.
    pub fn replace(&mut self, old: &[u8], new: &[u8]) {
        if let Some(start) = self.0.windows(old.len()).position(|bytes| bytes == old) {
            self.0[start..][..old.len()].copy_from_slice(new);
        }
    }

    /// The bytes at this offset after the header.
    pub fn body_field<const N: usize>(&self, offset: usize) -> [u8; N] {
        self.field(HEADER_LEN + offset)
    }

    pub fn kind(&self) -> u16 {
        u16::from_ne_bytes(self.field(KIND))
    }

    pub fn is_about_neighbours(&self) -> bool {
        [libc::RTM_NEWNEIGH, libc::RTM_GETNEIGH].contains(&self.kind())
    }

    /// `None` for a message that the parser does not know.
    pub fn parse<T: NetlinkDeserializable>(&self) -> Option<T> {
        let message = NetlinkMessage::deserialize(&self.0)
            .inspect_err(|error| tracing::warn!("ignoring a netlink message: {error}"));
        match message.ok()?.payload {
            NetlinkPayload::InnerMessage(message) => Some(message),
            _ => None,
        }
    }
}

/// A socket to one of the kernel's subsystems; unless it says otherwise, that of routing.
#[derive(Debug)]
pub struct Netlink {
    socket: OwnedFd,
    buffer: Vec<u8>,
    sequence: u32,
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        Self::subscribe(0)
    }

    /// A socket that gets the notifications of the given `RTMGRP_*` groups.
    pub fn subscribe(groups: u32) -> io::Result<Self> {
        Self::bind(SockProtocol::NetlinkRoute, groups)
    }

    /// A socket to another subsystem.
    pub fn to(protocol: SockProtocol) -> io::Result<Self> {
        Self::bind(protocol, 0)
    }

    pub fn bind(protocol: SockProtocol, groups: u32) -> io::Result<Self> {
        let family = AddressFamily::Netlink;
        let socket = socket::socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
        socket::bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
        Ok(Self {
            socket,
            buffer: vec![0; BUFFER_LEN],
            sequence: 0,
        })
    }

    /// Sends a request, and returns the answers that came before its acknowledgement.
    pub fn request<T: NetlinkSerializable + NetlinkDeserializable>(
        &mut self,
        request: T,
        flags: u16,
    ) -> io::Result<Vec<T>> {
        Ok(self
            .exchange(Raw::new(request), flags | NLM_F_ACK)?
            .iter()
            .filter_map(Raw::parse)
            .collect())
    }

    /// Sends an entry of a dump back as a request.
    pub fn replay(&mut self, entry: &Raw, flags: u16) -> io::Result<()> {
        self.exchange(entry.clone(), flags | NLM_F_ACK).map(drop)
    }

    /// Lists a table.
    pub fn dump(&mut self, request: RouteNetlinkMessage) -> io::Result<Vec<RouteNetlinkMessage>> {
        Ok(self
            .dump_raw(request)?
            .iter()
            .filter_map(Raw::parse)
            .collect())
    }

    pub fn dump_raw(&mut self, request: RouteNetlinkMessage) -> io::Result<Vec<Raw>> {
        let request = Raw::new(request);
        for _ in 1..DUMP_ATTEMPTS {
            let answers = self.exchange(request.clone(), NLM_F_DUMP)?;
            if answers
                .iter()
                .all(|answer| u16::from_ne_bytes(answer.field(FLAGS)) & NLM_F_DUMP_INTR == 0)
            {
                return Ok(answers);
            }
        }
        self.exchange(request, NLM_F_DUMP)
    }

    /// Lists a table that may be too long to hold, or to stand still, an entry at a time.
    pub fn visit<T: NetlinkSerializable + NetlinkDeserializable>(
        &mut self,
        request: T,
        mut visit: impl FnMut(T),
    ) -> io::Result<()> {
        self.converse(Raw::new(request), NLM_F_DUMP, |answer| {
            answer.parse().into_iter().for_each(&mut visit);
            ControlFlow::Continue(())
        })
    }

    /// Whether a table has such an entry. The rest is not read, so the socket is of no further use.
    pub fn finds<T: NetlinkSerializable + NetlinkDeserializable>(
        self,
        request: T,
        wanted: impl Fn(Option<T>) -> bool,
    ) -> io::Result<bool> {
        self.lists_any(request, |entry| wanted(entry.parse()))
    }

    /// As [`Self::finds`], for any entry at all.
    pub fn is_listed(self, request: impl NetlinkSerializable) -> io::Result<bool> {
        self.lists_any(request, |_| true)
    }

    /// As [`Self::finds`], without parsing the entries.
    pub fn lists_any(
        mut self,
        request: impl NetlinkSerializable,
        wanted: impl Fn(&Raw) -> bool,
    ) -> io::Result<bool> {
        let mut is_found = false;
        self.converse(Raw::new(request), NLM_F_DUMP, |entry| {
            is_found = wanted(&entry);
            if is_found {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        })?;
        Ok(is_found)
    }

    /// Sends whole messages that ask for no acknowledgement, and throws their errors away.
    pub fn send_unacknowledged(&mut self, messages: &[u8]) -> io::Result<()> {
        socket::send(self.socket.as_raw_fd(), messages, MsgFlags::empty())?;
        self.has_news(|_| false);
        Ok(())
    }

    /// Reads all notifications, and says whether one `matters` or some were lost.
    pub fn has_news(&mut self, matters: impl Fn(&Raw) -> bool) -> bool {
        let mut has_news = false;
        loop {
            match self.receive(MsgFlags::MSG_DONTWAIT) {
                Ok(messages) => has_news |= messages.iter().any(&matters),
                Err(Errno::ENOBUFS) => has_news = true,
                Err(_) => return has_news,
            }
        }
    }

    fn exchange(&mut self, request: Raw, flags: u16) -> io::Result<Vec<Raw>> {
        let mut answers = Vec::new();
        self.converse(request, flags, |answer| {
            answers.push(answer);
            ControlFlow::Continue(())
        })?;
        Ok(answers)
    }

    fn converse(
        &mut self,
        Raw(mut request): Raw,
        flags: u16,
        mut take: impl FnMut(Raw) -> ControlFlow<()>,
    ) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let sequence = self.sequence.to_ne_bytes();
        request[FLAGS..][..2].copy_from_slice(&(flags | NLM_F_REQUEST).to_ne_bytes());
        request[SEQUENCE..][..4].copy_from_slice(&sequence);
        socket::send(self.socket.as_raw_fd(), &request, MsgFlags::empty())?;

        loop {
            for message in self.receive(MsgFlags::empty())? {
                if message.field(SEQUENCE) != sequence {
                    continue;
                }
                // Both kinds of last message begin with an error code.
                if let libc::NLMSG_DONE | libc::NLMSG_ERROR =
                    u16::from_ne_bytes(message.field(KIND)).into()
                {
                    return match i32::from_ne_bytes(message.field(HEADER_LEN)) {
                        0.. => Ok(()),
                        code => Err(io::Error::from_raw_os_error(-code)),
                    };
                }
                if take(message).is_break() {
                    return Ok(());
                }
            }
        }
    }

    /// The messages of one datagram.
    fn receive(&mut self, flags: MsgFlags) -> nix::Result<Vec<Raw>> {
        let len = loop {
            match socket::recv(self.socket.as_raw_fd(), &mut self.buffer, flags) {
                Err(Errno::EINTR) => {}
                result => break result?,
            }
        };
        let (mut rest, mut messages) = (&self.buffer[..len], Vec::new());
        while let Some(len) = rest
            .first_chunk()
            .map(|len| u32::from_ne_bytes(*len) as usize)
            && (HEADER_LEN..=rest.len()).contains(&len)
        {
            messages.push(Raw(rest[..len].into()));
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
