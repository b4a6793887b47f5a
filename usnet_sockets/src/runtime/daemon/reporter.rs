//! One endpoint's part in inspection: it keeps the sockets that usnetd passes on from `usnetctl`, and
//! reports the stack's counters.

use std::os::fd::OwnedFd;

use usnet_control::{Pipeline, Request};
use usnet_stack::Counters;

#[derive(Default)]
pub(super) struct Reporter {
    /// The inspections that nobody has begun to answer.
    pub(super) sockets: Vec<OwnedFd>,
    /// The `inspect` messages that have been read since the last report.
    inspections_read: u8,
    reported: Option<Counters>,
    /// Only one report is sent at a time, so that a stopped daemon's socket does not fill up.
    pub(super) awaits_reply: bool,
}

impl Reporter {
    /// `socket` is missing if this process has run out of descriptors.
    pub(super) fn handle_inspect(&mut self, socket: Option<OwnedFd>) {
        self.inspections_read = self.inspections_read.saturating_add(1);
        self.sockets.extend(socket);
    }

    /// Sends a report, if the daemon's last one is out of date.
    pub(super) fn report(&mut self, pipeline: &Pipeline, counters: Counters) {
        if self.awaits_reply || (self.reported == Some(counters) && self.inspections_read == 0) {
            return;
        }
        let request = Request::Report {
            inspections_read: self.inspections_read,
            counters: counters
                .iter()
                .map(|(name, value)| (name.into(), value))
                .collect(),
        };
        if pipeline.send(request, &[] as &[OwnedFd]).is_ok() {
            (self.inspections_read, self.reported, self.awaits_reply) = (0, Some(counters), true);
        }
    }
}
