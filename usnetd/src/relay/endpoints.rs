//! The relay's endpoints: their rings, and their control connections to the forwarder.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;

use usnet_control::{Reply, Request, VERSION, Versioned};
use usnet_devices::queue::{Full, Queues, Receive, Transmit};
use usnet_packet::{Batch, Capabilities, Frame, Offload, Pool, Side, offload};
use usnet_stack::ip::TransmitQueue;
use usnet_stack::tcp::Relay;
use usnet_stack::{Counters, Instant};
use usnet_sys::{Poller, Seqpacket};

/// The epoll token of every ring.
pub(super) const FRAMES: u64 = 0;
/// The epoll token of every socket.
pub(super) const MESSAGES: u64 = 1;
/// How many batches are taken from one ring before the relay sends.
const MAX_BATCHES: usize = 4;

pub(super) struct RelayQueue(Box<dyn Transmit>);

impl TransmitQueue for RelayQueue {
    type Wakeups = ();

    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    fn takes_signals(&self) -> bool {
        false
    }

    fn enqueue(&mut self, frame: Frame, pool: &mut Pool) -> Result<(), Frame> {
        self.0.enqueue(frame, pool).map_err(|Full(frame)| frame)
    }

    fn enqueue_parts(&mut self, parts: [&[u8]; 3], offload: Offload) -> bool {
        self.0.enqueue_parts(&parts, offload)
    }

    fn flush(&mut self, pool: &mut Pool, (): &mut ()) -> bool {
        !self.0.flush(pool).unfinished
    }
}

/// A new endpoint.
pub(super) struct Attachment {
    pub(super) interface: String,
    pub(super) side: Side,
    pub(super) queues: Queues,
    pub(super) control: Seqpacket,
}

struct Endpoint {
    ring: Box<dyn Receive>,
    control: Seqpacket,
    /// The counters in its last report.
    reported: Option<Counters>,
}

impl Endpoint {
    fn report(&mut self, counters: Counters, inspections_read: u8) {
        let of_tcp = counters.iter().filter(|(name, _)| name.starts_with("Tcp"));
        let body = Request::Report {
            inspections_read,
            counters: of_tcp.map(|(name, value)| (name.into(), value)).collect(),
        };
        let sent = self.control.send(&Versioned {
            version: VERSION,
            body,
        });
        self.reported = sent.ok().map(|()| counters);
    }

    fn unwatch(&self, poller: &Poller) {
        poller.unwatch(self.ring.readiness());
        poller.unwatch(self.control.as_fd());
    }
}

#[derive(Default)]
pub(super) struct Endpoints {
    /// The relay's number for an interface is its position here, and so is the same under the next daemon.
    interfaces: Vec<String>,
    all: BTreeMap<(u32, Side), Endpoint>,
    batch: Batch,
    pool: Pool,
}

impl Endpoints {
    pub(super) fn attach(
        &mut self,
        mut new: Attachment,
        poller: &Poller,
        relay: &mut Relay<RelayQueue>,
    ) -> io::Result<()> {
        let known = self.interfaces.iter().position(|it| *it == new.interface);
        let interface = known.unwrap_or(self.interfaces.len()) as u32;
        self.interfaces
            .extend(known.is_none().then_some(new.interface));
        let queues = new.queues.receive.pop().zip(new.queues.transmit.pop());
        let (ring, transmit) = queues.ok_or(ErrorKind::InvalidData)?;
        poller.watch(ring.readiness(), FRAMES)?;
        poller.watch(new.control.as_fd(), MESSAGES)?;
        let endpoint = Endpoint {
            ring,
            control: new.control,
            reported: None,
        };
        (self.all.insert((interface, new.side), endpoint)).inspect(|old| old.unwatch(poller));
        relay.set_link(new.side, interface, Some(RelayQueue(transmit)));
        Ok(())
    }

    /// Passes the waiting frames to the relay. Returns whether there were any.
    pub(super) fn receive(
        &mut self,
        now: Instant,
        relay: &mut Relay<RelayQueue>,
    ) -> io::Result<bool> {
        let mut had_frames = false;
        for (&(interface, side), endpoint) in &mut self.all {
            for _ in 0..MAX_BATCHES {
                endpoint.ring.dequeue(&mut self.batch, &mut self.pool)?;
                let has_more = self.batch.is_full();
                had_frames |= !self.batch.is_empty();
                offload::merge(&mut self.batch, &mut self.pool, |mut frame, pool| {
                    relay.receive(now, side, interface, &mut frame);
                    pool.recycle(frame);
                });
                if !has_more {
                    break;
                }
            }
        }
        Ok(had_frames)
    }

    /// Asks to be woken for the next frame. Returns `false` if one may be waiting.
    pub(super) fn prepare_to_sleep(&mut self) -> bool {
        self.all.values_mut().all(|it| it.ring.prepare_to_sleep())
    }

    /// Sends the forwarder the counters, if they have changed.
    pub(super) fn report(&mut self, relay: &Relay<RelayQueue>) {
        let counters = relay.counters();
        let outdated = self
            .all
            .values_mut()
            .filter(|it| it.reported != Some(counters));
        outdated.for_each(|endpoint| endpoint.report(counters, 0));
    }

    /// Reads the control connections, and removes the endpoints that have ended. Returns the sockets on
    /// which `usnetctl` asks.
    pub(super) fn read_control(
        &mut self,
        poller: &Poller,
        relay: &mut Relay<RelayQueue>,
    ) -> Vec<Seqpacket> {
        let mut askers = Vec::new();
        self.all.retain(|&(interface, side), endpoint| {
            loop {
                match endpoint.control.receive() {
                    Ok((Reply::Inspect, fds)) => {
                        askers.extend(fds.into_iter().map(Seqpacket::from));
                        endpoint.report(relay.counters(), 1);
                    }
                    Ok(_) => {}
                    Err(error) if error.kind() == ErrorKind::InvalidData => {}
                    Err(error) if error.kind() == ErrorKind::WouldBlock => return true,
                    Err(_) => break,
                }
            }
            endpoint.unwatch(poller);
            relay.set_link(side, interface, None);
            false
        });
        askers
    }
}
