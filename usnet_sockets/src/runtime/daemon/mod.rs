//! This process as a client of usnetd: its endpoints, its claims, and reconnecting.

mod attachment;
mod claims;
mod endpoint;
mod session;

pub(super) use claims::connection_claim;
pub(super) use endpoint::Purpose;
pub(super) use session::{RECONNECT_FAST, RECONNECT_TIMEOUT, Session};
