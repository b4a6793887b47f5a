//! Wakes many tasks of one async runtime with a single wake-up.
//!
//! Waking a task from outside its runtime takes a lock, and often a system call after which the worker
//! preempts the waker. So the event loop hands a batch's wakers to one task inside the runtime.

use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct WakeGroup(Mutex<State>);

#[derive(Default)]
struct State {
    waiting: Vec<Waker>,
    /// The task that wakes them, while it sleeps.
    task: Option<Waker>,
    has_ended: bool,
}

impl WakeGroup {
    pub(crate) fn wake(&self, wakers: impl Iterator<Item = Waker>) {
        let mut state = self.0.lock();
        if state.has_ended {
            drop(state);
            return wakers.for_each(Waker::wake);
        }
        state.waiting.extend(wakers);
        let task = state.task.take();
        drop(state);
        task.into_iter().for_each(Waker::wake);
    }
}

#[cfg_attr(
    not(feature = "tokio"),
    expect(dead_code, reason = "only Tokio has groups")
)]
impl WakeGroup {
    /// The body of the group's task. `spare` is an empty vector, which saves allocations.
    pub(crate) fn poll(&self, cx: &Context<'_>, spare: &mut Vec<Waker>) -> Poll<()> {
        let mut state = self.0.lock();
        state.task = Some(cx.waker().clone());
        std::mem::swap(&mut state.waiting, spare);
        drop(state);
        spare.drain(..).for_each(Waker::wake);
        Poll::Pending
    }

    /// The task has been dropped with its runtime. From now on, each waker is woken directly.
    pub(crate) fn end(&self) {
        let ended = State {
            has_ended: true,
            ..State::default()
        };
        let last = std::mem::replace(&mut *self.0.lock(), ended);
        last.waiting.into_iter().for_each(Waker::wake);
    }
}
