//! The connections to usnetd, and the claims that must be made again on each new one.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::sync::Arc;

use usnet_devices::control::{self, Claim, Client, Interface};
use usnet_devices::queue::Queues;

use crate::stack::Listener;

/// What a claim is for.
#[derive(Clone)]
pub(super) enum Purpose {
    /// A listener, with its kernel twin.
    Listening(Arc<Listener>, Arc<TcpListener>),
    /// Outgoing connections.
    Dialling,
    /// One connection, on the interface with this index, that has outlived its listener.
    Surviving(u32),
}

/// This process as an endpoint on each of the switch's interfaces.
#[derive(Default)]
pub(super) struct Attachment {
    /// Empty while there is no daemon.
    pub(super) endpoints: Vec<(Interface, Client)>,
    /// The truth about our claims. The daemon's copy ends with each connection.
    claims: BTreeMap<Claim, Purpose>,
}

fn claim_on(
    (interface, client): &mut (Interface, Client),
    claim: Claim,
    purpose: &Purpose,
) -> io::Result<()> {
    match purpose {
        Purpose::Listening(_, twin) => client.claim(claim, Some(twin.as_fd())),
        Purpose::Surviving(index) if *index != interface.index => Ok(()),
        Purpose::Dialling | Purpose::Surviving(_) => client.claim(claim, None),
    }
}

impl Attachment {
    pub(super) fn is_whole(&self) -> bool {
        !self.endpoints.is_empty() && !self.endpoints.iter().any(|(_, client)| client.is_lost())
    }

    /// Attaches anew and makes all claims again. Returns each endpoint's channel.
    pub(super) fn attach(&mut self) -> io::Result<Vec<Queues>> {
        let path = control::socket_path();
        let (mut endpoints, mut channels) = (Vec::new(), Vec::new());
        for interface in Client::connect(&path)?.interfaces()? {
            let mut client = Client::connect(&path)?;
            channels.push(client.attach(&interface.name, 1)?);
            let mut endpoint = (interface, client);
            for (&claim, purpose) in &self.claims {
                match claim_on(&mut endpoint, claim, purpose) {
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
            endpoints.push(endpoint);
        }
        self.endpoints = endpoints;
        Ok(channels)
    }

    /// Makes all of `claims`, or none.
    pub(super) fn claim(&mut self, claims: &[Claim], purpose: &Purpose) -> io::Result<()> {
        for &claim in claims {
            self.claims.insert(claim, purpose.clone());
            match self
                .endpoints
                .iter_mut()
                .try_for_each(|endpoint| claim_on(endpoint, claim, purpose))
            {
                // Without a daemon it is made when the next one comes.
                Err(error) if error.kind() != ErrorKind::NotConnected => {
                    self.release(claims);
                    return Err(error);
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub(super) fn release(&mut self, claims: &[Claim]) {
        for claim in claims
            .iter()
            .filter(|claim| self.claims.remove(claim).is_some())
        {
            for (_, client) in &mut self.endpoints {
                // It fails only where the daemon does not have the claim anyway.
                let _ = client.release(*claim);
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
