//! Helpers for the host's processes, users and sockets, shared by several of our programs.

pub(crate) mod child;
pub(crate) mod confinement;
pub mod listeners;
pub(crate) mod owner_file;
pub(crate) mod private_file;
pub mod privileges;
pub(crate) mod probe_socket;
pub(crate) mod socket_table;
