//! This process as an endpoint on one of usnetd's interfaces.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::AsFd;

use usnet_control::{Claim, Client, Protocol};
use usnet_devices::direct;
use usnet_packet::host::Interface;

use super::devices::{FIRST_OWN_INDEX, Opened};
use super::twin::Twin;
use crate::config::{Config, DeviceKind};
use crate::events::Key;
use crate::stack::Addressing;

/// What a claim is for.
#[derive(Clone)]
pub(super) enum Purpose {
    /// A listener or a UDP socket.
    Bound {
        twin: Twin,
        /// Whether other processes may have the port too.
        shared: bool,
    },
    /// Outgoing connections.
    Dialling,
    /// What belongs to the link with this index: a group, a UDP socket's peer, or one connection
    /// that has a port of its own or has outlived its listener.
    OnLink(u32),
}

/// Sockets that share a claim are told apart by their keys.
pub(super) type Holder = (Option<Key>, Purpose);

pub(super) struct Endpoint {
    pub(super) client: Client,
    /// Its device's place in the configuration, and the interface that it is on.
    pub(super) place: usize,
    pub(super) under: Interface,
    /// The index of its link in the stack.
    pub(super) link: u32,
    /// The addresses on which it claims, unless those are the host's. None at all with an Ethernet
    /// address of its own, for which the switch gives it everything.
    addresses: Option<Vec<IpAddr>>,
    /// The ports that we held before it was attached, and that it has yet to get. Each has the
    /// refusal, unless that may have been a passing fault of the daemon's.
    pub(super) refused: BTreeMap<Claim, Option<io::Error>>,
    _accepted_mac: Option<Box<dyn std::any::Any + Send>>,
}

impl Endpoint {
    pub(super) fn attach(
        place: usize,
        config: &Config,
        under: Interface,
    ) -> io::Result<(Self, Opened)> {
        let (device, origin) = (&config.devices[place], config.origin);
        let is_root = nix::unistd::geteuid().is_root();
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
            1 => client.attach(&under.name, channels)?,
            pairs => client.attach_rings(&under.name, pairs)?,
        };
        let (addresses, addressing) = match (&device.addressing, device.mac) {
            (own, Some(_)) => (Some(Vec::new()), own.clone()),
            (own @ Addressing::Static(subnets), None) => {
                let addresses = subnets.addresses.iter().map(|&(address, _)| address);
                (Some(addresses.collect()), own.clone())
            }
            _ if attached.kernel => (None, Addressing::Shared),
            _ => (None, Addressing::Copied),
        };
        let _accepted_mac = device
            .mac
            .map(|mac| direct::accept_mac(under.index, mac))
            .transpose()?;
        let opened = Opened {
            interface: device.interface(place, under.clone()),
            addressing,
            queues: attached.queues,
            // The daemon shields a twin when it gets a claim with it. Without one, root must.
            parent: (addresses.is_some() && is_root).then_some(under.index),
            made: None,
        };
        let endpoint = Self {
            client,
            place,
            under,
            link: opened.interface.index,
            addresses,
            refused: BTreeMap::new(),
            _accepted_mac,
        };
        Ok((endpoint, opened))
    }

    pub(super) fn is_lost(&self) -> bool {
        self.client.is_lost()
    }

    /// Whether it has an Ethernet address of its own, and so may send anything.
    pub(super) fn is_station(&self) -> bool {
        self.addresses.as_ref().is_some_and(Vec::is_empty)
    }

    fn translate(&self, claim: Claim) -> Vec<Claim> {
        if claim.joins_group() && !self.is_station() {
            return vec![claim];
        }
        let covered = |own: &&IpAddr| {
            **own == claim.address
                || (claim.address.is_unspecified() && own.is_ipv4() == claim.address.is_ipv4())
        };
        self.addresses.as_ref().map_or(vec![claim], |own| {
            own.iter()
                .filter(covered)
                .map(|&address| Claim { address, ..claim })
                .collect()
        })
    }

    pub(super) fn claim(&mut self, claim: Claim, purpose: &Purpose) -> io::Result<()> {
        self.translate(claim)
            .into_iter()
            .try_for_each(|claim| match purpose {
                Purpose::Bound { twin, shared } => {
                    let twin = twin.socket.upgrade();
                    let ask = if *shared {
                        Client::claim_shared
                    } else {
                        Client::claim
                    };
                    ask(&mut self.client, claim, twin.as_ref().map(AsFd::as_fd))
                }
                // A connection on the host's addresses moves between their links with the routes.
                &Purpose::OnLink(link)
                    if link != self.link && link.max(self.link) >= FIRST_OWN_INDEX =>
                {
                    Ok(())
                }
                // A connected UDP socket, on a port that it shares.
                Purpose::OnLink(_) if claim.protocol == Protocol::UDP => {
                    self.client.claim_shared(claim, None)
                }
                Purpose::Dialling | Purpose::OnLink(_) => self.client.claim(claim, None),
            })
    }

    /// Makes a claim that we held before. A port that is refused is noted, to be tried again. The
    /// error is that of a lost daemon.
    pub(super) fn reclaim(&mut self, claim: Claim, holders: &[Holder]) -> io::Result<()> {
        let is_retry = self.refused.remove(&claim).is_some();
        for (_, purpose) in holders {
            match self.claim(claim, purpose) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::NotConnected => return Err(error),
                Err(error) => {
                    if !is_retry {
                        tracing::error!("could not claim {claim} on {}: {error}", self.under.name);
                    }
                    if !matches!(purpose, Purpose::OnLink(_)) {
                        let lasts = is_retry || error.kind() != ErrorKind::Other;
                        self.refused.insert(claim, lasts.then_some(error));
                    }
                }
            }
        }
        Ok(())
    }

    pub(super) fn release(&mut self, claim: Claim) {
        self.refused.remove(&claim);
        for claim in self.translate(claim) {
            // It fails only where the daemon does not have the claim anyway.
            let _ = self.client.release(claim);
        }
    }
}
