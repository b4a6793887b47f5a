//! The stack on a virtual clock: against scripts, and against itself over a simulated network.

#[cfg(debug_assertions)]
mod bare;
mod buffers;
mod congestion;
mod faults;
mod forgery;
mod handover;
mod lifecycle;
mod listening;
mod memory;
mod neighbours;
mod network;
mod path_mtu;
mod receiving;
mod relay;
mod routes;
mod sending;
mod timestamps;
mod transfer;
mod udp;
mod validation;

use std::io::ErrorKind;
use std::net::IpAddr;
use std::rc::Rc;

use usnet_packet::{Capabilities, Frame, Pool};
use usnet_stack::options::{Congestion, Limits};
use usnet_stack::{Duration, Events, Instant};
use usnet_testkit::frames::{HOST_MAC, PEER_MAC, Sample, parse_ip};
use usnet_testkit::stack::*;

/// The MSS that a script's SYN and an MTU of 1500 result in over IPv4.
const MSS: usize = 1460;
/// The length of the timestamp option, with its padding.
const TIMESTAMPS_LEN: usize = 12;

fn limited(limits: Limits) -> Setup {
    Setup {
        limits,
        ..Setup::default()
    }
}
