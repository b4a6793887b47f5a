//! A connection that is in use.

use std::io::{IoSlice, IoSliceMut};
#[allow(unused_imports, reason = "ours has these methods itself")]
use std::os::linux::net::TcpStreamExt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::thread;
use std::time::Instant;

use super::*;

pub(super) fn all(s: &Scene) {
    play!(s, connected: addresses, options_and_their_limits, peeked, vectored, empty_buffers, read_timed_out,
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

fn addresses(_: &Scene, ours: TcpStream, theirs: Far) {
    let (local, peer) = (ours.local_addr().unwrap(), ours.peer_addr().unwrap());
    see!(
        local.ip(),
        peer.ip(),
        (local, peer) == (theirs.peer_addr().unwrap(), theirs.local_addr().unwrap())
    );
    sure!(format!("{ours:?}").starts_with(&format!("TcpStream {{ addr: {local}, peer: {peer}")));
}

fn options_and_their_limits(_: &Scene, ours: TcpStream, _theirs: Far) {
    note!(
        ours.nodelay(),
        ours.set_nodelay(true),
        ours.nodelay(),
        ours.take_error(),
        ours.ttl()
    );
    for on in [false, true] {
        note!(ours.set_quickack(on), ours.quickack());
    }
    for ttl in [0, 1, 255, 256, u32::MAX] {
        note!(ours.set_ttl(ttl), ours.ttl());
    }
    note!(ours.read_timeout(), ours.write_timeout());
    let odd = [1, 1_234_567, 7_000_000_001].map(Duration::from_nanos);
    for timeout in odd
        .into_iter()
        .chain([Duration::ZERO, Duration::MAX])
        .map(Some)
        .chain([None])
    {
        note!(ours.set_read_timeout(timeout), ours.read_timeout());
        note!(ours.set_write_timeout(timeout), ours.write_timeout());
    }
}

fn peeked(_: &Scene, ours: TcpStream, mut theirs: Far) {
    theirs.write_all(b"hello").unwrap();
    let mut buffer = [0; 8];
    note!(
        ours.peek(&mut buffer[..2]),
        ours.peek(&mut buffer),
        Ok(buffer),
        read(&ours)
    );
    drop(theirs);
    note!(ours.peek(&mut buffer));
}

fn vectored(s: &Scene, mut ours: TcpStream, mut theirs: Far) {
    note!(
        ours.write_vectored(&[&b"one"[..], b"", b"two"].map(IoSlice::new)),
        ours.flush()
    );
    note!(s.far(|| read(&theirs)));
    theirs.write_all(b"abcdefgh").unwrap();
    let (mut first, mut second) = ([0; 3], [0; 4]);
    note!(ours.read_vectored(&mut [&mut first[..], &mut [], &mut second].map(IoSliceMut::new)));
    note!(Ok((first, second)), read(&ours));
}

fn empty_buffers(s: &Scene, mut ours: TcpStream, mut theirs: Far) {
    ours.set_read_timeout(Some(BRIEF)).unwrap();
    note!(
        ours.write(&[]),
        ours.write_vectored(&[]),
        ours.read(&mut []),
        ours.peek(&mut []),
        ours.read_vectored(&mut [])
    );
    theirs.write_all(b"x").unwrap();
    s.until(|| state(&ours)[0]);
    note!(ours.read(&mut []), read(&ours));
    note!(
        ours.shutdown(Shutdown::Write),
        ours.write(&[]),
        ours.write_vectored(&[])
    );
}

fn read_timed_out(_: &Scene, ours: TcpStream, mut theirs: Far) {
    ours.set_read_timeout(Some(BRIEF)).unwrap();
    let start = Instant::now();
    note!(read(&ours), ours.peek(&mut [0]), ours.take_error());
    // Each of the two may begin with a tick that is short.
    sure!(start.elapsed() >= 2 * (BRIEF - Duration::from_millis(10)));
    ours.set_read_timeout(None).unwrap();
    theirs.write_all(b"late").unwrap();
    note!(read(&ours));
}

fn write_timed_out(s: &Scene, ours: TcpStream, theirs: Far) {
    ours.set_write_timeout(Some(BRIEF)).unwrap();
    let (taken, outcome) = fill(&ours);
    note!(
        outcome,
        ours.shutdown(Shutdown::Write),
        delivers(s, &theirs, taken)
    );
}

fn non_blocking(s: &Scene, ours: TcpStream, theirs: Far) {
    note!(
        ours.set_nonblocking(true),
        read(&ours),
        ours.peek(&mut [0]),
        Ok(state(&ours))
    );
    let (taken, outcome) = fill(&ours);
    note!(outcome, s.far(|| (&theirs).read_exact(&mut vec![0; taken])));
    s.until(|| state(&ours)[1]);
    note!(
        (&ours).write(b"more"),
        s.far(|| read(&theirs)),
        ours.set_nonblocking(false)
    );
    thread::scope(|scope| {
        let reader = blocked(scope, || read(&ours));
        (&theirs).write_all(b"awaited").unwrap();
        note!(reader.join().unwrap());
    });
}

fn cloned(s: &Scene, ours: TcpStream, mut theirs: Far) {
    let mut clone = ours.try_clone().unwrap();
    ours.set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    note!(ours.set_nodelay(true), ours.set_nonblocking(true));
    note!(
        clone.nodelay(),
        clone.read_timeout(),
        read(&clone),
        clone.set_nonblocking(false)
    );
    drop(ours);
    theirs.write_all(b"still").unwrap();
    note!(read(&clone), clone.write(&pattern(10)));
    drop(clone);
    note!(delivers(s, &theirs, 10));
}

fn one_large_write(s: &Scene, ours: TcpStream, theirs: Far) {
    let bytes = pattern(10 << 20);
    thread::scope(|scope| {
        let reader = scope.spawn(|| delivers(s, &theirs, 10 << 20));
        let (head, tail) = bytes.split_at(1_000_003);
        note!(
            (&ours).write_vectored(&[head, tail].map(IoSlice::new)),
            ours.shutdown(Shutdown::Write)
        );
        note!(reader.join().unwrap());
    });
}
