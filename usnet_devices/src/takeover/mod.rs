//! Takes over a NIC, and yields the queues of its NIC link and its host link.
//!
//! The work is split between two processes. A privileged one makes a [`Takeover`], prepares a
//! backend, and passes the [`Handover`] on. The other calls [`Handover::open`]. Only then does
//! [`Takeover::engage`] divert the traffic, so that as little as possible is lost at the start.

mod following;
mod hooks;
mod lease;
mod migration;
pub(crate) mod programs;
mod setup;
mod survey;

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;

use usnet_sys::Context;
use usnet_sys::ethtool::Offloads;
use usnet_sys::netlink::Netlink;

use crate::backend::macvtap::Macvtap;
use crate::backend::netmap::{PortKind, PortOptions, Registration};
use crate::backend::{Backend, Handover, XdpQueues, packet, xdp};
use crate::host::link::Link;
pub use following::Health;
pub use hooks::HookOrder;
use hooks::Hooks;
use lease::Lease;
use programs::{Duty, Shield, Sinks};
pub use programs::{OpenPorts, RuleSet};
pub use survey::{Guarded, NicReport, NicState, check_support, guarded_interfaces};

/// What stands between the wire and the kernel when no switch does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fallback {
    /// Nothing.
    Open,
    /// Hooks that drop every frame.
    Closed,
    /// The shield, with these rules.
    Shield(Vec<RuleSet>),
}

/// What a backend holds that ends with the process.
enum Hold {
    Hooks(Option<xdp::Redirect>),
    Macvtap(Macvtap, OwnedFd),
    /// With our own copies of its descriptors, the NIC stays netmap's when the queues close.
    Netmap {
        _descriptors: Vec<OwnedFd>,
    },
}

/// The privileged side's hold on one NIC. Dropping it leaves the NIC to its [`Fallback`] if it was
/// [engaged](Self::engage), and otherwise as it was; on netmap, the queues must be closed first.
pub struct Takeover {
    // Dropped in this order: veth ties its offloads to having an XDP program.
    hooks: Hooks,
    hold: Option<Hold>,
    sinks: Sinks,
    fallback: Fallback,
    /// Loaded, if that is the fallback.
    shield: Option<Shield>,
    lease: Lease,
    nic: Link,
    /// Whether the kernel is cut off from the wire, and must stay so whatever is set up next.
    is_guarded: bool,
    workers: u32,
}

impl Drop for Takeover {
    fn drop(&mut self) {
        if self.lease.changes.guarded
            && self.is_held_by_queues()
            && let Err(error) = self.yield_to_fallback()
        {
            tracing::error!("{} may not stay shut: {error}", self.nic.name);
        }
    }
}

impl Takeover {
    /// Reserves the interface called `name`. It changes nothing, but to undo what an earlier owner
    /// that was killed has left open.
    pub fn new(name: &str) -> io::Result<Self> {
        let nic = Link::by_name(&mut Netlink::route()?, name)?;
        nic.interface()?;
        let lease = Lease::take(nic.index)?;
        Ok(Self {
            hooks: Hooks::default(),
            sinks: Sinks::open().context("opening the sinks for firewall probes")?,
            fallback: Fallback::Open,
            shield: None,
            hold: None,
            is_guarded: lease.changes.guarded,
            workers: 1,
            lease,
            nic,
        })
    }

    /// Puts the NIC back as it was before any owner had it.
    pub fn release(mut self) -> io::Result<()> {
        self.hold = None;
        self.lease.undo()
    }

    /// Undoes what earlier owners have left on any interface. Returns each interface that is or was
    /// held, with the outcome.
    pub fn release_all() -> io::Result<Vec<(String, io::Result<()>)>> {
        let mut netlink = Netlink::route()?;
        let release = |nic: u32| {
            let name = Link::by_index(&mut netlink, nic)
                .map_or_else(|_| format!("interface {nic}"), |link| link.name);
            (name, Lease::take(nic).and_then(|mut lease| lease.undo()))
        };
        Ok(Lease::taken()?.into_iter().map(release).collect())
    }

    /// Whether it had a switch before, which did not hand it back.
    pub fn is_inherited(&self) -> bool {
        self.lease.inherited || self.is_guarded
    }

    /// Whether the NIC stays shut or shielded when this is dropped.
    pub fn stays_guarded(&self) -> bool {
        self.lease.changes.guarded
    }

    /// The NIC's name.
    pub fn name(&self) -> &str {
        &self.nic.name
    }

    /// Its TAP's name.
    pub fn tap_name(&self) -> &str {
        &self.lease.tap.name
    }

    /// The interfaces on which the kernel may see the wire's frames: the NIC, then its TAP.
    pub fn indexes(&self) -> [u32; 2] {
        [self.nic.index, self.lease.tap.index]
    }

    /// The kind of software device that it is, such as `veth`; `None` for a NIC with a driver.
    pub fn virtual_kind(&self) -> Option<&str> {
        self.nic.kind.as_deref()
    }

    /// How many receive queues the NIC has.
    pub fn queues(&self) -> io::Result<u32> {
        Ok(usnet_sys::ethtool::queues(&self.nic.name)?.0)
    }

    /// Says how many threads will share the queues. `packet` opens a pair for each, and the other
    /// backends have the NIC's own.
    pub fn set_workers(&mut self, workers: u32) {
        self.workers = workers.max(1);
    }

