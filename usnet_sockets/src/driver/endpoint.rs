//! This process as an endpoint on one of usnetd's interfaces.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, TcpListener};
use std::os::fd::AsFd;
use std::sync::Arc;

use usnet_devices::control::{self, Claim, Client, Interface};
use usnet_devices::direct;

use super::devices::{FIRST_OWN_INDEX, Opened};
use crate::config::{Device, VARIABLE, Way};
use crate::stack::{Addressing, Listener};

/// What a claim is for.
#[derive(Clone)]
pub(super) enum Purpose {
    Listening {
        listener: Arc<Listener>,
        twin: Arc<TcpListener>,
        /// Whether other processes may listen there too.
        shared: bool,
    },
    /// Outgoing connections.
    Dialling,
    /// One connection, begun on the link with this index, that has outlived its listener.
    Surviving(u32),
}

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
    _accepted_mac: Option<Box<dyn std::any::Any + Send>>,
}

impl Endpoint {
    pub(super) fn attach(
        place: usize,
        device: &Device,
        under: Interface,
    ) -> io::Result<(Self, Opened)> {
        let is_root = nix::unistd::geteuid().is_root();
        if device.mac.is_some() && !is_root {
            let message =
                format!("{VARIABLE}: usnetd lets only root have an Ethernet address of its own");
            return Err(io::Error::new(ErrorKind::PermissionDenied, message));
        }
        let channels = match &device.way {
            Way::Usnetd { channels, .. } => &channels[..],
            _ => &[],
        };
        let mut client = Client::connect(&control::socket_path())?;
        let attached = client.attach(&under.name, channels)?;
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
            _accepted_mac,
        };
        Ok((endpoint, opened))
    }

    pub(super) fn is_lost(&self) -> bool {
        self.client.is_lost()
    }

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

    pub(super) fn claim(&mut self, claim: Claim, purpose: &Purpose) -> io::Result<()> {
        self.translate(claim)
            .into_iter()
            .try_for_each(|claim| match purpose {
                Purpose::Listening {
                    twin, shared: true, ..
                } => self.client.share(claim, Some(twin.as_fd())),
                Purpose::Listening { twin, .. } => self.client.claim(claim, Some(twin.as_fd())),
                // A connection on the host's addresses moves between their links with the routes.
                &Purpose::Surviving(link)
                    if link != self.link && link.max(self.link) >= FIRST_OWN_INDEX =>
                {
                    Ok(())
                }
                Purpose::Dialling | Purpose::Surviving(_) => self.client.claim(claim, None),
            })
    }

    pub(super) fn release(&mut self, claim: Claim) {
        for claim in self.translate(claim) {
            // It fails only where the daemon does not have the claim anyway.
            let _ = self.client.release(claim);
        }
    }
}
