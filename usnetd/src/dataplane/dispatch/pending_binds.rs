//! Frames that wait for the supervisor's bind authorisation.
//!
//! Static and legacy endpoints may send from a port that they have not claimed. The first frames of
//! such a flow wait here while the control thread asks whether the endpoint's user may bind the port.

use std::collections::BTreeMap;

use usnet_packet::{Frame, Tuple};
use usnet_sys::Notifier;

use crate::dataplane::meta::FrameMeta;
use crate::switch::{EndpointId, InterfaceId, Link};

const MAX_FRAMES_PER_ENDPOINT: usize = 32;

/// A new flow from a port that its sender has not claimed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Bind {
    pub(crate) interface: InterfaceId,
    pub(crate) sender: EndpointId,
    pub(crate) tuple: Tuple,
}

pub(crate) struct PendingBinds {
    frames: BTreeMap<EndpointId, Vec<(Bind, Frame)>>,
    /// Wakes the control thread.
    notifier: Option<Notifier>,
}

impl PendingBinds {
    pub(super) fn new(notifier: Option<Notifier>) -> Self {
        let frames = BTreeMap::new();
        Self { frames, notifier }
    }

    /// Gives the frame back if the endpoint has too many waiting.
    pub(super) fn hold(&mut self, meta: FrameMeta, tuple: Tuple, frame: Frame) -> Option<Frame> {
        let Link::Endpoint(sender) = meta.link else {
            return Some(frame);
        };
        let waiting = self.frames.entry(sender).or_default();
        if waiting.len() >= MAX_FRAMES_PER_ENDPOINT {
            return Some(frame);
        }
        let bind = Bind {
            interface: meta.interface,
            sender,
            tuple,
        };
        waiting.push((bind, frame));
        self.notifier.iter().for_each(Notifier::notify);
        None
    }

    /// The oldest waiting flow of each endpoint.
    pub(crate) fn oldest(&self) -> Vec<Bind> {
        let oldest = self.frames.values().filter_map(|waiting| waiting.first());
        oldest.map(|&(bind, _)| bind).collect()
    }

    pub(super) fn take(&mut self, bind: Bind) -> Vec<Frame> {
        let waiting = self.frames.get_mut(&bind.sender).into_iter();
        let taken = waiting.flat_map(|all| all.extract_if(.., |(other, _)| *other == bind));
        taken.map(|(_, frame)| frame).collect()
    }

    pub(crate) fn remove_endpoint(&mut self, sender: EndpointId) {
        self.frames.remove(&sender);
    }
}