    /// Sets a backend up, in place of any whose queues have been closed. A NIC that is shut stays so
    /// throughout; after an error, another is as it was.
    pub fn prepare(&mut self, backend: Backend) -> io::Result<(Handover, Vec<OwnedFd>)> {
        self.make_way(backend)
            .and_then(|()| self.set_up(backend))
            .or_else(|error| self.tear_down().and(Err(error)))
    }

    /// What the same backend has set up is kept, as far as its new queues can use it.
    fn make_way(&mut self, backend: Backend) -> io::Result<()> {
        match backend {
            _ if !self.is_guarded => Ok(()),
            _ if self.lease.changes.backend != backend.to_string() => self.tear_down(),
            Backend::Netmap { .. } => self.yield_to_fallback(),
            _ => Ok(()),
        }
    }

    /// Ends the backend's hold, without letting the wire at the kernel.
    fn yield_to_fallback(&mut self) -> io::Result<()> {
        let shield = self.shield.as_ref().map(Duty::Shield);
        let now = shield.unwrap_or(Duty::DropAll);
        let afterwards = if self.stays_guarded() {
            now
        } else {
            Duty::Pass
        };
        self.hooks.assign(&mut self.lease, now, afterwards)?;
        self.lease
            .note(|changes| changes.shield = shield.is_some())?;
        self.hold = None;
        self.lease.restore_qdisc()
    }

    /// Undoes [`Self::prepare`], whose queues must be closed, so that another backend can be tried.
    pub fn tear_down(&mut self) -> io::Result<()> {
        if self.is_guarded {
            return self
                .yield_to_fallback()
                .and_then(|()| self.lease.unwind(&self.nic));
        }
        self.hold = None;
        self.lease.undo()
    }

    /// Says what is to be left when this is dropped. It holds from the next [`Self::engage`].
    pub fn set_fallback(&mut self, fallback: Fallback) -> io::Result<()> {
        if fallback != self.fallback {
            self.shield = match &fallback {
                Fallback::Shield(rules) => Some(Shield::new(rules).context("loading the shield")?),
                _ => None,
            };
            self.fallback = fallback;
        }
        Ok(())
    }

    /// Puts the fallback in force at once, unless that is open. No backend may be prepared.
    pub fn apply_fallback(&mut self) -> io::Result<()> {
        if self.fallback == Fallback::Open {
            return Ok(());
        }
        let was_guarded = self.stays_guarded();
        self.lease.note(|changes| changes.guarded = true)?;
        if let Err(error) = self.yield_to_fallback() {
            self.lease.note(|changes| changes.guarded = was_guarded)?;
            return Err(error);
        }
        self.is_guarded = true;
        self.lease.unwind(&self.nic)?;
        self.disable(Offloads::Gro)
    }

    /// Diverts all traffic to the queues, which must be open by now.
    pub fn activate(&mut self) -> io::Result<()> {
        let guarded = self.fallback != Fallback::Open;
        // The record never calls a NIC open that is shut: the next owner would begin by undoing it.
        self.lease.note(|changes| changes.guarded |= guarded)?;
        let fallback = match &self.shield {
            Some(shield) => Duty::Shield(shield),
            None if guarded => Duty::DropAll,
            None => Duty::Pass,
        };
        let (now, afterwards) = match self.hold {
            Some(Hold::Hooks(_)) => (Duty::Divert(self.lease.tap.index, &self.sinks), fallback),
            // The addresses stay on the TAP, so the NIC is of no use to the kernel.
            Some(Hold::Macvtap(..)) => (Duty::BesideMacvtap, Duty::DropAll),
            Some(Hold::Netmap { .. }) => (Duty::BesideNetmap(&self.sinks), fallback),
            None => return Err(io::Error::other("no backend is prepared")),
        };
        self.hooks.assign(&mut self.lease, now, afterwards)?;
        self.is_guarded = true;
        match &mut self.hold {
            Some(Hold::Hooks(Some(redirect))) => redirect.activate()?,
            Some(Hold::Macvtap(..)) => {
                self.lease.note(|changes| changes.moved_addresses = true)?;
                let (netlink, tap) = (&mut self.lease.netlink, &self.lease.tap);
                migration::migrate(netlink, &self.nic, tap)?;
                migration::draw_multicast(netlink, &self.nic, tap)?;
            }
            _ => {}
        }
        let shield = self.shield.is_some();
        (self.lease).note(|changes| (changes.guarded, changes.shield) = (guarded, shield))
    }

    /// Whether the NIC can be handed back only once the queues are closed.
    pub fn is_held_by_queues(&self) -> bool {
        matches!(self.hold, Some(Hold::Netmap { .. }))
    }

    /// Opens one end of a netmap pipe in the NIC's region. The error is `ResourceBusy` if anyone
    /// still has that end open.
    pub fn open_pipe(
        &self,
        end: PortKind,
        poll_sends: bool,
    ) -> io::Result<(Registration, OwnedFd)> {
        match self.hold {
            Some(Hold::Netmap { .. }) => Registration::open(
                &self.nic.name,
                end,
                PortOptions {
                    poll_sends,
                    ..PortOptions::default()
                },
            ),
            _ => Err(io::Error::new(
                ErrorKind::Unsupported,
                "pipes need the netmap backend",
            )),
        }
    }
}
