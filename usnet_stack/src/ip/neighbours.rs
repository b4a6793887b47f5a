//! The Ethernet addresses of the next hops on one interface, and the frames that wait for them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use smoltcp::time::{Duration, Instant};
use usnet_packet::{Frame, MAX_FRAME_LEN, Pool};
use usnet_packet::{Mac, Tuple};

/// The most neighbours that are known, and that are being asked for.
const MAX_KNOWN: usize = 4096;
const MAX_QUESTIONS: usize = 1024;
/// The most bytes of buffers that wait for one answer, and for all.
const MAX_WAITING_EACH: usize = 2 << 20;
const MAX_WAITING: usize = 8 << 20;
/// RFC 4861 §10: `REACHABLE_TIME`, `RETRANS_TIMER` and `MAX_MULTICAST_SOLICIT`.
const FRESH: Duration = Duration::from_secs(30);
const ASK_INTERVAL: Duration = Duration::from_secs(1);
const MAX_ASKED: u8 = 3;

struct Question {
    /// The address of ours in whose name we ask.
    source: IpAddr,
    asked: u8,
    due: Instant,
    waiting: Vec<(Tuple, Frame)>,
    weight: usize,
}

/// Only addresses that we have asked for are learned, so a peer cannot fill the table. When there
/// are too many questions, the one that has been unanswered for longest makes room.
#[derive(Default)]
pub(super) struct Neighbours {
    /// With the time until which each is trusted.
    known: BTreeMap<IpAddr, (Mac, Instant)>,
    questions: BTreeMap<IpAddr, Question>,
    schedule: BTreeSet<(Instant, IpAddr)>,
    weight: usize,
}

/// What [`Neighbours::pop_due`] has found.
pub(super) enum Due {
    Ask {
        source: IpAddr,
        hop: IpAddr,
    },
    /// These flows' next hop has not answered.
    Unreachable(Vec<Tuple>),
}

impl Neighbours {
    /// The address to send to, and whether the caller is to ask for it because it is unknown or old.
    pub(super) fn resolve(
        &mut self,
        now: Instant,
        hop: IpAddr,
        source: IpAddr,
        pool: &mut Pool,
    ) -> (Option<Mac>, bool) {
        let known = self.known.get(&hop).copied();
        let ask = known.is_none_or(|(_, until)| now >= until) && !self.questions.contains_key(&hop);
        if ask {
            if self.questions.len() == MAX_QUESTIONS {
                self.evict(pool);
            }
            let question = Question {
                source,
                asked: 1,
                due: now + ASK_INTERVAL,
                waiting: Vec::new(),
                weight: 0,
            };
            self.schedule.insert((question.due, hop));
            self.questions.insert(hop, question);
        }
        (known.map(|(mac, _)| mac), ask)
    }

    /// Has the next frame for `hop` ask for it, unless it has only just answered.
    pub(super) fn doubt(&mut self, now: Instant, hop: IpAddr) {
        if let Some((_, until)) = self
            .known
            .get_mut(&hop)
            .filter(|(_, until)| *until + ASK_INTERVAL <= now + FRESH)
        {
            *until = now;
        }
    }

    /// Keeps a frame of `tuple` until `hop` answers, if there is room.
    pub(super) fn hold(&mut self, hop: IpAddr, tuple: Tuple, frame: Frame, pool: &mut Pool) {
        let weight = if frame.len() <= 2048 {
            2048
        } else {
            MAX_FRAME_LEN
        };
        match self.questions.get_mut(&hop) {
            Some(question) if question.weight + weight <= MAX_WAITING_EACH => {
                question.waiting.push((tuple, frame));
                question.weight += weight;
                self.weight += weight;
            }
            _ => pool.recycle(frame),
        }
        while self.weight > MAX_WAITING {
            self.evict(pool);
        }
    }

    /// The flows of the frames that wait.
    pub(super) fn waiting(&self) -> impl Iterator<Item = &Tuple> {
        let waiting = self
            .questions
            .values()
            .flat_map(|question| &question.waiting);
        waiting.map(|(tuple, _)| tuple)
    }

    fn evict(&mut self, pool: &mut Pool) {
        if let Some(&(_, hop)) = self.schedule.first() {
            self.give_up(hop, pool);
        }
    }

    fn give_up(&mut self, hop: IpAddr, pool: &mut Pool) -> Vec<Tuple> {
        let waiting = self.withdraw(hop).into_iter().flatten();
        waiting
            .map(|(tuple, frame)| {
                pool.recycle(frame);
                tuple
            })
            .collect()
    }

    fn withdraw(&mut self, hop: IpAddr) -> Option<Vec<(Tuple, Frame)>> {
        let question = self.questions.remove(&hop)?;
        self.schedule.remove(&(question.due, hop));
        self.weight -= question.weight;
        Some(question.waiting)
    }

    /// Takes a neighbour's word, and returns the frames that were waiting for it.
    pub(super) fn learn(
        &mut self,
        now: Instant,
        address: IpAddr,
        mac: Mac,
    ) -> impl Iterator<Item = Frame> + use<> {
        let waiting = self.withdraw(address);
        if waiting.is_some() || self.known.contains_key(&address) {
            self.known.insert(address, (mac, now + FRESH));
        }
        if self.known.len() > MAX_KNOWN
            && let Some((&oldest, _)) = self.known.iter().min_by_key(|(_, (_, until))| until)
        {
            self.known.remove(&oldest);
        }
        waiting.into_iter().flatten().map(|(_, frame)| frame)
    }

    /// A question counts only if the link `is_connected`, and so can carry it.
    pub(super) fn pop_due(
        &mut self,
        now: Instant,
        is_connected: bool,
        pool: &mut Pool,
    ) -> Option<Due> {
        let &(due, hop) = self.schedule.first().filter(|&&(due, _)| due <= now)?;
        let question = self.questions.get_mut(&hop)?;
        if !is_connected {
            question.asked = 0;
        } else if question.asked == MAX_ASKED {
            self.known.remove(&hop);
            return Some(Due::Unreachable(self.give_up(hop, pool)));
        }
        (question.asked, question.due) = (question.asked + 1, now + ASK_INTERVAL);
        self.schedule.remove(&(due, hop));
        self.schedule.insert((question.due, hop));
        let source = question.source;
        Some(Due::Ask { source, hop })
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.schedule.first().map(|&(due, _)| due)
    }
}
