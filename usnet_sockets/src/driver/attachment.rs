//! The connections to usnetd, and the claims that must be made again on each new one.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, TcpListener};
use std::os::fd::AsFd;
use std::sync::Arc;

use usnet_devices::control::{self, Claim, Client, Interface};
use usnet_devices::direct;
use usnet_devices::os::Context;
use usnet_devices::os::network::Tables;

use super::devices::Opened;
use crate::config::{Device, Name, VARIABLE, Way};
use crate::stack::{Addressing, Listener};

/// What a claim is for.
#[derive(Clone)]
pub(super) enum Purpose {
    /// A listener, with its kernel twin.
    Listening(Arc<Listener>, Arc<TcpListener>),
    /// Outgoing connections.
    Dialling,
    /// One connection, on the link with this index, that has outlived its listener.
    Surviving(u32),
}

pub(super) struct Endpoint {
    pub(super) client: Client,
    /// The index of its link in the stack.
    pub(super) link: u32,
    /// The addresses on which it claims, unless those are the host's. None at all with an Ethernet
    /// address of its own, for which the switch gives it everything.
    addresses: Option<Vec<IpAddr>>,
    _accepted_mac: Option<Box<dyn std::any::Any + Send>>,
}

impl Endpoint {
    fn translate(&self, claim: Claim) -> Vec<Claim> {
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

    fn claim(&mut self, claim: Claim, purpose: &Purpose) -> io::Result<()> {
        self.translate(claim)
            .into_iter()
            .try_for_each(|claim| match purpose {
                Purpose::Listening(_, twin) => self.client.claim(claim, Some(twin.as_fd())),
                Purpose::Surviving(link) if *link != self.link => Ok(()),
                Purpose::Dialling | Purpose::Surviving(_) => self.client.claim(claim, None),
            })
    }
}

/// This process as an endpoint on each of the switch's interfaces that it wants.
pub(super) struct Attachment {
    /// The configuration's devices, of which only usnetd's matter here.
    devices: Vec<Device>,
    /// Empty while there is no daemon.
    pub(super) endpoints: Vec<Endpoint>,
    /// The truth about our claims. The daemon's copy ends with each connection.
    claims: BTreeMap<Claim, Purpose>,
}

fn choose(held: &[Interface], wanted: Option<&Name>) -> io::Result<Vec<Interface>> {
    let (found, name) = match wanted {
        None => return Ok(held.into()),
        Some(Name::Given(name)) => (
            held.iter().find(|interface| interface.name == *name),
            &name[..],
        ),
        Some(Name::Default) => {
            let index = Tables::open()?.default_interface()?;
            (
                held.iter().find(|interface| interface.index == index),
                "the interface of the default route",
            )
        }
    };
    found
        .map(|interface| vec![interface.clone()])
        .ok_or_else(|| io::Error::new(ErrorKind::NotFound, format!("usnetd does not hold {name}")))
}

impl Attachment {
    pub(super) fn new(devices: Vec<Device>) -> Self {
        Self {
            devices,
            endpoints: Vec::new(),
            claims: BTreeMap::new(),
        }
    }

    pub(super) fn is_whole(&self) -> bool {
        let needed = self
            .devices
            .iter()
            .any(|device| matches!(device.way, Way::Usnetd { .. }));
        !needed
            || (!self.endpoints.is_empty()
                && !self
                    .endpoints
                    .iter()
                    .any(|endpoint| endpoint.client.is_lost()))
    }

    /// Attaches anew and makes all claims again. Returns each endpoint's link.
    pub(super) fn attach(&mut self) -> io::Result<Vec<Opened>> {
        let held = Client::connect(&control::socket_path())?.interfaces()?;
        let (mut endpoints, mut links) = (Vec::<Endpoint>::new(), Vec::new());
        for (place, device) in self.devices.iter().enumerate() {
            let Way::Usnetd { interface, .. } = &device.way else {
                continue;
            };
            for under in choose(&held, interface.as_ref()).context(VARIABLE)? {
                let (mut endpoint, link) = attach_one(place, device, under)?;
                if endpoints.iter().any(|other| other.link == endpoint.link) {
                    return Err(io::Error::new(
                        ErrorKind::InvalidInput,
                        format!("{VARIABLE}: {} is named twice", link.interface.name),
                    ));
                }
                self.replay(&mut endpoint)?;
                endpoints.push(endpoint);
                links.push(link);
            }
        }
        self.endpoints = endpoints;
        Ok(links)
    }

