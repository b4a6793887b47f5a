//! Tokio's TCP.

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::time::Duration;

use tokio::io::AsyncWrite;

use super::super::{peer_receives, read};
use super::*;

pub(super) async fn all(s: &Fixture) {
    run_scenarios!(
        s,
        listening,
        failures_to_connect,
        options,
        readiness,
        cancelled,
        yielding,
        waiting_for_more,
        closing,
        sockets,
        conversions,
        many_connections
    );
}

pub(super) async fn pair(s: &Fixture) -> (TcpStream, PeerStream) {
    let (listener, address) = s.peer_listener();
    (
        is_send(TcpStream::connect(address.to_string()))
            .await
            .unwrap(),
        s.peer_accept(&listener),
    )
}

pub(super) async fn text(mut stream: impl AsyncReadExt + Unpin) -> io::Result<String> {
    let mut buffer = Vec::with_capacity(100);
    stream.read_buf(&mut buffer).await?;
    Ok(String::from_utf8(buffer).unwrap())
}

async fn listening(s: &Fixture) {
    let listener = Arc::new(
        is_send(TcpListener::bind(s.local_addr(8400)))
            .await
            .unwrap(),
    );
    print_result!(
        listener.local_addr(),
        listener.set_ttl(9),
        listener.ttl(),
        listener.take_error(),
        TcpListener::bind(s.local_addr(8400)).await
    );
    check!(timeout(SHORT_TIMEOUT, listener.accept()).await.is_err());
    let tasks = [(); 3]
        .map(|()| Arc::clone(&listener))
        .map(|it| tokio::spawn(async move { it.accept().await }));
    tokio::task::yield_now().await;
    let _theirs = [(); 4].map(|()| s.peer_connect(s.local_addr(8400)));
    for task in tasks {
        print_result!(task.await.unwrap().map(|(_, peer)| peer.ip()));
    }
    print_result!(
        poll_fn(|cx| listener.poll_accept(cx))
            .await
            .and_then(|(ours, _)| ours.local_addr())
    );
}

async fn failures_to_connect(s: &Fixture) {
    let (_listener, address) = s.peer_listener();
    print_result!(
        TcpStream::connect(s.closed).await,
        TcpStream::connect(s.unrouted).await,
        TcpStream::connect("nonsense").await
    );
    print_result!(
        TcpStream::connect(&[][..]).await,
        TcpStream::connect(&[s.closed, address][..]).await.map(drop)
    );
    check!(
        timeout(SHORT_TIMEOUT, TcpStream::connect(s.silent))
            .await
            .is_err()
    );
    print_result!(
        tokio_net::lookup_host((s.peer_ip.to_string(), 80))
            .await
            .map(Vec::from_iter)
    );
}

#[allow(deprecated)]
async fn options(s: &Fixture) {
    let (ours, theirs) = pair(s).await;
    print_result!(
        ours.nodelay(),
        ours.set_nodelay(true),
        ours.nodelay(),
        ours.set_ttl(0),
        ours.set_ttl(9),
        ours.ttl(),
        ours.take_error()
    );
    print_result!(
        ours.quickack(),
        ours.set_quickack(false),
        ours.quickack(),
        ours.set_quickack(true),
        ours.quickack()
    );
    print_result!(
        ours.linger(),
        ours.set_linger(Some(Duration::from_secs(2))),
        ours.linger(),
        ours.set_zero_linger(),
        ours.linger()
    );
    print_value!(
        ours.local_addr().unwrap() == theirs.peer_addr().unwrap(),
        ours.peer_addr().unwrap().ip(),
        ours.is_write_vectored()
    );
    drop(ours);
    print_result!(s.on_peer(|| read(&theirs)));
}

async fn readiness(s: &Fixture) {
    let (mut ours, mut theirs) = pair(s).await;
    let both = Interest::READABLE | Interest::WRITABLE;
    print_result!(
        ours.ready(both).await,
        ours.writable().await,
        poll_fn(|cx| ours.poll_write_ready(cx)).await
    );
    print_value!(
        ours.try_read(&mut [0]).unwrap_err().kind(),
        ours.try_io(Interest::READABLE, || Ok(()))
            .unwrap_err()
            .kind()
    );
    print_result!(
        ours.try_write(b"a"),
        ours.try_write_vectored(&[b"b", b"c"].map(|it| IoSlice::new(it))),
        ours.write_vectored(&[IoSlice::new(b"d")]).await
    );
    print_result!(
        ours.flush().await,
        s.on_peer(|| theirs.read_exact(&mut [0; 4])),
        theirs.write(b"0123456789")
    );
    print_result!(
        is_send(ours.readable()).await,
        poll_fn(|cx| ours.poll_read_ready(cx)).await,
        ours.ready(both).await
    );
    let (mut two, mut rest) = ([0; 2], Vec::with_capacity(100));
    print_result!(
        ours.peek(&mut two).await,
        poll_fn(|cx| ours.poll_peek(cx, &mut ReadBuf::new(&mut two))).await,
        ours.try_read(&mut two)
    );
    print_result!(
        ours.try_read_vectored(&mut [IoSliceMut::new(&mut two)]),
        ours.try_io(Interest::READABLE, || Ok(7))
    );
    print_result!(
        ours.async_io(Interest::READABLE, || ours.try_read_buf(&mut rest))
            .await,
        Ok((two, rest))
    );

    let (bytes, mut written) = (pattern(32 << 20), 0);
    while let Ok(len) = ours.try_write(&bytes[written..]) {
        written += len;
    }
    print_result!(
        s.on_peer(|| theirs.read_exact(&mut vec![0; written])),
        ours.writable().await,
        ours.try_write(b"x")
    );
}

