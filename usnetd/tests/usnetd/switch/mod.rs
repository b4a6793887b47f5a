//! The switch's rules, each for both IP versions.

mod agreement;
mod answers;
mod claims;
mod connections;
mod endpoints;
mod explanations;
mod firewall;
mod flows;
mod fragments;
mod fuzz;
mod groups;
mod host_network;
mod model;
mod ownership;
mod relay;
mod tcp;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use usnet_control::{Claim, Code, Protocol, Remote};
use usnet_packet::{Frame, Offload, Pool, Tuple};
use usnet_testkit::frames::{HOST_MAC, Kind, PEER_MAC, Sample, parse_ip, reshape};
use usnet_testkit::switch_fixture::*;
use usnetd::port_map::PortRange;
use usnetd::switch::*;
