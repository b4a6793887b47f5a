//! One worker: an iteration of its event loop, and the operations that the control thread runs on it.

use std::io;
use std::iter::zip;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use usnet_devices::queue::{BusyPoll, Queues, Receive};
use usnet_packet::{Batch, Mac};
use usnet_sys::{Notifier, Poller};

use super::capture::CaptureTap;
use super::counters::{InterfaceCounters, LinkCounters};
use super::dispatch::Dispatcher;
use super::firewall::{self, Decision, HostFirewall, PendingQuery};
use super::handoff::Handoff;
use super::held_frames::{self, Bind};
use super::meta::FrameMeta;
use super::receive::{OnFailure, Receiver};
use super::transmit::InterfaceConfig;
use super::tx_queue::TxQueue;
use crate::switch::{
    DropReason, EndpointId, FirewallQuery, InterfaceId, Link, Rights, Seconds, Switch,
};

/// The epoll token of the hand-off notifier. The firewall's tokens are below it, and those of receive
/// queues count up from zero.
const HANDOFF_TOKEN: u64 = u64::MAX - 1;
/// How many handed-off frames an iteration handles for each other worker: one batch each from its
/// NIC, the kernel and two endpoints. The limit keeps hand-offs from starving this worker's own queues.
const HANDOFF_BUDGET: usize = 4 * Batch::MAX_FRAMES;
/// How soon a flush is retried if the device did not take all frames.
const FLUSH_RETRY: Duration = Duration::from_millis(1);

/// One worker's part of a link's queues.
#[derive(Default)]
pub struct WorkerQueues {
    receive: Vec<Box<dyn Receive>>,
    transmit: Vec<TxQueue>,
}

impl WorkerQueues {
    /// Assigns queues to workers round-robin, starting with worker `first % workers`.
    pub fn distribute(queues: Queues, first: usize, workers: usize) -> Vec<Self> {
        let mut parts = Vec::from_iter((0..workers).map(|_| Self::default()));
        for (index, queue) in (first..).zip(queues.receive) {
            parts[index % workers].receive.push(queue);
        }
        for (index, queue) in (first..).zip(queues.transmit) {
            let (owner, mut queue) = (index % workers, Some(queue));
            for (worker, part) in parts.iter_mut().enumerate() {
                let local = queue.take_if(|_| worker == owner).map(TxQueue::local);
                part.transmit.push(local.unwrap_or(TxQueue::Remote(owner)));
            }
        }
        parts
    }
}

/// What a worker should do after an iteration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// Go on at once, since there is more work.
    Busy,
    /// Yield the CPU and poll again, since more work is likely.
    Polling,
    /// Sleep until epoll reports work.
    Idle,
}

/// The state of one forwarding thread.
pub struct Worker {
    pub(super) rx: Receiver,
    dispatcher: Dispatcher,
    handoff_busy_poll: BusyPoll,
}

impl Worker {
    /// Creates one worker for each switch, joined by hand-off queues. They wake the control thread
    /// through `bind_notifier` when a flow needs a bind authorisation.
    pub fn new_group(
        switches: impl Iterator<Item = Switch>,
        busy_poll: BusyPoll,
        bind_notifier: Option<Arc<Notifier>>,
    ) -> io::Result<Vec<Self>> {
        let (mut parts, mut notifiers) = (Vec::new(), Vec::new());
        for switch in switches {
            let poller = Poller::new()?;
            notifiers.push(Notifier::new(&poller, HANDOFF_TOKEN)?);
            parts.push((switch, poller));
        }
        let new = |((switch, poller), handoff)| Self {
            rx: Receiver::new(poller, busy_poll),
            dispatcher: Dispatcher::new(switch, handoff, bind_notifier.clone()),
            handoff_busy_poll: busy_poll,
        };
        Ok(zip(parts, Handoff::connect(notifiers)).map(new).collect())
    }

