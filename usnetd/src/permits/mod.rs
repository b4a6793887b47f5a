//! Permits: the operator's decisions on who gets which ports, from the configuration or `usnetctl`.
//!
//! The permits in force are one ordered list: the configured ones, followed by the amendments that
//! `usnetctl allow` and `usnetctl revoke` have made.

mod amendments;
mod permit;
mod rule;

pub(crate) use amendments::{amend, prune};
pub use permit::{Origin, Permit, Target};
pub(crate) use permit::{find_conflict, granted_on, resolve};
pub use rule::Rule;
