//! What the library puts into a Tokio runtime: registered fds, and the tasks that run an event loop or
//! pass wake-ups on.

use std::future::poll_fn;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Handle, Id};

use crate::socket::Drive;
use crate::wake_group::WakeGroup;

pub(super) type RegisteredFd = AsyncFd<KeptOpen>;

/// An fd, and the owner that keeps it open.
pub(super) struct KeptOpen(RawFd, #[expect(dead_code)] Box<dyn Send + Sync>);

impl AsRawFd for KeptOpen {
    fn as_raw_fd(&self) -> RawFd {
        self.0
    }
}

#[track_caller]
pub(super) fn register(fd: BorrowedFd, owner: Box<dyn Send + Sync>) -> io::Result<RegisteredFd> {
    // `AsyncFd::new` is deprecated because the fd must outlive the registration, which `KeptOpen`
    // ensures.
    #[allow(deprecated)]
    AsyncFd::new(KeptOpen(fd.as_raw_fd(), owner))
}

/// The running tasks, by runtime and by the address of the event loop.
static TASKS: Mutex<Vec<(Id, usize)>> = Mutex::new(Vec::new());

/// Removes a task from [`TASKS`] when the task ends.
struct TaskGuard((Id, usize));

impl Drop for TaskGuard {
    fn drop(&mut self) {
        TASKS.lock().retain(|&task| task != self.0);
    }
}

static GROUPS: Mutex<Vec<(Id, Arc<WakeGroup>)>> = Mutex::new(Vec::new());

/// Ends a group when its task is dropped.
struct GroupGuard(Arc<WakeGroup>);

impl Drop for GroupGuard {
    fn drop(&mut self) {
        GROUPS
            .lock()
            .retain(|(_, group)| !Arc::ptr_eq(group, &self.0));
        self.0.end();
    }
}

/// The runtime's group. The first call starts its task.
pub(super) fn wake_group(runtime: &Handle) -> Arc<WakeGroup> {
    let mut groups = GROUPS.lock();
    if let Some((_, group)) = groups.iter().find(|(id, _)| *id == runtime.id()) {
        return Arc::clone(group);
    }
    let group = Arc::<WakeGroup>::default();
    groups.push((runtime.id(), Arc::clone(&group)));
    drop(groups);
    let (guard, mut spare) = (GroupGuard(Arc::clone(&group)), Vec::new());
    runtime.spawn(poll_fn(move |cx| {
        let whole_guard = &guard;
        whole_guard.0.poll(cx, &mut spare)
    }));
    group
}

/// For a stack without a background thread: runs its event loop in one task on each runtime.
pub(super) fn ensure_running(runtime: &Handle, event_loop: Arc<dyn Drive>) -> io::Result<()> {
    let task = (runtime.id(), Arc::as_ptr(&event_loop).addr());
    let mut tasks = TASKS.lock();
    if tasks.contains(&task) {
        return Ok(());
    }
    let readiness = register(event_loop.readiness(), Box::new(Arc::clone(&event_loop)))?;
    tasks.push(task);
    drop(tasks);
    let guard = TaskGuard(task);
    runtime.spawn(async move {
        let _guard = guard;
        while event_loop.run_once()
            && let Ok(mut ready) = readiness.readable().await
        {
            ready.clear_ready();
        }
    });
    Ok(())
}
