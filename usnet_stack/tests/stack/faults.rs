//! Segments that make smoltcp on its own panic, spin, stall or lose data. Each script runs against
//! the stack, which must pass it, and against bare smoltcp, which must fail it in the way named.

#[cfg(debug_assertions)]
use super::bare::Bare;
use super::*;

/// A listener, and the program that serves its first connection.
pub(super) trait Server: Subject {
    fn start(addresses: [&str; 2]) -> Self;
    fn read(&mut self) -> Read;
    fn write(&mut self, bytes: &[u8]);
    /// Shuts down writing as soon as there is a connection.
    fn shutdown_write(&mut self);
}

struct Ours {
    host: Host,
    socket: Option<Rc<Socket>>,
    finished: bool,
}

impl Subject for Ours {
    fn run(&mut self, frame: Option<Frame>, time: Duration) -> Vec<Frame> {
        self.host.deliver(frame);
        self.socket = self.socket.take().or_else(|| self.host.accept());
        if let Some(socket) = self.socket.as_ref().filter(|_| self.finished) {
            self.host.shutdown_write(socket);
        }
        self.host.run(None, time)
    }
}

impl Server for Ours {
    fn start(addresses: [&str; 2]) -> Self {
        Self {
            host: Host::new(addresses, [HOST_MAC, PEER_MAC], Setup::default()),
            socket: None,
            finished: false,
        }
    }

    fn read(&mut self) -> Read {
        self.host.read(self.socket.as_ref().unwrap())
    }

    fn write(&mut self, bytes: &[u8]) {
        assert_eq!(
            self.host.write(self.socket.as_ref().unwrap(), bytes),
            Ok(bytes.len())
        );
    }

    fn shutdown_write(&mut self) {
        self.finished = true;
    }
}

fn established<S: Server>(addresses: [&str; 2]) -> Script<S> {
    let mut script = Script::against(S::start(addresses), addresses);
    script.handshake();
    script
}

macro_rules! faults {
    ($($script:ident: $failure:literal,)+) => {$(
        mod $script {
            #[test]
            fn holds() {
                super::$script::<super::Ours>();
            }

            #[test]
            #[cfg(debug_assertions)]
            #[should_panic = $failure]
            fn fails_on_smoltcp_alone() {
                super::$script::<super::Bare>();
            }
        }
    )+};
}

faults! {
    data_beyond_the_buffer_is_ignored: "len_written == payload_len",
    a_fin_acknowledged_with_a_closed_window_leaves_the_connection_quiet: "without end",
    data_in_flight_is_sent_again_after_the_window_closed_and_opened: "stalled",
    a_lost_fin_is_sent_again_after_three_duplicate_acks: "stalled",
    a_fin_does_not_end_the_stream_before_all_its_data_has_been_taken: "truncated",
    unread_data_outlasts_time_wait: "lost",
    a_new_syn_ends_time_wait: "ignored",
    a_reset_that_is_merely_in_the_window_closes_nothing: "closed",
    an_acknowledgement_of_unsent_data_frees_nothing: "skipped",
    data_with_an_old_acknowledgement_is_taken: "dropped",
    a_close_during_the_handshake_sends_a_fin: "no FIN",
    a_large_write_over_ipv6_is_sent: "dropped",
}

fn data_beyond_the_buffer_is_ignored<S: Server>() {
    let mut script = established::<S>(V4);
    let answers = script.exchange(&script.data(ACK, 140_000..141_000));
    assert_eq!(
        answers[0].header.sack_ranges, [None; 3],
        "kept beyond its length"
    );
    script.send(ACK, b"fine");
    assert_eq!(script.host.read(), Some(Ok(b"fine".into())));
}

fn a_fin_acknowledged_with_a_closed_window_leaves_the_connection_quiet<S: Server>() {
    let mut script = established::<S>(V4);
    script.host.write(b"ab");
    script.host.shutdown_write();
    script.take_sent();
    script.window = 0;
    for len in [1, 2] {
        script.acknowledge(len);
        script.send(ACK, b"");
    }
    assert_eq!(script.after(5000).len(), 0);
}

