//! The error of [`fit`](super::fit()).

/// Why a frame cannot be made to fit a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unfit {
    /// The frame, or each of its segments, is longer than the link's MTU allows.
    TooBig,
    /// The offload metadata does not describe the frame.
    BadOffload,
}
