//! The control thread's connection to the supervisor: commands come in, and privileged requests go out.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::fd::{BorrowedFd, OwnedFd};

use usnet_control::Refusal;
use usnet_devices::backend::netmap::Registration;
use usnet_sys::Seqpacket;

use crate::dataplane::Workers;
use crate::ipc::{Command, PrivilegedRequest, Report};

/// On success, the netmap ports that the supervisor has opened, if any, and their fds.
type PrivilegedReply = Result<(Vec<Registration>, Vec<OwnedFd>), Refusal>;

pub(crate) struct SupervisorClient {
    socket: Seqpacket,
    workers: Workers,
    /// A command can arrive while a client's request waits for a privileged reply, and might remove
    /// that very client. Commands are therefore queued, and run between requests.
    commands: RefCell<VecDeque<(Command, Vec<OwnedFd>)>>,
}

impl SupervisorClient {
    pub(crate) fn new(socket: Seqpacket, workers: Workers) -> Self {
        Self {
            socket,
            workers,
            commands: RefCell::default(),
        }
    }

    /// Receives one message, if there is one. Returns whether more may be waiting.
    pub(crate) fn poll(&self) -> io::Result<bool> {
        Ok(self.socket.is_readable() && self.receive()?.is_none())
    }

    pub(crate) fn next_command(&self) -> Option<(Command, Vec<OwnedFd>)> {
        self.commands.borrow_mut().pop_front()
    }

    /// Reports the result of a command.
    pub(crate) fn report(&self, result: io::Result<()>) -> io::Result<()> {
        let result = result.map_err(|error| error.to_string());
        self.socket.send(&Report::Done(result))
    }

    pub(super) fn is_gone(&self) -> bool {
        self.socket.is_hung_up()
    }

    /// Sends a request with these fds attached, and waits for the reply.
    pub(super) fn request(
        &self,
        request: PrivilegedRequest,
        fds: &[BorrowedFd<'_>],
    ) -> PrivilegedReply {
        let exchange = || {
            self.socket.send_with_fds(&Report::Request(request), fds)?;
            loop {
                if let Some(reply) = self.receive()? {
                    return io::Result::Ok(reply);
                }
            }
        };
        exchange().inspect_err(|error| {
            // A call can fail just before the socket reports the hang-up. `is_gone` must be true by
            // then.
            if let ErrorKind::BrokenPipe | ErrorKind::ConnectionReset = error.kind() {
                self.socket.hang_up();
            }
        })?
    }

    /// Waits for one message, and returns it if it is a privileged reply. Updates that concern only the
    /// switches are applied at once.
    fn receive(&self) -> io::Result<Option<PrivilegedReply>> {
        let (workers, (command, fds)) = (&self.workers, self.socket.receive()?);
        match command {
            Command::PrivilegedReply(result) => return Ok(Some(result.map(|ports| (ports, fds)))),
            Command::Addresses(addresses) => {
                workers.all(move |worker, _| worker.switch().topology.host.replace(addresses))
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
