//! The flags that make `usnetd` do one job and exit.

mod check;
mod release;
mod shield;

pub(super) use check::check;
pub(super) use release::release;
pub(super) use shield::shield;
