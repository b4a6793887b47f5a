//! The privileged process. It takes the NICs over, keeps a forwarder running, and restores the host
//! at the end. It never sees a packet.
//!
//! `startup` reads the configuration and starts a `Daemon`, which `event_loop` then drives. The
//! daemon's parts each own their state:
//!
//! | Module | Job |
//! |---|---|
//! | `settings` | The configuration in force, `usnetctl`'s changes to it, and the state file |
//! | `nics` | Taking NICs over, following their changes, and releasing them |
//! | `forwarder` | The forwarder process, and the commands to it |
//! | `privileged` | The forwarder's privileged requests, bind authorisation above all |
//! | `sockets` | The listening Unix sockets |
//! | `recorder` | The process that writes the file of `--pcap` |
//! | `firewall` | The thread that applies the host's firewall and routes to services |
//! | `conntrack` | Telling the switch of the kernel's connections, and editing conntrack entries |
//! | `addresses` | The host's IP addresses |
//!
//! `modes` has `--check`, `--shield` and `--release`, which run once and exit.

mod addresses;
mod conntrack;
mod daemon;
mod event_loop;
mod exit;
mod firewall;
mod forwarder;
mod listener_warnings;
mod modes;
mod nics;
mod privileged;
mod recorder;
mod settings;
mod sockets;
mod startup;
mod systemd;

pub use exit::Failure;
pub use firewall::has_netfilter_rules;
pub use startup::run;
