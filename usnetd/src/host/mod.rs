//! Helpers for the host's processes, users and sockets, shared by several of our programs.

pub(crate) mod child;
pub mod listeners;
pub mod privileges;
pub(crate) mod probe_socket;
pub(crate) mod socket_table;
