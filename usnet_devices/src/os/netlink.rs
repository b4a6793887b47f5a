//! Requests to the kernel over rtnetlink, and its notifications.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkBuffer, NetlinkHeader,
    NetlinkMessage, NetlinkPayload,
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

/// A socket to the kernel's routing subsystem.
#[derive(Debug)]
pub(crate) struct Netlink {
    socket: OwnedFd,
    buffer: Vec<u8>,
    sequence: u32,
}

impl Netlink {
    pub(crate) fn open() -> io::Result<Self> {
        Self::subscribe(0)
    }

    /// A socket that gets the notifications of the given `RTMGRP_*` groups.
    pub(super) fn subscribe(groups: u32) -> io::Result<Self> {
        let (family, protocol) = (AddressFamily::Netlink, SockProtocol::NetlinkRoute);
        let socket = socket::socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
        socket::bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
        Ok(Self {
            socket,
            buffer: vec![0; BUFFER_LEN],
            sequence: 0,
        })
    }

    /// Sends a request, and returns the answers that came before its acknowledgement.
    pub(crate) fn request(
        &mut self,
        request: RouteNetlinkMessage,
        flags: u16,
    ) -> io::Result<Vec<RouteNetlinkMessage>> {
        Ok(self.exchange(request, flags | NLM_F_ACK)?.0)
    }

    /// Lists a table.
    pub(crate) fn dump(
        &mut self,
        request: RouteNetlinkMessage,
    ) -> io::Result<Vec<RouteNetlinkMessage>> {
        for _ in 1..DUMP_ATTEMPTS {
            if let (answers, true) = self.exchange(request.clone(), NLM_F_DUMP)? {
                return Ok(answers);
            }
        }
        Ok(self.exchange(request, NLM_F_DUMP)?.0)
    }

    /// The answers, and whether they are consistent with each other.
    fn exchange(
        &mut self,
        request: RouteNetlinkMessage,
        flags: u16,
    ) -> io::Result<(Vec<RouteNetlinkMessage>, bool)> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut header = NetlinkHeader::default();
        header.flags = flags | NLM_F_REQUEST;
        header.sequence_number = self.sequence;
        let mut message = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(request));
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        socket::send(self.socket.as_raw_fd(), &bytes, MsgFlags::empty())?;

        let (mut answers, mut consistent) = (Vec::new(), true);
        loop {
            for message in self.receive(MsgFlags::empty())? {
                if message.header.sequence_number != self.sequence {
                    continue;
                }
                consistent &= message.header.flags & NLM_F_DUMP_INTR == 0;
                let code = match message.payload {
                    NetlinkPayload::InnerMessage(answer) => {
                        answers.push(answer);
                        continue;
                    }
                    NetlinkPayload::Done(done) => done.code,
                    NetlinkPayload::Error(error) => error.code.map_or(0, i32::from),
                    _ => continue,
                };
                return match code {
                    0.. => Ok((answers, consistent)),
                    _ => Err(io::Error::from_raw_os_error(-code)),
                };
            }
        }
    }

    /// The messages of one datagram. One that the parser does not know is left out.
    pub(super) fn receive(
        &mut self,
        flags: MsgFlags,
    ) -> nix::Result<Vec<NetlinkMessage<RouteNetlinkMessage>>> {
        let len = loop {
            match socket::recv(self.socket.as_raw_fd(), &mut self.buffer, flags) {
                Err(Errno::EINTR) => {}
                result => break result?,
            }
        };
        let (mut rest, mut messages) = (&self.buffer[..len], Vec::new());
        while let Ok(header) = NetlinkBuffer::new_checked(rest) {
            let len = header.length() as usize;
            match NetlinkMessage::deserialize(&rest[..len]) {
                Ok(message) => messages.push(message),
                Err(error) => tracing::warn!("ignoring a netlink message: {error}"),
            }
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
