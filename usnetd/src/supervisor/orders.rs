//! Talking to the forwarder, which may have been taken over and may say anything.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use usnet_sys::Seqpacket;

use super::Supervisor;
use crate::ipc::{Command, Report};
use crate::log::printable;

/// How long a forwarder may ask for favours before it sees to an order.
const DEADLINE: Duration = Duration::from_secs(20);
/// The most letters of its reason for a failure that are passed on.
const MAX_REASON: usize = 400;

impl Supervisor {
    /// After an error there is no forwarder.
    pub(super) fn talk<T>(
        &mut self,
        talk: impl FnOnce(&Seqpacket) -> io::Result<T>,
    ) -> io::Result<T> {
        let Some(forwarder) = &self.forwarder else {
            return Err(io::Error::other("there is no forwarder at present"));
        };
        talk(&forwarder.helper.socket).map_err(|symptom| self.lose_forwarder(symptom))
    }

    pub(super) fn lose_forwarder(&mut self, symptom: io::Error) -> io::Error {
        let lost = self.forwarder.take();
        self.crashes += u64::from(lost.is_some());
        lost.map(|lost| lost.helper.into_failure(&symptom))
            .unwrap_or(symptom)
    }

    pub(super) fn tell(&mut self, order: &Command) -> io::Result<()> {
        self.talk(|socket| socket.send(order))
    }

    /// Sends an order and waits for its outcome, doing the favours that are asked meanwhile.
    pub(super) fn order(
        &mut self,
        order: &impl serde::Serialize,
        descriptors: Vec<OwnedFd>,
    ) -> io::Result<()> {
        self.talk(|socket| socket.send_with_fds(order, &descriptors))?;
        // Our copies must go, or a NIC would stay netmap's after the forwarder has gone.
        drop(descriptors);
        let start = Instant::now();
        while start.elapsed() < DEADLINE {
            if let Some(outcome) = self.hear_forwarder()? {
                let short = |reason: String| String::from_iter(reason.chars().take(MAX_REASON));
                return outcome.map_err(|reason| io::Error::other(printable(&short(reason))));
            }
        }
        Err(self.lose_forwarder(ErrorKind::InvalidData.into()))
    }

    /// Takes one report, and returns it if it is the outcome of an order.
    pub(super) fn hear_forwarder(&mut self) -> io::Result<Option<Result<(), String>>> {
        let mut sockets = Vec::new();
        let report = self.talk(|socket| socket.receive_into(&mut sockets));
        let outcome = match report {
            Ok(Report::Request(favour)) => return self.grant(favour, sockets).map(|()| None),
            Ok(Report::Done(outcome)) => Ok(Some(outcome)),
            Err(error) => Err(error),
        };
        if !sockets.is_empty() {
            usnet_sys::close_with_timeout(sockets);
        }
        outcome
    }
}
