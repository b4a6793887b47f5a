//! Moves one interface's frames: from each queue in turn, past the switch, to the next link.

use std::collections::BTreeMap;
use std::io;
use std::mem;
use std::sync::Arc;

use usnet_devices::Pool;
use usnet_devices::control::Traffic;
use usnet_devices::os::Poller;
use usnet_devices::queue::{Batch, Queues, Receive};

use super::Capture;
use super::outlet::{Drops, Outlets};
use crate::switch::{EndpointId, Link, Reason, Rights, Seconds, Switch, Verdict};

/// The most endpoints on one interface.
const MAX_ENDPOINTS: usize = 256;
/// The most batches taken from an endpoint out of turn, before it gives something up.
const MAX_DRAIN: usize = 64;

/// Called once if an endpoint's channel breaks.
pub type OnFailure = Box<dyn FnOnce(io::Error) + Send>;

struct Source {
    from: Link,
    queue: Box<dyn Receive>,
    /// Whether it is in the list of sources that get a turn.
    awake: bool,
}

/// One interface's switch and links.
pub struct Plane {
    /// Decides where frames go.
    pub switch: Switch,
    poller: Arc<Poller>,
    /// A source's token is its index in `sources` plus this.
    first_token: u64,
    sources: Vec<Option<Source>>,
    /// Only these cost anything in a round.
    awake: Vec<usize>,
    outlets: Outlets,
    on_failure: BTreeMap<EndpointId, OnFailure>,
    pub(super) capture: Option<Capture>,
    batch: Batch,
    pool: Pool,
}

impl Plane {
    /// Forwards between `nic` and `host`. `poller` will report tokens from `first_token` on, which
    /// are to be passed to [`Self::wake`].
    pub fn new(
        switch: Switch,
        nic: Queues,
        host: Queues,
        poller: Arc<Poller>,
        first_token: u64,
    ) -> io::Result<Self> {
        let mut plane = Self {
            switch,
            poller,
            first_token,
            sources: Vec::new(),
            awake: Vec::new(),
            outlets: Outlets::default(),
            on_failure: BTreeMap::new(),
            capture: None,
            batch: Batch::default(),
            pool: Pool::default(),
        };
        plane.add(Link::Nic, nic)?;
        plane.add(Link::Host, host)?;
        Ok(plane)
    }

    fn add(&mut self, from: Link, queues: Queues) -> io::Result<()> {
        self.outlets.add(from, queues.transmit);
        for queue in queues.receive {
            let index = self
                .sources
                .iter()
                .position(Option::is_none)
                .unwrap_or(self.sources.len());
            self.sources
                .resize_with(self.sources.len().max(index + 1), || None);
            self.poller
                .watch(queue.readiness(), self.first_token + index as u64)?;
            self.sources[index] = Some(Source {
                from,
                queue,
                awake: false,
            });
            self.wake_source(index);
        }
        Ok(())
    }

