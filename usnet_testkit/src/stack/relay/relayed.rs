//! A relay with a [`Host`] behind it that plays the kernel. Each segment between them must fit the
//! [`Grammar`].

use std::sync::Arc;

use usnet_devices::memory::MappedMemory;
use usnet_devices::queue::{Receive, loopback};
use usnet_packet::{Batch, Capabilities, Frame, Pool, Side, protocol};
use usnet_stack::memory::MemoryPool;
use usnet_stack::tcp::Relay;
use usnet_stack::{Duration, Instant};

use super::grammar::Grammar;
use crate::frames::{HOST_MAC, PEER_MAC, parse_ip};
use crate::stack::environment::{Queue, Setup};
use crate::stack::host::Host;
use crate::stack::script::{Script, Subject};

/// A server whose connections go through a relay.
pub struct Relayed {
    /// The relay under test.
    pub relay: Relay<Queue>,
    /// The relay's memory budget.
    pub memory: Arc<MemoryPool>,
    /// It has the clock.
    pub kernel: Host,
    /// It has checked each segment that the kernel got.
    pub grammar: Grammar,
    /// The ICMP errors that the kernel got.
    pub errors: Vec<Frame>,
    /// While this is set, the kernel gets nothing, as behind a firewall's rule.
    pub is_filtered: bool,
    /// What the relay sends on each side.
    sent: [Box<dyn Receive>; 2],
}

impl Relayed {
    /// `addresses` are the host's and the peer's.
    pub fn new(addresses: [&str; 2]) -> Self {
        let memory = MemoryPool::new(1 << 30, MappedMemory::default());
        let mut relay = Relay::new(Arc::clone(&memory), Default::default());
        let sent = Side::BOTH.map(|side| {
            let (transmit, sent) = loopback(Capabilities::plain(1500), 8192).unwrap();
            relay.set_link(side, 0, Some(Queue(transmit, false)));
            sent
        });
        Self {
            relay,
            memory,
            kernel: Host::new(addresses, [HOST_MAC, PEER_MAC], Setup::default()),
            grammar: Grammar::default(),
            errors: Vec::new(),
            is_filtered: false,
            sent,
        }
    }

    /// A scripted peer for a new server.
    pub fn script(addresses: [&str; 2]) -> Script<Self> {
        Script::against(Self::new(addresses), addresses)
    }

    fn take_sent(&mut self, side: Side) -> Vec<Frame> {
        let (mut frames, mut batch) = (Vec::new(), Batch::default());
        loop {
            self.sent[side]
                .dequeue(&mut batch, &mut Pool::default())
                .unwrap();
            if batch.is_empty() {
                return frames;
            }
            frames.extend(batch.drain());
        }
    }

    /// Lets the relay and the kernel talk until both are silent. Returns the next deadline.
    fn settle(&mut self) -> Option<Instant> {
        let now = self.kernel.now;
        for _ in 0..10_000 {
            let kernels = self.kernel.run_timers();
            for mut frame in self.kernel.take_sent() {
                self.relay.receive(now, Side::Kernel, 0, &mut frame);
            }
            let deadline = [kernels, self.relay.run(now, &mut ())]
                .into_iter()
                .flatten()
                .min();
            let frames = self.take_sent(Side::Kernel);
            if frames.is_empty() && deadline.is_none_or(|due| due > now) {
                return deadline;
            }
            for frame in &frames {
                match parse_ip(frame).protocol {
                    protocol::TCP => self.grammar.check(frame),
                    _ => self.errors.push(Pool::default().copy(frame, frame.offload)),
                }
            }
            (self.kernel).deliver(frames.into_iter().filter(|_| !self.is_filtered));
        }
        panic!("the relay and the kernel never fall silent");
    }
}

impl Subject for Relayed {
    fn run(&mut self, frame: Option<Frame>, time: Duration) -> Vec<Frame> {
        let end = self.kernel.now + time;
        if let Some(mut frame) = frame {
            self.relay
                .receive(self.kernel.now, Side::Wire, 0, &mut frame);
        }
        while let Some(deadline) = self.settle().filter(|&due| due <= end) {
            self.kernel.now = deadline;
        }
        self.kernel.now = end;
        self.take_sent(Side::Wire)
    }
}
