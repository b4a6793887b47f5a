//! The host's processes, users and sockets, for the parts that more than one process needs.

pub(crate) mod child;
pub mod listeners;
pub mod privileges;
pub(crate) mod probe_socket;
pub(crate) mod socket_table;
