//! Tracks how much of its buffers a connection needs, so that they can shrink again.

use crate::memory::Account;

/// A byte count for each of the two buffers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Sizes {
    pub(super) receive: usize,
    pub(super) send: usize,
}

/// The high-water marks since the buffers were last shrunk.
#[derive(Clone, Copy, Default)]
pub(super) struct PeakUsage {
    in_order: Sizes,
    /// Of the receive buffer, including out-of-order data and the gaps before it.
    with_gaps: usize,
}

impl PeakUsage {
    pub(super) fn new(in_order: Sizes, with_gaps: usize) -> Self {
        Self {
            in_order,
            with_gaps,
        }
    }

    pub(super) fn record_receive(&mut self, len: usize, is_in_order: bool) {
        self.with_gaps = self.with_gaps.max(len);
        if is_in_order {
            self.in_order.receive = self.in_order.receive.max(len);
        }
    }

    pub(super) fn record_send(&mut self, len: usize) {
        self.in_order.send = self.in_order.send.max(len);
    }

    /// The sizes that the buffers can shrink to. Under memory pressure out-of-order data does not
    /// count: it is dropped, and the peer must retransmit it (reneging, RFC 2018 §8).
    pub(super) fn needed(&self, account: &Account, current: Sizes, unread: usize) -> Sizes {
        let mut receive = self.in_order.receive.max(unread);
        if !account.pool().is_under_pressure() {
            receive = receive.max(self.with_gaps);
        }
        Sizes {
            receive: account.size_for(receive).min(current.receive),
            send: account.size_for(self.in_order.send).min(current.send),
        }
    }
}
