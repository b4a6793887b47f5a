//! The privileged process: takes the interfaces over, keeps the forwarder informed, and puts
//! everything back. It never sees a packet.

mod census;
mod child;
mod choice;
mod favours;
mod nics;
mod relay;
mod socket;
mod start;
mod vetting;
mod watch;

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use usnet_devices::backend::Takeover;
use usnet_devices::os::Context;
use usnet_devices::os::network::{Addresses, Changes, Tables};

use crate::config::Config;
use crate::messages::{Order, Policy, Report, Start};
use crate::privileges::{self, Account};
use crate::switch::Settings;
use child::Forwarder;
use nics::Nic;
use socket::{Kind, SocketFile};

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
    let leave = |(name, addresses): &(String, _)| {
        let user = privileges::user(name).context(format_args!("--allow-address {name}"))?;
        Ok((user, *addresses))
    };
    let policy = Policy {
        settings: Settings {
            kernel: config.kernel,
            silent: config.silent,
            ..Settings::default()
        },
        pipes: !config.isolate,
        macs: config.macs.clone(),
        leave: config
            .allow_address
            .iter()
            .map(leave)
            .collect::<io::Result<_>>()?,
    };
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
    keeper.start(&Start { account, policy }, &listeners)?;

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

struct Keeper<'a> {
    config: &'a Config,
    // Dropped in this order, for the takeovers that the forwarder's queues hold.
    forwarder: Forwarder,
    /// In the order of the configuration.
    nics: Vec<Nic>,
    /// By the interface's index and the group.
    memberships: BTreeMap<(u32, IpAddr), OwnedFd>,
    changes: Changes,
    tables: Tables,
    /// As the forwarder knows them.
    addresses: Addresses,
    last_pipe: u16,
    /// Whether the forwarder has died, or broken the rules.
    is_lost: bool,
}

impl Drop for Keeper<'_> {
    /// Where it can be, the kernel has an interface back before forwarding stops.
    fn drop(&mut self) {
        self.memberships.clear();
        for nic in &mut self.nics {
            nic.takeover.take_if(|held| !held.is_held_by_queues());
        }
    }
}

impl<'a> Keeper<'a> {
    fn new(config: &'a Config) -> io::Result<Self> {
        let reserve = |name: &String| Takeover::new(name).map(Nic::from).context(name);
        Ok(Self {
            config,
            nics: config
                .interfaces
                .iter()
                .map(reserve)
                .collect::<Result<_, _>>()?,
            forwarder: Forwarder::spawn(config.log.as_deref())?,
            memberships: BTreeMap::new(),
            changes: Changes::subscribe_widely()?,
            tables: Tables::open()?,
            addresses: Addresses::default(),
            last_pipe: 0,
            is_lost: false,
        })
    }

    /// Passes on an outcome of talking to the forwarder. After an error there is no forwarder.
    fn talk<T>(&mut self, outcome: io::Result<T>) -> io::Result<T> {
        self.is_lost |= outcome.is_err();
        outcome.map_err(|_| self.forwarder.failure())
    }

    fn tell(&mut self, order: &Order) -> io::Result<()> {
        self.talk(self.forwarder.socket.tell(order))
    }

    /// Sends an order and waits for its outcome, doing the favours that are asked meanwhile.
    fn order(
        &mut self,
        order: &impl serde::Serialize,
        descriptors: Vec<OwnedFd>,
    ) -> io::Result<()> {
        self.talk(self.forwarder.socket.send(order, &descriptors))?;
        // Our copies must go, or a NIC would stay netmap's after the forwarder has gone.
        drop(descriptors);
        loop {
            if let Some(outcome) = self.hear_forwarder()? {
                return outcome.map_err(io::Error::other);
            }
        }
    }

    /// Takes one report, and returns it if it is the outcome of an order.
    fn hear_forwarder(&mut self) -> io::Result<Option<Result<(), String>>> {
        match self.talk(self.forwarder.socket.receive())? {
            (Report::Done(outcome), _) => Ok(Some(outcome)),
            (Report::Asks(favour), sockets) => self.grant(favour, sockets).map(|()| None),
        }
    }
}
