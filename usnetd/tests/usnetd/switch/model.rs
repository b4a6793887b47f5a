//! The rules as the manual states them, as a naive model with lists in place of tables.

use std::cmp::Reverse;

use super::*;

pub(super) const ENDPOINTS: [Link; 4] = [ALICE, ALICE_TOO, BOB, ROOT];

pub(super) fn user(link: Link) -> u32 {
    let place = ENDPOINTS.iter().position(|&other| other == link);
    place.map_or(0, |place| USERS[place])
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    #[default]
    Unknown,
    SynSent,
    SynReceived,
    Open,
}

/// Only the kernel has flows here.
#[derive(Debug, Default)]
struct Flow {
    until: Seconds,
    state: State,
    answered: bool,
    fins: [bool; 2],
    reset: bool,
    unconfirmed_reset: bool,
}

impl Flow {
    fn is_closed(&self) -> bool {
        self.reset || self.fins == [true; 2]
    }

    fn is_established(&self) -> bool {
        self.answered && !self.is_closed()
    }

    fn timeout(&self, kind: Kind) -> Seconds {
        let opening = matches!(self.state, State::SynSent | State::SynReceived);
        match kind {
            Kind::Tcp(_) if self.reset => 30,
            Kind::Tcp(_) if opening || self.fins.contains(&true) => 120,
            Kind::Tcp(_) if self.unconfirmed_reset || !self.answered => 300,
            Kind::Tcp(_) => 5 * 24 * 3600,
            Kind::Udp if self.answered => 120,
            Kind::Raw(_) => 600,
            _ => 30,
        }
    }

    fn send(&mut self, flags: u8) {
        let opening = matches!(self.state, State::SynSent | State::SynReceived);
        match flags {
            SYN if opening && !self.reset => {}
            SYN => {
                *self = Self {
                    state: State::SynSent,
                    ..Self::default()
                }
            }
            RST => (self.reset, self.unconfirmed_reset) = (true, false),
            _ => {
                (self.reset, self.unconfirmed_reset) = (false, false);
                self.fins[0] |= flags & FIN != 0;
                self.state = match self.state {
                    State::SynSent => State::Unknown,
                    State::SynReceived if flags & SYN == 0 => State::Open,
                    same => same,
                };
            }
        }
    }