    /// Notes that epoll has reported `token`.
    pub fn wake(&mut self, token: u64) {
        match (token, &mut self.dispatcher.firewall) {
            (HANDOFF_TOKEN, _) => {}
            (firewall::FIRST_TOKEN.., Some(firewall)) => firewall.wake(token),
            _ => self.rx.activate(token as usize),
        }
    }

    /// Runs one iteration of the event loop. `time` is monotonic.
    pub fn poll(&mut self, time: Duration) -> Activity {
        let (dispatcher, now) = (&mut self.dispatcher, time.as_secs() as Seconds);
        if let Some(firewall) = &mut dispatcher.firewall {
            firewall.receive(&mut dispatcher.switch, &dispatcher.tx, time);
        }
        held_frames::apply_firewall_decisions(dispatcher, now);

        let budget = HANDOFF_BUDGET * dispatcher.tx.handoff.other_workers().count();
        let had_handoffs = dispatcher.receive_handoffs(budget, now);
        held_frames::apply_firewall_decisions(dispatcher, now);
        dispatcher.forward_parked(now);
        let has_backlog = self.rx.poll(dispatcher, time);

        dispatcher.switch.connections.end_admission();
        dispatcher.deliver_firewall_events();
        if let Some(firewall) = &mut dispatcher.firewall {
            firewall.send(&dispatcher.switch, &mut dispatcher.tx, time);
        }
        held_frames::apply_firewall_decisions(dispatcher, now);
        dispatcher.send_resets(now);
        dispatcher.tx.flush();
        dispatcher.capture.flush();

        let expects_handoffs = self.handoff_busy_poll.should_poll(had_handoffs, time);
        let switch = &dispatcher.switch;
        let has_more =
            has_backlog || switch.connections.has_resets_due(now) || switch.parking.has_ready();
        match expects_handoffs || !self.rx.active.is_empty() {
            _ if has_more => Activity::Busy,
            true => Activity::Polling,
            false if dispatcher.tx.handoff.prepare_to_sleep() => Activity::Idle,
            false => Activity::Busy,
        }
    }

    /// The longest that an idle worker may sleep, if there is a limit.
    pub(super) fn timeout(&self, time: Duration) -> Option<Duration> {
        let firewall = self.dispatcher.firewall.as_ref();
        let firewall = firewall.and_then(|it| Some(it.deadline()?.saturating_sub(time)));
        let flush = self.dispatcher.tx.is_stalled().then_some(FLUSH_RETRY);
        firewall.into_iter().chain(flush).min()
    }

    pub fn switch(&mut self) -> &mut Switch {
        &mut self.dispatcher.switch
    }

    pub(crate) fn capture(&mut self) -> &mut CaptureTap {
        &mut self.dispatcher.capture
    }

    /// Adds or changes an interface. `None` removes it, and resets its counters.
    pub fn set_interface(&mut self, id: InterfaceId, config: Option<InterfaceConfig>) {
        self.dispatcher.tx.set_interface(id, config);
    }

    pub fn add_queues(&mut self, on: InterfaceId, link: Link, new: WorkerQueues) -> io::Result<()> {
        let queue_count = self.dispatcher.tx.add_queues(on, link, new.transmit);
        self.switch().topology.has_several_queues |= queue_count > 1;
        let (meta, mut receive) = (FrameMeta::untagged(on, link), new.receive.into_iter());
        receive.try_for_each(|queue| self.rx.add_queue(meta, queue))
    }

    /// Removes a link's queues. They are slow to close, so they are returned for another thread to drop.
    pub(crate) fn remove_queues(&mut self, interface: InterfaceId, link: Link) -> Queues {
        if let Link::Endpoint(id) = link {
            self.dispatcher.pending_binds.remove(&id);
        }
        Queues {
            receive: self.rx.remove_queues(FrameMeta::untagged(interface, link)),
            transmit: self.dispatcher.tx.remove_queues(interface, link),
        }
    }

