//! The questions of one direction that wait for the kernel's answer, with the frames that they hold back.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::BuildHasher;
use std::sync::mpsc;
use std::time::Duration;

use usnet_packet::Frame;
use usnet_packet::probe::Kind;
use usnet_packet::{Mac, Tuple};

use super::Outcome;
use crate::forwarder::sack::Label;
use crate::switch::{Direction, FirewallQuery};

/// The kernel says nothing about a probe that it drops, so a question fails after this long. It is
/// less than the second after which a peer repeats its SYN.
const TIMEOUT: Duration = Duration::from_millis(500);
/// The most questions of any kind that have not been asked yet.
const MAX_UNASKED: usize = 4096;
/// Beyond those, each group of peers has room for so many new flows to a service's port. So neither
/// one peer's flood nor anybody's junk for other ports keeps the rest out.
const RESERVED_FOR_EACH: u16 = 16;
/// The most questions, and the size of their frames' buffers. The oldest question fails to make room:
/// an answer comes within microseconds, or not at all.
const MAX_QUESTIONS: usize = 16_384;
const MAX_BYTES: usize = 32 << 20;
/// Serial numbers wrap at this, so that they fit in a token.
pub(super) const SERIALS: u32 = 1 << 28;

pub(in crate::forwarder) struct Question {
    pub(in crate::forwarder) query: FirewallQuery,
    /// Where its frames have come from.
    pub(in crate::forwarder) label: Label,
    /// The first frame's destination and source.
    pub(in crate::forwarder) macs: [Mac; 2],
    pub(in crate::forwarder) frames: Vec<Frame>,
    /// For `usnetctl explain`, whose question has no frames.
    pub(in crate::forwarder) inquirer: Option<mpsc::Sender<Outcome>>,
    /// Whether a probe is on its way, and the tuple with which it came through.
    pub(super) awaits_probe: bool,
    pub(in crate::forwarder) seen: Option<Tuple>,
    deadline: Duration,
    /// The serial number of the next question about the same flow.
    successor: Option<u32>,
    /// Its peer's group, if it may use that group's reserve.
    group: Option<u8>,
}

impl Question {
    pub(in crate::forwarder) fn new(query: FirewallQuery, label: Label, macs: [Mac; 2]) -> Self {
        Self {
            query,
            label,
            macs,
            frames: Vec::new(),
            inquirer: None,
            awaits_probe: false,
            seen: None,
            deadline: Duration::MAX,
            successor: None,
            group: None,
        }
    }

    /// Whether its probe has probably been dropped, since an inbound one is answered at once. A later
    /// datagram must not share that fate: a rate limit may have room by now, or the group a member.
    fn looks_lost(&self) -> bool {
        let FirewallQuery {
            kind, direction, ..
        } = self.query;
        self.awaits_probe && (kind, direction) == (Kind::Udp, Direction::Inbound)
    }

    fn bytes(&self) -> usize {
        self.frames.iter().map(Frame::capacity).sum()
    }
}

#[derive(Default)]
pub(super) struct Questions {
    /// Oldest first; `None` for those that are answered. The first `asked` have been asked.
    queue: VecDeque<Option<Question>>,
    asked: usize,
    first_serial: u32,
    serials: HashMap<(Tuple, Kind), u32>,
    /// How many of those that are not asked yet each group has.
    unasked_in: BTreeMap<u8, u16>,
    bytes: usize,
}

impl Questions {
    fn place(&self, serial: u32) -> usize {
        (serial.wrapping_sub(self.first_serial) % SERIALS) as usize
    }

    fn serial(&self, place: usize) -> u32 {
        (self.first_serial + place as u32) % SERIALS
    }

    /// Adds a question, or its frames to an equal one that is waiting. Gives it back if there is no room.
    pub(super) fn add(&mut self, mut question: Question) -> Option<Question> {
        let (bytes, FirewallQuery { tuple, kind, .. }) = (question.bytes(), question.query);
        let is_for_service = question.query.credentials.is_some() && kind != Kind::Ack;
        question.group = is_for_service.then(|| self.serials.hasher().hash_one(tuple.remote) as u8);
        let in_group = |group| self.unasked_in.get(&group).copied().unwrap_or(0);
        let has_reserve = (question.group).is_some_and(|it| in_group(it) < RESERVED_FOR_EACH);
        let known = self.serial_of(tuple, kind).map(|it| self.place(it));
        let (unasked, serial) = (self.queue.len() - self.asked, self.serial(self.queue.len()));
        match known.and_then(|place| self.queue[place].as_mut()) {
            _ if self.bytes > MAX_BYTES && self.asked == 0 => return Some(question),
            Some(known) if question.inquirer.is_some() => known.inquirer = question.inquirer,
            // An endpoint's frames are never taken for another's.
            Some(known) if known.label != question.label => return Some(question),
            Some(known) if !known.looks_lost() => known.frames.extend(question.frames),
            _ if unasked >= MAX_UNASKED && !has_reserve => return Some(question),
            earlier => {
                if let Some(earlier) = earlier {
                    earlier.successor = Some(serial);
                }
                if let Some(group) = question.group {
                    *self.unasked_in.entry(group).or_default() += 1;
                }
                self.serials.insert((tuple, kind), serial);
                self.queue.push_back(Some(question));
            }
        }
        self.bytes += bytes;
        None
    }

    pub(super) fn serial_of(&self, tuple: Tuple, kind: Kind) -> Option<u32> {
        self.serials.get(&(tuple, kind)).copied()
    }

