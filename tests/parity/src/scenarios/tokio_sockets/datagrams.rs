//! Tokio's UDP.

use std::net::IpAddr;

use super::*;

pub(super) async fn all(s: &Fixture) {
    run_scenarios!(
        s,
        unconnected,
        connected,
        refused,
        several_receivers,
        yielding,
        options_and_groups
    );
}

async fn bound(s: &Fixture) -> (UdpSocket, SocketAddr) {
    let socket = is_send(UdpSocket::bind(s.local_addr(0))).await.unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

async fn unconnected(s: &Fixture) {
    let ((ours, our_addr), (theirs, peer_addr)) = (bound(s).await, s.peer_udp());
    print_result!(
        ours.peer_addr(),
        ours.send(b"x").await,
        ours.send_to(b"x", s.unrouted).await,
        ours.send_to(b"x", &[][..]).await
    );
    print_result!(
        is_send(ours.send_to(&pattern(65_507), peer_addr)).await,
        ours.try_send_to(b"b", peer_addr),
        poll_fn(|cx| ours.poll_send_to(cx, b"c", peer_addr)).await
    );
    print_value!(
        [(); 3].map(|()| s.peer_receive(&theirs).0.len()),
        timeout(SHORT_TIMEOUT, ours.recv_from(&mut [0]))
            .await
            .is_err()
    );
    print_value!(
        ours.try_recv_from(&mut [0]).unwrap_err().kind(),
        ours.try_peek_sender().unwrap_err().kind()
    );

    (1..=5).for_each(|len| _ = theirs.send_to(&pattern(len), our_addr).unwrap());
    let (is_from_peer, mut buffer) = (|(len, from)| (len, from == peer_addr), [0; 4]);
    print_result!(
        ours.peek_sender().await.map(|it| it == peer_addr),
        ours.try_peek_sender().map(|it| it == peer_addr)
    );
    print_result!(
        poll_fn(|cx| ours.poll_peek_sender(cx))
            .await
            .map(|it| it == peer_addr),
        ours.peek_from(&mut buffer).await.map(is_from_peer)
    );
    print_result!(
        ours.try_peek_from(&mut buffer).map(is_from_peer),
        poll_fn(|cx| ours.poll_peek_from(cx, &mut ReadBuf::new(&mut buffer)))
            .await
            .map(drop)
    );
    print_result!(
        ours.try_recv_from(&mut buffer).map(is_from_peer),
        ours.recv_buf_from(&mut Vec::new()).await.map(is_from_peer)
    );
    print_result!(
        ours.peek_sender().await.map(drop),
        ours.try_recv_buf_from(&mut Vec::new()).map(is_from_peer)
    );
    let mut filled = ReadBuf::new(&mut buffer);
    print_result!(
        poll_fn(|cx| ours.poll_recv_from(cx, &mut filled))
            .await
            .map(|it| it == peer_addr),
        Ok(filled.filled())
    );
    print_result!(is_send(ours.recv_from(&mut buffer)).await.map(is_from_peer));
}

async fn connected(s: &Fixture) {
    let ((ours, our_addr), (theirs, peer_addr)) = (bound(s).await, s.peer_udp());
    print_result!(
        ours.connect(s.unrouted).await,
        ours.connect(peer_addr).await,
        ours.peer_addr().map(|it| it == peer_addr)
    );
    print_result!(
        ours.writable().await,
        poll_fn(|cx| ours.poll_send_ready(cx)).await,
        ours.ready(Interest::READABLE | Interest::WRITABLE).await
    );
    print_result!(
        ours.send(b"a").await,
        ours.try_send(b"b"),
        poll_fn(|cx| ours.poll_send(cx, b"c")).await
    );
    print_value!([(); 3].map(|()| s.peer_receive(&theirs).0));

    (1..=5).for_each(|len| _ = theirs.send_to(&pattern(len), our_addr).unwrap());
    let mut buffer = [0; 9];
    print_result!(
        ours.readable().await,
        poll_fn(|cx| ours.poll_recv_ready(cx)).await,
        ours.try_io(Interest::READABLE, || Ok(7))
    );
    print_result!(
        ours.try_peek(&mut buffer),
        poll_fn(|cx| ours.poll_peek(cx, &mut ReadBuf::new(&mut buffer))).await,
        ours.try_recv(&mut buffer)
    );
    print_result!(
        ours.recv(&mut buffer).await,
        ours.recv_buf(&mut Vec::new()).await,
        ours.peek(&mut buffer).await
    );
    print_result!(
        ours.async_io(Interest::READABLE, || ours.try_recv_buf(&mut Vec::new()))
            .await
    );
    print_result!(
        poll_fn(|cx| ours.poll_recv(cx, &mut ReadBuf::new(&mut buffer))).await,
        Ok(buffer)
    );
    print_result!(
        UdpSocket::try_from(ours.into_std().unwrap())
            .unwrap()
            .send(b"again")
            .await
    );
}

async fn refused(s: &Fixture) {
    let (ours, _) = bound(s).await;
    print_result!(
        ours.connect(s.closed).await,
        ours.send(b"x").await,
        ours.ready(Interest::ERROR).await,
        ours.take_error()
    );
    print_result!(ours.send(b"x").await, ours.recv(&mut [0]).await);
}

async fn several_receivers(s: &Fixture) {
    let ((ours, our_addr), (theirs, _)) = (bound(s).await, s.peer_udp());
    let ours = Arc::new(ours);
    let receive = |ours: Arc<UdpSocket>| async move { ours.recv(&mut [0; 9]).await.unwrap() };
    let tasks: tokio::task::JoinSet<_> = (0..10).map(|_| receive(Arc::clone(&ours))).collect();
    tokio::task::yield_now().await;
    (0..10).for_each(|_| _ = theirs.send_to(b"each", our_addr).unwrap());
    print_value!(tasks.join_all().await);
}

async fn yielding(s: &Fixture) {
    let (ours, _) = bound(s).await;
    ours.writable().await.unwrap();
    check!(yields(async || _ = ours.send_to(b"x", s.silent).await.unwrap()).await);
}

async fn options_and_groups(s: &Fixture) {
    let (it, (theirs, _)) = (UdpSocket::bind((s.any, 9400)).await.unwrap(), s.peer_udp());
    print_result!(
        it.set_broadcast(true),
        it.broadcast(),
        it.set_ttl(9),
        it.ttl(),
        it.set_multicast_ttl_v4(3),
        it.multicast_ttl_v4()
    );
    print_result!(
        it.set_multicast_loop_v4(false),
        it.multicast_loop_v4(),
        it.set_multicast_loop_v6(false),
        it.multicast_loop_v6()
    );
    print_result!(
        it.set_tos_v4(32),
        it.tos_v4(),
        it.set_tclass_v6(32),
        it.tclass_v6(),
        it.bind_device(Some(b"wire")),
        it.device()
    );
    let any = [0; 4].into();
    print_result!(match s.group {
        IpAddr::V4(group) => it.join_multicast_v4(group, any),
        IpAddr::V6(group) => it.join_multicast_v6(&group, 0),
    });
    print_result!(
        theirs.send_to(b"group", (s.group, 9400)),
        it.recv(&mut [0; 9]).await
    );
    print_result!(match s.group {
        IpAddr::V4(group) => it.leave_multicast_v4(group, any),
        IpAddr::V6(group) => it.leave_multicast_v6(&group, 0),
    });
}
