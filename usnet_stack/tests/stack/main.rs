//! The stack on a virtual clock: against scripts, and against itself over a simulated network.

#[cfg(debug_assertions)]
mod bare;
mod faults;
mod forgery;
mod guard;
mod lifecycle;
mod listening;
mod memory;
mod neighbours;
mod network;
mod path_mtu;
mod receiving;
mod sending;
mod timestamps;
mod transfer;
mod udp;
mod waiting;

use std::io::ErrorKind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Wake;

use smoltcp::time::Duration;
use usnet_packet::Capabilities;
use usnet_packet::{Frame, Pool};
use usnet_testkit::frames::{HOST_MAC, PEER_MAC, Sample, parse_ip};

use super::rig::*;
use super::table::Entry;
use super::*;
use crate::events::{Events, Key, Waiter};
use crate::options::Options;

/// What the script's SYN and a link of 1500 bytes come to over IPv4.
const MSS: usize = 1460;

/// A waker that counts.
#[derive(Default)]
struct Counter(AtomicUsize);

impl Wake for Counter {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

fn limited(limits: Limits) -> Setup {
    Setup {
        limits,
        ..Setup::default()
    }
}

impl<S: Subject> Script<S> {
    /// The parts of the subject's stream that it sends in answer to `sample`.
    fn draws(&mut self, sample: &Sample) -> Vec<(usize, usize)> {
        let seen = self.exchange(sample);
        seen.iter().map(|seen| self.place(seen)).collect()
    }

    /// The parts that it has sent, and sends within so many milliseconds.
    fn sends_within(&mut self, milliseconds: u64) -> Vec<(usize, usize)> {
        let seen = self.after(milliseconds);
        seen.iter().map(|seen| self.place(seen)).collect()
    }
}
