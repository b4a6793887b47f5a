//! The ways in which a connection ends.

use std::thread;

use super::*;

pub(super) fn all(s: &Scene) {
    play!(s, connected: reset_then_read, reset_then_write, reset_then_asked, reset_with_data_unread,
        reset_while_blocked, closed_by_the_peer, reset_after_the_peers_close, half_closed_by_us,
        half_closed_by_the_peer, shut_for_reading, shut_both_ways_and_data_comes,
        shutdown_wakes_blocked_threads, dropped_with_data_unread, dropped_with_data_unsent, dropped_and_data_comes);
}

fn reset_then_read(s: &Scene, mut ours: TcpStream, theirs: Far) {
    reset(theirs);
    s.until(|| has_ended(&ours));
    note!(
        Ok(state(&ours)),
        read(&ours),
        read(&ours),
        ours.write(b"x"),
        Ok(state(&ours))
    );
    note!(
        ours.peer_addr(),
        ours.local_addr().map(|it| it.ip()),
        ours.shutdown(Shutdown::Both)
    );
    note!(
        ours.take_error(),
        ours.set_nodelay(true),
        ours.nodelay(),
        ours.try_clone().map(drop)
    );
}

fn reset_then_write(s: &Scene, mut ours: TcpStream, theirs: Far) {
    reset(theirs);
    s.until(|| has_ended(&ours));
    note!(ours.write(b"x"), ours.write(b"x"), read(&ours));
}

fn reset_then_asked(s: &Scene, ours: TcpStream, theirs: Far) {
    reset(theirs);
    s.until(|| has_ended(&ours));
    note!(ours.take_error(), ours.take_error(), read(&ours));
}

fn reset_with_data_unread(s: &Scene, ours: TcpStream, mut theirs: Far) {
    theirs.write_all(b"last words").unwrap();
    s.until(|| state(&ours)[0]);
    reset(theirs);
    s.until(|| has_ended(&ours));
    note!(
        ours.peek(&mut [0; 4]),
        read(&ours),
        ours.peek(&mut [0]),
        read(&ours)
    );
}

fn reset_while_blocked(_: &Scene, ours: TcpStream, theirs: Far) {
    thread::scope(|scope| {
        let writer = blocked(scope, || fill(&ours));
        theirs.peek(&mut [0]).unwrap();
        reset(theirs);
        let (taken, outcome) = writer.join().unwrap();
        note!(Ok(taken > 0), outcome, read(&ours));
    });
}

fn closed_by_the_peer(s: &Scene, mut ours: TcpStream, theirs: Far) {
    drop(theirs);
    note!(
        read(&ours),
        read(&ours),
        Ok(state(&ours)),
        ours.peer_addr().map(drop),
        ours.write(b"x")
    );
    s.until(|| has_ended(&ours));
    note!(
        Ok(state(&ours)),
        read(&ours),
        ours.write(b"x"),
        ours.take_error(),
        ours.write(b"x")
    );
}

fn reset_after_the_peers_close(s: &Scene, ours: TcpStream, mut theirs: Far) {
    theirs.write_all(b"bye").unwrap();
    theirs.shutdown(Shutdown::Write).unwrap();
    s.until(|| state(&ours)[2]);
    reset(theirs);
    s.until(|| has_ended(&ours));
    note!(read(&ours), read(&ours), ours.take_error());
}

fn half_closed_by_us(s: &Scene, mut ours: TcpStream, mut theirs: Far) {
    note!(
        ours.shutdown(Shutdown::Write),
        ours.shutdown(Shutdown::Write),
        ours.write(b"x"),
        Ok(state(&ours))
    );
    note!(
        s.far(|| read(&theirs)),
        theirs.write(b"answer"),
        read(&ours)
    );
    drop(theirs);
    note!(read(&ours));
    s.until(|| has_ended(&ours));
    note!(
        Ok(state(&ours)),
        ours.shutdown(Shutdown::Read),
        ours.take_error(),
        ours.write(b"x")
    );
}

fn half_closed_by_the_peer(s: &Scene, mut ours: TcpStream, theirs: Far) {
    theirs.shutdown(Shutdown::Write).unwrap();
    note!(
        read(&ours),
        ours.write(&pattern(1000)),
        ours.shutdown(Shutdown::Write),
        delivers(s, &theirs, 1000)
    );
    s.until(|| has_ended(&ours));
    note!(read(&ours), ours.take_error());
}

fn shut_for_reading(s: &Scene, mut ours: TcpStream, mut theirs: Far) {
    note!(ours.shutdown(Shutdown::Read), read(&ours), Ok(state(&ours)));
    theirs.write_all(b"anyway").unwrap();
    s.until(|| ours.peek(&mut [0]).unwrap() > 0);
    note!(
        read(&ours),
        read(&ours),
        ours.write(b"reply"),
        s.far(|| read(&theirs))
    );
}

fn shut_both_ways_and_data_comes(s: &Scene, ours: TcpStream, mut theirs: Far) {
    note!(
        ours.shutdown(Shutdown::Both),
        Ok(state(&ours)),
        s.far(|| read(&theirs)),
        theirs.write(b"late")
    );
    s.until(|| has_ended(&ours) && theirs.peer_addr().is_err());
    note!(read(&ours), read(&ours), theirs.write(b"later"));
}

fn shutdown_wakes_blocked_threads(s: &Scene, ours: TcpStream, theirs: Far) {
    thread::scope(|scope| {
        let readers = [(); 2].map(|()| blocked(scope, || read(&ours)));
        let writer = blocked(scope, || fill(&ours));
        note!(ours.shutdown(Shutdown::Read));
        readers
            .into_iter()
            .for_each(|reader| note!(reader.join().unwrap()));
        note!(Ok(writer.is_finished()), ours.shutdown(Shutdown::Write));
        let (taken, outcome) = writer.join().unwrap();
        note!(outcome, delivers(s, &theirs, taken));
    });
}

fn dropped_with_data_unread(s: &Scene, ours: TcpStream, mut theirs: Far) {
    theirs.write_all(b"ignored").unwrap();
    ours.peek(&mut [0]).unwrap();
    drop(ours);
    note!(s.far(|| read(&theirs)));
}

fn dropped_with_data_unsent(s: &Scene, ours: TcpStream, theirs: Far) {
    ours.set_nonblocking(true).unwrap();
    let (taken, _) = fill(&ours);
    drop(ours);
    note!(delivers(s, &theirs, taken));
}

fn dropped_and_data_comes(s: &Scene, ours: TcpStream, mut theirs: Far) {
    drop(ours);
    note!(s.far(|| read(&theirs)), theirs.write(b"late"));
    s.until(|| theirs.peer_addr().is_err());
    note!(theirs.write(b"later"));
}
