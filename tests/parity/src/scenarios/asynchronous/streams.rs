//! Tokio's TCP.

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::time::Duration;

use tokio::io::AsyncWrite;

use super::super::{delivers, read};
use super::*;

pub(super) async fn all(s: &Scene) {
    play!(
        s,
        listening,
        failures_to_connect,
        options,
        readiness,
        cancelled,
        yielding,
        waiting_for_more,
        endings,
        sockets,
        conversions,
        crowded
    );
}

pub(super) async fn pair(s: &Scene) -> (TcpStream, Far) {
    let (listener, address) = s.far_listener();
    (
        is_send(TcpStream::connect(address.to_string()))
            .await
            .unwrap(),
        s.far_accept(&listener),
    )
}

pub(super) async fn text(mut stream: impl AsyncReadExt + Unpin) -> io::Result<String> {
    let mut buffer = Vec::with_capacity(100);
    stream.read_buf(&mut buffer).await?;
    Ok(String::from_utf8(buffer).unwrap())
}

async fn listening(s: &Scene) {
    let listener = Arc::new(is_send(TcpListener::bind(s.here(8400))).await.unwrap());
    note!(
        listener.local_addr(),
        listener.set_ttl(9),
        listener.ttl(),
        listener.take_error(),
        TcpListener::bind(s.here(8400)).await
    );
    sure!(timeout(BRIEF, listener.accept()).await.is_err());
    let tasks = [(); 3]
        .map(|()| Arc::clone(&listener))
        .map(|it| tokio::spawn(async move { it.accept().await }));
    tokio::task::yield_now().await;
    let _theirs = [(); 4].map(|()| s.far_connect(s.here(8400)));
    for task in tasks {
        note!(task.await.unwrap().map(|(_, peer)| peer.ip()));
    }
    note!(
        poll_fn(|cx| listener.poll_accept(cx))
            .await
            .and_then(|(ours, _)| ours.local_addr())
    );
}

async fn failures_to_connect(s: &Scene) {
    let (_listener, address) = s.far_listener();
    note!(
        TcpStream::connect(s.closed).await,
        TcpStream::connect(s.unrouted).await,
        TcpStream::connect("nonsense").await
    );
    note!(
        TcpStream::connect(&[][..]).await,
        TcpStream::connect(&[s.closed, address][..]).await.map(drop)
    );
    sure!(timeout(BRIEF, TcpStream::connect(s.silent)).await.is_err());
    note!(
        tokio_net::lookup_host((s.there.to_string(), 80))
            .await
            .map(Vec::from_iter)
    );
}

#[allow(deprecated)]
async fn options(s: &Scene) {
    let (ours, theirs) = pair(s).await;
    note!(
        ours.nodelay(),
        ours.set_nodelay(true),
        ours.nodelay(),
        ours.set_ttl(0),
        ours.set_ttl(9),
        ours.ttl(),
        ours.take_error()
    );
    note!(
        ours.quickack(),
        ours.set_quickack(false),
        ours.quickack(),
        ours.set_quickack(true),
        ours.quickack()
    );
    note!(
        ours.linger(),
        ours.set_linger(Some(Duration::from_secs(2))),
        ours.linger(),
        ours.set_zero_linger(),
        ours.linger()
    );
    see!(
        ours.local_addr().unwrap() == theirs.peer_addr().unwrap(),
        ours.peer_addr().unwrap().ip(),
        ours.is_write_vectored()
    );
    drop(ours);
    note!(s.far(|| read(&theirs)));
}

async fn readiness(s: &Scene) {
    let (mut ours, mut theirs) = pair(s).await;
    let both = Interest::READABLE | Interest::WRITABLE;
    note!(
        ours.ready(both).await,
        ours.writable().await,
        poll_fn(|cx| ours.poll_write_ready(cx)).await
    );
    see!(
        ours.try_read(&mut [0]).unwrap_err().kind(),
        ours.try_io(Interest::READABLE, || Ok(()))
            .unwrap_err()
            .kind()
    );
    note!(
        ours.try_write(b"a"),
        ours.try_write_vectored(&[b"b", b"c"].map(|it| IoSlice::new(it))),
        ours.write_vectored(&[IoSlice::new(b"d")]).await
    );
    note!(
        ours.flush().await,
        s.far(|| theirs.read_exact(&mut [0; 4])),
        theirs.write(b"0123456789")
    );
    note!(
        is_send(ours.readable()).await,
        poll_fn(|cx| ours.poll_read_ready(cx)).await,
        ours.ready(both).await
    );
    let (mut two, mut rest) = ([0; 2], Vec::with_capacity(100));
    note!(
        ours.peek(&mut two).await,
        poll_fn(|cx| ours.poll_peek(cx, &mut ReadBuf::new(&mut two))).await,
        ours.try_read(&mut two)
    );
    note!(
        ours.try_read_vectored(&mut [IoSliceMut::new(&mut two)]),
        ours.try_io(Interest::READABLE, || Ok(7))
    );
    note!(
        ours.async_io(Interest::READABLE, || ours.try_read_buf(&mut rest))
            .await,
        Ok((two, rest))
    );

    let (bytes, mut taken) = (pattern(32 << 20), 0);
    while let Ok(len) = ours.try_write(&bytes[taken..]) {
        taken += len;
    }
    note!(
        s.far(|| theirs.read_exact(&mut vec![0; taken])),
        ours.writable().await,
        ours.try_write(b"x")
    );
}

