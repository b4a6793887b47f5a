//! The unprivileged process: workers forward frames, and one more thread serves the daemon's clients.

#[path = "../dataplane/capture.rs"]
mod capture;
#[path = "../control/channels.rs"]
mod channels;
#[path = "../control/claims.rs"]
mod claiming;
#[path = "../control/clients.rs"]
mod clients;
mod confinement;
#[path = "../dataplane/counters.rs"]
mod counts;
#[path = "../dataplane/dispatch/dispatcher.rs"]
mod dispatch;
#[path = "../control/explain.rs"]
mod explanations;
#[path = "../dataplane/firewall/mod.rs"]
mod firewall;
#[path = "../control/permits.rs"]
mod grants;
#[cfg(any(test, fuzzing))]
pub mod hostile;
#[path = "../control/interfaces.rs"]
mod interfaces;
#[path = "../dataplane/handoff/mod.rs"]
mod mail;
#[path = "../dataplane/transmit/mod.rs"]
mod outlet;
#[path = "../dataplane/worker.rs"]
mod plane;
#[path = "../legacy/server.rs"]
mod prototype;
#[path = "../control/reports.rs"]
mod reports;
#[path = "../control/server.rs"]
mod requests;
#[path = "../dataplane/dispatch/held_frames.rs"]
mod rulings;
#[path = "../dataplane/handoff/batch.rs"]
mod sack;
mod server;
#[cfg(test)]
mod tests;
#[path = "../dataplane/threads.rs"]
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
