//! Moves one worker's frames on all interfaces: a batch from each of its queues in turn.

use std::collections::BTreeMap;
use std::io;
use std::mem;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use crate::host::probe_socket::ProbeSocket;
use usnet_devices::queue::{BusyPoll, Queues, Receive};
use usnet_packet::Batch;
use usnet_packet::Pool;
use usnet_packet::Tuple;
use usnet_sys::{Notifier, Poller};

use super::capture::Captures;
use super::counts::{Counts, LinkCounts};
use super::dispatch::Dispatch;
use super::firewall::{self, Firewall};
use super::mail::Mail;
use super::outlet::{Carrier, Outlets, Way};
use crate::switch::{DropReason, EndpointId, InterfaceId, Link, Rights, Seconds, Switch};

/// How many frames the mail of a round may make, for each other worker. That is a turn for what comes
/// from its NIC, the kernel and two endpoints, so that mail does not starve this worker's own queues.
const MAIL_SHARE: usize = 4 * Batch::MAX_FRAMES;
/// The most batches taken from an endpoint out of turn, before it gives something up.
const MAX_DRAIN: usize = 64;
/// The longest that an endpoint waits for a turn because another worker has fallen behind.
const MAX_HOLD: Duration = Duration::from_millis(1);

/// Called if an endpoint's channel breaks.
pub type OnFailure = Arc<dyn Fn(io::Error) + Send + Sync>;

/// One worker's part of a link's queues.
#[derive(Default)]
pub struct Share {
    receive: Vec<Box<dyn Receive>>,
    transmit: Vec<Way>,
}

impl Share {
    /// Deals queues out to so many workers in turn, beginning with the one that `first` comes to.
    pub fn deal(queues: Queues, first: usize, workers: usize) -> Vec<Self> {
        let mut shares = Vec::from_iter((0..workers).map(|_| Self::default()));
        for (place, queue) in (first..).zip(queues.receive) {
            shares[place % workers].receive.push(queue);
        }
        for (place, queue) in (first..).zip(queues.transmit) {
            let (owner, mut queue) = (place % workers, Some(queue));
            for (worker, share) in shares.iter_mut().enumerate() {
                let own = queue.take_if(|_| worker == owner);
                share.transmit.push(own.map_or(Way::By(owner), Way::Own));
            }
        }
        shares
    }
}

/// What a round has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// There is more to do.
    Busy,
    /// There may be in a moment. Other threads can have the processor meanwhile.
    Polling,
    /// The poller will tell when there is.
    Asleep,
}

struct Source {
    interface: InterfaceId,
    from: Link,
    queue: Box<dyn Receive>,
    /// Whether it is in the list of sources that get a turn.
    awake: bool,
    /// How many frames it gets in a turn.
    share: usize,
    /// When its last turn was, if it is an endpoint and that made mail.
    posted_at: Option<Duration>,
    lull: BusyPoll,
}

/// The switch and its links.
pub struct Plane {
    dispatch: Dispatch,
    poller: Arc<Poller>,
    /// A source's token is its index.
    sources: Vec<Option<Source>>,
    /// Only these cost anything in a round.
    awake: Vec<usize>,
    on_failure: BTreeMap<EndpointId, OnFailure>,
    batch: Batch,
    /// What each source begins with, and that of the mail.
    lull: BusyPoll,
    mail_lull: BusyPoll,
}

impl Plane {
    /// A plane without links. `poller` will report tokens that are to be passed to [`Self::wake`].
    /// `on_asking` rings when there are [questions](Self::questions).
    pub fn new(
        switch: Switch,
        poller: Arc<Poller>,
        mail: Mail,
        lull: BusyPoll,
        on_asking: Option<Notifier>,
    ) -> Self {
        Self {
            dispatch: Dispatch {
                switch,
                outlets: Outlets::new(mail),
                pool: Pool::default(),
                captures: Captures::default(),
                firewall: None,
                hops: Vec::with_capacity(Batch::MAX_FRAMES),
                strays: Vec::new(),
                staying: Vec::new(),
                unpacked: Vec::new(),
                asking: BTreeMap::new(),
                on_asking,
            },
            poller,
            sources: Vec::new(),
            awake: Vec::new(),
            on_failure: BTreeMap::new(),
            batch: Batch::default(),
            lull,
            mail_lull: lull,
        }
    }

