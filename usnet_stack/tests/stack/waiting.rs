//! Who is woken, and the options that bound what waits in a connection.

use std::task::Poll;

use super::*;

fn counted(
    socket: &Socket,
    interest: Events,
    edge_triggered: bool,
) -> (Key, impl Fn() -> usize + use<>) {
    let (key, counter) = (Key::new(), Arc::<Counter>::default());
    let waker = Arc::clone(&counter).into();
    socket.watch(Waiter {
        key,
        interest,
        waker: &waker,
        edge_triggered,
    });
    (key, move || counter.0.load(Ordering::Relaxed))
}

#[test]
fn each_waiter_is_woken_once_and_a_forgotten_one_never() {
    let (mut script, socket) = Script::established();
    let waiters = [(); 3].map(|()| counted(&socket, Events::READABLE, false));
    socket.unwatch(waiters[1].0);
    script.send(ACK, b"one");
    script.send(ACK, b"two");
    assert_eq!(waiters.map(|(_, wakes)| wakes()), [1, 0, 1]);
}

#[test]
fn a_waiter_that_stays_is_woken_at_each_edge() {
    let (mut script, socket) = Script::established();
    let (_, wakes) = counted(&socket, Events::READABLE | Events::READ_CLOSED, true);
    script.send(ACK, b"one");
    script.send(ACK, b"two");
    assert_eq!(wakes(), 2);
    script.send(ACK, b"");
    script.host.read(&socket);
    assert_eq!(wakes(), 2);
    script.send(FIN, b"");
    assert_eq!(wakes(), 3);
}

#[test]
fn a_smaller_receive_buffer_narrows_the_window_and_takes_nothing_back() {
    let (mut script, socket) = Script::established();
    let host = &script.host;
    host.stack.configure(host.now, &socket, |options| {
        options.receive_buffer = Some(16_000)
    });
    let mut edges = Vec::new();
    for position in (0..100_000).step_by(1000) {
        let mut seen = script.send(ACK, pattern(position, 1000));
        assert_eq!(
            script.host.read(&socket),
            Some(Ok(pattern(position, 1000).into()))
        );
        seen.extend(script.after(50));
        edges.extend(
            seen.iter()
                .map(|seen| position + 1000 + (usize::from(seen.header.window_len) << 7)),
        );
    }
    // Scaling rounds a window down.
    assert!(edges.is_sorted_by(|before, after| *before < after + 128));
    assert!(
        edges[0] > 65_000 && (104_000..=108_000).contains(edges.last().unwrap()),
        "{edges:?}"
    );
}

#[test]
fn a_send_buffer_bounds_what_is_taken() {
    let (script, socket) = Script::established();
    let host = &script.host;
    host.stack.configure(host.now, &socket, |options| {
        options.send_buffer = Some(8000)
    });
    let taken: usize = (0..10)
        .map(|_| host.write(&socket, pattern(0, CHUNK)).unwrap())
        .sum();
    assert!((4000..=8000).contains(&taken), "{taken}");
}

#[test]
fn the_program_is_lent_no_old_bytes() {
    let (mut script, socket) = Script::established();
    for _ in 0..20 {
        let fill = &mut |room: &mut [u8]| {
            assert!(!room.is_empty() && room.iter().all(|&byte| byte == 0));
            room.fill(7);
            room.len().min(MSS)
        };
        let host = &script.host;
        let Poll::Ready(Ok(len)) = host.stack.write_in_place(host.now, &socket, fill) else {
            panic!("no room");
        };
        assert!(script.seen()[0].frame.ends_with(&vec![7; len]));
        script.acknowledge(len);
        script.send(ACK, b"");
    }
}
