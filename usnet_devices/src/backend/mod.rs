//! Takes over a NIC, and yields the queues of its NIC link and its host link.
//!
//! The work is split between two processes. A privileged one makes a [`Takeover`], prepares a
//! backend, and passes the [`Handover`] on. The other calls [`Handover::open`]. Only then does
//! [`Takeover::engage`] divert the traffic, so that as little as possible is lost at the start.

mod following;
mod handover;
mod hooks;
mod lease;
mod migration;
mod packet;
mod programs;
pub(crate) mod tap;
mod vnet;
mod xdp;

use std::fmt;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;

use netlink_packet_route::link::{LinkAttribute, LinkFlags};
use serde::{Deserialize, Serialize};

use crate::netmap::{self, Part, Registration, Wishes};
use crate::os::ethtool::{self, Offloads};
use crate::os::link::Link;
use crate::os::macvtap::Macvtap;
use crate::os::netlink::Netlink;
use crate::os::{Context, qdisc, tc, while_busy};
use handover::Details;
pub use handover::{Handover, Links};
use hooks::Gates;
use lease::Lease;
pub use xdp::Settings as Growth;

/// netmap buffers that frames may be lent. Without one, a frame is copied.
const SPARE_BUFFERS: u32 = 1024;

/// A way to reach a NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Backend {
    /// `AF_PACKET`, on any Ethernet interface.
    Packet,
    /// `AF_XDP`, where the driver supports XDP.
    Xdp {
        /// Whether the NIC must write straight into our memory.
        zero_copy: bool,
    },
    /// netmap, where its module is loaded.
    Netmap {
        /// Whether frames pass between its ports by trading buffers.
        zero_copy: bool,
    },
    /// A macvtap in passthru mode. The kernel's addresses and routes move to the TAP.
    Macvtap,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Packet => "packet",
            Self::Xdp { .. } => "xdp",
            Self::Netmap { .. } => "netmap",
            Self::Macvtap => "macvtap",
        })
    }
}

/// What a backend holds that ends with the process.
enum Hold {
    Hooks(Gates, Option<xdp::Redirect>),
    Macvtap(Macvtap),
    /// The descriptors themselves hold the NIC.
    Netmap,
}

/// The privileged side's hold on one NIC. Dropping it hands the NIC back as it was; on netmap, the
/// queues must be closed first.
pub struct Takeover {
    // Dropped in this order: veth ties its offloads to having an XDP program.
    hold: Option<Hold>,
    lease: Lease,
    nic: Link,
}

impl Takeover {
    /// Reserves the interface called `name`. It changes nothing, but to undo what an earlier owner
    /// that was killed has left.
    pub fn new(name: &str) -> io::Result<Self> {
        let nic = Link::by_name(&mut Netlink::open()?, name)?;
        nic.interface()?;
        Ok(Self {
            hold: None,
            lease: Lease::take(nic.index)?,
            nic,
        })
    }

    /// Undoes what killed owners have left on any interface. Returns each interface that is or was
    /// held, with the outcome.
    pub fn release_all() -> io::Result<Vec<(String, io::Result<()>)>> {
        let mut netlink = Netlink::open()?;
        let release = |nic: u32| {
            let name = Link::by_index(&mut netlink, nic)
                .map_or_else(|_| format!("interface {nic}"), |link| link.name);
            (name, Lease::take(nic).map(drop))
        };
        Ok(Lease::taken()?.into_iter().map(release).collect())
    }

    /// Whether the last owner was killed.
    pub fn is_inherited(&self) -> bool {
        self.lease.inherited
    }

    /// The NIC's name.
    pub fn name(&self) -> &str {
        &self.nic.name
    }

    /// The interfaces on which the kernel may see the wire's frames: the NIC, then its TAP.
    pub fn indexes(&self) -> [u32; 2] {
        [self.nic.index, self.lease.tap.index]
    }

    /// The kind of software device that it is, such as `veth`; `None` for a NIC with a driver.
    pub fn virtual_kind(&self) -> Option<&str> {
        self.nic.kind.as_deref()
    }

    /// Sets a backend up. After an error the NIC is as it was.
    pub fn prepare(&mut self, backend: Backend) -> io::Result<(Handover, Vec<OwnedFd>)> {
        self.set_up(backend)
            .or_else(|error| self.retreat().and(Err(error)))
    }

    /// Undoes [`Self::prepare`], whose queues must be closed, so that another backend can be tried.
    pub fn retreat(&mut self) -> io::Result<()> {
        self.hold = None;
        self.lease.undo()
    }

