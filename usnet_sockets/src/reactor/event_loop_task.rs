//! For a stack without a background thread: runs its event loop in a task, one on each Tokio
//! runtime that uses the stack.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::{Handle, Id};

use super::registered_fd::register;
use crate::socket::Drive;

/// The running tasks, by runtime and by the address of the event loop.
static TASKS: Mutex<Vec<(Id, usize)>> = Mutex::new(Vec::new());

/// Removes a task from [`TASKS`] when the task ends.
struct TaskGuard((Id, usize));

impl Drop for TaskGuard {
    fn drop(&mut self) {
        TASKS.lock().retain(|&task| task != self.0);
    }
}

pub(super) fn ensure_running(runtime: &Handle, event_loop: Arc<dyn Drive>) -> io::Result<()> {
    let task = (runtime.id(), Arc::as_ptr(&event_loop).addr());
    let mut tasks = TASKS.lock();
    if tasks.contains(&task) {
        return Ok(());
    }
    let readiness = register(event_loop.readiness(), Arc::clone(&event_loop))?;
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