    /// `None` if the segment does not belong; otherwise whether it proves that the peer is there.
    fn receive(&mut self, flags: u8, out_of_window: bool) -> Option<bool> {
        match (self.state, flags) {
            (State::SynSent | State::SynReceived, _) if flags & SYN != 0 => {
                (if flags == SYN {
                    !self.reset
                } else {
                    !out_of_window
                })
                .then_some(())?;
                self.state = State::SynReceived;
                Some(flags != SYN)
            }
            (State::SynSent, _) if flags & RST != 0 => {
                (flags & ACK != 0 && !out_of_window).then_some(())?;
                self.reset = true;
                Some(false)
            }
            (State::SynSent, _) => (flags == ACK).then_some(false),
            (_, SYN) => None,
            (State::SynReceived | State::Open, _) if out_of_window => None,
            _ if out_of_window && flags & (RST | FIN) != 0 => Some(false),
            _ => {
                self.unconfirmed_reset = flags & RST != 0;
                self.reset |= self.unconfirmed_reset && !out_of_window;
                self.fins[1] |= flags & FIN != 0;
                Some(!self.unconfirmed_reset)
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Model {
    pub(super) claims: Vec<(Claim, Link)>,
    flows: Vec<(Tuple, Flow)>,
}

/// Sorts the claims with the fewest peers first.
fn narrowness(claim: &Claim) -> impl Ord + use<> {
    Reverse(
        claim
            .remote
            .map(|peer| (peer.port.is_some(), peer.address.prefix_len())),
    )
}

fn includes(wide: Option<Remote>, narrow: Option<Remote>) -> bool {
    wide.is_none_or(|wide| {
        narrow.is_some_and(|narrow| {
            wide.address.prefix_len() <= narrow.address.prefix_len()
                && wide.address.contains(&narrow.address.network())
                && wide.port.is_none_or(|port| narrow.port == Some(port))
        })
    })
}

impl Model {
    pub(super) fn claim(&mut self, claim: Claim, link: Link) -> bool {
        let for_root =
            claim.port.is_none() || claim.remote.is_some_and(|peer| !peer.address.is_single());
        let conflicts = |&(held, rival): &(Claim, Link)| {
            let may_narrow = |inner| user(inner) == 0 || user(link) == user(rival);
            rival != link
                && (held.protocol, held.port) == (claim.protocol, claim.port)
                && match (
                    includes(held.remote, claim.remote),
                    includes(claim.remote, held.remote),
                ) {
                    (true, true) => true,
                    (true, false) => !may_narrow(link),
                    (false, true) => !may_narrow(rival),
                    (false, false) => false,
                }
        };
        let granted = (user(link) == 0 || !for_root) && !self.claims.iter().any(conflicts);
        if granted && !self.claims.contains(&(claim, link)) {
            self.claims.push((claim, link));
        }
        granted
    }

    pub(super) fn holder(&self, tuple: &Tuple) -> Option<(Claim, Link)> {
        let peer = Remote {
            address: tuple.remote.into(),
            port: Some(tuple.remote_port),
        };
        let covering = self.claims.iter().filter(|(claim, _)| {
            [Protocol(tuple.protocol), Protocol::ANY].contains(&claim.protocol)
                && claim.port.is_none_or(|port| port == tuple.local_port)
                && includes(claim.remote, Some(peer))
        });
        let rank = |claim: &Claim| {
            (
                claim.port.is_none(),
                claim.protocol == Protocol::ANY,
                narrowness(claim),
            )
        };
        covering.min_by_key(|(claim, _)| rank(claim)).copied()
    }

    fn flow(&mut self, tuple: Tuple, now: Seconds) -> Option<usize> {
        let is_taken = self
            .holder(&tuple)
            .is_some_and(|(claim, link)| claim.port.is_some() && link != Link::Kernel);
        let is_over = |known: &Tuple| {
            *known == tuple && is_taken && Protocol(tuple.protocol) == Protocol::UDP
        };
        self.flows
            .retain(|(known, flow)| flow.until > now && !is_over(known));
        self.flows.iter().position(|(known, _)| *known == tuple)
    }

    /// Whether the packet may leave.
    pub(super) fn send(&mut self, from: Link, tuple: Tuple, kind: Kind, now: Seconds) -> bool {
        let is_reply = matches!(kind, Kind::Echo { request: false, .. });
        let (holder, mut place) = (
            self.holder(&tuple),
            self.flow(tuple, now).filter(|_| !is_reply),
        );
        let opens = matches!(kind, Kind::Tcp(SYN));
        if from != Link::Kernel {
            let is_free = place.is_none_or(|place| opens && !self.flows[place].1.is_established());
            let allowed = is_free && holder.is_some_and(|(_, link)| link == from);
            place
                .filter(|_| allowed)
                .map(|place| self.flows.remove(place));
            return allowed;
        }
        if place.is_none() {
            match holder.filter(|(claim, _)| claim.port.is_some()) {
                Some((_, Link::Kernel)) => return true,
                Some(_) if !opens || tuple.local_port < 32_768 => return false,
                _ if is_reply || matches!(kind, Kind::Tcp(RST)) => return true,
                _ => place = Some(self.flows.len()),
            }
            self.flows.push((tuple, Flow::default()));
        }
        let flow = &mut self.flows[place.unwrap()].1;
        if let Kind::Tcp(flags) = kind {
            flow.send(flags);
        }
        flow.until = now + flow.timeout(kind);
        true
    }

    /// Who gets the packet.
    pub(super) fn receive(
        &mut self,
        tuple: Tuple,
        kind: Kind,
        out_of_window: bool,
        now: Seconds,
    ) -> Option<Link> {
        let is_endpoints_port = self
            .holder(&tuple)
            .is_some_and(|(claim, link)| claim.port.is_some() && link != Link::Kernel);
        let holder = self.holder(&tuple).map(|(_, link)| link);
        let is_request = matches!(kind, Kind::Echo { request: true, .. });
        let Some(place) = self.flow(tuple, now).filter(|_| !is_request) else {
            return holder;
        };
        let flow = &mut self.flows[place].1;
        let belongs = if let Kind::Tcp(flags) = kind {
            (flags != SYN || !is_endpoints_port)
                .then(|| flow.receive(flags, out_of_window))
                .flatten()
        } else {
            Some(true)
        };
        if let Some(proves) = belongs {
            flow.answered |= proves;
            flow.until =
                (now + flow.timeout(kind)).min(if proves { Seconds::MAX } else { flow.until });
            return Some(Link::Kernel);
        }
        matches!(kind, Kind::Tcp(SYN)).then_some(())?;
        if flow.is_established() {
            return holder.filter(|&holder| holder == Link::Kernel);
        }
        let holder = holder?;
        self.flows.remove(place);
        Some(holder)
    }
}
