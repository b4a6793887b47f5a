//! The privileged process: takes the interfaces over, keeps the forwarder informed, and puts
//! everything back. It never sees a packet.

mod child;
mod choice;
mod socket;

use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use usnet_devices::backend::{Reservation, Takeover};
use usnet_devices::os::network::{Changes, Tables};
use usnet_devices::os::{self, Context, Poller};

use crate::messages::{MAX_ADDRESSES, Order, Report};
use crate::options::{Choice, Options};
use crate::privileges::{self, Account};
use child::Forwarder;
use socket::ControlSocket;

/// The most interfaces: the status of all of them must fit in one message.
const MAX_INTERFACES: usize = 16;

/// The signals that the keeper takes in hand.
pub(crate) fn signals() -> SigSet {
    Signal::SIGTERM | Signal::SIGINT | Signal::SIGHUP
}

/// Runs the daemon until it is told to stop. Whatever the outcome, the host is left as it was.
pub fn run(options: &Options) -> io::Result<()> {
    check(options)?;
    let account = Account::find(&options.user).context(format_args!("--user {}", options.user))?;
    let group =
        |name: &String| privileges::group(name).context(format_args!("--allow-group {name}"));
    let group = options.allow_group.as_ref().map(group).transpose()?;
    privileges::require()?;
    // From here on a signal waits until we can act on it and clean up.
    signals().thread_block()?;
    // Each client costs the forwarder descriptors.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;

    let path = &options.control_socket;
    let about_socket = format!("control socket {}", path.display());
    socket::check_vacant(path).context(&about_socket)?;
    let reserve = |name: &String| Reservation::new(name).context(name);
    let reservations: Vec<_> = options
        .interfaces
        .iter()
        .map(reserve)
        .collect::<Result<_, _>>()?;
    let socket = ControlSocket::bind(path, group).context(&about_socket)?;

    let mut keeper = Keeper {
        takeovers: Vec::new(),
        forwarder: Forwarder::spawn()?,
        interfaces: reservations
            .iter()
            .map(|reservation| reservation.interface().index)
            .collect(),
        changes: Changes::subscribe()?,
        tables: Tables::open()?,
        addresses: Vec::new(),
    };
    keeper.start(options, &reservations, account)?;
    keeper
        .forwarder
        .socket
        .send(&Order::Serve, &[&socket.listener])?;
    tracing::info!("forwarding; the {about_socket} is open");
    let signal = keeper.watch()?;
    tracing::info!("{signal}: handing back {}", options.interfaces.join(", "));
    Ok(())
}

fn check(options: &Options) -> io::Result<()> {
    let names = &options.interfaces;
    let repeated = (1..names.len()).find(|&index| names[..index].contains(&names[index]));
    let fault = if let Some(index) = repeated {
        format!("--interface {} is given twice", names[index])
    } else if names.len() > MAX_INTERFACES {
        format!("at most {MAX_INTERFACES} interfaces")
    } else if options.xdp_zero_copy && options.backend != Choice::Xdp {
        "--xdp-zero-copy needs --backend xdp".into()
    } else {
        return Ok(());
    };
    Err(io::Error::new(io::ErrorKind::InvalidInput, fault))
}

struct Keeper {
    // Dropped in this order, so that traffic flows until the kernel has it back.
    takeovers: Vec<Takeover>,
    forwarder: Forwarder,
    interfaces: Vec<u32>,
    changes: Changes,
    tables: Tables,
    /// As the forwarder knows them.
    addresses: Vec<IpAddr>,
}

impl Keeper {
    fn start(
        &mut self,
        options: &Options,
        reservations: &[Reservation],
        account: Account,
    ) -> io::Result<()> {
        let (mut ordered, mut choices) = (Ok(()), Vec::new());
        for reservation in reservations {
            let (name, kind) = (&reservation.interface().name, reservation.virtual_kind());
            let prepare = |backend| reservation.prepare(backend);
            let ((takeover, handover, descriptors), why) =
                choice::prepare(options.backend, options.xdp_zero_copy, kind, prepare)
                    .context(name)?;
            self.takeovers.push(takeover);
            choices.push(format!("{name}: backend {}: {why}", handover.backend()));
            ordered = ordered.and(
                self.forwarder
                    .socket
                    .send(&Order::Interface(handover), &descriptors),
            );
        }
        ordered = ordered.and(self.follow_addresses());
        ordered = ordered.and(self.forwarder.socket.tell(&Order::Confine(account)));
        self.forwarder.await_start(ordered)?;
        for (takeover, name) in self.takeovers.iter_mut().zip(&options.interfaces) {
            takeover
                .engage()
                .context(format_args!("{name}: diverting its traffic"))?;
        }
        choices.iter().for_each(|choice| tracing::info!("{choice}"));
        Ok(())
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
        let (Report::Shield, descriptors) = self.forwarder.socket.receive()? else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let shielded = descriptors
            .into_iter()
            .try_for_each(|twin| os::shield(twin.as_fd(), &self.interfaces));
        self.forwarder.socket.tell(&Order::Shielded(
            shielded.map_err(|error| error.to_string()),
        ))
    }
}
