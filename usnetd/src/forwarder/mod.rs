//! The unprivileged process: one thread forwards frames, and another serves the daemon's clients.

mod capture;
mod channels;
mod claiming;
mod clients;
mod dispatch;
#[cfg(any(test, fuzzing))]
pub mod hostile;
mod interfaces;
mod outlet;
mod plane;
mod prototype;
mod requests;
mod server;
mod worker;

use std::io;
use std::os::fd::AsFd;

use usnet_devices::os::{Context, Seqpacket};

use crate::config::Rule;
use crate::messages::{Report, Start};
use crate::switch::{Denied, InterfaceId, Link, Switch};
use capture::Capture;
pub use outlet::{Carrier, Counts};
pub use plane::{OnFailure, Plane};
use server::Server;

/// Runs until the keeper, whose socket is standard input, has gone.
pub fn run() -> io::Result<()> {
    // Signals are the keeper's to act on. A terminal sends them to both of us.
    crate::keeper::signals().thread_block()?;
    // Otherwise `ps` shows the name of the link that we were started by.
    nix::sys::prctl::set_name(c"usnetd")?;
    let open = || {
        io::stdin()
            .as_fd()
            .try_clone_to_owned()
            .map(Seqpacket::from)
    };
    let keeper = open()?;
    let outcome = match start(open()?) {
        Ok(server) => keeper
            .tell(&Report::Done(Ok(())))
            .and_then(|()| server.run()),
        // The keeper tells the operator.
        Err(error) => keeper.tell(&Report::Done(Err(error.to_string()))),
    };
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    match outcome {
        Err(error) if matches!(error.kind(), UnexpectedEof | BrokenPipe | ConnectionReset) => {
            Ok(())
        }
        outcome => outcome,
    }
}

fn start(keeper: Seqpacket) -> io::Result<Server> {
    let (Start { account, policy }, mut descriptors) = keeper.receive()?;
    account.assume()?;
    let capture = descriptors
        .pop()
        .map(|file| Capture::start(file.into()))
        .transpose()
        .context("writing the capture file")?;
    Server::new(keeper, policy, capture)
}

/// Gives a link the ports that the operator has set aside for it.
fn grant(
    switch: &mut Switch,
    interface: InterfaceId,
    rules: &[Rule],
    link: Link,
) -> io::Result<()> {
    rules.iter().flat_map(Rule::claims).try_for_each(|claim| {
        switch
            .grant(interface, claim, link)
            .map_err(|denied| match denied {
                Denied::Held(_) => io::Error::other(format!("{claim} is given away twice")),
                Denied::Refused(refusal) => io::Error::other(refusal.message),
            })
    })
}
