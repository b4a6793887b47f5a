//! This process as an endpoint on one of usnetd's interfaces: a control connection and its claims.

use std::any::Any;
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::AsFd;

use usnet_control::{Claim, Client, Protocol};
use usnet_devices::direct;
use usnet_packet::host::Interface;
use usnet_stack::ip::Addressing;

use crate::config::{Config, DeviceKind};
use crate::events::UniqueKey;
use crate::runtime::devices::{FIRST_OWN_INDEX, OpenInterface, stack_interface};
use crate::runtime::shadow::Shadow;

/// What a claim is for.
#[derive(Clone)]
pub(crate) enum Purpose {
    /// A listener or a UDP socket.
    Bound {
        shadow: Shadow,
        /// Whether other processes may claim the port too.
        shared: bool,
    },
    PortPool,
    /// A claim for the interface with this index: on a multicast group, a connected UDP socket's
    /// peer, or a TCP connection that was bound to its source port or has outlived its listener.
    OnInterface(u32),
}

/// The key tells apart the sockets that share a claim.
pub(super) type Holder = (Option<UniqueKey>, Purpose);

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

pub(super) struct Endpoint {
    pub(super) client: Client,
    pub(super) target: WantedInterface,
    /// The stack's index for its interface.
    pub(super) iface: u32,
    addresses: ClaimScope,
    /// Claims that we held before this endpoint attached, and that the daemon has refused it. The
    /// error is `None` after a first failure that may be temporary.
    pub(super) refused: BTreeMap<Claim, Option<io::Error>>,
    /// Keeps our own Ethernet address in the NIC's unicast filter.
    _mac_filter: Option<Box<dyn Any + Send>>,
}

impl Endpoint {
    pub(super) fn attach(
        config: &Config,
        target: WantedInterface,
    ) -> io::Result<(Self, OpenInterface)> {
        let (device, origin) = (&config.devices[target.position], config.origin);
        let (parent, is_root) = (&target.interface, nix::unistd::geteuid().is_root());
        if device.mac.is_some() && !is_root {
            let message =
                format!("{origin}: usnetd lets only root have an Ethernet address of its own");
            return Err(io::Error::new(ErrorKind::PermissionDenied, message));
        }
        let channels = match &device.kind {
            DeviceKind::Usnetd { channels, .. } => &channels[..],
            _ => &[],
        };
        let mut client = Client::connect(&config.control_socket)?;
        let attached = match config.shards {
            1 => client.attach(&parent.name, channels)?,
            pairs => client.attach_rings(&parent.name, pairs)?,
        };
        let (addresses, addressing) = match (&device.addressing, device.mac) {
            (own, Some(_)) => (ClaimScope::OwnMac, own.clone()),
            (own @ Addressing::Static(subnets), None) => {
                let addresses = subnets.addresses.iter().map(|&(address, _)| address);
                (ClaimScope::Own(addresses.collect()), own.clone())
            }
            _ if attached.kernel => (ClaimScope::Hosts, Addressing::Shared),
            _ => (ClaimScope::Hosts, Addressing::Copied),
        };
        let mac_filter = device.mac.map(|mac| direct::accept_mac(parent.index, mac));
        // The daemon filters a shadow socket that comes with a claim. On an interface with its own
        // addresses there may be no such claim, and only root can attach the filter instead.
        let must_filter = !matches!(addresses, ClaimScope::Hosts) && is_root;
        let iface = OpenInterface {
            interface: target.iface(config),
            addressing,
            queues: attached.queues,
            unfiltered_parent: must_filter.then_some(parent.index),
            guard: None,
        };
        let endpoint = Self {
            _mac_filter: mac_filter.transpose()?,
            client,
            target,
            iface: iface.interface.index,
            addresses,
            refused: BTreeMap::new(),
        };
        Ok((endpoint, iface))
    }

    pub(super) fn has_own_mac(&self) -> bool {
        matches!(self.addresses, ClaimScope::OwnMac)
    }

    /// The claims to send for `claim`. A wildcard expands to the endpoint's own addresses, if any.
    fn translate(&self, claim: Claim) -> Vec<Claim> {
        let is_covered = |own: &&IpAddr| {
            **own == claim.address
                || (claim.address.is_unspecified() && own.is_ipv4() == claim.address.is_ipv4())
        };
        match &self.addresses {
            ClaimScope::OwnMac => Vec::new(),
            ClaimScope::Own(own) if !claim.joins_group() => {
                let covered = own.iter().filter(is_covered);
                covered.map(|&address| Claim { address, ..claim }).collect()
            }
            _ => vec![claim],
        }
    }

    pub(super) fn claim(&mut self, claim: Claim, purpose: &Purpose) -> io::Result<()> {
        // Skip another interface's claim, unless both use the host's addresses: a change of routes
        // can then move the flow here.
        if let &Purpose::OnInterface(iface) = purpose
            && iface != self.iface
            && iface.max(self.iface) >= FIRST_OWN_INDEX
        {
            return Ok(());
        }
        let (shadow, shared) = match purpose {
            Purpose::Bound { shadow, shared } => (shadow.socket.upgrade(), *shared),
            // A UDP socket claims its peer or a group on a port that others may share.
            Purpose::OnInterface(_) => (None, claim.protocol == Protocol::UDP),
            Purpose::PortPool => (None, false),
        };
        let shadow = shadow.as_ref().map(AsFd::as_fd);
        (self.translate(claim).into_iter()).try_for_each(|claim| match shared {
            true => self.client.claim_shared(claim, shadow),
            false => self.client.claim(claim, shadow),
        })
    }

    /// Makes a claim that we held before, and records a refused port for a retry. Fails only if the
    /// daemon is gone.
    pub(super) fn reclaim(&mut self, claim: Claim, holders: &[Holder]) -> io::Result<()> {
        let is_retry = self.refused.remove(&claim).is_some();
        for (_, purpose) in holders {
            let Err(error) = self.claim(claim, purpose) else {
                continue;
            };
            if error.kind() == ErrorKind::NotConnected {
                return Err(error);
            } else if !is_retry {
                let name = &self.target.interface.name;
                tracing::error!("could not claim {claim} on {name}: {error}");
            }
            if !matches!(purpose, Purpose::OnInterface(_)) {
                let is_lasting = is_retry || error.kind() != ErrorKind::Other;
                self.refused.insert(claim, is_lasting.then_some(error));
            }
        }
        Ok(())
    }

    pub(super) fn release(&mut self, claim: Claim) {
        self.refused.remove(&claim);
        for claim in self.translate(claim) {
            // It fails only if the daemon does not have the claim anyway.
            let _ = self.client.release(claim);
        }
    }
}
