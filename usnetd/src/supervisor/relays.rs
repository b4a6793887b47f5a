//! The relay processes: starts one when a rule needs it, and finds those that earlier daemons have left.
//!
//! Each daemon starts a relay of its own for new connections. Earlier ones finish theirs, and then exit.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use usnet_sys::{Context, Poller, Seqpacket, SeqpacketListener};

use super::forwarder::ForwarderHandle;
use super::settings::ActiveSettings;
use super::sockets::with_umask;
use crate::host::child::Child;
use crate::ipc::Command;
use crate::relay::messages::{FromRelay, Identity, Start, ToRelay};

/// The most relays at once. If so many still have connections, one of them also gets the new ones.
const MAX_RELAYS: usize = 64;
/// How long a start waits for each relay's greeting, and a stop for its exit.
const WAIT_MS: u16 = 2000;
/// The least time between two relays that replace failed ones.
const RESTART_INTERVAL: Duration = Duration::from_millis(100);
/// The most messages that are read from one relay at a time.
const MAX_MESSAGES: usize = 64;

fn socket_path(control_socket: &Path, number: usize) -> PathBuf {
    control_socket.with_added_extension(format!("relay{number}"))
}

/// A relay parses packets, so it may have been compromised and may send anything.
struct Relay {
    path: PathBuf,
    socket: Seqpacket,
    /// `None` until it has greeted us.
    identity: Option<Identity>,
    /// Whether the running forwarder knows of it.
    is_announced: bool,
    /// `None` if an earlier daemon has started it.
    child: Option<process::Child>,
}

impl Relay {
    /// Removes the file if nobody listens there any more.
    fn connect(path: PathBuf) -> io::Result<Self> {
        let socket = Seqpacket::connect_nonblocking(&path).inspect_err(|error| {
            if error.kind() == ErrorKind::ConnectionRefused {
                let _ = fs::remove_file(&path);
            }
        })?;
        // The credentials are those of the supervisor that has made the socket.
        let (maker, own) = (socket.peer()?.uid(), nix::unistd::geteuid().as_raw());
        if maker != fs::metadata(path.parent().unwrap_or(&path))?.uid()
            && ![0, own].contains(&maker)
        {
            return Err(ErrorKind::PermissionDenied.into());
        }
        Ok(Self {
            path,
            socket,
            identity: None,
            is_announced: false,
            child: None,
        })
    }

    fn spawn(path: PathBuf, settings: &ActiveSettings) -> io::Result<Self> {
        let _ = fs::remove_file(&path);
        let listener = with_umask(0o177, || SeqpacketListener::bind(&path));
        let listener = listener.context(path.display())?;
        let (mut relay, child) = (Self::connect(path)?, Child::spawn("relay")?);
        let start = Start {
            account: settings.resolved.account,
            memory: nix::sys::sysinfo::sysinfo()?.ram_total() as usize / 4,
        };
        let sent = child.socket.send_with_fds(&start, &[listener]);
        match sent.and_then(|()| child.socket.receive::<Result<(), String>>()) {
            Ok((started, _)) => started.map_err(io::Error::other)?,
            Err(error) => return Err(child.into_failure(&error)),
        }
        relay.child = child.into_process();
        Ok(relay)
    }

    fn tell(&self, message: ToRelay) {
        // If it has exited, the next read says so.
        let _ = self.socket.send(&message);
    }

    fn wait_for(&self, events: PollFlags) {
        let _ = poll(&mut [PollFd::new(self.socket.as_fd(), events)], WAIT_MS);
    }

    /// Reads its messages. Returns `false` if it has ended.
    fn read(&mut self) -> bool {
        for _ in 0..MAX_MESSAGES {
            match self.socket.receive() {
                Ok((FromRelay::Hello(identity), _)) => _ = self.identity.get_or_insert(identity),
                Err(error) => return error.kind() == ErrorKind::WouldBlock,
            }
        }
        true
    }

    /// Cleans up after a relay that has ended, or is to end. Returns how it ended, if it was our child.
    fn remove(self) -> Option<process::ExitStatus> {
        let _ = fs::remove_file(&self.path);
        self.socket.hang_up();
        let mut child = self.child?;
        child.kill().and_then(|()| child.wait()).ok()
    }
}

