//! Hands frames from one worker to another, in order and in batches, without a lock or a copy.
//!
//! A frame that arrives at one worker may belong to another's flow, or be for another's queue. Each
//! batch comes back with as many spare buffers as it took, so no worker's pool runs dry.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, mpsc};

use usnet_devices::os::Alarm;
use usnet_devices::queue::Full;
use usnet_devices::{Frame, Pool};

use super::outlet::Lane;
use crate::switch::{Link, Station};

/// The most that is under way from one worker to another, by the size of its buffers.
const MAX_WEIGHT: usize = 8 << 20;
/// Further room for what the other must [learn](Errand::Learn), which nobody would send again.
const RESERVE: usize = 1 << 20;

/// What the other worker is to do.
#[derive(Clone, Copy)]
pub(super) enum Errand {
    /// Judge the frame, which has come from the parcel's link.
    Judge,
    /// Send it to that link, on the queue that this hash picks.
    Send(u32),
    /// Take note.
    Learn(Station),
}

pub(super) struct Parcel {
    pub(super) errand: Errand,
    pub(super) lane: Lane,
    pub(super) link: Link,
    /// That of the link, so that nothing is taken for a later endpoint with the same number.
    pub(super) generation: u32,
    pub(super) frame: Frame,
}

pub(super) struct Sack {
    pub(super) parcels: Vec<Parcel>,
    sender: usize,
    /// The worker that it is for, or has come back from.
    receiver: usize,
    weight: usize,
}

struct Address {
    inbox: mpsc::Sender<Sack>,
    is_sleeping: AtomicBool,
    alarm: Alarm,
}

/// One worker's ends of the ways to all others.
pub struct Mail {
    number: usize,
    addresses: Arc<[Address]>,
    inbox: mpsc::Receiver<Sack>,
    /// What was found in the inbox at the last look before sleeping.
    next: Option<Sack>,
    /// For each worker: what is being packed and its weight, and the weight under way.
    packing: Vec<(Vec<Parcel>, usize)>,
    under_way: Vec<usize>,
    empty: Vec<Vec<Parcel>>,
}

impl Mail {
    /// One for each worker, which its alarm wakes.
    pub fn between(alarms: Vec<Alarm>) -> Vec<Self> {
        let (addresses, inboxes): (Vec<_>, Vec<_>) = (alarms.into_iter())
            .map(|alarm| {
                let ((inbox, receiver), is_sleeping) = (mpsc::channel(), AtomicBool::new(false));
                (
                    Address {
                        inbox,
                        is_sleeping,
                        alarm,
                    },
                    receiver,
                )
            })
            .unzip();
        let addresses = Arc::<[Address]>::from(addresses);
        let mail = |(number, inbox)| Self {
            number,
            addresses: Arc::clone(&addresses),
            inbox,
            next: None,
            packing: addresses.iter().map(|_| Default::default()).collect(),
            under_way: vec![0; addresses.len()],
            empty: Vec::new(),
        };
        inboxes.into_iter().enumerate().map(mail).collect()
    }

    /// The other workers' numbers.
    pub(super) fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let own = self.number;
        (0..self.addresses.len()).filter(move |&other| other != own)
    }

    /// The weight of all that is under way.
    pub(super) fn weight(&self) -> usize {
        self.under_way.iter().sum()
    }

    /// Whether a worker has fallen so far behind that sources which can wait should.
    pub(super) fn is_crowded(&self) -> bool {
        self.under_way.iter().any(|&weight| weight > MAX_WEIGHT / 2)
    }

    #[inline]
    pub(super) fn post(&mut self, worker: usize, parcel: Parcel) -> Result<(), Full> {
        let reserve = RESERVE * usize::from(matches!(parcel.errand, Errand::Learn(_)));
        if self.under_way[worker] >= MAX_WEIGHT + reserve {
            return Err(Full(parcel.frame));
        }
        let (weight, (parcels, packed)) = (parcel.frame.capacity(), &mut self.packing[worker]);
        self.under_way[worker] += weight;
        *packed += weight;
        parcels.push(parcel);
        Ok(())
    }

    /// Sends all that was posted.
    pub(super) fn flush(&mut self) {
        for (receiver, (parcels, weight)) in self.packing.iter_mut().enumerate() {
            if parcels.is_empty() {
                continue;
            }
            let Address {
                inbox,
                is_sleeping,
                alarm,
            } = &self.addresses[receiver];
            // It fails only while the process is ending.
            let _ = inbox.send(Sack {
                parcels: mem::replace(parcels, self.empty.pop().unwrap_or_default()),
                sender: self.number,
                receiver,
                weight: mem::take(weight),
            });
            // With the fence in `prepare_to_sleep`: either we see its flag, or it sees our sack.
            fence(Ordering::SeqCst);
            if is_sleeping.load(Ordering::Relaxed) && is_sleeping.swap(false, Ordering::Relaxed) {
                alarm.ring();
            }
        }
    }

    /// The next sack from another worker, which is to be [sent back](Self::send_back).
    pub(super) fn collect(&mut self, pool: &mut Pool) -> Option<Sack> {
        loop {
            let mut sack = self.next.take().or_else(|| self.inbox.try_recv().ok())?;
            if sack.sender != self.number {
                return Some(sack);
            }
            self.under_way[sack.receiver] -= sack.weight;
            sack.parcels
                .drain(..)
                .for_each(|spare| pool.recycle(spare.frame));
            self.empty.push(sack.parcels);
        }
    }

    /// Its frames have been exchanged for spare ones. Their owner need not wake up for that.
    pub(super) fn send_back(&self, sack: Sack) {
        let _ = self.addresses[sack.sender].inbox.send(sack);
    }

    /// Asks for the alarm to be rung, unless something is waiting.
    pub(super) fn prepare_to_sleep(&mut self) -> bool {
        self.addresses[self.number]
            .is_sleeping
            .store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.next = self.next.take().or_else(|| self.inbox.try_recv().ok());
        self.next.is_none()
    }
}
