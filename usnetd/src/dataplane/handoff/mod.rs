//! Hands frames from one worker to another, in order and in batches, without a lock.
//!
//! A frame that arrives at one worker may belong to another's flow, or be for another's queue.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, mpsc};

use usnet_packet::{Frame, Pool};
use usnet_sys::Notifier;

use super::sack::{Errand, Label, Sack};

/// The most that is under way from one worker to another, by the size of its buffers.
const MAX_WEIGHT: usize = 8 << 20;
/// Further room for what the other must [learn](Errand::Learn), which nobody would send again.
const RESERVE: usize = 1 << 20;
/// The most empty sacks that are kept.
const MAX_EMPTY: usize = 64;

/// A sack on its way there or back.
pub(super) struct Parcel {
    pub(super) sack: Sack,
    sender: usize,
    /// The worker that it is for, or has come back from.
    receiver: usize,
    weight: usize,
}

struct Address {
    inbox: mpsc::Sender<Parcel>,
    is_sleeping: AtomicBool,
    alarm: Notifier,
}

/// One worker's ends of the ways to all others.
pub struct Mail {
    number: usize,
    addresses: Arc<[Address]>,
    inbox: mpsc::Receiver<Parcel>,
    /// What was found in the inbox at the last look before sleeping.
    next: Option<Parcel>,
    /// For each worker: what is being packed and its weight, and the weight under way.
    packing: Vec<(Sack, usize)>,
    under_way: Vec<usize>,
    empty: Vec<Sack>,
}

impl Mail {
    /// One for each worker, which its alarm wakes.
    pub fn between(alarms: Vec<Notifier>) -> Vec<Self> {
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

    #[inline(always)]
    pub(super) fn has_room(&self, worker: usize, errand: Errand) -> bool {
        let reserve = RESERVE * usize::from(matches!(errand, Errand::Learn(_) | Errand::Note));
        self.under_way[worker] < MAX_WEIGHT + reserve
    }

    #[inline(always)]
    pub(super) fn post(&mut self, worker: usize, label: Label, frame: Frame, pool: &mut Pool) {
        let (weight, (sack, packed)) = (frame.capacity(), &mut self.packing[worker]);
        self.under_way[worker] += weight;
        *packed += weight;
        sack.pack(label, frame, pool);
    }

    /// Sends all that was posted.
    pub(super) fn flush(&mut self) {
        for (receiver, (sack, weight)) in self.packing.iter_mut().enumerate() {
            if sack.is_empty() {
                continue;
            }
            let Address {
                inbox,
                is_sleeping,
                alarm,
            } = &self.addresses[receiver];
            // It fails only while the process is ending.
            let _ = inbox.send(Parcel {
                sack: mem::replace(sack, self.empty.pop().unwrap_or_default()),
                sender: self.number,
                receiver,
                weight: mem::take(weight),
            });
            // With the fence in `prepare_to_sleep`: either we see its flag, or it sees our sack.
            fence(Ordering::SeqCst);
            if is_sleeping.load(Ordering::Relaxed) && is_sleeping.swap(false, Ordering::Relaxed) {
                alarm.notify();
            }
        }
    }

    /// The next parcel from another worker, which is to be [sent back](Self::send_back).
    pub(super) fn collect(&mut self, pool: &mut Pool) -> Option<Parcel> {
        loop {
            let mut parcel = self.next.take().or_else(|| self.inbox.try_recv().ok())?;
            if parcel.sender != self.number {
                return Some(parcel);
            } else if parcel.receiver == self.number {
                return None;
            }
            self.under_way[parcel.receiver] -= parcel.weight;
            parcel.sack.empty(pool);
            if self.empty.len() < MAX_EMPTY {
                self.empty.push(parcel.sack);
            }
        }
    }

    /// Has [`Self::collect`] stop once after what is waiting now, however much more comes.
    pub(super) fn mark(&self) {
        self.send_back(Parcel {
            sack: Sack::default(),
            sender: self.number,
            receiver: self.number,
            weight: 0,
        });
    }

    /// Its sender need not wake up for that.
    pub(super) fn send_back(&self, parcel: Parcel) {
        let _ = self.addresses[parcel.sender].inbox.send(parcel);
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