pub(super) struct Relays {
    /// By the number in their sockets' names.
    all: BTreeMap<usize, Relay>,
    /// The one that gets new connections.
    current: Option<usize>,
    next_restart: Instant,
}

impl Relays {
    /// Connects to the relays that are running.
    pub(super) fn find(control_socket: &Path, poller: &Poller) -> io::Result<Self> {
        let connect = |number| {
            Some((
                number,
                Relay::connect(socket_path(control_socket, number)).ok()?,
            ))
        };
        let mut all = BTreeMap::from_iter((0..MAX_RELAYS).filter_map(connect));
        for relay in all.values_mut() {
            poller.watch(relay.socket.as_fd(), 0)?;
            relay.wait_for(PollFlags::POLLIN);
            relay.read();
        }
        Ok(Self {
            all,
            current: None,
            next_restart: Instant::now(),
        })
    }

    /// Starts a relay if the settings need one, and none gets new connections.
    pub(super) fn start_if_needed(
        &mut self,
        settings: &ActiveSettings,
        poller: &Poller,
    ) -> io::Result<()> {
        if self.current.is_some() || !settings.needs_relay() {
            return Ok(());
        }
        let free = (0..MAX_RELAYS).find(|number| !self.all.contains_key(number));
        if let Some(number) = free {
            let path = socket_path(&settings.config().control_socket, number);
            let relay =
                Relay::spawn(std::path::absolute(path)?, settings).context("starting the relay")?;
            poller.watch(relay.socket.as_fd(), 0)?;
            relay.wait_for(PollFlags::POLLIN);
            self.all.insert(number, relay);
        }
        self.current = free.or(self.all.keys().next_back().copied());
        if let Some(relay) = self.current.and_then(|number| self.all.get_mut(&number)) {
            relay.tell(ToRelay::Serve);
            relay.is_announced = false;
            relay.read();
        }
        Ok(())
    }

    /// Lets the relay exit after its last connection, if the settings no longer need it.
    pub(super) fn retire_unless_needed(&mut self, settings: &ActiveSettings) {
        if let Some(number) = self.current.take_if(|_| !settings.needs_relay()) {
            self.all[&number].tell(ToRelay::Retire);
        }
    }

    /// Call when the forwarder has been replaced.
    pub(super) fn forget_forwarder(&mut self) {
        self.all.values_mut().for_each(|it| it.is_announced = false);
    }

    /// Tells the forwarder of the relays that it does not know yet.
    pub(super) fn announce(&mut self, forwarder: &mut ForwarderHandle) -> io::Result<()> {
        for (&number, relay) in self.all.iter_mut().filter(|it| !it.1.is_announced) {
            if let Some(identity) = relay.identity {
                let is_current = Some(number) == self.current;
                let socket = relay.socket.as_fd().try_clone_to_owned()?;
                forwarder.call(
                    &Command::AddRelay {
                        identity,
                        is_current,
                    },
                    vec![socket],
                )?;
                relay.is_announced = true;
            }
        }
        Ok(())
    }

    /// Notes the relays that have ended, and replaces the current one if it is among them.
    pub(super) fn check(&mut self, settings: &ActiveSettings, poller: &Poller) {
        for (number, relay) in self.all.extract_if(.., |_, relay| !relay.read()) {
            poller.unwatch(relay.socket.as_fd());
            let status = relay
                .remove()
                .map_or("it has exited".into(), |it| it.to_string());
            match self.current.take_if(|current| *current == number) {
                Some(_) => tracing::error!(
                    "the relay has failed ({status}), and its connections are reset; starting another"
                ),
                None => tracing::info!("an earlier relay has ended ({status})"),
            }
        }
        if self.current.is_none() && Instant::now() >= self.next_restart && settings.needs_relay() {
            self.next_restart = Instant::now() + RESTART_INTERVAL;
            if let Err(error) = self.start_if_needed(settings, poller) {
                tracing::error!("{error}; relayed ports are unreachable until that works");
            }
        }
    }

    /// Has all relays reset their connections and exit, and waits for that.
    pub(super) fn stop(&mut self) {
        self.all
            .values()
            .for_each(|relay| relay.tell(ToRelay::Stop));
        for relay in std::mem::take(&mut self.all).into_values() {
            relay.wait_for(PollFlags::empty());
            relay.remove();
        }
    }
}