    /// Decides where frames go.
    pub fn switch(&mut self) -> &mut Switch {
        &mut self.dispatch.switch
    }

    pub(super) fn captures(&mut self) -> &mut Captures {
        &mut self.dispatch.captures
    }

    pub(super) fn dispatch(&mut self) -> &mut Dispatch {
        &mut self.dispatch
    }

    /// From now on the host's firewall is asked about new flows, unless the `supervisor` says that it has no rules.
    pub(super) fn connect_firewall(
        &mut self,
        key: u32,
        supervisor: OwnedFd,
        probe_sockets: Vec<(ProbeSocket, OwnedFd)>,
    ) -> io::Result<()> {
        let dispatch = &mut self.dispatch;
        dispatch.switch.set_firewall_active(true);
        dispatch.firewall = Some(Firewall::new(
            key,
            &dispatch.switch,
            supervisor,
            probe_sockets,
            &self.poller,
        )?);
        Ok(())
    }

    pub(super) fn counts_of(&mut self, interface: InterfaceId, link: Link) -> &mut LinkCounts {
        self.dispatch.outlets.counts_of(interface, link)
    }

    /// Says how an interface's frames travel. Without a carrier it is gone, and so are its counts.
    pub fn set_carrier(&mut self, interface: InterfaceId, carrier: Option<Carrier>) {
        self.dispatch.outlets.carriers[interface.0] = carrier;
        if carrier.is_none() {
            self.dispatch.outlets.counts[interface.0] = Counts::default();
        }
    }

    /// Gives a link further queues.
    pub fn add(&mut self, interface: InterfaceId, from: Link, queues: Share) -> io::Result<()> {
        self.dispatch.outlets.add(interface, from, queues.transmit);
        for queue in queues.receive {
            let free = self.sources.iter().position(Option::is_none);
            let index = free.unwrap_or(self.sources.len());
            self.sources
                .resize_with(self.sources.len().max(index + 1), || None);
            self.poller.watch(queue.readiness(), index as u64)?;
            self.sources[index] = Some(Source {
                interface,
                from,
                queue,
                awake: false,
                share: Batch::MAX_FRAMES,
                posted_at: None,
                lull: self.lull,
            });
            self.wake(index as u64);
        }
        Ok(())
    }

    /// Takes a link's queues away, and returns them, since they are slow to drop.
    pub fn remove(&mut self, interface: InterfaceId, link: Link) -> Queues {
        let is_it = |source: &mut Source| (source.interface, source.from) == (interface, link);
        let sources = self
            .sources
            .iter_mut()
            .filter_map(|slot| slot.take_if(is_it));
        let receive: Vec<_> = sources.map(|source| source.queue).collect();
        receive
            .iter()
            .for_each(|queue| self.poller.unwatch(queue.readiness()));
        self.awake.retain(|&index| self.sources[index].is_some());
        if let Link::Endpoint(endpoint) = link {
            self.dispatch.asking.remove(&endpoint);
        }
        Queues {
            receive,
            transmit: self.dispatch.outlets.remove(interface, link),
        }
    }

    /// Adds an endpoint. All workers must have done so before any is given its queues.
    pub fn attach(
        &mut self,
        interface: InterfaceId,
        rights: Rights,
        on_failure: Option<OnFailure>,
    ) -> EndpointId {
        let endpoint = self.switch().attach(interface, rights);
        self.dispatch
            .outlets
            .add(interface, Link::Endpoint(endpoint), Vec::new());
        self.on_failure
            .extend(on_failure.map(|on_failure| (endpoint, on_failure)));
        endpoint
    }

