//! The control thread's connection to the supervisor: commands come in, and privileged requests go out.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::fd::{BorrowedFd, OwnedFd};

use usnet_control::Refusal;
use usnet_sys::Seqpacket;

use crate::dataplane::Workers;
use crate::ipc::{Command, PrivilegedReply, PrivilegedRequest as Request, Report};

pub(crate) type OrRefusal<T = ()> = Result<T, Refusal>;
/// The result of a privileged request, and the fds that came with it.
type Answer = (PrivilegedReply, Vec<OwnedFd>);

pub(crate) struct SupervisorClient {
    pub(crate) socket: Seqpacket,
    pub(super) workers: Workers,
    /// A command can arrive while a client's request waits for a privileged reply, and might remove
    /// that very client. Commands are therefore queued, and run between requests.
    pub(super) commands: RefCell<VecDeque<(Command, Vec<OwnedFd>)>>,
}

impl SupervisorClient {
    /// Receives one message, if there is one. Returns whether more may be waiting.
    pub(crate) fn poll(&self) -> io::Result<bool> {
        Ok(self.socket.is_readable() && self.receive()?.is_none())
    }

    pub(crate) fn next_command(&self) -> Option<(Command, Vec<OwnedFd>)> {
        self.commands.borrow_mut().pop_front()
    }

    /// Sends a request with these fds attached, and waits for the reply.
    pub(super) fn request(&self, request: Request, fds: &[BorrowedFd]) -> OrRefusal<Answer> {
        let exchange = || {
            self.socket.send_with_fds(&Report::Request(request), fds)?;
            loop {
                if let Some(reply) = self.receive()? {
                    return io::Result::Ok(reply);
                }
            }
        };
        exchange().inspect_err(|error| {
            // These errors can precede `POLLHUP`. Force it, because the server checks for it next.
            if let ErrorKind::BrokenPipe | ErrorKind::ConnectionReset = error.kind() {
                self.socket.hang_up();
            }
        })?
    }

    /// As [`Self::request`], for a caller that has no use for a refusal's code.
    pub(super) fn request_io(&self, request: Request, fds: &[BorrowedFd]) -> io::Result<Answer> {
        let reply = self.request(request, fds);
        reply.map_err(|refusal| io::Error::other(refusal.message))
    }

    /// Waits for one message, and returns it if it is a privileged reply. Updates that concern only the
    /// switches are applied at once.
    fn receive(&self) -> io::Result<Option<OrRefusal<Answer>>> {
        let (workers, (command, fds)) = (&self.workers, self.socket.receive()?);
        match command {
            Command::PrivilegedReply(result) => return Ok(Some(result.map(|reply| (reply, fds)))),
            Command::Addresses(addresses) => {
                workers.all(move |worker, _| worker.switch().topology.host.replace(addresses))
            }
            Command::EphemeralPorts(ports) => {
                workers.all(move |worker, _| worker.switch().topology.ephemeral_ports = ports)
            }
            Command::KernelConnections { list, adopt } => {
                workers.all(move |worker, now| worker.switch().sync_kernel_flows(&list, adopt, now))
            }
            Command::ServiceConnections(list) => {
                workers.all(move |worker, now| worker.switch().inherit_connections(&list, now))
            }
            _ => self.commands.borrow_mut().push_back((command, fds)),
        }
        Ok(None)
    }
}
