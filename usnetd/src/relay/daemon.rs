//! The relay's connection to whichever daemon is running, and what that has told it to do.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use usnet_devices::channel::ring;
use usnet_packet::Capabilities;
use usnet_sys::{Poller, Seqpacket, SeqpacketListener};

use super::endpoints::{Attachment, MESSAGES};
use super::messages::{FromRelay, Identity, ToRelay};

/// How long connections wait for the next daemon. Linux gives up on unacknowledged data at about that time.
const MAX_ABSENCE: Duration = Duration::from_secs(15 * 60);

/// What the relay is to do.
#[derive(Clone, Copy)]
pub(super) enum Duty {
    Serve,
    /// Exit when the last connection has ended.
    Finish,
    /// Reset all connections, and exit.
    Stop,
}

pub(super) struct DaemonLink {
    listener: SeqpacketListener,
    identity: Identity,
    /// The connection, or since when there has been none.
    connection: Result<Seqpacket, Instant>,
    duty: Duty,
}

impl DaemonLink {
    pub(super) fn new(
        listener: SeqpacketListener,
        identity: Identity,
        poller: &Poller,
    ) -> io::Result<Self> {
        poller.watch(listener.as_fd(), MESSAGES)?;
        Ok(Self {
            listener,
            identity,
            connection: Err(Instant::now()),
            duty: Duty::Serve,
        })
    }

    pub(super) fn duty(&self) -> Duty {
        match self.connection {
            Err(since) if since.elapsed() > MAX_ABSENCE => Duty::Stop,
            _ => self.duty,
        }
    }

    /// Handles the waiting messages, up to the next one that brings an endpoint.
    pub(super) fn read(&mut self, poller: &Poller) -> io::Result<Option<Attachment>> {
        loop {
            let Ok(socket) = &self.connection else {
                let Ok(socket) = self.listener.accept() else {
                    return Ok(None);
                };
                poller.watch(socket.as_fd(), MESSAGES)?;
                let _ = socket.send(&FromRelay::Hello(self.identity));
                self.connection = Ok(socket);
                continue;
            };
            match socket.receive() {
                Ok((ToRelay::Serve, _)) => self.set_duty(Duty::Serve),
                Ok((ToRelay::Retire, _)) => self.set_duty(Duty::Finish),
                Ok((ToRelay::Stop, _)) => self.set_duty(Duty::Stop),
                Ok((
                    ToRelay::Attach {
                        interface,
                        side,
                        mtu,
                        ring,
                    },
                    mut fds,
                )) => {
                    let control = fds.pop().map(Seqpacket::from);
                    // A later release may offer a ring that this one cannot use. The others must go on.
                    match (
                        ring::open(ring, fds, Capabilities::offloading(mtu)),
                        control,
                    ) {
                        (Ok(queues), Some(control)) => {
                            return Ok(Some(Attachment {
                                interface,
                                side,
                                queues,
                                control,
                            }));
                        }
                        _ => tracing::error!("{interface}: the relay cannot use the daemon's ring"),
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                // A daemon that closes with our messages unread causes one `ECONNRESET`, before its own.
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::InvalidData | ErrorKind::ConnectionReset
                    ) => {}
                Err(_) => {
                    poller.unwatch(socket.as_fd());
                    self.connection = Err(Instant::now());
                    self.set_duty(Duty::Finish);
                }
            }
        }
    }

    fn set_duty(&mut self, duty: Duty) {
        if !matches!(self.duty, Duty::Stop) {
            self.duty = duty;
        }
    }
}
