//! The keeper's loop, which keeps the forwarder informed of the host.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use usnet_devices::os::{Context, Poller};

use super::nics::Nic;
use super::{Keeper, census, signals};
use crate::messages::{MAX_ADDRESSES, MAX_CONNECTIONS, Order};
use crate::switch::Connection;

/// How often we look for what no notification tells of: a new queue, or that a NIC can now be had.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

impl Keeper<'_> {
    pub(super) fn follow_addresses(&mut self) -> io::Result<()> {
        let mut addresses = self.tables.addresses().context("listing addresses")?;
        if addresses.own.len() > MAX_ADDRESSES {
            tracing::warn!(
                "endpoints can use only the first {MAX_ADDRESSES} of {} addresses",
                addresses.own.len()
            );
        }
        addresses.own.truncate(MAX_ADDRESSES);
        addresses.broadcast.truncate(MAX_ADDRESSES);
        if addresses != self.addresses {
            self.addresses.clone_from(&addresses);
            self.tell(&Order::Addresses(addresses))?;
        }
        Ok(())
    }

    /// Tells the forwarder of the kernel's connections: of those that have sockets, and with `adopt`
    /// also of those that only conntrack knows, whose flows then have timers as good as its own.
    pub(super) fn take_census(&mut self, adopt: bool) -> io::Result<()> {
        let (mut page, mut sent) = (Vec::new(), Ok(()));
        let mut send = |list| {
            if sent.is_ok() {
                sent = self
                    .forwarder
                    .socket
                    .tell(&Order::Connections { list, adopt });
            }
        };
        let mut add = |connection: Connection| {
            page.push(connection);
            if page.len() == MAX_CONNECTIONS {
                send(std::mem::take(&mut page));
            }
        };
        let own = &self.addresses.own;
        let mut listed = census::sockets(own, &mut add).context("reading the kernel's sockets");
        if adopt {
            listed = listed.and(census::tracked(own, &mut add).context("reading conntrack"));
        }
        if !page.is_empty() {
            send(page);
        }
        self.talk(sent).and(listed)
    }

    /// Serves the forwarder and follows the host, until a signal says to stop.
    pub(super) fn watch(&mut self) -> io::Result<Signal> {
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
        let (mut next_look, mut next_census) = (Instant::now(), Instant::now() + census::INTERVAL);
        loop {
            while let Some(signal) = signals.read_signal()? {
                match Signal::try_from(signal.ssi_signo as i32)? {
                    Signal::SIGHUP => tracing::info!("SIGHUP: there is nothing to reload"),
                    signal => return Ok(signal),
                }
            }
            let now = Instant::now();
            let (changed, look) = (self.changes.take(), now >= next_look);
            if changed {
                self.follow_addresses()?;
            }
            if changed || look {
                next_look = now + LOOK_INTERVAL;
                self.follow_nics(changed)?;
            }
            if now >= next_census {
                next_census = now + census::INTERVAL;
                match self.take_census(false) {
                    Err(error) if !self.is_lost => tracing::warn!("{error}"),
                    outcome => outcome?,
                }
            }
            if !self.forwarder.socket.is_readable() {
                let looks = self.nics.iter().any(Nic::needs_looking_at);
                let until = next_census.min(if looks { next_look } else { next_census });
                let timeout = until.saturating_duration_since(Instant::now());
                poller.wait(Some(timeout)).map(drop)?;
            } else if self.hear_forwarder()?.is_some() {
                return Err(self.forwarder.failure());
            }
        }
    }
}
