//! The NICs that the daemon switches.
//!
//! A NIC goes through three steps. *Reserving* it locks other daemons out and changes nothing else.
//! *Opening* it sets a backend up and gives the queues to the forwarder. *Activating* it attaches
//! the hooks that send its traffic to those queues.
//!
//! A NIC is *guarded* if its hooks keep the wire from the kernel while no switch runs. It is then
//! either shut (`--on-crash closed`) or shielded.

mod backend;
mod fallback;
mod monitor;
mod nic;
mod set;

pub(super) use fallback::fallback;
pub(super) use monitor::NicMonitor;
pub(super) use nic::Shutdown;
pub(super) use set::Nics;
