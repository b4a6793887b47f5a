//! The unprivileged process: one thread forwards frames, and another serves the daemon's clients.

mod capture;
mod channels;
mod clients;
mod outlet;
mod plane;
mod prototype;
mod requests;
mod server;
mod worker;

use std::io;
use std::os::fd::AsFd;

use usnet_devices::control::Interface;
use usnet_devices::netmap::Memory;
use usnet_devices::os::{Context, Seqpacket};

use crate::config::Rule;
use crate::messages::{Order, Report};
use crate::switch::{Denied, Holder, Link, Switch};
use capture::Capture;
pub use outlet::Drops;
pub use plane::{OnFailure, Plane};
use server::Server;
use worker::Worker;

/// What never changes about a switched interface.
struct Switched {
    interface: Interface,
    backend: String,
    queues: usize,
    kernel: bool,
    /// On netmap, where pipes are opened.
    memory: Option<Memory>,
    /// Whether endpoints that ask may have one.
    pipes: bool,
}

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
            .tell(&Report::Started(Ok(())))
            .and_then(|()| server.run()),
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

fn start(keeper: Seqpacket) -> io::Result<Server> {
    let (mut planes, mut switched, mut statics, mut file) =
        (Vec::new(), Vec::new(), Vec::new(), None);
    let account = loop {
        let (order, mut descriptors) = keeper.receive()?;
        match order {
            Order::Interface {
                handover,
                kernel,
                pipes,
                mut macs,
                allow_kernel,
            } => {
                let interface = handover.interface().clone();
                let mut links = handover.open(descriptors).context(&interface.name)?;
                macs.insert(0, interface.mac);
                let mut switch = Switch::new(macs, kernel);
                grant(&mut switch, &allow_kernel, Link::Host)?;
                let queues = links.nic.receive.len().max(links.nic.transmit.len());
                let memory = links.memory.take();
                switched.push(Switched {
                    interface,
                    backend: handover.backend().to_string(),
                    queues,
                    kernel,
                    memory,
                    pipes,
                });
                planes.push((switch, links));
            }
            Order::Static {
                interface,
                rules,
                pipe,
            } => statics.extend(
                descriptors
                    .pop()
                    .map(|descriptor| (interface, rules, pipe, descriptor)),
            ),
            Order::Capture => file = descriptors.pop(),
            Order::Addresses(addresses) => planes
                .iter_mut()
                .for_each(|(switch, _)| switch.claims.set_addresses(&addresses)),
            Order::Confine(account) => break account,
            order => return Err(out_of_turn(&order)),
        }
    };
    account.assume()?;
    let capture = file
        .map(|file| Capture::start(file.into()))
        .transpose()
        .context("writing the capture file")?;
    let mut server = Server::new(
        keeper,
        Worker::start(planes, capture.as_ref())?,
        switched,
        capture,
    )?;
    for (interface, rules, pipe, descriptor) in statics {
        server.add_static(interface, rules, pipe, descriptor)?;
    }
    Ok(server)
}

/// Gives a link the ports that the operator has set aside for it.
fn grant(switch: &mut Switch, rules: &[Rule], link: Link) -> io::Result<()> {
    rules.iter().flat_map(Rule::claims).try_for_each(|claim| {
        switch
            .claims
            .add(claim, Holder { link, user: 0 })
            .map_err(|denied| match denied {
                Denied::Held(_) => io::Error::other(format!("{claim} is given away twice")),
                Denied::Refused(refusal) => io::Error::other(refusal.message),
            })
    })
}

fn out_of_turn(order: &Order) -> io::Error {
    io::Error::other(format!("the keeper sent {order:?} out of turn"))
}
