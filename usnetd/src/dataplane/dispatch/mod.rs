//! Has the switch classify each frame, and executes the verdict.

mod dispatcher;
mod fast_path;
pub(super) mod held_frames;
mod pending_binds;

pub(super) use dispatcher::Dispatcher;
pub(crate) use pending_binds::Bind;