    /// Removes an endpoint and its claims, and returns its channel.
    pub fn detach(&mut self, interface: InterfaceId, endpoint: EndpointId, now: Seconds) -> Queues {
        self.switch().detach(endpoint, now);
        self.on_failure.remove(&endpoint);
        *self.counts_of(interface, Link::Endpoint(endpoint)) = LinkCounts::default();
        self.remove(interface, Link::Endpoint(endpoint))
    }

    /// Forwards what an endpoint has sent so far, while it still has the claims to send it; and what
    /// the kernel has, which may be the endpoint's looped copies. Returns `false` if it has stopped
    /// for the other workers to [catch up](Self::catch_up).
    pub(super) fn drain(&mut self, endpoint: EndpointId, now: Seconds) -> bool {
        for link in [Link::Endpoint(endpoint), Link::Host] {
            let mut turns = 0..MAX_DRAIN;
            for index in 0..self.sources.len() {
                let source = self.sources[index].as_ref();
                if source.is_none_or(|source| source.from != link) {
                    continue;
                }
                self.wake(index as u64);
                // An error comes again in its regular turn.
                while turns.next().is_some()
                    && matches!(self.take_turn(index, false, now), Ok((true, _)))
                {
                    if self.dispatch.outlets.mail.is_crowded() {
                        return false;
                    }
                }
            }
        }
        true
    }

    /// Does what the other workers' [drains](Self::drain) have left for this one. What they send
    /// meanwhile is left, or a flood would keep it from ever returning.
    pub(super) fn catch_up(&mut self, now: Seconds) {
        self.dispatch.outlets.mail.mark();
        self.dispatch.read_mail(usize::MAX, now);
        self.dispatch.outlets.flush(&mut self.dispatch.pool);
    }

    /// For each endpoint that has any, the oldest flow on whose port the supervisor has to rule.
    pub(super) fn questions(&self) -> Vec<(EndpointId, Tuple)> {
        let asking = self.dispatch.asking.iter();
        asking.map(|(&id, frames)| (id, frames[0].0)).collect()
    }

    /// Takes the supervisor's ruling on one of those.
    pub(super) fn settle(
        &mut self,
        interface: InterfaceId,
        (sender, tuple): (EndpointId, Tuple),
        permitted: bool,
        now: Seconds,
    ) {
        self.dispatch
            .settle(interface, sender, tuple, permitted, now);
    }

    /// Gives turns to the source that the poller has reported.
    pub fn wake(&mut self, token: u64) {
        if let (Some(firewall), firewall::FIRST_TOKEN..) = (&mut self.dispatch.firewall, token) {
            firewall.wake(token);
        } else if let Some(Some(source)) = self.sources.get_mut(token as usize)
            && !mem::replace(&mut source.awake, true)
        {
            self.awake.push(token as usize);
        }
    }

    /// Gives each source that is awake one turn. `time` is on a clock that never goes back.
    pub fn round(&mut self, time: Duration) -> Pace {
        let (now, mut kept) = (time.as_secs() as Seconds, 0);
        let share = MAIL_SHARE * self.dispatch.outlets.mail.others().count();
        self.dispatch.collect_rulings(time);
        let has_mail = self.dispatch.read_mail(share, now);
        self.dispatch.carry_out_rulings(now);
        let mut is_busy = false;
        for position in 0..self.awake.len() {
            let index = self.awake[position];
            let turn = self.wait_or_take_turn(index, time);
            let Some(source) = &mut self.sources[index] else {
                continue;
            };
            source.awake = match (turn, source.from) {
                (Ok((full, any)), _) => {
                    let polls = source.lull.should_poll(any, time);
                    let has_more = full || !(polls || source.queue.prepare_to_sleep());
                    is_busy |= has_more && any;
                    has_more || polls
                }
                (Err(error), Link::Endpoint(endpoint)) => {
                    if let Some(on_failure) = self.on_failure.remove(&endpoint) {
                        on_failure(error);
                    } else {
                        // It may stay for good, and must not keep others off its ports.
                        self.dispatch.switch.remove_flows(endpoint, now);
                    }
                    false
                }
                // Its device is down or gone, which the supervisor hears of too.
                (Err(error), link) => {
                    tracing::debug!("reading from {link}: {error}");
                    false
                }
            };
            self.awake[kept] = index;
            kept += usize::from(source.awake);
        }
        self.awake.truncate(kept);
        self.dispatch.ask_and_reset(time);
        is_busy |= self.dispatch.switch.has_resets_due(now);
        self.dispatch.outlets.flush(&mut self.dispatch.pool);
        self.dispatch.captures.flush();
        let polls = self.mail_lull.should_poll(has_mail, time) || kept > 0;
        match is_busy || !(polls || self.dispatch.outlets.mail.prepare_to_sleep()) {
            true => Pace::Busy,
            false if polls => Pace::Polling,
            false => Pace::Asleep,
        }
    }

