//! One endpoint's claims and releases on their way to usnetd. They are sent in batches, and nobody
//! waits for a batch's reply before the next is sent.

use std::collections::{HashMap, VecDeque};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use usnet_control::{Claim, Code, MAX_UPDATE, Pipeline, Refusal, Request, WantedClaim};

use super::leases::{Leases, Purpose};
use super::ticket::SharedError;
use crate::events::UniqueKey;

/// The most unanswered requests, and the most claims in them. So all replies fit in the socket.
const MAX_REQUESTS: usize = 64;
const MAX_CLAIMS: usize = 2 * MAX_UPDATE;
/// How soon a request is tried again if the kernel has too many of this user's fds in flight.
const RESEND: Duration = Duration::from_millis(5);

/// Something that is dropped only when usnetd has ended a claim, such as the socket on its port.
pub(crate) type KeptUntilReleased = Arc<dyn Send + Sync>;

struct SentUpdate {
    /// The lease of each claim.
    keys: Vec<UniqueKey>,
    _kept: Vec<KeptUntilReleased>,
    sent_at: Instant,
}

/// How a lease stands on one endpoint, unless it has been granted.
#[derive(Default)]
struct Standing {
    unanswered: usize,
    /// The refusal among the answers so far.
    refusal: Option<Refusal>,
    /// The refusal of the previous attempt, and whether the socket reports it.
    earlier: Option<(SharedError, bool)>,
}

#[derive(Default)]
pub(super) struct Updates {
    releases: VecDeque<(Claim, Option<KeptUntilReleased>)>,
    claims: VecDeque<(UniqueKey, Claim)>,
    /// When what is queued must be sent.
    send_at: Option<Instant>,
    sent: VecDeque<SentUpdate>,
    unsettled: HashMap<UniqueKey, Standing>,
}

impl Updates {
    pub(super) fn claim(&mut self, key: UniqueKey, claim: Claim) {
        self.unsettled.entry(key).or_default().unanswered += 1;
        self.claims.push_back((key, claim));
    }

    pub(super) fn release(&mut self, claim: Claim, kept: Option<KeptUntilReleased>) {
        self.releases.push_back((claim, kept));
    }

    pub(super) fn forget(&mut self, key: UniqueKey) {
        self.unsettled.remove(&key);
    }

    /// Makes [`Self::send`] send all that is queued, once `deadline` has come.
    pub(super) fn send_by(&mut self, deadline: Instant) {
        self.send_at = Some(self.send_at.map_or(deadline, |at| at.min(deadline)));
    }

    pub(super) fn send(&mut self, pipeline: &Pipeline, leases: &mut Leases, now: Instant) {
        while self.send_at.is_some_and(|at| at <= now) && self.has_room() {
            while self
                .claims
                .pop_front_if(|it| !leases.by_key.contains_key(&it.0))
                .is_some()
            {}
            if self.releases.is_empty() && self.claims.is_empty() {
                self.send_at = None;
            } else if !self.send_one(pipeline, leases, now) {
                self.send_at = Some(now + RESEND);
            }
        }
    }

    fn has_room(&self) -> bool {
        self.sent.len() < MAX_REQUESTS
            && self.sent.iter().map(|it| it.keys.len()).sum::<usize>() < MAX_CLAIMS
    }

    /// A claim is never sent ahead of a release, which may be of the same port.
    fn send_one(&mut self, pipeline: &Pipeline, leases: &mut Leases, now: Instant) -> bool {
        let release = Vec::from_iter(self.releases.iter().take(MAX_UPDATE).map(|it| it.0));
        let count = if release.len() == self.releases.len() {
            self.claims.len().min(MAX_UPDATE)
        } else {
            0
        };
        let (mut claim, mut keys, mut sockets) = (Vec::new(), Vec::new(), Vec::new());
        for &(key, wanted) in self.claims.iter().take(count) {
            let Some(lease) = leases.by_key.get_mut(&key) else {
                continue;
            };
            lease.resume();
            let (socket, shared, keep) = match &lease.purpose {
                Purpose::Port { shadow, shared } => {
                    (shadow.socket.upgrade(), *shared, shadow.outlives_us())
                }
                // The socket claims its peer or a group on a port that others may share.
                Purpose::Datagrams(_, socket) => (socket.upgrade(), true, false),
                Purpose::Connection(..) => (None, false, false),
            };
            let index = socket.as_ref().map(|_| sockets.len());
            claim.push(WantedClaim {
                claim: wanted,
                shared,
                socket: index,
                keep,
            });
            sockets.extend(socket);
            keys.push(key);
        }
        let (released, fds) = (
            release.len(),
            Vec::from_iter(sockets.iter().map(AsFd::as_fd)),
        );
        if pipeline
            .send(Request::Update { release, claim }, &fds)
            .is_err()
        {
            return false;
        }
        self.claims.drain(..count);
        let _kept = self
            .releases
            .drain(..released)
            .filter_map(|it| it.1)
            .collect();
        self.sent.push_back(SentUpdate {
            keys,
            _kept,
            sent_at: now,
        });
        true
    }

    /// Takes the reply to the oldest request. `refusal_of` is given the index of each claim.
    pub(super) fn handle_reply(
        &mut self,
        leases: &mut Leases,
        mut refusal_of: impl FnMut(usize) -> Option<Refusal>,
    ) {
        let keys = self.sent.pop_front().into_iter().flat_map(|it| it.keys);
        for (index, key) in keys.enumerate() {
            let Some(standing) = self.unsettled.get_mut(&key) else {
                continue;
            };
            standing.unanswered -= 1;
            standing.refusal = standing.refusal.take().or(refusal_of(index));
            if standing.unanswered > 0 {
                continue;
            }
            leases.changed.insert(key);
            let Some(refusal) = standing.refusal.take() else {
                self.unsettled.remove(&key);
                continue;
            };
            let was_granted = leases.by_key.get(&key).is_some_and(|it| it.was_granted);
            if was_granted && standing.earlier.is_none() {
                tracing::error!("a port is lost: {}", refusal.message);
            }
            // A working socket does not fail for one error that may be temporary.
            let is_reported =
                !was_granted || standing.earlier.is_some() || refusal.code != Code::Failed;
            standing.earlier = Some((Arc::new(refusal.into()), is_reported));
        }
    }

    pub(super) fn awaits_answer(&self, key: UniqueKey) -> bool {
        self.unsettled.get(&key).is_some_and(|it| it.unanswered > 0)
    }

    pub(super) fn refusal(&self, key: UniqueKey) -> Option<&SharedError> {
        let (error, is_reported) = self.unsettled.get(&key)?.earlier.as_ref()?;
        is_reported.then_some(error)
    }

    /// The leases that were refused, and have not been asked for again.
    pub(super) fn refused(&self) -> impl Iterator<Item = UniqueKey> {
        (self.unsettled.iter()).filter_map(|(&key, it)| (it.unanswered == 0).then_some(key))
    }

    /// Whether everything has been sent and answered.
    pub(super) fn is_idle(&self) -> bool {
        self.sent.is_empty() && self.claims.is_empty() && self.releases.is_empty()
    }

    /// When the oldest unanswered request was sent.
    pub(super) fn owed_since(&self) -> Option<Instant> {
        self.sent.front().map(|it| it.sent_at)
    }

    /// When to call [`Self::send`], unless a reply must come first.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.send_at.filter(|_| self.has_room())
    }
}