    /// Adds an endpoint. Every worker must know it before any worker gets its queues.
    pub fn attach(
        &mut self,
        to: InterfaceId,
        rights: Rights,
        on_failure: Option<OnFailure>,
    ) -> EndpointId {
        let id = self.switch().topology.attach(to, rights);
        let tx = &mut self.dispatcher.tx;
        tx.add_queues(to, Link::Endpoint(id), Vec::new());
        self.rx.on_failure.extend(on_failure.map(|it| (id, it)));
        id
    }

    /// Removes an endpoint with its claims, and returns its queues.
    pub fn detach(&mut self, interface: InterfaceId, id: EndpointId, now: Seconds) -> Queues {
        self.switch().detach(id, now);
        self.rx.on_failure.remove(&id);
        *self.link_counters(interface, Link::Endpoint(id)) = LinkCounters::default();
        self.remove_queues(interface, Link::Endpoint(id))
    }

    /// Forwards what an endpoint has sent so far, and what the kernel has sent, which can include the
    /// endpoint's looped-back multicasts. Returns `false` if it stopped early, to let the other workers
    /// [catch up](Self::catch_up).
    pub fn drain(&mut self, id: EndpointId, now: Seconds) -> bool {
        let mut links = [Link::Endpoint(id), Link::Kernel].into_iter();
        links.all(|link| self.rx.drain(link, &mut self.dispatcher, now))
    }

    /// Handles all frames that other workers have handed off so far. It leaves later frames, so that it
    /// returns even during a flood.
    pub fn catch_up(&mut self, now: Seconds) {
        self.dispatcher.tx.handoff.mark_end();
        self.dispatcher.receive_handoffs(usize::MAX, now);
        self.dispatcher.tx.flush();
    }

    /// For each endpoint, the oldest flow that waits for a bind authorisation.
    pub(crate) fn pending_binds(&self) -> Vec<Bind> {
        let all = self.dispatcher.pending_binds.iter();
        Vec::from_iter(all.filter_map(|(&id, frames)| Some((id, frames.first()?.0))))
    }

    /// Forwards or drops the frames of one of the [pending binds](Self::pending_binds).
    pub(crate) fn resolve_bind(&mut self, bind: Bind, is_allowed: bool, now: Seconds) {
        held_frames::apply_bind(&mut self.dispatcher, bind, is_allowed, now);
    }

    /// Starts querying the host's firewall about new flows. That stops again if the supervisor reports
    /// that the host has no rules.
    pub(crate) fn connect_firewall(&mut self, firewall: HostFirewall) -> io::Result<()> {
        self.switch().topology.has_firewall = true;
        firewall.register(&self.rx.poller)?;
        self.dispatcher.firewall = Some(firewall);
        Ok(())
    }

    /// Queries the firewall about a hypothetical packet with these destination and source MAC addresses.
    pub(crate) fn query_firewall(
        &mut self,
        interface: InterfaceId,
        query: FirewallQuery,
        macs: [Mac; 2],
    ) -> mpsc::Receiver<Decision> {
        let (observer, decision) = mpsc::channel();
        let meta = FrameMeta::untagged(interface, Link::Nic);
        let mut pending = PendingQuery::new(query, self.dispatcher.tx.link_ref(meta), macs);
        pending.observer = Some(observer);
        self.dispatcher.firewall.as_mut().map(|it| it.hold(pending));
        decision
    }

    /// An interface's counters, brought up to date with those that the queues and the switch keep.
    pub fn counters(&mut self, interface: InterfaceId) -> InterfaceCounters {
        let abandoned = self.switch().fragments.take_abandoned(interface);
        let counters = self.dispatcher.tx.counters(interface);
        counters.count_drops(DropReason::Overrun, self.rx.take_lost(interface));
        counters.count_drops(DropReason::Incomplete, abandoned);
        *counters
    }

    pub fn link_counters(&mut self, interface: InterfaceId, link: Link) -> &mut LinkCounters {
        self.dispatcher.tx.link_counters(interface, link)
    }
}
