//! The supervisor's loop, which keeps a forwarder running and informed of the host.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use sd_notify::NotifyState;
use usnet_sys::Context;

use super::ending::Ending;
use super::launch::Rigour;
use super::{Supervisor, census, notify};
use crate::ipc::{Command, MAX_ADDRESSES, MAX_CONNECTIONS};
use crate::switch::KernelConnection;

/// How often we look for what no notification tells of: a forwarder that hangs, a new queue, a tcx
/// program before ours, or that a NIC can now be had.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// The least time from one forwarder's start to the next. It doubles with each that fails.
const LAUNCH_INTERVAL: Duration = Duration::from_millis(100);
/// The daemon gives up when so many in a row have.
const MAX_FALSE_STARTS: u32 = 5;

/// When each of the loop's duties is next due.
struct Agenda {
    look: Instant,
    census: Instant,
    launch: Instant,
    false_starts: u32,
    /// Whether a change may have gone unheard.
    is_stale: bool,
}

impl Supervisor {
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
            self.tell(&Command::Addresses(addresses))?;
        }
        Ok(())
    }

    /// Tells the forwarder of the kernel's connections: of those that have sockets, and with `adopt`
    /// also of those that only conntrack knows, whose flows then have timers as good as its own.
    pub(super) fn take_census(&mut self, adopt: bool) -> io::Result<()> {
        let (own, mut listed) = (self.addresses.own.clone(), Ok(()));
        self.talk(|socket| {
            let (mut page, mut sent) = (Vec::new(), Ok(()));
            let mut send = |list| {
                if sent.is_ok() {
                    sent = socket.send(&Command::KernelConnections { list, adopt });
                }
            };
            let mut add = |connection: KernelConnection| {
                page.push(connection);
                if page.len() == MAX_CONNECTIONS {
                    send(std::mem::take(&mut page));
                }
            };
            let mut inherited = Vec::new();
            listed = census::sockets(&own, &mut add).context("reading the kernel's sockets");
            if adopt && listed.is_ok() {
                listed =
                    census::tracked(&own, &mut add, &mut inherited).context("reading conntrack");
            }
            if !page.is_empty() {
                send(page);
            }
            let mut parts = inherited.chunks(MAX_CONNECTIONS / 2);
            sent.and_then(|()| {
                parts.try_for_each(|part| socket.send(&Command::ServiceConnections(part.into())))
            })
        })?;
        listed
    }

    /// Serves the forwarder and root, and follows the host, until a signal says to end.
    pub(super) fn watch(&mut self) -> io::Result<Ending> {
        let now = Instant::now();
        let mut agenda = Agenda {
            look: now,
            census: now + census::INTERVAL,
            launch: now,
            false_starts: 0,
            is_stale: true,
        };
        loop {
            while let Some(signal) = self.signals.read_signal()? {
                let names = self.plan.config.forwarder.interfaces.join(", ");
                match Signal::try_from(signal.ssi_signo as i32)? {
                    Signal::SIGHUP => agenda.is_stale |= self.reload().is_err(),
                    Signal::SIGUSR2 => {
                        tracing::info!("SIGUSR2: leaving {names} to the next usnetd");
                        return Ok(Ending::Pause);
                    }
                    signal => {
                        tracing::info!("{signal}: handing back {names}");
                        return Ok(Ending::Stop);
                    }
                }
            }
            if self.forwarder.is_none() {
                self.replace_forwarder(&mut agenda)?;
            } else if let Some(caller) = self.doors.caller() {
                self.obey(&caller);
                agenda.is_stale = true;
            } else {
                match self.attend(&mut agenda) {
                    Err(error) if self.forwarder.is_none() => {
                        tracing::error!("{error}; starting another");
                    }
                    outcome => outcome?,
                }
            }
        }
    }

    fn replace_forwarder(&mut self, agenda: &mut Agenda) -> io::Result<()> {
        std::thread::sleep(agenda.launch.saturating_duration_since(Instant::now()));
        agenda.launch = Instant::now() + LAUNCH_INTERVAL * (1 << agenda.false_starts);
        agenda.is_stale = true;
        notify(&[NotifyState::Watchdog]);
        agenda.false_starts = match self.launch(Rigour::WhatCanBeHad) {
            Ok(()) => 0,
            Err(error) if agenda.false_starts + 1 == MAX_FALSE_STARTS => return Err(error),
            Err(error) => {
                tracing::error!("{error}; trying again");
                agenda.false_starts + 1
            }
        };
        Ok(())
    }

    /// Does what is due, and then one favour, or else waits for something to happen.
    fn attend(&mut self, agenda: &mut Agenda) -> io::Result<()> {
        let now = Instant::now();
        let changed = self.changes.take() | std::mem::take(&mut agenda.is_stale);
        let look = now >= agenda.look;
        if look {
            agenda.look = now + LOOK_INTERVAL;
            if let Err(error) = self.order(&Command::Ping, Vec::new()) {
                return Err(self.lose_forwarder(error));
            }
            notify(&[NotifyState::Watchdog]);
        }
        if changed {
            self.follow_addresses()?;
        }
        if changed || look {
            self.follow_nics(changed)?;
        }
        if now >= agenda.census {
            agenda.census = now + census::INTERVAL;
            match self.take_census(false) {
                Err(error) if self.forwarder.is_some() => tracing::warn!("{error}"),
                outcome => outcome?,
            }
        }
        if !self.talk(|socket| Ok(socket.is_readable()))? {
            let timeout = agenda.look.saturating_duration_since(Instant::now());
            self.poller.wait(Some(timeout)).map(drop)
        } else if self.hear_forwarder()?.is_some() {
            Err(self.lose_forwarder(ErrorKind::InvalidData.into()))
        } else {
            Ok(())
        }
    }
}
