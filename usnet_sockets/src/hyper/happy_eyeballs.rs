//! Decides when each of a host's addresses is tried, and for how long.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::{Instant, sleep_until, timeout};

/// The least time between the starts of two attempts (RFC 8305, section 5).
const MIN_ATTEMPT_DELAY: Duration = Duration::from_millis(10);
/// hyper-util's limit on RFC 8305's "First Address Family Count".
const MAX_FIRST_FAMILY_COUNT: u8 = 8;

/// The connector's timers. Each address is tried at most once.
#[derive(Clone, Debug)]
pub(super) struct Schedule {
    pub(super) connect_timeout: Option<Duration>,
    /// The head start of the first address's IP version (RFC 6555).
    pub(super) fallback_delay: Option<Duration>,
    /// The head start of each address over the next (RFC 8305). It overrides `fallback_delay`.
    pub(super) attempt_delay: Option<Duration>,
    pub(super) first_family_count: u8,
}

impl Default for Schedule {
    fn default() -> Self {
        Self {
            connect_timeout: None,
            fallback_delay: Some(Duration::from_millis(300)),
            attempt_delay: None,
            first_family_count: 1,
        }
    }
}

impl Schedule {
    /// Returns the first connection that `connect` makes to one of `peers`, and cancels the others.
    ///
    /// Which error it reports when all fail follows hyper-util.
    pub(super) async fn connect<T, F: Future<Output = io::Result<T>>>(
        &self,
        peers: &[SocketAddr],
        connect: impl Fn(SocketAddr) -> F,
    ) -> io::Result<T> {
        if let Some(delay) = self.attempt_delay {
            let first_count = self.first_family_count.min(MAX_FIRST_FAMILY_COUNT);
            let attempts = interleave(peers, first_count.into()).into_iter();
            let winner = race(attempts.map(connect), delay, MIN_ATTEMPT_DELAY);
            let outcome = async {
                winner
                    .await
                    .map_err(|errors| or_no_address(errors.into_iter().next()))
            };
            return within(self.connect_timeout, outcome).await;
        }
        let (preferred, fallback) = split_by_family(peers);
        match self.fallback_delay {
            Some(delay) if !fallback.is_empty() => {
                let families = [
                    self.in_turn(&preferred, &connect),
                    self.in_turn(&fallback, &connect),
                ];
                let outcome = race(families.into_iter(), delay, Duration::ZERO).await;
                outcome.map_err(|mut errors| or_no_address(errors.pop()))
            }
            _ => self.in_turn(peers, &connect).await,
        }
    }

