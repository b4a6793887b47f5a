//! usnetd's own firewall in front of the kernel, and the shield that replaces it after a crash.

pub(crate) mod kernel_traffic;
pub(crate) mod link_control;
pub(crate) mod policy;
pub(crate) mod shield;
pub(crate) mod unsolicited;
