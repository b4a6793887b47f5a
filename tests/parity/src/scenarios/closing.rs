//! Shutdown, close and reset of a connection.

use std::thread;

use super::*;

pub(super) fn all(s: &Fixture) {
    run_scenarios!(s, connected: reset_then_read, reset_then_write, reset_then_take_error, reset_with_data_unread,
        reset_while_blocked, closed_by_the_peer, reset_after_the_peers_close, half_closed_by_us,
        half_closed_by_the_peer, shut_for_reading, data_after_shutdown,
        shutdown_wakes_blocked_threads, dropped_with_data_unread, dropped_with_data_unsent, data_after_drop);
}

fn reset_then_read(s: &Fixture, mut ours: TcpStream, theirs: PeerStream) {
    reset(theirs);
    s.wait_until(|| is_closed(&ours));
    print_result!(
        Ok(poll_state(&ours)),
        read(&ours),
        read(&ours),
        ours.write(b"x"),
        Ok(poll_state(&ours))
    );
    print_result!(
        ours.peer_addr(),
        ours.local_addr().map(|it| it.ip()),
        ours.shutdown(Shutdown::Both)
    );
    print_result!(
        ours.take_error(),
        ours.set_nodelay(true),
        ours.nodelay(),
        ours.try_clone().map(drop)
    );
}

fn reset_then_write(s: &Fixture, mut ours: TcpStream, theirs: PeerStream) {
    reset(theirs);
    s.wait_until(|| is_closed(&ours));
    print_result!(ours.write(b"x"), ours.write(b"x"), read(&ours));
}

fn reset_then_take_error(s: &Fixture, ours: TcpStream, theirs: PeerStream) {
    reset(theirs);
    s.wait_until(|| is_closed(&ours));
    print_result!(ours.take_error(), ours.take_error(), read(&ours));
}

fn reset_with_data_unread(s: &Fixture, ours: TcpStream, mut theirs: PeerStream) {
    theirs.write_all(b"last words").unwrap();
    s.wait_until(|| poll_state(&ours)[0]);
    reset(theirs);
    s.wait_until(|| is_closed(&ours));
    print_result!(
        ours.peek(&mut [0; 4]),
        read(&ours),
        ours.peek(&mut [0]),
        read(&ours)
    );
}

fn reset_while_blocked(_: &Fixture, ours: TcpStream, theirs: PeerStream) {
    thread::scope(|scope| {
        let writer = spawn_blocked(scope, || fill(&ours));
        theirs.peek(&mut [0]).unwrap();
        reset(theirs);
        let (written, outcome) = writer.join().unwrap();
        print_result!(Ok(written > 0), outcome, read(&ours));
    });
}

fn closed_by_the_peer(s: &Fixture, mut ours: TcpStream, theirs: PeerStream) {
    drop(theirs);
    print_result!(
        read(&ours),
        read(&ours),
        Ok(poll_state(&ours)),
        ours.peer_addr().map(drop),
        ours.write(b"x")
    );
    s.wait_until(|| is_closed(&ours));
    print_result!(
        Ok(poll_state(&ours)),
        read(&ours),
        ours.write(b"x"),
        ours.take_error(),
        ours.write(b"x")
    );
}

fn reset_after_the_peers_close(s: &Fixture, ours: TcpStream, mut theirs: PeerStream) {
    theirs.write_all(b"bye").unwrap();
    theirs.shutdown(Shutdown::Write).unwrap();
    s.wait_until(|| poll_state(&ours)[2]);
    reset(theirs);
    s.wait_until(|| is_closed(&ours));
    print_result!(read(&ours), read(&ours), ours.take_error());
}

fn half_closed_by_us(s: &Fixture, mut ours: TcpStream, mut theirs: PeerStream) {
    print_result!(
        ours.shutdown(Shutdown::Write),
        ours.shutdown(Shutdown::Write),
        ours.write(b"x"),
        Ok(poll_state(&ours))
    );
    print_result!(
        s.on_peer(|| read(&theirs)),
        theirs.write(b"answer"),
        read(&ours)
    );
    drop(theirs);
    print_result!(read(&ours));
    s.wait_until(|| is_closed(&ours));
    print_result!(
        Ok(poll_state(&ours)),
        ours.shutdown(Shutdown::Read),
        ours.take_error(),
        ours.write(b"x")
    );
}

fn half_closed_by_the_peer(s: &Fixture, mut ours: TcpStream, theirs: PeerStream) {
    theirs.shutdown(Shutdown::Write).unwrap();
    print_result!(
        read(&ours),
        ours.write(&pattern(1000)),
        ours.shutdown(Shutdown::Write),
        peer_receives(s, &theirs, 1000)
    );
    s.wait_until(|| is_closed(&ours));
    print_result!(read(&ours), ours.take_error());
}

fn shut_for_reading(s: &Fixture, mut ours: TcpStream, mut theirs: PeerStream) {
    print_result!(
        ours.shutdown(Shutdown::Read),
        read(&ours),
        Ok(poll_state(&ours))
    );
    theirs.write_all(b"anyway").unwrap();
    s.wait_until(|| ours.peek(&mut [0]).unwrap() > 0);
    print_result!(
        read(&ours),
        read(&ours),
        ours.write(b"reply"),
        s.on_peer(|| read(&theirs))
    );
}

fn data_after_shutdown(s: &Fixture, ours: TcpStream, mut theirs: PeerStream) {
    print_result!(
        ours.shutdown(Shutdown::Both),
        Ok(poll_state(&ours)),
        s.on_peer(|| read(&theirs)),
        theirs.write(b"late")
    );
    s.wait_until(|| is_closed(&ours) && theirs.peer_addr().is_err());
    print_result!(read(&ours), read(&ours), theirs.write(b"later"));
}

fn shutdown_wakes_blocked_threads(s: &Fixture, ours: TcpStream, theirs: PeerStream) {
    thread::scope(|scope| {
        let readers = [(); 2].map(|()| spawn_blocked(scope, || read(&ours)));
        let writer = spawn_blocked(scope, || fill(&ours));
        print_result!(ours.shutdown(Shutdown::Read));
        readers
            .into_iter()
            .for_each(|reader| print_result!(reader.join().unwrap()));
        print_result!(Ok(writer.is_finished()), ours.shutdown(Shutdown::Write));
        let (written, outcome) = writer.join().unwrap();
        print_result!(outcome, peer_receives(s, &theirs, written));
    });
}

fn dropped_with_data_unread(s: &Fixture, ours: TcpStream, mut theirs: PeerStream) {
    theirs.write_all(b"ignored").unwrap();
    ours.peek(&mut [0]).unwrap();
    drop(ours);
    print_result!(s.on_peer(|| read(&theirs)));
}

fn dropped_with_data_unsent(s: &Fixture, ours: TcpStream, theirs: PeerStream) {
    ours.set_nonblocking(true).unwrap();
    let (written, _) = fill(&ours);
    drop(ours);
    print_result!(peer_receives(s, &theirs, written));
}

fn data_after_drop(s: &Fixture, ours: TcpStream, mut theirs: PeerStream) {
    drop(ours);
    print_result!(s.on_peer(|| read(&theirs)), theirs.write(b"late"));
    s.wait_until(|| theirs.peer_addr().is_err());
    print_result!(theirs.write(b"later"));
}