    /// Adds an endpoint. The error is `QuotaExceeded` if there are too many.
    pub fn attach(
        &mut self,
        channel: Queues,
        rights: Rights,
        on_failure: Option<OnFailure>,
    ) -> io::Result<EndpointId> {
        if self.switch.endpoints().count() >= MAX_ENDPOINTS {
            let message = format!("at most {MAX_ENDPOINTS} endpoints on an interface");
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, message));
        }
        let endpoint = self.switch.attach(rights);
        self.add(Link::Endpoint(endpoint), channel)
            .inspect_err(|_| drop(self.detach(endpoint)))?;
        self.on_failure
            .extend(on_failure.map(|on_failure| (endpoint, on_failure)));
        Ok(endpoint)
    }

    /// Gives an endpoint another channel, and returns the one that it had.
    pub fn replace_channel(
        &mut self,
        endpoint: EndpointId,
        channel: Queues,
        rights: Rights,
    ) -> io::Result<Queues> {
        self.switch.reset(endpoint, rights);
        let old = self.remove(Link::Endpoint(endpoint));
        self.add(Link::Endpoint(endpoint), channel).map(|()| old)
    }

    /// Removes an endpoint and its claims. Returns its channel, which is slow to drop.
    pub fn detach(&mut self, endpoint: EndpointId) -> Queues {
        self.switch.detach(endpoint);
        self.on_failure.remove(&endpoint);
        self.remove(Link::Endpoint(endpoint))
    }

    fn remove(&mut self, link: Link) -> Queues {
        let sources = self
            .sources
            .iter_mut()
            .filter_map(|slot| slot.take_if(|source| source.from == link));
        let receive: Vec<_> = sources.map(|source| source.queue).collect();
        receive
            .iter()
            .for_each(|queue| self.poller.forget(queue.readiness()));
        self.awake.retain(|&index| self.sources[index].is_some());
        Queues {
            receive,
            transmit: self.outlets.remove(link),
        }
    }

    /// Forwards what an endpoint has sent so far, while it still has the claims to send it.
    pub fn drain(&mut self, endpoint: EndpointId, now: Seconds) {
        for index in 0..self.sources.len() {
            if self.sources[index]
                .as_ref()
                .is_some_and(|source| source.from == Link::Endpoint(endpoint))
            {
                self.wake_source(index);
                // An error comes again in its regular turn.
                (0..MAX_DRAIN).find(|_| !matches!(self.take_turn(index, now), Ok(true)));
            }
        }
    }

    /// Gives turns to the source that the poller has reported.
    pub fn wake(&mut self, token: u64) {
        self.wake_source((token - self.first_token) as usize);
    }

    fn wake_source(&mut self, index: usize) {
        if let Some(Some(source)) = self.sources.get_mut(index)
            && !mem::replace(&mut source.awake, true)
        {
            self.awake.push(index);
        }
    }

    /// Gives each source that is awake one turn, and says whether any still is. An error means
    /// that the NIC link or the host link is broken.
    pub fn round(&mut self, now: Seconds) -> io::Result<bool> {
        let mut kept = 0;
        for position in 0..self.awake.len() {
            let index = self.awake[position];
            let turn = self.take_turn(index, now);
            let Some(source) = &mut self.sources[index] else {
                continue;
            };
            source.awake = match (turn, source.from) {
                (Ok(full), _) => full || !source.queue.prepare_to_sleep(),
                (Err(error), Link::Endpoint(endpoint)) => {
                    self.switch.reset(endpoint, Rights::default());
                    if let Some(on_failure) = self.on_failure.remove(&endpoint) {
                        on_failure(error);
                    }
                    false
                }
                (Err(error), _) => return Err(error),
            };
            self.awake[kept] = index;
            kept += usize::from(source.awake);
        }
        self.awake.truncate(kept);
        self.outlets.flush(&mut self.pool);
        Ok(kept > 0)
    }

    /// Whether a device has frames that only another round will move.
    pub fn is_stalled(&self) -> bool {
        self.outlets.is_stalled()
    }

    /// Forwards one batch, and says whether it was full.
    fn take_turn(&mut self, index: usize, now: Seconds) -> io::Result<bool> {
        let Some(source) = &mut self.sources[index] else {
            return Ok(false);
        };
        let result = source.queue.dequeue(&mut self.batch, &mut self.pool);
        let full = self.batch.is_full();
        self.outlets.traffic(source.from).received += self.batch.len() as u64;
        if let Some(capture) = &self.capture {
            self.batch.iter().for_each(|frame| capture.record(frame));
        }
        for frame in self.batch.drain() {
            match self.switch.judge(source.from, &frame, now) {
                Verdict::Forward { to, hash } => self.outlets.send(to, hash, frame, &mut self.pool),
                Verdict::Flood(audience) => {
                    for to in self.switch.audience(audience, source.from) {
                        let copy = self.pool.copy(&frame, frame.offload);
                        self.outlets.send(to, 0, copy, &mut self.pool);
                    }
                    self.pool.recycle(frame);
                }
                Verdict::Drop(reason) => {
                    self.outlets.drops.count(reason, 1);
                    self.pool.recycle(frame);
                }
            }
        }
        self.outlets.flush(&mut self.pool);
        result.map(|()| full)
    }

    /// The frames moved on the NIC link, the host link, and all endpoints together.
    pub fn traffic(&self) -> [Traffic; 3] {
        self.outlets.totals()
    }

    /// The frames dropped so far, by reason.
    pub fn drops(&mut self) -> &Drops {
        let lost = self
            .sources
            .iter_mut()
            .flatten()
            .map(|source| source.queue.take_lost())
            .sum();
        self.outlets.drops.count(Reason::Overrun, lost);
        &self.outlets.drops
    }
}
