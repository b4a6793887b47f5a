//! What the supervisor does for the forwarder, which lacks the privileges.

use std::collections::btree_map::Entry;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};

use usnet_control::{Code, Refusal};
use usnet_devices::backend::netmap::{PortKind, Registration};
use usnet_devices::channel::unix;
use usnet_sys::Context;

use super::nic::Nic;
use super::{Supervisor, vetting};
use crate::ipc::{BindRequest, Command, PrivilegedRequest};

/// The pipes that endpoints ask for have numbers below this, clear of the static ones.
const PIPE_IDS: u16 = 4000;
/// The most memberships of groups on all interfaces. Each is a descriptor.
const MAX_MEMBERSHIPS: usize = 2048;

impl Supervisor {
    /// Does a favour, and tells the forwarder the outcome.
    pub(super) fn grant(
        &mut self,
        favour: PrivilegedRequest,
        sockets: Vec<OwnedFd>,
    ) -> io::Result<()> {
        let mut ends = Vec::new();
        let granted = match favour {
            PrivilegedRequest::AuthoriseBind(application) => {
                self.resolve(&application, sockets.first())
            }
            PrivilegedRequest::JoinGroups { interface, groups } => {
                self.join(interface, &groups).map_err(Into::into)
            }
            PrivilegedRequest::EnlargeBuffers => sockets
                .iter()
                .try_for_each(|socket| Ok(unix::enlarge_send_buffer(socket.as_fd())?)),
            PrivilegedRequest::OpenPipe { .. } if self.plan.config.forwarder.isolate => {
                Err(Refusal::new(Code::Denied, "no pipes are handed out"))
            }
            PrivilegedRequest::OpenPipe { nic, poll_sends } => self
                .open_pipe(nic, poll_sends)
                .map(|opened| ends = opened)
                .map_err(Into::into),
        };
        if !sockets.is_empty() {
            usnet_sys::close_with_timeout(sockets);
        }
        let (ports, descriptors): (Vec<_>, Vec<_>) = ends.into_iter().unzip();
        let order = Command::PrivilegedReply(granted.map(|()| ports));
        self.talk(|socket| socket.send_with_fds(&order, &descriptors))
    }

    fn indexes(&self) -> Vec<u32> {
        self.nics.iter().flat_map(Nic::indexes).collect()
    }

    fn resolve(
        &mut self,
        application: &BindRequest,
        twin: Option<&OwnedFd>,
    ) -> Result<(), Refusal> {
        let claim = application.claim;
        let shield = |twin: &OwnedFd| {
            usnet_sys::ignore_interfaces(twin.as_fd(), &self.indexes())
                .and_then(|()| usnet_sys::cookie(twin.as_fd()))
        };
        let twin = twin
            .map(shield)
            .transpose()
            .context(format_args!("{claim}: shielding its kernel socket"))?;
        twin.inspect(|_| self.twins.note(&claim));
        // The client may have seen an address before we have.
        if !claim.address.is_unspecified() && !self.addresses.own.contains(&claim.address) {
            self.follow_addresses()?;
        }
        let is_hosts =
            claim.address.is_unspecified() || self.addresses.own.contains(&claim.address);
        vetting::resolve(application, is_hosts, twin).map_err(|Refusal { code, message }| {
            Refusal::new(code, format_args!("{claim}: {message}"))
        })
    }

    fn join(&mut self, interface: u32, groups: &[IpAddr]) -> io::Result<()> {
        let held = self.indexes();
        self.memberships.retain(|(on, group), _| {
            held.contains(on) && (*on != interface || groups.contains(group))
        });
        for &group in groups.iter().filter(|_| held.contains(&interface)) {
            let has_room = self.memberships.len() < MAX_MEMBERSHIPS;
            match self.memberships.entry((interface, group)) {
                Entry::Occupied(_) => {}
                Entry::Vacant(place) if has_room => {
                    place.insert(
                        usnet_sys::join_group(interface, group)
                            .context(format_args!("joining {group}"))?,
                    );
                }
                Entry::Vacant(_) => {
                    let why = format!("at most {MAX_MEMBERSHIPS} groups on all interfaces");
                    return Err(io::Error::new(ErrorKind::QuotaExceeded, why));
                }
            }
        }
        Ok(())
    }

    /// Opens both ends of a pipe of which neither is open: one that is would deliver the frames of
    /// an earlier endpoint, or let that endpoint read the new one's.
    fn open_pipe(
        &mut self,
        nic: usize,
        poll_sends: bool,
    ) -> io::Result<Vec<(Registration, OwnedFd)>> {
        for _ in 0..PIPE_IDS {
            self.last_pipe = (self.last_pipe + 1) % PIPE_IDS;
            let ends = [
                (PortKind::Slave(self.last_pipe), false),
                (PortKind::Master(self.last_pipe), poll_sends),
            ];
            let takeover = self.takeover(nic)?;
            match ends
                .into_iter()
                .map(|(end, poll_sends)| takeover.open_pipe(end, poll_sends))
                .collect()
            {
                Err::<_, io::Error>(error) if error.kind() == ErrorKind::ResourceBusy => {}
                opened => return opened,
            }
        }
        Err(ErrorKind::ResourceBusy.into())
    }
}
