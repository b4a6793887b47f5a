//! The inside of `usnetd`, as a library for `usnetctl`, the benchmark and the tests. Other programs
//! use the control socket instead.
//!
//! The daemon is one executable that runs as these processes:
//!
//! | Process | Module | Job |
//! |---|---|---|
//! | supervisor | [`supervisor`] | Privileged. Takes the NICs over and starts the others. Never sees a packet |
//! | forwarder | [`forwarder`] | Confined. Moves the frames and serves the control socket |
//! | relay | [`relay`] | Confined. Ends peers' TCP connections, and makes new ones to the kernel |
//! | recorder | [`capture`] | Writes the file of `--pcap` |
//!
//! They are built from these parts:
//!
//! | Module | Job |
//! |---|---|
//! | [`switch`] | Decides where each frame goes. Makes no system call and reads no clock |
//! | [`dataplane`] | The forwarder's worker threads, which move frames as the switch decides |
//! | [`control`] | The forwarder's server for the control socket: clients, channels, claims and reports |
//! | [`config`] | The flags, the environment variables and the configuration file |
//! | [`permits`] | The ports that the operator gives to the kernel or to an endpoint |
//! | [`port_map`] | A map from port ranges to values, for the permits and the switch's claims |
//! | [`ipc`] | The messages between the supervisor and the forwarder |
//! | [`admin`] | Root's requests to the supervisor: allow, revoke and reload |
//! | [`legacy`] | The control protocol of the 2019 prototype |
//! | [`host`] | Privileges, child processes, and the kernel's sockets |
//! | [`log`] | Logging to standard error or the journal |

#![forbid(unsafe_code)]
#![doc(hidden)]

pub mod admin;
pub mod capture;
pub mod config;
pub mod control;
pub mod dataplane;
pub mod forwarder;
pub mod host;
pub mod ipc;
pub mod legacy;
pub mod log;
pub mod permits;
pub mod port_map;
pub mod relay;
pub mod supervisor;
pub mod switch;
