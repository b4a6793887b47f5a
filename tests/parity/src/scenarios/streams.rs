//! Reading, writing and options on an established connection.

use std::io::{IoSlice, IoSliceMut};
#[allow(unused_imports, reason = "ours has these methods itself")]
use std::os::linux::net::TcpStreamExt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::thread;
use std::time::Instant;

use super::*;

pub(super) fn all(s: &Fixture) {
    run_scenarios!(s, connected: addresses, options_and_their_limits, peeked, vectored, empty_buffers, read_timed_out,
        write_timed_out, non_blocking, cloned, one_large_write);
}

const _: () = {
    const fn has_std_traits<
        T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + std::fmt::Debug,
    >() {
    }
    has_std_traits::<(
        TcpStream,
        TcpListener,
        UdpSocket,
        super::super::net::Incoming<'_>,
        super::super::tokio_net::TcpStream,
        super::super::tokio_net::TcpListener,
        super::super::tokio_net::UdpSocket,
    )>();
};

fn addresses(_: &Fixture, ours: TcpStream, theirs: PeerStream) {
    let (local, peer) = (ours.local_addr().unwrap(), ours.peer_addr().unwrap());
    print_value!(
        local.ip(),
        peer.ip(),
        (local, peer) == (theirs.peer_addr().unwrap(), theirs.local_addr().unwrap())
    );
    check!(format!("{ours:?}").starts_with(&format!("TcpStream {{ addr: {local}, peer: {peer}")));
}

fn options_and_their_limits(_: &Fixture, ours: TcpStream, _theirs: PeerStream) {
    print_result!(
        ours.nodelay(),
        ours.set_nodelay(true),
        ours.nodelay(),
        ours.take_error(),
        ours.ttl()
    );
    for on in [false, true] {
        print_result!(ours.set_quickack(on), ours.quickack());
    }
    for ttl in [0, 1, 255, 256, u32::MAX] {
        print_result!(ours.set_ttl(ttl), ours.ttl());
    }
    print_result!(ours.read_timeout(), ours.write_timeout());
    let odd = [1, 1_234_567, 7_000_000_001].map(Duration::from_nanos);
    for timeout in odd
        .into_iter()
        .chain([Duration::ZERO, Duration::MAX])
        .map(Some)
        .chain([None])
    {
        print_result!(ours.set_read_timeout(timeout), ours.read_timeout());
        print_result!(ours.set_write_timeout(timeout), ours.write_timeout());
    }
}

fn peeked(_: &Fixture, ours: TcpStream, mut theirs: PeerStream) {
    theirs.write_all(b"hello").unwrap();
    let mut buffer = [0; 8];
    print_result!(
        ours.peek(&mut buffer[..2]),
        ours.peek(&mut buffer),
        Ok(buffer),
        read(&ours)
    );
    drop(theirs);
    print_result!(ours.peek(&mut buffer));
}

fn vectored(s: &Fixture, mut ours: TcpStream, mut theirs: PeerStream) {
    print_result!(
        ours.write_vectored(&[&b"one"[..], b"", b"two"].map(IoSlice::new)),
        ours.flush()
    );
    print_result!(s.on_peer(|| read(&theirs)));
    theirs.write_all(b"abcdefgh").unwrap();
    let (mut first, mut second) = ([0; 3], [0; 4]);
    print_result!(
        ours.read_vectored(&mut [&mut first[..], &mut [], &mut second].map(IoSliceMut::new))
    );
    print_result!(Ok((first, second)), read(&ours));
}

fn empty_buffers(s: &Fixture, mut ours: TcpStream, mut theirs: PeerStream) {
    ours.set_read_timeout(Some(SHORT_TIMEOUT)).unwrap();
    print_result!(
        ours.write(&[]),
        ours.write_vectored(&[]),
        ours.read(&mut []),
        ours.peek(&mut []),
        ours.read_vectored(&mut [])
    );
    theirs.write_all(b"x").unwrap();
    s.wait_until(|| poll_state(&ours)[0]);
    print_result!(ours.read(&mut []), read(&ours));
    print_result!(
        ours.shutdown(Shutdown::Write),
        ours.write(&[]),
        ours.write_vectored(&[])
    );
}

fn read_timed_out(_: &Fixture, ours: TcpStream, mut theirs: PeerStream) {
    ours.set_read_timeout(Some(SHORT_TIMEOUT)).unwrap();
    let start = Instant::now();
    print_result!(read(&ours), ours.peek(&mut [0]), ours.take_error());
    // Each of the two timeouts may expire up to one jiffy early.
    check!(start.elapsed() >= 2 * (SHORT_TIMEOUT - Duration::from_millis(10)));
    ours.set_read_timeout(None).unwrap();
    theirs.write_all(b"late").unwrap();
    print_result!(read(&ours));
}

fn write_timed_out(s: &Fixture, ours: TcpStream, theirs: PeerStream) {
    ours.set_write_timeout(Some(SHORT_TIMEOUT)).unwrap();
    let (written, outcome) = fill(&ours);
    print_result!(
        outcome,
        ours.shutdown(Shutdown::Write),
        peer_receives(s, &theirs, written)
    );
}

fn non_blocking(s: &Fixture, ours: TcpStream, theirs: PeerStream) {
    print_result!(
        ours.set_nonblocking(true),
        read(&ours),
        ours.peek(&mut [0]),
        Ok(poll_state(&ours))
    );
    let (written, outcome) = fill(&ours);
    print_result!(
        outcome,
        s.on_peer(|| (&theirs).read_exact(&mut vec![0; written]))
    );
    s.wait_until(|| poll_state(&ours)[1]);
    print_result!(
        (&ours).write(b"more"),
        s.on_peer(|| read(&theirs)),
        ours.set_nonblocking(false)
    );
    thread::scope(|scope| {
        let reader = spawn_blocked(scope, || read(&ours));
        (&theirs).write_all(b"awaited").unwrap();
        print_result!(reader.join().unwrap());
    });
}

fn cloned(s: &Fixture, ours: TcpStream, mut theirs: PeerStream) {
    let mut clone = ours.try_clone().unwrap();
    ours.set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    print_result!(ours.set_nodelay(true), ours.set_nonblocking(true));
    print_result!(
        clone.nodelay(),
        clone.read_timeout(),
        read(&clone),
        clone.set_nonblocking(false)
    );
    drop(ours);
    theirs.write_all(b"still").unwrap();
    print_result!(read(&clone), clone.write(&pattern(10)));
    drop(clone);
    print_result!(peer_receives(s, &theirs, 10));
}

fn one_large_write(s: &Fixture, ours: TcpStream, theirs: PeerStream) {
    let bytes = pattern(10 << 20);
    thread::scope(|scope| {
        let reader = scope.spawn(|| peer_receives(s, &theirs, 10 << 20));
        let (head, tail) = bytes.split_at(1_000_003);
        print_result!(
            (&ours).write_vectored(&[head, tail].map(IoSlice::new)),
            ours.shutdown(Shutdown::Write)
        );
        print_result!(reader.join().unwrap());
    });
}
