//! Tokio's UDP.

use std::net::IpAddr;

use super::*;

pub(super) async fn all(s: &Scene) {
    play!(
        s,
        unconnected,
        connected,
        refused,
        several_receivers,
        yielding,
        options_and_groups
    );
}

async fn bound(s: &Scene) -> (UdpSocket, SocketAddr) {
    let socket = is_send(UdpSocket::bind(s.here(0))).await.unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

async fn unconnected(s: &Scene) {
    let ((ours, near), (theirs, far)) = (bound(s).await, s.far_udp());
    note!(
        ours.peer_addr(),
        ours.send(b"x").await,
        ours.send_to(b"x", s.unrouted).await,
        ours.send_to(b"x", &[][..]).await
    );
    note!(
        is_send(ours.send_to(&pattern(65_507), far)).await,
        ours.try_send_to(b"b", far),
        poll_fn(|cx| ours.poll_send_to(cx, b"c", far)).await
    );
    see!(
        [(); 3].map(|()| s.far_receive(&theirs).0.len()),
        timeout(BRIEF, ours.recv_from(&mut [0])).await.is_err()
    );
    see!(
        ours.try_recv_from(&mut [0]).unwrap_err().kind(),
        ours.try_peek_sender().unwrap_err().kind()
    );

    (1..=5).for_each(|len| _ = theirs.send_to(&pattern(len), near).unwrap());
    let (is_far, mut buffer) = (|(len, from)| (len, from == far), [0; 4]);
    note!(
        ours.peek_sender().await.map(|it| it == far),
        ours.try_peek_sender().map(|it| it == far)
    );
    note!(
        poll_fn(|cx| ours.poll_peek_sender(cx))
            .await
            .map(|it| it == far),
        ours.peek_from(&mut buffer).await.map(is_far)
    );
    note!(
        ours.try_peek_from(&mut buffer).map(is_far),
        poll_fn(|cx| ours.poll_peek_from(cx, &mut ReadBuf::new(&mut buffer)))
            .await
            .map(drop)
    );
    note!(
        ours.try_recv_from(&mut buffer).map(is_far),
        ours.recv_buf_from(&mut Vec::new()).await.map(is_far)
    );
    note!(
        ours.peek_sender().await.map(drop),
        ours.try_recv_buf_from(&mut Vec::new()).map(is_far)
    );
    let mut filled = ReadBuf::new(&mut buffer);
    note!(
        poll_fn(|cx| ours.poll_recv_from(cx, &mut filled))
            .await
            .map(|it| it == far),
        Ok(filled.filled())
    );
    note!(is_send(ours.recv_from(&mut buffer)).await.map(is_far));
}

async fn connected(s: &Scene) {
    let ((ours, near), (theirs, far)) = (bound(s).await, s.far_udp());
    note!(
        ours.connect(s.unrouted).await,
        ours.connect(far).await,
        ours.peer_addr().map(|it| it == far)
    );
    note!(
        ours.writable().await,
        poll_fn(|cx| ours.poll_send_ready(cx)).await,
        ours.ready(Interest::READABLE | Interest::WRITABLE).await
    );
    note!(
        ours.send(b"a").await,
        ours.try_send(b"b"),
        poll_fn(|cx| ours.poll_send(cx, b"c")).await
    );
    see!([(); 3].map(|()| s.far_receive(&theirs).0));

    (1..=5).for_each(|len| _ = theirs.send_to(&pattern(len), near).unwrap());
    let mut buffer = [0; 9];
    note!(
        ours.readable().await,
        poll_fn(|cx| ours.poll_recv_ready(cx)).await,
        ours.try_io(Interest::READABLE, || Ok(7))
    );
    note!(
        ours.try_peek(&mut buffer),
        poll_fn(|cx| ours.poll_peek(cx, &mut ReadBuf::new(&mut buffer))).await,
        ours.try_recv(&mut buffer)
    );
    note!(
        ours.recv(&mut buffer).await,
        ours.recv_buf(&mut Vec::new()).await,
        ours.peek(&mut buffer).await
    );
    note!(
        ours.async_io(Interest::READABLE, || ours.try_recv_buf(&mut Vec::new()))
            .await
    );
    note!(
        poll_fn(|cx| ours.poll_recv(cx, &mut ReadBuf::new(&mut buffer))).await,
        Ok(buffer)
    );
    note!(
        UdpSocket::try_from(ours.into_std().unwrap())
            .unwrap()
            .send(b"again")
            .await
    );
}

async fn refused(s: &Scene) {
    let (ours, _) = bound(s).await;
    note!(
        ours.connect(s.closed).await,
        ours.send(b"x").await,
        ours.ready(Interest::ERROR).await,
        ours.take_error()
    );
    note!(ours.send(b"x").await, ours.recv(&mut [0]).await);
}

async fn several_receivers(s: &Scene) {
    let ((ours, near), (theirs, _)) = (bound(s).await, s.far_udp());
    let ours = Arc::new(ours);
    let receive = |ours: Arc<UdpSocket>| async move { ours.recv(&mut [0; 9]).await.unwrap() };
    let tasks: tokio::task::JoinSet<_> = (0..10).map(|_| receive(Arc::clone(&ours))).collect();
    tokio::task::yield_now().await;
    (0..10).for_each(|_| _ = theirs.send_to(b"each", near).unwrap());
    see!(tasks.join_all().await);
}

async fn yielding(s: &Scene) {
    let (ours, _) = bound(s).await;
    ours.writable().await.unwrap();
    sure!(yields(async || _ = ours.send_to(b"x", s.silent).await.unwrap()).await);
}

async fn options_and_groups(s: &Scene) {
    let (it, (theirs, _)) = (UdpSocket::bind((s.any, 9400)).await.unwrap(), s.far_udp());
    note!(
        it.set_broadcast(true),
        it.broadcast(),
        it.set_ttl(9),
        it.ttl(),
        it.set_multicast_ttl_v4(3),
        it.multicast_ttl_v4()
    );
    note!(
        it.set_multicast_loop_v4(false),
        it.multicast_loop_v4(),
        it.set_multicast_loop_v6(false),
        it.multicast_loop_v6()
    );
    note!(
        it.set_tos_v4(32),
        it.tos_v4(),
        it.set_tclass_v6(32),
        it.tclass_v6(),
        it.bind_device(Some(b"wire")),
        it.device()
    );
    let any = [0; 4].into();
    note!(match s.group {
        IpAddr::V4(group) => it.join_multicast_v4(group, any),
        IpAddr::V6(group) => it.join_multicast_v6(&group, 0),
    });
    note!(
        theirs.send_to(b"group", (s.group, 9400)),
        it.recv(&mut [0; 9]).await
    );
    note!(match s.group {
        IpAddr::V4(group) => it.leave_multicast_v4(group, any),
        IpAddr::V6(group) => it.leave_multicast_v6(&group, 0),
    });
}
