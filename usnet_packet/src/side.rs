//! The two sides of the relay.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

/// Whom one of a relayed connection's two legs speaks to. It indexes an array with a value for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    /// The peer, from the host's address and port.
    Wire,
    /// The kernel, from the peer's address and port.
    Kernel,
}

impl Side {
    /// Both, in the order of an array that they index.
    pub const BOTH: [Self; 2] = [Self::Wire, Self::Kernel];

    /// The opposite side.
    #[inline]
    pub fn other(self) -> Self {
        match self {
            Self::Wire => Self::Kernel,
            Self::Kernel => Self::Wire,
        }
    }
}

impl<T> Index<Side> for [T; 2] {
    type Output = T;

    #[inline]
    fn index(&self, side: Side) -> &T {
        &self[side as usize]
    }
}

impl<T> IndexMut<Side> for [T; 2] {
    #[inline]
    fn index_mut(&mut self, side: Side) -> &mut T {
        &mut self[side as usize]
    }
}
