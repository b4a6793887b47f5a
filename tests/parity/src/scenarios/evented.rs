//! mio's sockets.

use mio::{Events, Interest, Poll, Token};

use super::super::mio_net::{TcpListener, TcpStream, UdpSocket};
use super::{Far, Read, Scene, Shutdown, Write, delivers, fill, pattern, play, read};

pub(super) fn all(s: &Scene) {
    play!(s, serving, connecting, datagrams);
}

/// Waits for an event that has this token and direction.
fn next(poll: &mut Poll, token: usize, interest: Interest) {
    let mut events = Events::with_capacity(8);
    let is_it = |event: &mio::event::Event| {
        event.token() == Token(token)
            && if interest.is_readable() {
                event.is_readable()
            } else {
                event.is_writable()
            }
    };
    while !events.iter().any(is_it) {
        poll.poll(&mut events, Some(usnet_tests::rig::PATIENCE / 4))
            .unwrap();
        assert!(!events.is_empty(), "no event");
    }
}

fn is_quiet(poll: &mut Poll) -> bool {
    let mut events = Events::with_capacity(8);
    poll.poll(&mut events, Some(super::BRIEF)).unwrap();
    events.is_empty()
}

fn serving(s: &Scene) {
    let (mut poll, mut listener) = (
        Poll::new().unwrap(),
        TcpListener::bind(s.here(8300)).unwrap(),
    );
    note!(
        poll.registry()
            .deregister(&mut listener)
            .map_err(|error| error.kind().into()),
        poll.registry()
            .register(&mut listener, Token(0), Interest::READABLE)
    );
    note!(
        poll.registry()
            .register(&mut listener, Token(0), Interest::READABLE)
            .map_err(|error| error.kind().into()),
        listener.accept(),
        Ok(is_quiet(&mut poll))
    );
    for _ in 0..3 {
        let mut theirs: Far = s.far_connect(s.here(8300));
        next(&mut poll, 0, Interest::READABLE);
        let (mut ours, _) = listener.accept().unwrap();
        note!(
            listener.accept(),
            poll.registry()
                .register(&mut ours, Token(1), Interest::READABLE)
        );
        for text in ["one", "two"] {
            theirs.write_all(text.as_bytes()).unwrap();
            next(&mut poll, 1, Interest::READABLE);
            note!(read(&ours), read(&ours));
        }
        // More comes while it is readable.
        for _ in 0..2 {
            theirs.write_all(b"more").unwrap();
            next(&mut poll, 1, Interest::READABLE);
        }
        s.until(|| ours.peek(&mut [0; 9]).unwrap() == 8);
        note!(read(&ours));
        note!(
            poll.registry()
                .reregister(&mut ours, Token(2), Interest::WRITABLE)
        );
        next(&mut poll, 2, Interest::WRITABLE);
        let (taken, outcome) = fill(&ours);
        note!(outcome, s.far(|| theirs.read_exact(&mut vec![0; taken])));
        next(&mut poll, 2, Interest::WRITABLE);
        note!(
            poll.registry().deregister(&mut ours),
            ours.write(&pattern(5)),
            ours.shutdown(Shutdown::Write),
            delivers(s, &theirs, 5)
        );
        see!(is_quiet(&mut poll));
    }
}

fn connecting(s: &Scene) {
    let (mut poll, (listener, address)) = (Poll::new().unwrap(), s.far_listener());
    let begin = |peer, token| {
        let mut ours = TcpStream::connect(peer).unwrap();
        poll.registry()
            .register(
                &mut ours,
                Token(token),
                Interest::READABLE | Interest::WRITABLE,
            )
            .unwrap();
        ours
    };
    let _silent = begin(s.silent, 0);
    let ours = begin(address, 1);
    next(&mut poll, 1, Interest::WRITABLE);
    note!(
        ours.take_error(),
        ours.peer_addr().map(drop),
        Ok(is_quiet(&mut poll))
    );
    drop(s.far_accept(&listener));
    next(&mut poll, 1, Interest::READABLE);
    note!(read(&ours));

    let mut refused = TcpStream::connect(s.closed).unwrap();
    poll.registry()
        .register(&mut refused, Token(2), Interest::WRITABLE)
        .unwrap();
    next(&mut poll, 2, Interest::WRITABLE);
    note!(refused.take_error(), TcpStream::connect(s.unrouted));
}

fn datagrams(s: &Scene) {
    let (mut poll, mut ours, (theirs, far)) = (
        Poll::new().unwrap(),
        UdpSocket::bind(s.here(9300)).unwrap(),
        s.far_udp(),
    );
    poll.registry()
        .register(&mut ours, Token(0), Interest::READABLE)
        .unwrap();
    for _ in 0..3 {
        theirs.send_to(b"in", s.here(9300)).unwrap();
        next(&mut poll, 0, Interest::READABLE);
        note!(
            ours.recv(&mut [0; 9]),
            ours.recv(&mut [0; 9]),
            ours.send_to(b"out", far),
            Ok(s.far_receive(&theirs))
        );
    }
    note!(ours.only_v6(), super::UdpSocket::from(ours).recv(&mut [0]));
}
