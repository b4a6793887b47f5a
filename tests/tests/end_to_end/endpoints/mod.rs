//! How the switch treats endpoints: other stacks, other users, crashes and restarts.

pub(crate) mod isolation;
pub(crate) mod killed;
pub(crate) mod prototype;
pub(crate) mod restarts;
pub(crate) mod third_party;