    fn set_up(&mut self, backend: Backend) -> io::Result<(Handover, Vec<OwnedFd>)> {
        let mut interface = self.nic.interface()?;
        let (details, descriptors) = match backend {
            Backend::Packet => {
                self.disable(Offloads::Gro)?;
                self.hold = Some(Hold::Hooks(self.install_hooks()?, None));
                let socket =
                    packet::prepare(self.nic.index, self.nic.mtu).context("opening AF_PACKET")?;
                (
                    Details::Packet,
                    vec![socket, self.lease.device.try_clone()?],
                )
            }
            Backend::Xdp { zero_copy } => {
                self.disable(Offloads::Receive)?;
                let gates = self.install_hooks()?;
                let mut redirect = xdp::Redirect::attach(&self.nic, zero_copy)?;
                let (settings, mut descriptors) =
                    redirect.extend(&self.nic)?.ok_or(ErrorKind::NotFound)?;
                self.hold = Some(Hold::Hooks(gates, Some(redirect)));
                descriptors.push(self.lease.device.try_clone()?);
                (Details::Xdp(settings), descriptors)
            }
            Backend::Macvtap => {
                self.refuse_vlans()?;
                self.disable(Offloads::Gro)?;
                self.make_room_for_hooks()?;
                let Lease { netlink, tap, .. } = &mut self.lease;
                hooks::install_guard(netlink, &self.nic, programs::disown())?;
                tap.set(netlink, LinkAttribute::Address(interface.mac.into()))?;
                tap.set(netlink, LinkAttribute::Mtu(interface.mtu as u32))?;
                migration::copy_settings(&self.nic, tap);
                tap.bring_up(netlink, LinkFlags::empty())
                    .context("bringing the TAP up")?;
                interface.index = tap.index;
                let (macvtap, device) =
                    Macvtap::create(&self.nic, None).context("creating a macvtap")?;
                self.hold = Some(Hold::Macvtap(macvtap));
                (
                    Details::Macvtap,
                    vec![device, self.lease.device.try_clone()?],
                )
            }
            Backend::Netmap { zero_copy } => self.register(zero_copy)?,
        };
        Ok((
            Handover {
                interface,
                backend,
                details,
            },
            descriptors,
        ))
    }

    fn disable(&mut self, offloads: Offloads) -> io::Result<()> {
        let before = ethtool::requested(&self.nic.name).context("reading its offloads")?;
        self.lease.note(|changes| changes.offloads = before)?;
        ethtool::disable(&self.nic.name, offloads).context("turning offloads off")
    }

    fn make_room_for_hooks(&mut self) -> io::Result<()> {
        let added = tc::ensure_qdisc(&mut self.lease.netlink, self.nic.index)
            .context("adding a clsact qdisc")?;
        self.lease
            .note(|changes| (changes.hooks, changes.added_clsact) = (true, added))
    }

    fn install_hooks(&mut self) -> io::Result<Gates> {
        self.make_room_for_hooks()?;
        Gates::install(&mut self.lease.netlink, &self.nic, &self.lease.tap)
    }

    fn register(&mut self, zero_copy: bool) -> io::Result<(Details, Vec<OwnedFd>)> {
        netmap::check_available()?;
        if !self.nic.is_up {
            return Err(io::Error::other(
                "it is down, and netmap would block until it is up",
            ));
        }
        self.refuse_vlans()?;
        self.make_room_for_hooks()?;
        hooks::install_guard(
            &mut self.lease.netlink,
            &self.nic,
            programs::untagged_only(),
        )?;
        self.disable(Offloads::All)?;
        let root = qdisc::root(&mut self.lease.netlink, self.nic.index)?;
        self.lease.qdiscs = qdisc::Tree::save(&mut self.lease.netlink, self.nic.index)?;
        self.lease.note(|changes| changes.root_qdisc = Some(root))?;
        let open = |part, spare_buffers| {
            while_busy(|| {
                Registration::open(
                    &self.nic.name,
                    part,
                    Wishes {
                        spare_buffers,
                        poll_sends: false,
                    },
                )
            })
            .context("opening it in netmap")
        };
        let (nic, nic_device) = open(Part::All, if zero_copy { SPARE_BUFFERS } else { 0 })?;
        let (host, host_device) = open(Part::Host, 0)?;
        self.hold = Some(Hold::Netmap);
        Ok((Details::Netmap { nic, host }, vec![nic_device, host_device]))
    }

    /// Diverts all traffic to the queues, which must be open by now.
    pub fn engage(&mut self) -> io::Result<()> {
        match &mut self.hold {
            Some(Hold::Hooks(gates, redirect)) => {
                gates.shut()?;
                redirect.as_mut().map_or(Ok(()), xdp::Redirect::engage)
            }
            Some(Hold::Macvtap(_)) => {
                self.lease.note(|changes| changes.moved_addresses = true)?;
                let (netlink, tap) = (&mut self.lease.netlink, &self.lease.tap);
                migration::migrate(netlink, &self.nic, tap)?;
                migration::draw_multicast(netlink, &self.nic, tap)
            }
            Some(Hold::Netmap) | None => Ok(()),
        }
    }

    /// Whether the NIC can be handed back only once the queues are closed.
    pub fn is_held_by_queues(&self) -> bool {
        matches!(self.hold, Some(Hold::Netmap))
    }

    /// Opens one end of a netmap pipe in the NIC's region. The error is `ResourceBusy` if anyone
    /// still has that end open.
    pub fn open_pipe(&self, end: Part, poll_sends: bool) -> io::Result<(Registration, OwnedFd)> {
        match self.hold {
            Some(Hold::Netmap) => Registration::open(
                &self.nic.name,
                end,
                Wishes {
                    poll_sends,
                    ..Wishes::default()
                },
            ),
            _ => Err(io::Error::new(
                ErrorKind::Unsupported,
                "pipes need the netmap backend",
            )),
        }
    }
}
