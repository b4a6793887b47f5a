//! The stack's event counters, with the names and meanings that Linux's `nstat` gives them.

use std::ops::AddAssign;

macro_rules! counters {
    ($($name:ident),+ $(,)?) => {
        /// One kind of event.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs, reason = "they are nstat's names")]
        pub enum Counter {
            $($name),+
        }

        const NAMES: &[&str] = &[$(stringify!($name)),+];
    };
}

counters!(
    TcpActiveOpens,
    TcpPassiveOpens,
    TcpAttemptFails,
    TcpEstabResets,
    TcpInSegs,
    TcpOutSegs,
    TcpRetransSegs,
    TcpOutRsts,
    TcpExtListenOverflows,
    TcpExtListenDrops,
    TcpExtSyncookiesSent,
    TcpExtSyncookiesRecv,
    TcpExtTCPTimeouts,
    TcpExtTCPSynRetrans,
    TcpExtTCPAbortOnTimeout,
    UdpInDatagrams,
    UdpOutDatagrams,
    UdpNoPorts,
    UdpRcvbufErrors,
);

/// A value for each [`Counter`]. Each part of the stack has its own set, so that counting needs no
/// further lock. The stack's totals are their sum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters([u64; NAMES.len()]);

impl Counters {
    /// Counts `count` events.
    #[inline]
    pub fn add(&mut self, counter: Counter, count: u64) {
        self.0[counter as usize] += count;
    }

    /// Each counter's name and value.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        NAMES.iter().copied().zip(self.0)
    }
}

impl AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        std::iter::zip(&mut self.0, other.0).for_each(|(sum, value)| *sum += value);
    }
}
