//! The privileged process: takes the interfaces over, keeps the forwarder informed, and puts
//! everything back. It never sees a packet.

mod child;
mod choice;
mod relay;
mod socket;
mod start;

use std::any::Any;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use usnet_devices::backend::Takeover;
use usnet_devices::netmap::{Part, Registration};
use usnet_devices::os::network::{Changes, Tables};
use usnet_devices::os::{self, Context, Poller};
use usnet_devices::unix;

use crate::config::{Choice, Config};
use crate::messages::{Favour, MAX_ADDRESSES, Order, Report};
use crate::privileges::{self, Account};
use child::Forwarder;
use socket::{Kind, SocketFile};
use start::Failure;

/// The pipes that endpoints ask for have numbers below this, clear of the static ones.
const PIPE_IDS: u16 = 4000;

/// The signals that the keeper takes in hand.
pub(crate) fn signals() -> SigSet {
    Signal::SIGTERM | Signal::SIGINT | Signal::SIGHUP
}

/// Runs the daemon until it is told to stop. Whatever the outcome, the host is left as it was.
pub fn run(config: &Config) -> io::Result<()> {
    let account = Account::find(&config.user).context(format_args!("--user {}", config.user))?;
    let group =
        |name: &String| privileges::group(name).context(format_args!("--allow-group {name}"));
    let group = config.allow_group.as_ref().map(group).transpose()?;
    privileges::require()?;
    // From here on a signal waits until we can act on it and clean up.
    signals().thread_block()?;
    if config.release {
        return release(&config.interfaces);
    }
    // Each client costs the forwarder descriptors.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;

    let about = |path: &PathBuf| format!("socket {}", path.display());
    socket::check_vacant(&config.control_socket).context(about(&config.control_socket))?;
    // Declared first, so that the sockets stay until the interfaces are handed back.
    let (control, prototype, statics);
    let mut keeper = Keeper::new(config)?;
    let bind = |path: &PathBuf, kind| SocketFile::bind(path, kind, group).context(about(path));
    control = bind(&config.control_socket, Kind::Connections)?;
    prototype = config
        .prototype_socket
        .as_ref()
        .map(|path| bind(path, Kind::Datagrams))
        .transpose()?;
    let paths = config
        .statics
        .iter()
        .filter_map(|endpoint| endpoint.socket.as_ref());
    statics = paths
        .map(|path| bind(path, Kind::Connections))
        .collect::<Result<Vec<_>, _>>()?;

    let listeners: Vec<_> = statics.iter().map(|file| &file.socket).collect();
    let mut started = keeper.start(
        config,
        if config.has_pipes() {
            Choice::Netmap
        } else {
            config.backend
        },
        account,
        &listeners,
    );
    if let Err(Failure::Unusable(error)) = started {
        tracing::warn!("falling back to the packet backend: {error}");
        drop(keeper);
        keeper = Keeper::new(config)?;
        started = keeper.start(config, Choice::Packet, account, &listeners);
    }
    started.map_err(|(Failure::Unusable(error) | Failure::Other(error))| error)?;

    let relay = prototype
        .as_ref()
        .map(|file| relay::start(file.socket.try_clone()?.into(), group))
        .transpose()?;
    let sockets: Vec<_> = [control.socket.as_fd()]
        .into_iter()
        .chain(relay.as_ref().map(AsFd::as_fd))
        .collect();
    keeper.forwarder.socket.send(&Order::Serve, &sockets)?;
    drop(relay);
    tracing::info!(
        "forwarding; the control {} is open",
        about(&config.control_socket)
    );
    let signal = keeper.watch()?;
    tracing::info!("{signal}: handing back {}", config.interfaces.join(", "));
    Ok(())
}

/// Undoes what a killed daemon has left on the named interfaces, or on all.
fn release(names: &[String]) -> io::Result<()> {
    let outcomes = match names {
        [] => Takeover::release_all()?,
        names => names
            .iter()
            .map(|name| (name.clone(), Takeover::new(name).map(drop)))
            .collect(),
    };
    if outcomes.is_empty() {
        tracing::info!("there is nothing to release");
    }
    outcomes.into_iter().try_for_each(|(name, outcome)| {
        outcome
            .context(&name)
            .map(|()| tracing::info!("{name} is the kernel's"))
    })
}

struct Keeper {
    // Dropped in this order, for the takeovers that the forwarder's queues hold.
    forwarder: Forwarder,
    takeovers: Vec<Takeover>,
    accepted_macs: Vec<Box<dyn Any + Send>>,
    changes: Changes,
    tables: Tables,
    /// As the forwarder knows them.
    addresses: Vec<IpAddr>,
    last_pipe: u16,
}

