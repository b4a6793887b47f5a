//! A thread on a test host that repeats a step until it is dropped.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use usnet_tests::rig::Host;

pub(crate) struct Background(Option<(Arc<()>, JoinHandle<()>)>);

impl Background {
    pub(crate) fn repeat(host: &Host, mut step: impl FnMut() + Send + 'static) -> Self {
        let wanted = Arc::new(());
        let watch = Arc::downgrade(&wanted);
        let run = move || {
            while watch.strong_count() > 0 {
                step();
            }
        };
        Self(Some((wanted, host.inside(|| thread::spawn(run)))))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if let Some((wanted, thread)) = self.0.take() {
            drop(wanted);
            assert!(thread.join().is_ok() || thread::panicking());
        }
    }
}
