//! The process-wide stack, which `TcpListener::bind` and the other constructors use.

use crate::socket::StackRef;

#[cfg(target_os = "linux")]
pub(crate) const GLOBAL_STACK: StackRef = StackRef::Global(crate::runtime::process_wide);
#[cfg(not(target_os = "linux"))]
pub(crate) const GLOBAL_STACK: StackRef = StackRef::Global(|| Ok(None));