fn data_in_flight_is_sent_again_after_the_window_closed_and_opened<S: Server>() {
    let mut script = established::<S>(V4);
    script.host.write(&[0; 1000]);
    script.take_sent();
    script.acknowledge(500);
    script.exchange(&Sample {
        window: 0,
        ..script.segment(ACK)
    });
    let sent = [
        script.replies_to(&script.segment(ACK)),
        script.sends_within(5000),
    ]
    .concat();
    assert_eq!(sent.first(), Some(&(500, 1000)), "stalled");
}

fn a_lost_fin_is_sent_again_after_three_duplicate_acks<S: Server>() {
    let mut script = established::<S>(V4);
    script.host.shutdown_write();
    assert_eq!(flags(&script.take_sent()), [FIN]);
    let mut sent: Vec<_> = (0..3).flat_map(|_| script.send(ACK, b"")).collect();
    sent.extend(script.after(5000));
    assert!(flags(&sent).contains(&FIN), "stalled");
}

fn a_fin_does_not_end_the_stream_before_all_its_data_has_been_taken<S: Server>() {
    let mut script = established::<S>(V4);
    // Until the window, in units of at most 128 bytes, is nearly full.
    while [script.send(ACK, &[0; 100]), script.after(50)]
        .iter()
        .flatten()
        .all(|ack| ack.header.window_len > 30)
    {}
    script.send(FIN, &[0; 5000]);
    let mut reads = std::iter::repeat_with(|| script.host.read());
    let end = reads.find(|read| !matches!(read, Some(Ok(bytes)) if !bytes.is_empty()));
    assert_eq!(end, Some(None), "truncated");
}

fn time_wait<S: Server>() -> Script<S> {
    let mut script = established::<S>(V4);
    script.host.shutdown_write();
    script.take_sent();
    script.acknowledge(1);
    script.send(FIN, b"answer");
    script.after(100);
    script
}

fn unread_data_outlasts_time_wait<S: Server>() {
    let mut script = time_wait::<S>();
    script.after(100_000);
    assert_eq!(script.host.read(), Some(Ok(b"answer".into())), "lost");
    assert_eq!(script.host.read(), Some(Ok(vec![])));
}

fn a_new_syn_ends_time_wait<S: Server>() {
    let mut script = time_wait::<S>();
    script.sequence = script.sequence.wrapping_add(1000);
    assert_eq!(flags(&script.syn()), [SYN | ACK], "ignored");
}

fn a_reset_that_is_merely_in_the_window_closes_nothing<S: Server>() {
    let mut script = established::<S>(V4);
    let challenge = script.exchange(&script.data(RST, 1000..1000));
    assert_eq!(script.host.read(), None, "closed");
    assert_eq!(flags(&challenge), [ACK]);
}

fn an_acknowledgement_of_unsent_data_frees_nothing<S: Server>() {
    let mut script = Script::against(S::start(V4), V4);
    script.window = 10;
    script.handshake();
    script.host.write(&[0; 100_000]);
    assert_eq!(script.sends_within(0), [(0, 1280)]);
    let early = script.acknowledgement.wrapping_add(50_000);
    script.exchange(&Sample {
        acknowledgement: early,
        ..script.segment(ACK)
    });
    script.acknowledge(1280);
    assert_eq!(
        script.replies_to(&script.segment(ACK)),
        [(1280, 2560)],
        "skipped"
    );
}

fn data_with_an_old_acknowledgement_is_taken<S: Server>() {
    let mut script = established::<S>(V4);
    let overtaken = script.segment(ACK).payload(b"late");
    script.host.write(b"hello");
    script.take_sent();
    script.acknowledge(5);
    script.send(ACK, b"");
    script.exchange(&overtaken);
    assert_eq!(script.host.read(), Some(Ok(b"late".into())), "dropped");
}

/// The stack avoids this because neither smoltcp nor the program gets a connection before it is
/// established.
fn a_close_during_the_handshake_sends_a_fin<S: Server>() {
    let mut script = Script::against(S::start(V4), V4);
    script.syn();
    script.host.shutdown_write();
    let mut sent = script.send(ACK, b"");
    sent.extend(script.after(5000));
    assert!(flags(&sent).contains(&FIN), "no FIN");
}

fn a_large_write_over_ipv6_is_sent<S: Server>() {
    let mut script = established::<S>(V6);
    script.host.write(&[0; 10_000]);
    assert_eq!(
        script
            .take_sent()
            .iter()
            .map(|seen| seen.len)
            .sum::<usize>(),
        10_000,
        "dropped"
    );
}
