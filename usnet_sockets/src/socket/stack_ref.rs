//! Which stack a new socket is created on.

use std::io;
use std::sync::Arc;

use super::UserStack;

#[derive(Clone)]
pub(crate) enum StackRef {
    /// The process-wide stack, as the function that starts it on first use.
    Global(fn() -> io::Result<Option<Arc<dyn UserStack>>>),
    /// One from `StackBuilder`.
    Custom(Arc<dyn UserStack>),
    Kernel,
}

impl StackRef {
    /// `None` if the sockets are the kernel's.
    pub(crate) fn user_stack(&self) -> io::Result<Option<Arc<dyn UserStack>>> {
        match self {
            Self::Global(start) => start(),
            Self::Custom(stack) => Ok(Some(Arc::clone(stack))),
            Self::Kernel => Ok(None),
        }
    }
}