impl Drop for Keeper {
    /// Where it can be, the kernel has an interface back before forwarding stops.
    fn drop(&mut self) {
        self.takeovers.retain(Takeover::is_held_by_queues);
    }
}

impl Keeper {
    fn new(config: &Config) -> io::Result<Self> {
        Ok(Self {
            takeovers: config
                .interfaces
                .iter()
                .map(|name| Takeover::new(name).context(name))
                .collect::<Result<_, _>>()?,
            forwarder: Forwarder::spawn(config.log.as_deref())?,
            accepted_macs: Vec::new(),
            changes: Changes::subscribe()?,
            tables: Tables::open()?,
            addresses: Vec::new(),
            last_pipe: 0,
        })
    }

    fn follow_addresses(&mut self) -> io::Result<()> {
        let mut addresses = self.tables.addresses().context("listing addresses")?;
        if addresses.len() > MAX_ADDRESSES {
            tracing::warn!(
                "endpoints can use only the first {MAX_ADDRESSES} of {} addresses",
                addresses.len()
            );
            addresses.truncate(MAX_ADDRESSES);
        }
        if addresses != self.addresses {
            self.addresses.clone_from(&addresses);
            self.forwarder.socket.tell(&Order::Addresses(addresses))?;
        }
        Ok(())
    }

    /// Serves the forwarder until a signal says to stop.
    fn watch(&mut self) -> io::Result<Signal> {
        let signals =
            SignalFd::with_flags(&signals(), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        let poller = Poller::new()?;
        for descriptor in [
            signals.as_fd(),
            self.changes.as_fd(),
            self.forwarder.socket.as_fd(),
        ] {
            poller.watch(descriptor, 0)?;
        }
        loop {
            while let Some(signal) = signals.read_signal()? {
                match Signal::try_from(signal.ssi_signo as i32)? {
                    Signal::SIGHUP => tracing::info!("SIGHUP: there is nothing to reload"),
                    signal => return Ok(signal),
                }
            }
            if self.changes.take() {
                for held in &mut self.takeovers {
                    if held.is_gone() {
                        return Err(io::Error::other(format!(
                            "{}: the interface has disappeared",
                            held.name()
                        )));
                    }
                }
                self.follow_addresses()?;
            }
            if self.forwarder.socket.is_readable() {
                self.hear_forwarder()
                    .map_err(|_| self.forwarder.failure())?;
            } else {
                poller.wait(None).map(drop)?;
            }
        }
    }

    fn hear_forwarder(&mut self) -> io::Result<()> {
        let (Report::Asks(favour), sockets) = self.forwarder.socket.receive()? else {
            return Err(ErrorKind::InvalidData.into());
        };
        let granted = match favour {
            Favour::Shield => {
                let interfaces: Vec<_> =
                    self.takeovers.iter().flat_map(Takeover::indexes).collect();
                sockets
                    .iter()
                    .try_for_each(|twin| os::shield(twin.as_fd(), &interfaces))
                    .map(|()| Vec::new())
            }
            Favour::Enlarge => sockets
                .iter()
                .try_for_each(|socket| unix::enlarge(socket.as_fd()))
                .map(|()| Vec::new()),
            Favour::Pipe {
                interface,
                poll_sends,
            } => self.open_pipe(interface, poll_sends),
        };
        if !sockets.is_empty() {
            os::discard(sockets);
        }
        let (outcome, descriptors) = match granted.map(|ends| ends.into_iter().unzip()) {
            Ok((ports, descriptors)) => (Ok(ports), descriptors),
            Err(error) => (Err(error.to_string()), Vec::new()),
        };
        self.forwarder
            .socket
            .send(&Order::Granted(outcome), &descriptors)
    }

    /// Opens both ends of a pipe of which neither is open: one that is would deliver the frames of
    /// an earlier endpoint, or let that endpoint read the new one's.
    fn open_pipe(
        &mut self,
        interface: usize,
        poll_sends: bool,
    ) -> io::Result<Vec<(Registration, OwnedFd)>> {
        let takeover = self
            .takeovers
            .get(interface)
            .ok_or(ErrorKind::InvalidInput)?;
        for _ in 0..PIPE_IDS {
            self.last_pipe = (self.last_pipe + 1) % PIPE_IDS;
            let ends = [
                (Part::Slave(self.last_pipe), false),
                (Part::Master(self.last_pipe), poll_sends),
            ];
            match ends
                .into_iter()
                .map(|(end, poll_sends)| takeover.open_pipe(end, poll_sends))
                .collect()
            {
                Err::<_, io::Error>(error) if error.kind() == ErrorKind::ResourceBusy => {}
                opened => return opened,
            }
        }
        Err(ErrorKind::ResourceBusy.into())
    }
}
