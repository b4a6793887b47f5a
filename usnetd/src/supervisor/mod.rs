//! The privileged process. It takes the NICs over, keeps a forwarder running, and restores the host
//! at the end. It never sees a packet.
//!
//! `startup` reads the configuration and starts a `Daemon`, which `event_loop` then drives. The
//! daemon has `settings`, listening `sockets`, `relays`, a `recorder` and a `forwarder`. The forwarder's
//! handle has the `nics`, which `nic_setup` opens, and passes its requests to `privileged`.

mod conntrack;
mod daemon;
mod event_loop;
mod firewall;
mod forwarder;
mod limitations;
mod listener_warnings;
mod modes;
mod nic_setup;
mod nics;
mod privileged;
mod recorder;
mod relays;
mod settings;
mod sockets;
mod startup;

pub use firewall::{has_ipsec_policies, has_netfilter_rules};
pub use startup::{Failure, run};
