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
    static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);
    let (done, closed) = mpsc::channel::<()>();
    let close = move || {
        drop((descriptors, done));
        UNDER_WAY.fetch_sub(1, Ordering::Relaxed);
    };
    if UNDER_WAY.fetch_add(1, Ordering::Relaxed) >= MAX_STUCK {
        return close();
    }
    match std::thread::Builder::new().spawn(close) {
        Ok(_) => drop(closed.recv_timeout(PATIENCE)),
        Err(_) => drop(UNDER_WAY.fetch_sub(1, Ordering::Relaxed)),
    }
}
