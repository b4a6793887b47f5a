//! Serves the forwarder's privileged requests. The forwarder is not trusted, so each is bounded.

mod bind;
mod multicast;
mod pipes;

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use usnet_control::{Claim, Code, Refusal};
use usnet_devices::channel::unix;
use usnet_devices::takeover::Takeover;
use usnet_sys::Context;

use multicast::Memberships;
pub(super) use pipes::PipeEnds;
use pipes::PipeIds;

use super::addresses::HostAddresses;
use super::listener_warnings::ListenerWarnings;
use crate::ipc::PrivilegedRequest;

/// What the forwarder and its requests need from the NICs. A trait, because `nics` imports both.
pub(super) trait HeldNics {
    /// Every interface on which the kernel may see frames from the switch: NICs, TAPs and VLANs.
    fn switched_ifindexes(&self) -> Vec<u32>;

    /// Fails if there is no NIC with this number, or if it is not held at present.
    fn takeover(&self, nic: usize) -> io::Result<&Takeover>;

    /// The most receive queues of any NIC.
    fn max_queues(&self) -> usize;
}

/// The state that requests leave behind. It outlives each forwarder process.
pub(super) struct PrivilegedService {
    memberships: Memberships,
    pipe_ids: PipeIds,
    listener_warnings: ListenerWarnings,
}

impl PrivilegedService {
    pub(super) fn new(listener_warnings: ListenerWarnings) -> Self {
        Self {
            memberships: Memberships::default(),
            pipe_ids: PipeIds::default(),
            listener_warnings,
        }
    }

    /// `isolate` is the flag `--isolate`. The result is empty except for `OpenPipe`.
    pub(super) fn serve(
        &mut self,
        request: PrivilegedRequest,
        sockets: &[OwnedFd],
        nics: &impl HeldNics,
        addresses: &HostAddresses,
        isolate: bool,
    ) -> Result<PipeEnds, Refusal> {
        match request {
            PrivilegedRequest::AuthoriseBind(request) => {
                let claim = &request.claim;
                let filter = |socket| self.filter_shadow_socket(claim, socket, nics);
                let cookie = sockets.first().map(filter).transpose()?;
                bind::authorise(&request, addresses.is_local(claim.address), cookie)
                    .map_err(|it| Refusal::new(it.code, format_args!("{claim}: {}", it.message)))?;
            }
            PrivilegedRequest::JoinGroups { interface, groups } => {
                let switched = nics.switched_ifindexes();
                self.memberships.set(interface, &groups, &switched)?;
            }
            PrivilegedRequest::EnlargeBuffers => {
                for socket in sockets {
                    unix::enlarge_send_buffer(socket.as_fd())?;
                }
            }
            PrivilegedRequest::OpenPipe { .. } if isolate => {
                return Err(Refusal::new(Code::Denied, "no pipes are handed out"));
            }
            PrivilegedRequest::OpenPipe { nic, poll_sends } => {
                return Ok(self.pipe_ids.open_next(nics.takeover(nic)?, poll_sends)?);
            }
        }
        Ok(PipeEnds::new())
    }

    pub(super) fn leave_multicast_groups(&mut self) {
        self.memberships = Memberships::default();
    }

    /// Makes a shadow socket drop all traffic from the switched interfaces, so that it serves no
    /// peer on the wire even after the daemon has gone. Returns its `SO_COOKIE`.
    fn filter_shadow_socket(
        &self,
        claim: &Claim,
        socket: &OwnedFd,
        nics: &impl HeldNics,
    ) -> io::Result<u64> {
        usnet_sys::ignore_interfaces(socket.as_fd(), &nics.switched_ifindexes())
            .and_then(|()| usnet_sys::cookie(socket.as_fd()))
            .context(format_args!("{claim}: shielding its kernel socket"))
            .inspect(|_| self.listener_warnings.note_shadow_socket(claim))
    }
}
