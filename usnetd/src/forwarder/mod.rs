//! The unprivileged process: one thread forwards frames, and another serves the control socket.

mod outlet;
mod plane;
mod requests;
mod server;
mod worker;

use std::io;
use std::os::fd::AsFd;

use usnet_devices::control::Interface;
use usnet_devices::os::{Context, Seqpacket};

use crate::messages::{Order, Report};
use crate::switch::Switch;
pub use outlet::Drops;
pub use plane::{OnFailure, Plane};
use server::Server;
use worker::Worker;

/// What never changes about a switched interface.
struct Switched {
    interface: Interface,
    backend: String,
    queues: usize,
}

/// Runs until the keeper, whose socket is standard input, has gone.
pub fn run() -> io::Result<()> {
    // Signals are the keeper's to act on. A terminal sends them to both of us.
    crate::keeper::signals().thread_block()?;
    // Otherwise `ps` shows the name of the link that we were started by.
    nix::sys::prctl::set_name(c"usnetd")?;
    let keeper = Seqpacket::from(io::stdin().as_fd().try_clone_to_owned()?);
    let outcome = match start(&keeper) {
        Ok((worker, switched)) => serve(keeper, worker, switched),
        // The keeper tells the operator.
        Err(error) => keeper.tell(&Report::Started(Err(error.to_string()))),
    };
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    match outcome {
        Err(error) if matches!(error.kind(), UnexpectedEof | BrokenPipe | ConnectionReset) => {
            Ok(())
        }
        outcome => outcome,
    }
}

fn start(keeper: &Seqpacket) -> io::Result<(Worker, Vec<Switched>)> {
    let (mut interfaces, mut switched) = (Vec::new(), Vec::new());
    loop {
        match keeper.receive()? {
            (Order::Interface(handover), descriptors) => {
                let interface = handover.interface().clone();
                let links = handover.open(descriptors).context(&interface.name)?;
                let (backend, queues) = (handover.backend().to_string(), links.nic.receive.len());
                interfaces.push((Switch::new(interface.mac), links));
                switched.push(Switched {
                    interface,
                    backend,
                    queues,
                });
            }
            (Order::Addresses(addresses), _) => {
                interfaces
                    .iter_mut()
                    .for_each(|(switch, _)| switch.set_addresses(&addresses));
            }
            (Order::Confine(account), _) => {
                account.assume()?;
                return Ok((Worker::start(interfaces)?, switched));
            }
            (order, _) => return Err(out_of_turn(&order)),
        }
    }
}

fn serve(keeper: Seqpacket, worker: Worker, switched: Vec<Switched>) -> io::Result<()> {
    keeper.tell(&Report::Started(Ok(())))?;
    let (order, mut descriptors) = keeper.receive()?;
    match (&order, descriptors.pop()) {
        (Order::Serve, Some(listener)) => {
            Server::new(listener.into(), keeper, worker, switched)?.run()
        }
        _ => Err(out_of_turn(&order)),
    }
}

fn out_of_turn(order: &Order) -> io::Error {
    io::Error::other(format!("the keeper sent {order:?} out of turn"))
}
