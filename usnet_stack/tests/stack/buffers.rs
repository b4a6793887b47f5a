//! `SO_RCVBUF`, `SO_SNDBUF`, and writing in place.

use std::task::Poll;

use super::*;

#[test]
fn a_smaller_receive_buffer_narrows_the_window_and_takes_nothing_back() {
    let (mut script, socket) = Script::established();
    let host = &script.host;
    host.configure(&socket, |options| options.receive_buffer = Some(16_000));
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
    host.configure(&socket, |options| options.send_buffer = Some(8000));
    let taken: usize = (0..10)
        .map(|_| host.write(&socket, pattern(0, CHUNK)).unwrap())
        .sum();
    assert!((4000..=8000).contains(&taken), "{taken}");
}

#[test]
fn writing_in_place_exposes_no_old_bytes() {
    let (mut script, socket) = Script::established();
    for _ in 0..20 {
        let fill = &mut |room: &mut [u8]| {
            assert!(!room.is_empty() && room.iter().all(|&byte| byte == 0));
            room.fill(7);
            room.len().min(MSS)
        };
        let host = &script.host;
        let Poll::Ready(Ok(len)) = host.update(&socket, |it| it.write_in_place(fill)) else {
            panic!("no room");
        };
        assert!(script.take_sent()[0].frame.ends_with(&vec![7; len]));
        script.acknowledge(len);
        script.send(ACK, b"");
    }
}