async fn cancelled(s: &Fixture) {
    let (mut ours, mut theirs) = pair(s).await;
    for _ in 0..3 {
        print_value!(
            timeout(SHORT_TIMEOUT / 10, ours.read(&mut [0; 9]))
                .await
                .is_err(),
            timeout(SHORT_TIMEOUT / 10, ours.readable()).await.is_err()
        );
    }
    // One task waits twice on the socket. Cancelling one wait must not lose the other's wake-up.
    let give_up = async {
        check!(timeout(SHORT_TIMEOUT, ours.readable()).await.is_err());
        theirs.write_all(b"whole").unwrap();
    };
    print_result!(
        tokio::join!(ours.readable(), give_up).0,
        text(&mut ours).await
    );

    let (bytes, mut written) = (pattern(32 << 20), 0);
    while let Ok(len) = timeout(SHORT_TIMEOUT, ours.write(&bytes[written..])).await {
        written += len.unwrap();
    }
    print_result!(ours.shutdown().await, peer_receives(s, &theirs, written));
}

async fn yielding(s: &Fixture) {
    let (mut ours, mut theirs) = pair(s).await;
    theirs.write_all(&[0; 1000]).unwrap();
    ours.readable().await.unwrap();
    check!(
        yields(async || _ = ours.read_u8().await.unwrap()).await,
        yields(async || ours.write_u8(0).await.unwrap()).await
    );
}

/// If the closure of `async_io` returns `WouldBlock` while data is unread, it waits for more data
/// and does not spin.
async fn waiting_for_more(s: &Fixture) {
    let (ours, mut theirs) = pair(s).await;
    let calls = std::cell::Cell::new(0);
    let too_little = || {
        calls.set(calls.get() + 1);
        Err::<(), _>(io::ErrorKind::WouldBlock.into())
    };
    theirs.write_all(b"half").unwrap();
    ours.readable().await.unwrap();
    check!(
        timeout(SHORT_TIMEOUT, ours.async_io(Interest::READABLE, too_little))
            .await
            .is_err()
    );
    check!(
        timeout(SHORT_TIMEOUT, ours.readable()).await.is_err(),
        (1..=2).contains(&calls.get())
    );
    print_result!(
        theirs.write(b"rest"),
        ours.readable().await,
        ours.try_read(&mut [0; 9])
    );
}

async fn closing(s: &Fixture) {
    let everything = Interest::READABLE | Interest::WRITABLE | Interest::ERROR;
    let (mut ours, theirs) = pair(s).await;
    drop(theirs);
    print_result!(
        text(&mut ours).await,
        ours.ready(everything).await,
        ours.write(b"x").await
    );
    print_result!(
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
    print_result!(read, written);
}

#[allow(deprecated)]
async fn sockets(s: &Fixture) {
    let new = || {
        if s.ipv6 {
            TcpSocket::new_v6()
        } else {
            TcpSocket::new_v4()
        }
        .unwrap()
    };
    let it = new();
    print_result!(
        it.set_reuseaddr(true),
        it.reuseaddr(),
        it.set_reuseport(true),
        it.reuseport(),
        it.set_keepalive(true),
        it.keepalive()
    );
    print_result!(
        it.set_send_buffer_size(9000),
        it.send_buffer_size(),
        it.set_recv_buffer_size(9000),
        it.recv_buffer_size()
    );
    print_result!(
        it.set_nodelay(true),
        it.nodelay(),
        it.set_zero_linger(),
        it.linger(),
        it.set_linger(None),
        it.take_error()
    );
    print_result!(
        it.set_tos_v4(32),
        it.tos_v4(),
        it.set_tclass_v6(32),
        it.tclass_v6(),
        it.bind_device(Some(b"wire")),
        it.device()
    );
    print_result!(it.bind(s.local_addr(8401)), it.local_addr());
    let (listener, _theirs) = (it.listen(8).unwrap(), s.peer_connect(s.local_addr(8401)));
    print_result!(listener.accept().await.and_then(|(ours, _)| ours.nodelay()));

    let ((listener, address), it) = (s.peer_listener(), new());
    it.bind(s.local_addr(0)).unwrap();
    let local: SocketAddr = it.local_addr().unwrap();
    let _ours = is_send(it.connect(address)).await.unwrap();
    print_result!(
        s.peer_accept(&listener)
            .peer_addr()
            .map(|seen| seen == local),
        new().connect(s.closed).await
    );
}

async fn conversions(s: &Fixture) {
    let listener = super::super::TcpListener::bind(s.local_addr(8402)).unwrap();
    listener.set_nonblocking(true).unwrap();
    let (listener, mut theirs) = (
        TcpListener::try_from(listener).unwrap(),
        s.peer_connect(s.local_addr(8402)),
    );
    let ours = listener.accept().await.unwrap().0.into_std().unwrap();
    print_result!(
        read(&ours),
        listener.into_std().unwrap().accept(),
        theirs.write(b"again")
    );
    print_result!(text(TcpStream::try_from(ours).unwrap()).await);
}

async fn many_connections(s: &Fixture) {
    let (listener, address) = s.peer_listener();
    std::thread::spawn(move || {
        for theirs in listener.incoming().take(100).map(Result::unwrap) {
            std::thread::spawn(move || std::io::copy(&mut &theirs, &mut &theirs));
        }
    });
    let ping_pong = move || async move {
        let mut ours = TcpStream::connect(address).await?;
        for round in 0..50 {
            ours.write_u32(round).await?;
            assert_eq!(ours.read_u32().await?, round);
        }
        io::Result::Ok(1)
    };
    let tasks: tokio::task::JoinSet<_> = (0..100).map(|_| ping_pong()).collect();
    print_result!(tasks.join_all().await.into_iter().sum::<io::Result<u32>>());
}
