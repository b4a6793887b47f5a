//! Closing descriptors that came from a client.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::time::Duration;

/// The most closes that are left to finish in the background.
const MAX_STUCK: usize = 256;
const PATIENCE: Duration = Duration::from_millis(50);

/// Drops `descriptors`, but waits only a moment for that. The last close of a socket that was set
/// to linger blocks for as long as its sender chose.
pub fn discard(descriptors: impl Send + 'static) {
    let _ = discard_later(descriptors).recv_timeout(PATIENCE);
}

/// As [`discard`], without waiting at all. The channel is closed once they are.
pub(crate) fn discard_later(descriptors: impl Send + 'static) -> mpsc::Receiver<()> {
    static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);
    let (done, closed) = mpsc::channel();
    if UNDER_WAY.load(Ordering::Relaxed) >= MAX_STUCK {
        tracing::warn!("leaking descriptors: {MAX_STUCK} from clients have not closed yet");
        std::mem::forget(descriptors);
        return closed;
    }
    UNDER_WAY.fetch_add(1, Ordering::Relaxed);
    let close = move || {
        drop((descriptors, done));
        UNDER_WAY.fetch_sub(1, Ordering::Relaxed);
    };
    if std::thread::Builder::new().spawn(close).is_err() {
        UNDER_WAY.fetch_sub(1, Ordering::Relaxed);
    }
    closed
}
