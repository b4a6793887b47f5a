//! The privileged process: takes the interfaces over, keeps a forwarder running and informed, and
//! puts everything back. It never sees a packet.

mod census;
mod check;
mod choice;
mod doors;
mod ending;
mod favours;
mod firewall;
mod launch;
mod ledger;
mod nic;
mod nics;
mod orders;
mod recording;
mod relay;
mod settings;
mod shield;
mod socket;
mod vetting;
mod warnings;
mod watch;

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use sd_notify::NotifyState;
use usnet_devices::host::{Monitor, Tables};
use usnet_packet::host::Addresses;
use usnet_sys::{Context, Poller};

use crate::config::{Config, ConfigFile, Flags, ResolvedConfig};
use crate::host::child::supervisor_signals;
use crate::host::privileges;
use doors::Doors;
use ending::Ending;
pub use ending::Failure;
pub use firewall::has_netfilter_rules;
use launch::{Forwarder, Rigour};
use ledger::Ledger;
use nic::Nic;
use recording::Recording;
use warnings::Twins;

/// Tells systemd, if that has started us.
fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::debug!("notifying systemd: {error}");
    }
}

/// Does what the flags say. For the most part, that is to run the daemon until it is told to stop.
pub fn run(flags: &Flags) -> Result<(), Failure> {
    let config = ConfigFile::named_by(flags).and_then(Config::load);
    if flags.check {
        return Ok(check::run(config?.reject_bare_ports()?.resolve()?)?);
    }
    // From here on a signal waits until we can act on it and clean up.
    supervisor_signals()
        .thread_block()
        .map_err(io::Error::from)?;
    if flags.shield {
        return Ok(shield::raise(&config?.tolerate_bare_ports()?)?);
    }
    let control = (config.as_ref()).map_or(flags.control_socket(), |given| &given.control_socket);
    let ledger = Ledger::read(control);
    if flags.release {
        // A bad file must not stand in the way of that.
        let config = config.or_else(|error| {
            tracing::warn!("{error}; going on without the file");
            Config::load(None)
        });
        return Ok(ending::release(&config?.forwarder.interfaces, &ledger)?);
    }
    if let Some(fault) = &ledger.fault {
        tracing::warn!("{fault}; what usnetctl had allowed is lost");
    }
    // A mistake in the file must not leave a host shut that was reachable before the restart.
    let earlier = ledger
        .document_of_guarding_daemon()
        .filter(|it| it.is_named_by(flags));
    let plan_of = |config: io::Result<Config>| config?.tolerate_bare_ports()?.resolve();
    let earlier = earlier.and_then(|it| plan_of(Config::load(Some(it.clone()))).ok());
    let plan = plan_of(config);
    serve(plan, earlier, ledger.clone()).or_else(|error| ending::fail(error, &ledger))
}

fn serve(
    plan: io::Result<ResolvedConfig>,
    earlier: Option<ResolvedConfig>,
    ledger: Ledger,
) -> io::Result<()> {
    let fall_back =
        |error: &io::Error| tracing::error!("{error}; the earlier settings stay in force");
    let (plan, earlier, rigour) = match (plan, earlier) {
        (Ok(plan), earlier) => (plan, earlier, Rigour::AllOrNothing),
        (Err(error), None) => return Err(error),
        (Err(error), Some(earlier)) => {
            fall_back(&error);
            (earlier, None, Rigour::WhatCanBeHad)
        }
    };
    privileges::require()?;
    // Each client costs the forwarder descriptors.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let control = plan.config.control_socket.clone();
    let about = format!("socket {}", control.display());
    socket::check_vacant(&control).context(&about)?;

    let mut supervisor = Supervisor::new(plan, ledger)?;
    let started = match (supervisor.converge(rigour), earlier) {
        (Err(error), Some(earlier)) => {
            fall_back(&error);
            supervisor.plan = Rc::new(earlier);
            supervisor.converge(Rigour::WhatCanBeHad)
        }
        (outcome, _) => outcome,
    };
    if let Err(error) = started {
        supervisor.end(Ending::FalseStart);
        return Err(error);
    }
    supervisor.settle();
    tracing::info!("forwarding; the control {about} is open");
    notify(&[NotifyState::Ready]);
    let ending = supervisor.watch();
    notify(&[NotifyState::Stopping]);
    supervisor.end(*ending.as_ref().unwrap_or(&Ending::Pause));
    ending.map(drop)
}

struct Supervisor {
    plan: Rc<ResolvedConfig>,
    // Dropped in this order: netmap's takeovers are held by the forwarder's queues, and the sockets
    // stay until the interfaces are handed back.
    /// `None` once it has died, or broken the rules.
    forwarder: Option<Forwarder>,
    /// By their numbers in orders.
    nics: Vec<Nic>,
    /// Held for settings that are not in force yet, or not any more.
    spare: Vec<Nic>,
    recording: Option<Recording>,
    doors: Doors,
    ledger: Ledger,
    /// By the interface's index and the group.
    memberships: BTreeMap<(u32, IpAddr), OwnedFd>,
    poller: Poller,
    signals: SignalFd,
    changes: Monitor,
    tables: Tables,
    /// As the forwarder knows them.
    addresses: Addresses,
    /// The ports whose kernel sockets are known to be services' twins.
    twins: Twins,
    other_hooks: firewall::OtherHooks,
    last_pipe: u16,
    crashes: u64,
}

impl Supervisor {
    fn new(plan: ResolvedConfig, ledger: Ledger) -> io::Result<Self> {
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let (poller, signals) = (
            Poller::new()?,
            SignalFd::with_flags(&supervisor_signals(), flags)?,
        );
        let changes = Monitor::subscribe_with_tc()?;
        poller.watch(signals.as_fd(), 0)?;
        poller.watch(changes.as_fd(), 0)?;
        Ok(Self {
            plan: Rc::new(plan),
            forwarder: None,
            nics: Vec::new(),
            spare: Vec::new(),
            recording: None,
            doors: Doors::default(),
            ledger,
            memberships: BTreeMap::new(),
            poller,
            signals,
            changes,
            tables: Tables::open()?,
            addresses: Addresses::default(),
            twins: Twins::default(),
            other_hooks: firewall::OtherHooks::default(),
            last_pipe: 0,
            crashes: 0,
        })
    }
}
