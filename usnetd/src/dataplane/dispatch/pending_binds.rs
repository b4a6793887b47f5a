//! Frames that wait for the supervisor's bind authorisation.
//!
//! Static and legacy endpoints may send from a port that they have not claimed. The first frames of
//! such a flow wait here while the control thread asks whether the endpoint's user may bind the port.

use std::collections::BTreeMap;

use usnet_packet::{Frame, Tuple};
use usnet_sys::Notifier;

use crate::switch::EndpointId;

const MAX_FRAMES_PER_ENDPOINT: usize = 32;

pub(crate) struct PendingBinds {
    frames: BTreeMap<EndpointId, Vec<(Tuple, Frame)>>,
    /// Wakes the control thread.
    notifier: Option<Notifier>,
}

impl PendingBinds {
    pub(super) fn new(notifier: Option<Notifier>) -> Self {
        let frames = BTreeMap::new();
        Self { frames, notifier }
    }

    /// Gives the frame back if the endpoint has too many waiting.
    pub(super) fn hold(&mut self, sender: EndpointId, tuple: Tuple, frame: Frame) -> Option<Frame> {
        let waiting = self.frames.entry(sender).or_default();
        if waiting.len() >= MAX_FRAMES_PER_ENDPOINT {
            return Some(frame);
        }
        waiting.push((tuple, frame));
        self.notifier.iter().for_each(Notifier::notify);
        None
    }

    /// The oldest waiting flow of each endpoint.
    pub(crate) fn oldest(&self) -> Vec<(EndpointId, Tuple)> {
        let all = self.frames.iter();
        Vec::from_iter(all.filter_map(|(&sender, waiting)| Some((sender, waiting.first()?.0))))
    }

    pub(super) fn take(&mut self, sender: EndpointId, tuple: Tuple) -> Vec<Frame> {
        let waiting = self.frames.get_mut(&sender).into_iter();
        let taken = waiting.flat_map(|all| all.extract_if(.., |(other, _)| *other == tuple));
        taken.map(|(_, frame)| frame).collect()
    }

    pub(crate) fn remove_endpoint(&mut self, sender: EndpointId) {
        self.frames.remove(&sender);
    }
}