async fn cancelled(s: &Scene) {
    let (mut ours, mut theirs) = pair(s).await;
    for _ in 0..3 {
        see!(
            timeout(BRIEF / 10, ours.read(&mut [0; 9])).await.is_err(),
            timeout(BRIEF / 10, ours.readable()).await.is_err()
        );
    }
    // One of two waits in the same task is given up, and the other must still be woken.
    let give_up = async {
        sure!(timeout(BRIEF, ours.readable()).await.is_err());
        theirs.write_all(b"whole").unwrap();
    };
    note!(
        tokio::join!(ours.readable(), give_up).0,
        text(&mut ours).await
    );

    let (bytes, mut taken) = (pattern(32 << 20), 0);
    while let Ok(len) = timeout(BRIEF, ours.write(&bytes[taken..])).await {
        taken += len.unwrap();
    }
    note!(ours.shutdown().await, delivers(s, &theirs, taken));
}

async fn yielding(s: &Scene) {
    let (mut ours, mut theirs) = pair(s).await;
    theirs.write_all(&[0; 1000]).unwrap();
    ours.readable().await.unwrap();
    sure!(
        yields(async || _ = ours.read_u8().await.unwrap()).await,
        yields(async || ours.write_u8(0).await.unwrap()).await
    );
}

/// A call that has no use for what is there waits for more, and is not made again and again.
async fn waiting_for_more(s: &Scene) {
    let (ours, mut theirs) = pair(s).await;
    let calls = std::cell::Cell::new(0);
    let too_little = || {
        calls.set(calls.get() + 1);
        Err::<(), _>(io::ErrorKind::WouldBlock.into())
    };
    theirs.write_all(b"half").unwrap();
    ours.readable().await.unwrap();
    sure!(
        timeout(BRIEF, ours.async_io(Interest::READABLE, too_little))
            .await
            .is_err()
    );
    sure!(
        timeout(BRIEF, ours.readable()).await.is_err(),
        (1..=2).contains(&calls.get())
    );
    note!(
        theirs.write(b"rest"),
        ours.readable().await,
        ours.try_read(&mut [0; 9])
    );
}

async fn endings(s: &Scene) {
    let everything = Interest::READABLE | Interest::WRITABLE | Interest::ERROR;
    let (mut ours, theirs) = pair(s).await;
    drop(theirs);
    note!(
        text(&mut ours).await,
        ours.ready(everything).await,
        ours.write(b"x").await
    );
    note!(
        ours.ready(Interest::ERROR).await,
        ours.ready(everything).await,
        ours.write(b"x").await,
        ours.shutdown().await
    );

    let (mut ours, theirs) = pair(s).await;
    let reader = tokio::spawn(async move { (text(&mut ours).await, ours.write(b"x").await) });
    tokio::task::yield_now().await;
    reset(theirs);
    let (read, written) = reader.await.unwrap();
    note!(read, written);
}

#[allow(deprecated)]
async fn sockets(s: &Scene) {
    let new = || {
        if s.ipv6 {
            TcpSocket::new_v6()
        } else {
            TcpSocket::new_v4()
        }
        .unwrap()
    };
    let it = new();
    note!(
        it.set_reuseaddr(true),
        it.reuseaddr(),
        it.set_reuseport(true),
        it.reuseport(),
        it.set_keepalive(true),
        it.keepalive()
    );
    note!(
        it.set_send_buffer_size(9000),
        it.send_buffer_size(),
        it.set_recv_buffer_size(9000),
        it.recv_buffer_size()
    );
    note!(
        it.set_nodelay(true),
        it.nodelay(),
        it.set_zero_linger(),
        it.linger(),
        it.set_linger(None),
        it.take_error()
    );
    note!(
        it.set_tos_v4(32),
        it.tos_v4(),
        it.set_tclass_v6(32),
        it.tclass_v6(),
        it.bind_device(Some(b"wire")),
        it.device()
    );
    note!(it.bind(s.here(8401)), it.local_addr());
    let (listener, _theirs) = (it.listen(8).unwrap(), s.far_connect(s.here(8401)));
    note!(listener.accept().await.and_then(|(ours, _)| ours.nodelay()));

    let ((listener, address), it) = (s.far_listener(), new());
    it.bind(s.here(0)).unwrap();
    let local: SocketAddr = it.local_addr().unwrap();
    let _ours = is_send(it.connect(address)).await.unwrap();
    note!(
        s.far_accept(&listener)
            .peer_addr()
            .map(|seen| seen == local),
        new().connect(s.closed).await
    );
}

async fn conversions(s: &Scene) {
    let listener = super::super::TcpListener::bind(s.here(8402)).unwrap();
    listener.set_nonblocking(true).unwrap();
    let (listener, mut theirs) = (
        TcpListener::try_from(listener).unwrap(),
        s.far_connect(s.here(8402)),
    );
    let ours = listener.accept().await.unwrap().0.into_std().unwrap();
    note!(
        read(&ours),
        listener.into_std().unwrap().accept(),
        theirs.write(b"again")
    );
    note!(text(TcpStream::try_from(ours).unwrap()).await);
}

async fn crowded(s: &Scene) {
    let (listener, address) = s.far_listener();
    std::thread::spawn(move || {
        for theirs in listener.incoming().take(100).map(Result::unwrap) {
            std::thread::spawn(move || std::io::copy(&mut &theirs, &mut &theirs));
        }
    });
    let converse = move || async move {
        let mut ours = TcpStream::connect(address).await?;
        for round in 0..50 {
            ours.write_u32(round).await?;
            assert_eq!(ours.read_u32().await?, round);
        }
        io::Result::Ok(1)
    };
    let tasks: tokio::task::JoinSet<_> = (0..100).map(|_| converse()).collect();
    note!(tasks.join_all().await.into_iter().sum::<io::Result<u32>>());
}