    /// Tries one address after the other, each for an equal share of the connect timeout.
    async fn in_turn<T, F: Future<Output = io::Result<T>>>(
        &self,
        peers: &[SocketAddr],
        connect: &impl Fn(SocketAddr) -> F,
    ) -> io::Result<T> {
        let share = (self.connect_timeout).and_then(|all| all.checked_div(peers.len() as u32));
        let mut first_error = None;
        for &peer in peers {
            match within(share, connect(peer)).await {
                Ok(stream) => return Ok(stream),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(or_no_address(first_error))
    }
}

/// Starts the next attempt after `delay` or a failure, but never sooner than `min_delay` after the
/// one before. Returns the first success, or all errors in the order in which they occurred.
async fn race<T>(
    mut waiting: impl ExactSizeIterator<Item = impl Future<Output = io::Result<T>>>,
    delay: Duration,
    min_delay: Duration,
) -> Result<T, Vec<io::Error>> {
    let (mut running, mut errors) = (FuturesUnordered::new(), Vec::new());
    loop {
        let started = Instant::now();
        running.extend(waiting.next());
        let finished = match waiting.len() {
            0 => Ok(running.next().await),
            _ => timeout(delay.max(min_delay), running.next()).await,
        };
        match finished {
            Ok(Some(Ok(stream))) => return Ok(stream),
            Ok(Some(Err(error))) => errors.push(error),
            Ok(None) => return Err(errors),
            Err(_elapsed) => {}
        }
        if waiting.len() > 0 && started.elapsed() < min_delay {
            sleep_until(started + min_delay).await;
        }
    }
}

/// Without a limit it sets no timer, so the runtime needs none.
async fn within<T>(
    limit: Option<Duration>,
    attempt: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let Some(limit) = limit else {
        return attempt.await;
    };
    let timed_out = |_| io::Error::new(ErrorKind::TimedOut, "the connect timeout has passed");
    timeout(limit, attempt).await.map_err(timed_out)?
}

/// The addresses of the first one's IP version, and the others.
fn split_by_family(peers: &[SocketAddr]) -> (Vec<SocketAddr>, Vec<SocketAddr>) {
    (peers.iter()).partition(|peer| peer.is_ipv6() == peers[0].is_ipv6())
}

/// Takes `first_count` addresses of the first one's IP version, and then alternates (RFC 8305,
/// section 4).
fn interleave(peers: &[SocketAddr], first_count: usize) -> Vec<SocketAddr> {
    let (preferred, fallback) = split_by_family(peers);
    let mut preferred = preferred.into_iter();
    let mut order = Vec::from_iter(preferred.by_ref().take(first_count));
    for peer in fallback {
        order.push(peer);
        order.extend(preferred.next());
    }
    order.extend(preferred);
    order
}

/// There is no error only if there was no address to try.
fn or_no_address(error: Option<io::Error>) -> io::Error {
    let message = "the host has no address, or none of the local address's IP version";
    error.unwrap_or_else(|| io::Error::new(ErrorKind::NotConnected, message))
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::future::pending;

    use super::*;

    /// Runs `schedule` on a paused clock. Each peer is written as its IP version and what it does:
    /// `+` accepts, `-` refuses, `!` is unreachable and `?` is silent.
    ///
    /// Returns `INDEX@MILLISECONDS` for each attempt, and then for the winner or the error.
    async fn trace(schedule: Schedule, peers: &str) -> String {
        let peers = Vec::from_iter(peers.split_whitespace());
        let address = |(index, peer): (usize, &&str)| match peer.starts_with('4') {
            true => format!("192.0.2.1:{index}").parse().unwrap(),
            false => format!("[2001:db8::1]:{index}").parse().unwrap(),
        };
        let addresses = Vec::from_iter(peers.iter().enumerate().map(address));
        let (start, log) = (Instant::now(), RefCell::new(String::new()));
        let note =
            |what: String| *log.borrow_mut() += &format!("{what}@{} ", start.elapsed().as_millis());
        let connect = async |peer: SocketAddr| {
            note(peer.port().to_string());
            match &peers[usize::from(peer.port())][1..] {
                "+" => Ok(peer.port()),
                "-" => Err(ErrorKind::ConnectionRefused.into()),
                "!" => Err(ErrorKind::NetworkUnreachable.into()),
                _ => pending().await,
            }
        };
        let outcome = timeout(
            Duration::from_secs(60),
            schedule.connect(&addresses, &connect),
        )
        .await;
        note(match outcome {
            Ok(Ok(winner)) => format!("=> {winner}"),
            Ok(Err(error)) => format!("=> {:?}", error.kind()),
            Err(_) => "=> hung".into(),
        });
        log.take().trim_end().into()
    }

    /// The connect timeout, the fallback delay and the attempt delay in milliseconds. 0 is `None`.
    fn schedule(times: [u64; 3]) -> Schedule {
        let [connect_timeout, fallback_delay, attempt_delay] =
            times.map(|time| (time > 0).then(|| Duration::from_millis(time)));
        Schedule {
            connect_timeout,
            fallback_delay,
            attempt_delay,
            first_family_count: 1,
        }
    }

    #[tokio::test(start_paused = true)]
    async fn by_default_the_other_ip_version_starts_after_300_ms_or_a_failure() {
        for (peers, expected) in [
            ("6+ 4+", "0@0 => 0@0"),
            ("6? 6+ 4+", "0@0 2@300 => 2@300"),
            ("4? 6+", "0@0 1@300 => 1@300"),
            ("6! 4- 4+", "0@0 1@0 2@0 => 2@0"),
            ("6! 4- 4!", "0@0 1@0 2@0 => ConnectionRefused@0"),
            ("4? 4+", "0@0 => hung@60000"),
            ("", "=> NotConnected@0"),
        ] {
            assert_eq!(trace(Schedule::default(), peers).await, expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_addresses_that_are_tried_in_turn_share_the_timeout() {
        for (times, peers, expected) in [
            ([900, 0, 0], "4? 6? 4+", "0@0 1@300 2@600 => 2@600"),
            (
                [900, 300, 0],
                "4? 4? 6?",
                "0@0 2@300 1@450 => TimedOut@1200",
            ),
            ([900, 300, 0], "4? 4+ 6?", "0@0 2@300 1@450 => 1@450"),
        ] {
            assert_eq!(trace(schedule(times), peers).await, expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_attempt_delay_staggers_all_addresses_under_one_timeout() {
        for (times, peers, expected) in [
            (
                [0, 300, 250],
                "6? 6? 6+ 4?",
                "0@0 3@250 1@500 2@750 => 2@750",
            ),
            (
                [0, 300, 250],
                "4! 4- 4-",
                "0@0 1@10 2@20 => NetworkUnreachable@20",
            ),
            ([0, 300, 1], "4? 4+", "0@0 1@10 => 1@10"),
            ([400, 300, 250], "4? 4? 4+", "0@0 1@250 => TimedOut@400"),
        ] {
            assert_eq!(trace(schedule(times), peers).await, expected);
        }
        for (first_family_count, expected) in [(0, "2@0 => 2@0"), (2, "0@0 1@50 2@100 => 2@100")] {
            let schedule = Schedule {
                first_family_count,
                ..schedule([0, 0, 50])
            };
            assert_eq!(trace(schedule, "6? 6? 4+").await, expected);
        }
    }
}
