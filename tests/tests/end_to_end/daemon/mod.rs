//! usnetd and usnetctl as an operator uses them.

pub(crate) mod capture;
pub(crate) mod connections;
pub(crate) mod control_socket;
pub(crate) mod efficiency;
pub(crate) mod inspection;
pub(crate) mod installation;
pub(crate) mod interface_changes;
pub(crate) mod lifecycle;
pub(crate) mod recovery;
pub(crate) mod settings;
pub(crate) mod silent_services;
pub(crate) mod workers;