    /// The serial number of the next question to be asked. Its time begins to run.
    pub(super) fn next_to_ask(&mut self, time: Duration) -> Option<u32> {
        let serial = self.serial(self.asked);
        let question = self.queue.get_mut(self.asked)?.as_mut()?;
        self.asked += 1;
        if let Some(group) = question.group {
            self.unasked_in.entry(group).and_modify(|it| *it -= 1);
        }
        question.deadline = time + TIMEOUT;
        Some(serial)
    }

    pub(super) fn has_unasked(&self) -> bool {
        self.asked < self.queue.len()
    }

    /// A question that has been asked.
    pub(super) fn get_mut(&mut self, serial: u32) -> Option<&mut Question> {
        let place = Some(self.place(serial)).filter(|&place| place < self.asked)?;
        self.queue[place].as_mut()
    }

    /// Takes out a question that has been asked.
    pub(super) fn take(&mut self, serial: u32) -> Option<Question> {
        let place = Some(self.place(serial)).filter(|&place| place < self.asked)?;
        let question = self.queue[place].take()?;
        let key = (question.query.tuple, question.query.kind);
        if self.serials.get(&key) == Some(&serial) {
            self.serials.remove(&key);
        }
        self.bytes -= question.bytes();
        while self.queue.pop_front_if(|it| it.is_none()).is_some() {
            (self.first_serial, self.asked) = (self.serial(1), self.asked - 1);
        }
        Some(question)
    }

    /// Takes the frames from a question and its successors, which go on without them.
    pub(super) fn take_frames(&mut self, first: u32) -> Option<(Label, Vec<Frame>)> {
        let (mut next, mut label, mut frames) = (Some(first), None, Vec::new());
        while let Some(place) = next.map(|serial| self.place(serial))
            && let Some(Some(question)) = self.queue.get_mut(place)
        {
            self.bytes -= question.bytes();
            frames.append(&mut question.frames);
            (next, label) = (question.successor.take(), Some(question.label));
        }
        Some((label?, frames))
    }

    /// Takes out a question that has been answered with yes. The frames of its successors come along,
    /// since the flow's next frames will not be held, and must not overtake them.
    pub(super) fn take_admitted(&mut self, serial: u32) -> Option<Question> {
        let mut question = self.take(serial)?;
        let later = question.successor.and_then(|it| self.take_frames(it));
        question
            .frames
            .extend(later.into_iter().flat_map(|it| it.1));
        Some(question)
    }

    /// When the oldest question fails.
    pub(super) fn deadline(&self) -> Option<Duration> {
        Some(self.queue.front()?.as_ref()?.deadline)
    }

    /// Takes out the oldest question, if it has timed out or must make room.
    pub(super) fn take_failed(&mut self, time: Duration) -> Option<Question> {
        let is_full = self.queue.len() > MAX_QUESTIONS || self.bytes > MAX_BYTES;
        (is_full || self.deadline()? <= time).then(|| self.take(self.first_serial))?
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::forwarder::outlet::Lane;
    use crate::forwarder::sack::Errand;
    use crate::switch::{InterfaceId, Link};

    fn question(peer: u32, port: u16, kind: Kind, is_for_service: bool) -> Question {
        let tuple = Tuple {
            protocol: 17,
            local: [198, 51, 100, 1].into(),
            local_port: 80,
            remote: Ipv4Addr::from(peer).into(),
            remote_port: port,
        };
        let query = FirewallQuery {
            tuple,
            direction: Direction::Inbound,
            kind,
            credentials: is_for_service.then_some((0, 0)),
            sender_verified: false,
        };
        let label = Label {
            errand: Errand::Judge,
            lane: Lane {
                interface: InterfaceId(0),
                tag: None,
            },
            link: Link::Nic,
            generation: 0,
        };
        let mut question = Question::new(query, label, [[2; 6]; 2]);
        let frame = usnet_packet::Pool::default().take(1);
        question.frames.push(frame);
        question
    }

    #[test]
    fn neither_junk_nor_one_peers_flood_keeps_other_peers_out() {
        let floods: [fn(u16) -> Question; 3] = [
            |n| question(n.into(), n, Kind::Syn, false),
            |n| question(n.into(), n, Kind::Ack, true),
            |n| question(0, n, Kind::Syn, true),
        ];
        for flood in floods {
            let mut questions = Questions::default();
            let taken = (0..10_000).filter(|&n| questions.add(flood(n)).is_none());
            assert_eq!(taken.count(), MAX_UNASKED);
            // A few share the flooder's group.
            let others = (1..=100).map(|peer| question(peer, 1, Kind::Syn, true));
            assert!(others.filter_map(|it| questions.add(it)).count() < 10);
        }
    }

    #[test]
    fn a_datagram_does_not_share_the_fate_of_an_unanswered_probe_but_keeps_its_order() {
        let mut questions = Questions::default();
        let serials = [(); 3].map(|()| {
            assert!(questions.add(question(1, 1, Kind::Udp, true)).is_none());
            let serial = questions.next_to_ask(Duration::ZERO).unwrap();
            questions.get_mut(serial).unwrap().awaits_probe = true;
            serial
        });
        let admitted = questions.take_admitted(serials[1]).unwrap();
        assert_eq!(admitted.frames.len(), 2);
        let failed = std::iter::from_fn(|| questions.take_failed(TIMEOUT));
        assert_eq!(Vec::from_iter(failed.map(|it| it.frames.len())), [1, 0]);
        assert_eq!((questions.bytes, questions.serials.len()), (0, 0));
    }
}
