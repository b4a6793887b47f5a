//! A stack without a background thread is driven by a task on each runtime that has one of its sockets.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::{Handle, Id};

use super::registered_fd::register;
use crate::socket::Drive;

/// Each with the stack's address.
static TASKS: Mutex<Vec<(Id, usize)>> = Mutex::new(Vec::new());

/// Is in `TASKS` for as long as its task lives.
struct TaskGuard((Id, usize));

impl Drop for TaskGuard {
    fn drop(&mut self) {
        TASKS.lock().retain(|&task| task != self.0);
    }
}

pub(super) fn ensure_running(runtime: &Handle, stack: Arc<dyn Drive>) -> io::Result<()> {
    let task = (runtime.id(), Arc::as_ptr(&stack).addr());
    let mut tasks = TASKS.lock();
    if tasks.contains(&task) {
        return Ok(());
    }
    let readiness = register(stack.readiness(), Arc::clone(&stack))?;
    tasks.push(task);
    drop(tasks);
    let guard = TaskGuard(task);
    runtime.spawn(async move {
        let _guard = guard;
        while stack.run_once()
            && let Ok(mut ready) = readiness.readable().await
        {
            ready.clear_ready();
        }
    });
    Ok(())
}
