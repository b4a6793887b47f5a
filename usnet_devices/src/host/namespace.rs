//! Works in other namespaces without moving the calling thread.

use std::fs::File;
use std::{io, thread};

use nix::sched::{CloneFlags, unshare};
use usnet_sys::Context;

/// Runs `work` on a new thread, so that it can change namespaces without affecting the caller.
pub(crate) fn on_new_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let outcome = thread::Builder::new().spawn_scoped(scope, work)?.join();
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// An empty network namespace, which lasts as long as the file or anything in it is open.
pub(crate) fn new_namespace() -> io::Result<File> {
    on_new_thread(|| {
        unshare(CloneFlags::CLONE_NEWNET).context("making a network namespace")?;
        File::open("/proc/thread-self/ns/net")
    })
}
