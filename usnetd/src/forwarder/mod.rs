//! The unprivileged process: workers forward frames, and one more thread serves the daemon's clients.

mod capture;
mod channels;
mod claiming;
mod clients;
mod confinement;
mod counts;
mod dispatch;
mod explanations;
mod firewall;
mod grants;
#[cfg(any(test, fuzzing))]
pub mod hostile;
mod interfaces;
mod mail;
mod outlet;
mod plane;
mod prototype;
mod reports;
mod requests;
mod rulings;
mod sack;
mod server;
#[cfg(test)]
mod tests;
mod worker;

use std::io;
use std::os::fd::AsFd;

use usnet_sys::Seqpacket;

use crate::host::child;
use crate::ipc::{Report, Start};
pub use counts::Counts;
pub use mail::Mail;
pub use outlet::Carrier;
pub use plane::{OnFailure, Pace, Plane, Share};
use server::Server;

/// Runs until the supervisor, whose socket is standard input, has gone.
pub fn run() -> io::Result<()> {
    let supervisor = child::init(c"usnetd")?;
    let outcome = match start(supervisor.as_fd().try_clone_to_owned()?.into()) {
        Ok(server) => supervisor
            .send(&Report::Done(Ok(())))
            .and_then(|()| server.run()),
        // The supervisor tells the operator.
        Err(error) => supervisor.send(&Report::Done(Err(error.to_string()))),
    };
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    match outcome {
        Err(error) if matches!(error.kind(), UnexpectedEof | BrokenPipe | ConnectionReset) => {
            Ok(())
        }
        outcome => outcome,
    }
}

fn start(supervisor: Seqpacket) -> io::Result<Server> {
    let (
        Start {
            account,
            config: policy,
        },
        _,
    ) = supervisor.receive()?;
    Server::new(supervisor, policy, confinement::enter(account)?)
}
