//! The forwarder process. It confines itself, starts the [workers](crate::dataplane), and then runs the
//! control thread's event loop, which serves the supervisor and the [clients](crate::control).

mod confinement;
mod event_loop;

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;

use usnet_sys::Seqpacket;

use crate::host::child;
use crate::ipc::{Report, Start};
pub use event_loop::Forwarder;

/// Runs until the supervisor, whose socket is standard input, has gone.
pub fn run() -> io::Result<()> {
    let supervisor = child::init(c"usnetd")?;
    let result = match start(supervisor.as_fd().try_clone_to_owned()?.into()) {
        Ok(forwarder) => supervisor
            .send(&Report::Done(Ok(())))
            .and_then(|()| forwarder.run()),
        // The supervisor reports the error to the operator.
        Err(error) => supervisor.send(&Report::Done(Err(error.to_string()))),
    };
    result.or_else(|error| match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Ok(()),
        _ => Err(error),
    })
}

fn start(supervisor: Seqpacket) -> io::Result<Forwarder> {
    let (Start { account, config }, _) = supervisor.receive()?;
    let confinement = confinement::enter(account)?;
    Forwarder::new(supervisor, config, confinement)
}
