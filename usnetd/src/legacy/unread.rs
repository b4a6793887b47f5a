//! Limits how many bytes of replies each legacy client may leave unread.
//!
//! Unread datagrams count against the send buffer of the daemon's one socket. Without a limit, one
//! client that never reads would block the replies to all others.

use std::collections::HashMap;

/// A client with this many bytes unread is ignored until it reads.
const MAX_UNREAD: usize = 32 << 10;
/// The most clients of one user that may have unread replies.
const MAX_CLIENTS_PER_USER: usize = 128;

/// A uid and a socket address.
pub(super) type ClientAddress = (u32, String);

/// Estimates each client's unread bytes, since the kernel reports only the socket's total.
pub(super) struct UnreadReplies {
    bytes: HashMap<ClientAddress, usize>,
    total: usize,
}

impl UnreadReplies {
    pub(super) fn new(total: usize) -> Self {
        let bytes = HashMap::new();
        Self { bytes, total }
    }

    /// Attributes a fall in the total to the clients with the least unread. A client that reads its
    /// replies never has more than one outstanding, so it is among those.
    pub(super) fn record_reads(&mut self, total: usize) {
        let mut read = self.total.saturating_sub(total);
        self.total -= read;
        let mut counts = Vec::from_iter(self.bytes.values_mut());
        counts.sort_unstable();
        for count in counts {
            let share = read.min(*count);
            *count -= share;
            read -= share;
        }
        self.bytes.retain(|_, count| *count > 0);
    }

    /// Attributes a rise in the total to `client`.
    pub(super) fn record_reply(&mut self, client: ClientAddress, total: usize) {
        let added = total.saturating_sub(self.total);
        *self.bytes.entry(client).or_default() += added;
        self.total += added;
    }

    pub(super) fn may_reply_to(&self, client: &ClientAddress) -> bool {
        match self.bytes.get(client) {
            Some(&count) => count < MAX_UNREAD,
            None => self.bytes.keys().filter(|it| it.0 == client.0).count() < MAX_CLIENTS_PER_USER,
        }
    }
}
