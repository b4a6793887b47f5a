//! This process as an endpoint on one of usnetd's interfaces: a control connection and its claims.

use std::any::Any;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::time::Instant;

use usnet_control::{Attached, ChannelKind, Claim, Pipeline, Reply, Request};
use usnet_devices::direct;
use usnet_packet::host::Interface;
use usnet_stack::Counters;
use usnet_stack::ip::Addressing;

use super::leases::{LeaseState, Leases};
use super::reporter::Reporter;
use super::updates::{KeptUntilReleased, Updates};
use crate::config::{Config, DeviceKind};
use crate::events::UniqueKey;
use crate::runtime::devices::{FIRST_OWN_INDEX, OpenInterface, stack_interface};

/// One of usnetd's interfaces, and the position of the configured device that asks for it.
#[derive(Clone, PartialEq)]
pub(super) struct WantedInterface {
    pub(super) position: usize,
    pub(super) interface: Interface,
}

impl WantedInterface {
    /// Whether both mean the same interface, even if its name, MTU or Ethernet address has changed.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        (self.position, self.interface.index) == (other.position, other.interface.index)
    }

    /// The interface as the stack sees it.
    pub(super) fn iface(&self, config: &Config) -> Interface {
        let device = &config.devices[self.position];
        stack_interface(device, self.position, self.interface.clone())
    }
}

/// Which addresses an endpoint makes its claims on.
enum ClaimScope {
    Hosts,
    Own(Vec<IpAddr>),
    /// No claims are needed: the switch passes it all frames for its own Ethernet address.
    OwnMac,
}

enum Stage {
    /// The `attach` request is unanswered.
    Attaching,
    /// The stack gets the channel only when the switch knows our ports, or it would drop our frames.
    Claiming(Box<OpenInterface>),
    Serving,
}

pub(super) struct Endpoint {
    pub(super) pipeline: Pipeline,
    pub(super) target: WantedInterface,
    /// The stack's index for its interface.
    pub(super) iface: u32,
    pub(super) updates: Updates,
    reporter: Reporter,
    addresses: ClaimScope,
    stage: Stage,
    /// Keeps our own Ethernet address in the NIC's unicast filter.
    _mac_filter: Option<Box<dyn Any + Send>>,
}

impl Endpoint {
    /// Connects, and asks to attach as the stack with this number.
    pub(super) fn start(config: &Config, stack: u64, target: WantedInterface) -> io::Result<Self> {
        let (device, origin) = (&config.devices[target.position], config.origin);
        if device.mac.is_some() && !nix::unistd::geteuid().is_root() {
            let message =
                format!("{origin}: usnetd lets only root have an Ethernet address of its own");
            return Err(io::Error::new(ErrorKind::PermissionDenied, message));
        }
        let addresses = match (&device.addressing, device.mac) {
            (_, Some(_)) => ClaimScope::OwnMac,
            (Addressing::Static(subnets), None) => ClaimScope::Own(
                subnets
                    .addresses
                    .iter()
                    .map(|&(address, _)| address)
                    .collect(),
            ),
            _ => ClaimScope::Hosts,
        };
        let request = Request::Attach {
            interface: target.interface.name.clone(),
            pairs: config.shards,
            offloads: true,
            channels: match &device.kind {
                DeviceKind::Usnetd { channels, .. } if config.shards == 1 => channels.clone(),
                _ => vec![ChannelKind::Ring],
            },
            stack: Some(stack),
            inspectable: true,
            addresses: match &addresses {
                ClaimScope::Own(own) => own.clone(),
                _ => Vec::new(),
            },
        };
        let pipeline = Pipeline::connect(&config.control_socket)?;
        pipeline.send(request, &[] as &[OwnedFd])?;
        let mac_filter = device
            .mac
            .map(|mac| direct::accept_mac(target.interface.index, mac));
        Ok(Self {
            _mac_filter: mac_filter.transpose()?,
            pipeline,
            iface: target.iface(config).index,
            target,
            updates: Updates::default(),
            reporter: Reporter::default(),
            addresses,
            stage: Stage::Attaching,
        })
    }

    /// Reads the replies that have come, and sends what is due. Returns the interface once it can serve.
    pub(super) fn advance(
        &mut self,
        config: &Config,
        leases: &mut Leases,
    ) -> io::Result<Option<OpenInterface>> {
        while let Some((reply, mut fds)) = self.receive()? {
            match (&self.stage, reply) {
                (Stage::Attaching, reply) => {
                    self.stage = Stage::Claiming(self.open(config, reply, fds)?.into())
                }
                (_, Reply::Inspect) => self.reporter.handle_inspect(fds.pop()),
                (_, Reply::Done) => self.reporter.awaits_reply = false,
                (_, Reply::Updated { mut refusals }) => self
                    .updates
                    .handle_reply(leases, |index| refusals.get_mut(index)?.take()),
                (_, Reply::Refused(refusal)) => {
                    self.updates.handle_reply(leases, |_| Some(refusal.clone()))
                }
                (_, reply) => {
                    return Err(self
                        .pipeline
                        .disconnect(format_args!("unexpected reply {reply:?}")));
                }
            }
        }
        self.updates.send(&self.pipeline, leases, Instant::now());
        let is_ready = self.updates.is_idle();
        match std::mem::replace(&mut self.stage, Stage::Serving) {
            Stage::Claiming(mut iface) if is_ready => {
                iface.interface = self.target.iface(config);
                return Ok(Some(*iface));
            }
            stage => self.stage = stage,
        }
        Ok(None)
    }

