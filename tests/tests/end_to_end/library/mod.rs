//! `usnet_sockets` against Linux.

pub(crate) mod cgroup;
pub(crate) mod connector;
pub(crate) mod databases;
pub(crate) mod deploys;
pub(crate) mod devices;
pub(crate) mod dns;
pub(crate) mod frameworks;
pub(crate) mod many_connections;
pub(crate) mod network_paths;
pub(crate) mod ownership;
pub(crate) mod parity;
pub(crate) mod process_exit;
pub(crate) mod quic;
pub(crate) mod quinn_socket;
pub(crate) mod reattaching;
pub(crate) mod signals;
pub(crate) mod sockets;
pub(crate) mod stacks;
pub(crate) mod timestamps;
pub(crate) mod traffic;
