//! Notifications to systemd.

use sd_notify::NotifyState;

/// Does nothing unless systemd has started us.
pub(super) fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::debug!("notifying systemd: {error}");
    }
}
