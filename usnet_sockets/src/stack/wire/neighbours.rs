//! The Ethernet addresses of the next hops on one interface, and the frames that wait for them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use smoltcp::time::{Duration, Instant};
use usnet_devices::packet::{Mac, solicitation};
use usnet_devices::{Frame, Pool};

/// The most neighbours that are known, and that are being asked for.
const MAX_KNOWN: usize = 4096;
const MAX_QUESTIONS: usize = 256;
/// The most frames that wait for answers, in all.
const MAX_WAITING: usize = 1024;
/// RFC 4861 §10: `REACHABLE_TIME`, `RETRANS_TIMER` and `MAX_MULTICAST_SOLICIT`.
const FRESH: Duration = Duration::from_secs(30);
const ASK_INTERVAL: Duration = Duration::from_secs(1);
const MAX_ASKED: u8 = 3;

struct Question {
    /// The address of ours in whose name we ask.
    source: IpAddr,
    asked: u8,
    next: Instant,
    waiting: Vec<Frame>,
}

/// Only addresses that we have asked for are learned, so a peer cannot fill the table.
#[derive(Default)]
pub(super) struct Neighbours {
    /// With the time of the last answer.
    known: BTreeMap<IpAddr, (Mac, Instant)>,
    questions: BTreeMap<IpAddr, Question>,
    waiting: usize,
}

impl Neighbours {
    /// The address to send to. If it is unknown or old, [`Self::poll`] will ask for it.
    pub(super) fn resolve(&mut self, now: Instant, hop: IpAddr, source: IpAddr) -> Option<Mac> {
        let known = self.known.get(&hop);
        if known.is_none_or(|&(_, heard)| now >= heard + FRESH)
            && self.questions.len() < MAX_QUESTIONS
        {
            self.questions.entry(hop).or_insert(Question {
                source,
                asked: 0,
                next: now,
                waiting: Vec::new(),
            });
        }
        known.map(|&(mac, _)| mac)
    }

    /// Keeps a frame until `hop` answers, if there is room.
    pub(super) fn hold(&mut self, hop: IpAddr, frame: Frame, pool: &mut Pool) {
        match self.questions.get_mut(&hop) {
            Some(question) if self.waiting < MAX_WAITING => {
                self.waiting += 1;
                question.waiting.push(frame);
            }
            _ => pool.recycle(frame),
        }
    }

    /// Takes a neighbour's word, and returns the frames that were waiting for it.
    pub(super) fn learn(&mut self, now: Instant, address: IpAddr, mac: Mac) -> Vec<Frame> {
        let question = self.questions.remove(&address);
        if question.is_some() || self.known.contains_key(&address) {
            self.known.insert(address, (mac, now));
        }
        if self.known.len() > MAX_KNOWN
            && let Some((&oldest, _)) = self.known.iter().min_by_key(|(_, (_, heard))| heard)
        {
            self.known.remove(&oldest);
        }
        let waiting = question.map_or_else(Vec::new, |question| question.waiting);
        self.waiting -= waiting.len();
        waiting
    }

    /// Returns the questions that are due, and forgets the neighbours that never answered.
    pub(super) fn poll(&mut self, now: Instant, our_mac: Mac, pool: &mut Pool) -> Vec<Frame> {
        let mut frames = Vec::new();
        self.questions.retain(|&hop, question| {
            if now < question.next {
                return true;
            }
            if question.asked == MAX_ASKED {
                self.known.remove(&hop);
                self.waiting -= question.waiting.len();
                question
                    .waiting
                    .drain(..)
                    .for_each(|frame| pool.recycle(frame));
                return false;
            }
            question.asked += 1;
            question.next = now + ASK_INTERVAL;
            frames.extend(solicitation(our_mac, question.source, hop, pool));
            true
        });
        frames
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.questions.values().map(|question| question.next).min()
    }
}
