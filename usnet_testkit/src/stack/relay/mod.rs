//! The relay on a virtual clock, what the kernel may get from it, and its fuzz harness.

mod fuzz;
mod grammar;
mod relayed;

pub use fuzz::fuzz;
pub use grammar::Grammar;
pub use relayed::Relayed;