    /// A service that has run out of descriptors must survive being inspected.
    fn receive(&self) -> io::Result<Option<(Reply, Vec<OwnedFd>)>> {
        match self.pipeline.receive() {
            // After `attached`, no other message has a descriptor.
            Err(error)
                if error.raw_os_error() == Some(nix::libc::EMFILE)
                    && !matches!(self.stage, Stage::Attaching) =>
            {
                Ok(Some((Reply::Inspect, Vec::new())))
            }
            received => received,
        }
    }

    /// Reports the counters, and takes the sockets on which `usnetctl` waits.
    pub(super) fn report(&mut self, counters: Counters) -> Vec<OwnedFd> {
        if self.is_serving() {
            self.reporter.report(&self.pipeline, counters);
        }
        std::mem::take(&mut self.reporter.sockets)
    }

    fn open(&self, config: &Config, reply: Reply, fds: Vec<OwnedFd>) -> io::Result<OpenInterface> {
        let (rss, attached) = match reply {
            Reply::Refused(refusal) => return Err(refusal.into()),
            Reply::Attached { stack: None, .. } => {
                let message = "usnetd is older than this program's usnet_sockets; upgrade usnetd";
                return Err(io::Error::new(ErrorKind::Unsupported, message));
            }
            Reply::Attached { ref rss, .. } => (rss.clone(), Attached::open(reply, fds)?),
            reply => (None, Attached::open(reply, fds)?),
        };
        let addressing = match self.addresses {
            ClaimScope::Hosts if attached.kernel => Addressing::Shared,
            ClaimScope::Hosts => Addressing::Copied,
            _ => config.devices[self.target.position].addressing.clone(),
        };
        // The daemon filters a shadow socket that comes with a claim. On an interface with its own
        // addresses there may be no such claim, and only root can attach the filter instead.
        let must_filter =
            !matches!(self.addresses, ClaimScope::Hosts) && nix::unistd::geteuid().is_root();
        Ok(OpenInterface {
            interface: self.target.iface(config),
            addressing,
            queues: attached.queues,
            rss,
            takes_signals: !self.has_own_mac(),
            unfiltered_parent: must_filter.then_some(self.target.interface.index),
            guard: None,
        })
    }

    pub(super) fn is_serving(&self) -> bool {
        matches!(self.stage, Stage::Serving)
    }

    pub(super) fn has_own_mac(&self) -> bool {
        matches!(self.addresses, ClaimScope::OwnMac)
    }

    /// The claims to send for a lease. A wildcard expands to the endpoint's own addresses, if any.
    fn translate(&self, lease: &LeaseState) -> Vec<Claim> {
        // Skip another interface's claims, unless both use the host's addresses: a change of routes
        // can then move the flow here.
        let is_elsewhere =
            |iface: u32| iface != self.iface && iface.max(self.iface) >= FIRST_OWN_INDEX;
        let translate = |&claim: &Claim| {
            let is_covered = |own: &&IpAddr| {
                **own == claim.address
                    || (claim.address.is_unspecified() && own.is_ipv4() == claim.address.is_ipv4())
            };
            match &self.addresses {
                _ if lease.purpose.interface().is_some_and(is_elsewhere) => Vec::new(),
                ClaimScope::OwnMac => Vec::new(),
                ClaimScope::Own(own) if !claim.joins_group() => {
                    let covered = own.iter().filter(is_covered);
                    covered.map(|&address| Claim { address, ..claim }).collect()
                }
                _ => vec![claim],
            }
        };
        lease.claims.iter().flat_map(translate).collect()
    }

    /// Queues a lease's claims.
    pub(super) fn claim(&mut self, key: UniqueKey, lease: &LeaseState) {
        for claim in self.translate(lease) {
            self.updates.claim(key, claim);
        }
    }

    /// Queues the release of a lease's claims.
    pub(super) fn release(
        &mut self,
        key: UniqueKey,
        lease: &LeaseState,
        kept: Option<&KeptUntilReleased>,
    ) {
        self.updates.forget(key);
        for claim in self.translate(lease) {
            self.updates.release(claim, kept.cloned());
        }
    }
}
