//! mio's sockets.

use mio::{Events, Interest, Poll, Token};

use super::super::mio_net::{TcpListener, TcpStream, UdpSocket};
use super::{
    Fixture, PeerStream, Read, Shutdown, Write, fill, pattern, peer_receives, read, run_scenarios,
};

pub(super) fn all(s: &Fixture) {
    run_scenarios!(s, serving, connecting, datagrams, successors);
}

/// Waits for an event that has this token and direction.
fn wait_for_event(poll: &mut Poll, token: usize, interest: Interest) {
    let mut events = Events::with_capacity(8);
    let matches = |event: &mio::event::Event| {
        event.token() == Token(token)
            && if interest.is_readable() {
                event.is_readable()
            } else {
                event.is_writable()
            }
    };
    while !events.iter().any(matches) {
        poll.poll(&mut events, Some(usnet_tests::rig::TIMEOUT / 4))
            .unwrap();
        assert!(!events.is_empty(), "no event");
    }
}

fn is_quiet(poll: &mut Poll) -> bool {
    let mut events = Events::with_capacity(8);
    poll.poll(&mut events, Some(super::SHORT_TIMEOUT)).unwrap();
    events.is_empty()
}

fn serving(s: &Fixture) {
    let (mut poll, mut listener) = (
        Poll::new().unwrap(),
        TcpListener::bind(s.local_addr(8300)).unwrap(),
    );
    print_result!(
        poll.registry()
            .deregister(&mut listener)
            .map_err(|error| error.kind().into()),
        poll.registry()
            .register(&mut listener, Token(0), Interest::READABLE)
    );
    print_result!(
        poll.registry()
            .register(&mut listener, Token(0), Interest::READABLE)
            .map_err(|error| error.kind().into()),
        listener.accept(),
        Ok(is_quiet(&mut poll))
    );
    for _ in 0..3 {
        let mut theirs: PeerStream = s.peer_connect(s.local_addr(8300));
        wait_for_event(&mut poll, 0, Interest::READABLE);
        let (mut ours, _) = listener.accept().unwrap();
        print_result!(
            listener.accept(),
            poll.registry()
                .register(&mut ours, Token(1), Interest::READABLE)
        );
        for text in ["one", "two"] {
            theirs.write_all(text.as_bytes()).unwrap();
            wait_for_event(&mut poll, 1, Interest::READABLE);
            print_result!(read(&ours), read(&ours));
        }
        // New data must raise an event also while the socket is already readable.
        for _ in 0..2 {
            theirs.write_all(b"more").unwrap();
            wait_for_event(&mut poll, 1, Interest::READABLE);
        }
        s.wait_until(|| ours.peek(&mut [0; 9]).unwrap() == 8);
        print_result!(read(&ours));
        print_result!(
            poll.registry()
                .reregister(&mut ours, Token(2), Interest::WRITABLE)
        );
        wait_for_event(&mut poll, 2, Interest::WRITABLE);
        let (written, outcome) = fill(&ours);
        print_result!(
            outcome,
            s.on_peer(|| theirs.read_exact(&mut vec![0; written]))
        );
        wait_for_event(&mut poll, 2, Interest::WRITABLE);
        print_result!(
            poll.registry().deregister(&mut ours),
            ours.write(&pattern(5)),
            ours.shutdown(Shutdown::Write),
            peer_receives(s, &theirs, 5)
        );
        print_value!(is_quiet(&mut poll));
    }
}

fn connecting(s: &Fixture) {
    let (mut poll, (listener, address)) = (Poll::new().unwrap(), s.peer_listener());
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
    wait_for_event(&mut poll, 1, Interest::WRITABLE);
    print_result!(
        ours.take_error(),
        ours.peer_addr().map(drop),
        Ok(is_quiet(&mut poll))
    );
    drop(s.peer_accept(&listener));
    wait_for_event(&mut poll, 1, Interest::READABLE);
    print_result!(read(&ours));

    let mut refused = TcpStream::connect(s.closed).unwrap();
    poll.registry()
        .register(&mut refused, Token(2), Interest::WRITABLE)
        .unwrap();
    wait_for_event(&mut poll, 2, Interest::WRITABLE);
    print_result!(refused.take_error(), TcpStream::connect(s.unrouted));
}

fn datagrams(s: &Fixture) {
    let (mut poll, mut ours, (theirs, peer_addr)) = (
        Poll::new().unwrap(),
        UdpSocket::bind(s.local_addr(9300)).unwrap(),
        s.peer_udp(),
    );
    poll.registry()
        .register(&mut ours, Token(0), Interest::READABLE)
        .unwrap();
    for _ in 0..3 {
        theirs.send_to(b"in", s.local_addr(9300)).unwrap();
        wait_for_event(&mut poll, 0, Interest::READABLE);
        print_result!(
            ours.recv(&mut [0; 9]),
            ours.recv(&mut [0; 9]),
            ours.send_to(b"out", peer_addr),
            Ok(s.peer_receive(&theirs))
        );
    }
    print_result!(ours.only_v6(), super::UdpSocket::from(ours).recv(&mut [0]));
}

/// A socket's pending events end with it, and the next socket's go only to its own `Poll`.
fn successors(s: &Fixture) {
    let (mut polls, (theirs, _)) = ([(); 2].map(|()| Poll::new().unwrap()), s.peer_udp());
    for (token, index) in [0, 0, 1, 0].into_iter().enumerate() {
        let mut ours = UdpSocket::bind(s.local_addr(9301)).unwrap();
        let both = Interest::READABLE | Interest::WRITABLE;
        print_result!(
            polls[index]
                .registry()
                .register(&mut ours, Token(token), both)
        );
        wait_for_event(&mut polls[index], token, Interest::WRITABLE);
        theirs.send_to(b"in", s.local_addr(9301)).unwrap();
        wait_for_event(&mut polls[index], token, Interest::READABLE);
        print_value!(is_quiet(&mut polls[1 - index]));
        print_result!(
            polls[index]
                .registry()
                .reregister(&mut ours, Token(9), both)
        );
        drop(ours);
        print_value!(is_quiet(&mut polls[index]));
    }
}