    fn replay(&self, endpoint: &mut Endpoint) -> io::Result<()> {
        for (&claim, purpose) in &self.claims {
            match endpoint.claim(claim, purpose) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::NotConnected => return Err(error),
                // It was taken while the daemon was away. The other sockets carry on.
                Err(error) => {
                    tracing::error!("could not claim {claim} again: {error}");
                    if let Purpose::Listening(listener, _) = purpose {
                        listener.fail(&error);
                    }
                }
            }
        }
        Ok(())
    }

    /// Makes all of `claims`, or none.
    pub(super) fn claim(&mut self, claims: &[Claim], purpose: &Purpose) -> io::Result<()> {
        for &claim in claims {
            self.claims.insert(claim, purpose.clone());
            match self
                .endpoints
                .iter_mut()
                .try_for_each(|endpoint| endpoint.claim(claim, purpose))
            {
                Ok(()) => {}
                // It is made when the next daemon comes. But an unshielded twin would serve the wire.
                Err(error)
                    if error.kind() == ErrorKind::NotConnected
                        && !matches!(purpose, Purpose::Listening(..)) => {}
                Err(error) => {
                    self.release(claims);
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    pub(super) fn release(&mut self, claims: &[Claim]) {
        for &claim in claims
            .iter()
            .filter(|claim| self.claims.remove(claim).is_some())
        {
            for endpoint in &mut self.endpoints {
                for claim in endpoint.translate(claim) {
                    // It fails only where the daemon does not have the claim anyway.
                    let _ = endpoint.client.release(claim);
                }
            }
        }
    }

    /// Makes every listener fail, and forgets its claims.
    pub(super) fn fail_listeners(&mut self, error: &io::Error) {
        self.claims.retain(|_, purpose| match purpose {
            Purpose::Listening(listener, _) => {
                listener.fail(error);
                false
            }
            _ => true,
        });
    }
}

fn attach_one(place: usize, device: &Device, under: Interface) -> io::Result<(Endpoint, Opened)> {
    if device.has_own_addresses() && !nix::unistd::geteuid().is_root() {
        let message = format!("{VARIABLE}: usnetd lets only root have an address of its own");
        return Err(io::Error::new(ErrorKind::PermissionDenied, message));
    }
    let channels = if let Way::Usnetd { channels, .. } = &device.way {
        &channels[..]
    } else {
        &[]
    };
    let mut client = Client::connect(&control::socket_path())?;
    let attached = client.attach(&under.name, channels)?;
    let (addresses, addressing) = match (&device.addressing, device.mac) {
        (own, Some(_)) => (Some(Vec::new()), own.clone()),
        (own @ Addressing::Static(subnets), None) => (
            Some(
                subnets
                    .addresses
                    .iter()
                    .map(|&(address, _)| address)
                    .collect(),
            ),
            own.clone(),
        ),
        _ => (
            None,
            if attached.kernel {
                Addressing::Shared
            } else {
                Addressing::Copied
            },
        ),
    };
    let _accepted_mac = device
        .mac
        .map(|mac| direct::accept_mac(under.index, mac))
        .transpose()?;
    // The daemon shields a twin when it gets a claim with it.
    let parent = addresses.is_some().then_some(under.index);
    let interface = device.interface(place, under);
    let endpoint = Endpoint {
        client,
        link: interface.index,
        addresses,
        _accepted_mac,
    };
    Ok((
        endpoint,
        Opened {
            interface,
            addressing,
            queues: attached.queues,
            parent,
            made: None,
        },
    ))
}