    /// When the host's firewall needs the next round at the latest.
    pub(super) fn deadline(&self) -> Option<Duration> {
        self.dispatch.firewall.as_ref()?.deadline()
    }

    /// Whether a device has frames that only another round will move.
    pub fn is_stalled(&self) -> bool {
        self.dispatch.outlets.is_stalled()
    }

    /// An endpoint's frames can wait where they are, and the wire's cannot. So one that feeds the
    /// mail waits while that is crowded.
    fn wait_or_take_turn(&mut self, index: usize, time: Duration) -> io::Result<(bool, bool)> {
        let mail = &self.dispatch.outlets.mail;
        let posted_at = self.sources[index].as_ref().and_then(|it| it.posted_at);
        if posted_at.is_some_and(|at| time < at + MAX_HOLD && mail.is_crowded()) {
            return Ok((true, false));
        }
        let before = mail.weight();
        let turn = self.take_turn(index, true, time.as_secs() as Seconds);
        if let Some(source) = &mut self.sources[index] {
            let has_posted = self.dispatch.outlets.mail.weight() > before;
            let may_wait = matches!(source.from, Link::Endpoint(_));
            source.posted_at = (has_posted && may_wait).then_some(time);
        }
        turn
    }

    /// Forwards one batch, and says whether it was full and whether it had any frame. With `fair`,
    /// an endpoint whose frames each become many, by being cut or copied, gets so few that they
    /// make about one batch.
    fn take_turn(&mut self, index: usize, fair: bool, now: Seconds) -> io::Result<(bool, bool)> {
        let (Some(source), dispatch) = (&mut self.sources[index], &mut self.dispatch) else {
            return Ok((false, false));
        };
        let is_limited = fair && matches!(source.from, Link::Endpoint(_));
        self.batch.limit_to(if is_limited {
            source.share
        } else {
            Batch::MAX_FRAMES
        });
        let result = source.queue.dequeue(&mut self.batch, &mut dispatch.pool);
        let (full, taken) = (self.batch.is_full(), self.batch.len());
        if taken == 0 {
            return result.map(|()| (false, false));
        }
        dispatch.switch.prefetch(source.from, &self.batch);
        let counts = dispatch.outlets.counts_of(source.interface, source.from);
        counts.frames.received += taken as u64;
        dispatch.outlets.offered = 0;
        dispatch.forward(source.interface, source.from, &mut self.batch, now);
        dispatch.carry_out_rulings(now);
        dispatch.outlets.flush(&mut dispatch.pool);
        // It falls at once and rises slowly, so that a change of frames gains nothing.
        let due = (Batch::MAX_FRAMES * taken).checked_div(dispatch.outlets.offered);
        source.share = due.map_or(source.share, |due| {
            due.clamp(1, source.share + 1).min(Batch::MAX_FRAMES)
        });
        result.map(|()| (full, true))
    }

    /// What has become of an interface's frames so far.
    pub fn counts(&mut self, interface: InterfaceId) -> Counts {
        let sources = self.sources.iter_mut().flatten();
        let own = sources.filter(|source| source.interface == interface);
        let counts = &mut self.dispatch.outlets.counts[interface.0];
        counts.drop(
            DropReason::Overrun,
            own.map(|source| source.queue.take_lost()).sum(),
        );
        counts.drop(
            DropReason::Incomplete,
            self.dispatch.switch.take_abandoned(interface),
        );
        *counts
    }
}
