//! Broadcast and multicast with a remote peer.

use nix::ifaddrs::{InterfaceAddress, getifaddrs};

use super::*;

pub(super) fn all(s: &Fixture) {
    run_scenarios!(
        s,
        broadcast,
        options_and_their_limits,
        sending,
        joining,
        bound_to_the_group,
        link_local
    );
}

/// The index of the interface that has the host's addresses. With some backends that is not `wire`.
fn interface_index() -> u32 {
    let has_address = |it: &InterfaceAddress| {
        it.address
            .is_some_and(|it| it.as_sockaddr_in().is_some_and(|it| !it.ip().is_loopback()))
    };
    let name = getifaddrs()
        .unwrap()
        .find(has_address)
        .unwrap()
        .interface_name;
    nix::net::if_::if_nametoindex(&*name).unwrap()
}

/// Joins or leaves a group. It is a macro so that it takes both std's socket and ours.
macro_rules! set_member {
    ($socket:expr, $group:expr, $v4:ident $v6:ident) => {
        match $group {
            IpAddr::V4(group) => $socket.$v4(&group, &Ipv4Addr::UNSPECIFIED),
            IpAddr::V6(group) => $socket.$v6(&group, 0),
        }
    };
}

pub(super) fn join(socket: &UdpSocket, group: IpAddr) -> io::Result<()> {
    set_member!(socket, group, join_multicast_v4 join_multicast_v6)
}

pub(super) fn join_kernel_socket(socket: &std::net::UdpSocket, group: IpAddr) -> io::Result<()> {
    set_member!(socket, group, join_multicast_v4 join_multicast_v6)
}

fn leave(socket: &UdpSocket, group: IpAddr) -> io::Result<()> {
    set_member!(socket, group, leave_multicast_v4 leave_multicast_v6)
}

fn broadcast(s: &Fixture) {
    let theirs = s
        .on_peer(|| std::net::UdpSocket::bind("0.0.0.0:9101"))
        .unwrap();
    let (ours, specific) = (
        UdpSocket::bind("0.0.0.0:9100").unwrap(),
        UdpSocket::bind("198.51.100.1:9102").unwrap(),
    );
    let subnet = |port| SocketAddr::from(([198, 51, 100, 255], port));
    print_result!(
        ours.broadcast(),
        ours.send_to(b"x", subnet(9101)),
        ours.connect(subnet(9101))
    );
    print_result!(
        ours.set_broadcast(true),
        ours.broadcast(),
        specific.set_broadcast(true),
        theirs.set_broadcast(true)
    );
    print_result!(
        ours.send_to(&pattern(3000), subnet(9101)),
        Ok(s.peer_receive(&theirs).0 == pattern(3000))
    );
    print_result!(
        specific.send_to(b"all", "255.255.255.255:9101"),
        Ok(s.peer_receive(&theirs))
    );
    print_result!(theirs.send_to(b"for all", subnet(9100)), receive(&ours));
    print_result!(
        theirs.send_to(b"not for it", subnet(9102)),
        theirs.send_to(b"for it", "198.51.100.1:9102"),
        receive(&specific)
    );
    let only = UdpSocket::bind(subnet(9103)).unwrap();
    print_result!(
        theirs.send_to(b"not for it", "198.51.100.1:9103"),
        theirs.send_to(b"for it", subnet(9103)),
        receive(&only)
    );
}

fn options_and_their_limits(s: &Fixture) {
    let ours = UdpSocket::bind((s.any, 0)).unwrap();
    print_result!(
        ours.multicast_loop_v4(),
        ours.set_multicast_loop_v4(false),
        ours.multicast_loop_v4()
    );
    print_result!(
        ours.multicast_loop_v6(),
        ours.set_multicast_loop_v6(false),
        ours.multicast_loop_v6(),
        ours.multicast_ttl_v4()
    );
    for ttl in [0, 255, 256] {
        print_result!(ours.set_multicast_ttl_v4(ttl), ours.multicast_ttl_v4());
    }
    print_result!(
        leave(&ours, s.group),
        join(&ours, s.peer_ip),
        join(&ours, s.group),
        join(&ours, s.group),
        leave(&ours, s.group),
        leave(&ours, s.group)
    );
    let (v4, v6) = (
        Ipv4Addr::new(233, 252, 0, 2),
        "ff05::db8:0:2".parse().unwrap(),
    );
    print_result!(
        ours.join_multicast_v4(&v4, &[203, 0, 113, 1].into()),
        ours.join_multicast_v6(&v6, 999)
    );
    print_result!(
        ours.join_multicast_v4(&v4, &[198, 51, 100, 1].into()),
        ours.join_multicast_v6(&v6, interface_index())
    );
    print_result!(
        ours.leave_multicast_v4(&v4, &Ipv4Addr::UNSPECIFIED),
        ours.leave_multicast_v6(&v6, 0)
    );
}

fn sending(s: &Fixture) {
    let theirs = s
        .on_peer(|| std::net::UdpSocket::bind((s.any, 9105)))
        .unwrap();
    join_kernel_socket(&theirs, s.group).unwrap();
    let ours = UdpSocket::bind((s.any, 9104)).unwrap();
    let send = |len| {
        print_result!(
            ours.send_to(&pattern(len), (s.group, 9105)),
            Ok(s.peer_receive(&theirs)).map(|(got, from)| (got == pattern(len), from))
        )
    };
    check!(s.packets_have("udp sport 9104", (1, 0), || send(10)));
    print_result!(
        ours.set_multicast_ttl_v4(4),
        options(&ours).set_multicast_hops_v6(4)
    );
    print_result!(
        options(&ours).set_multicast_if_v4(&[198, 51, 100, 7].into()),
        options(&ours).set_multicast_if_v6(interface_index())
    );
    check!(s.packets_have("udp sport 9104", (4, 0), || send(5000)));
    // The peer's next datagram must be this one: the copies looped back through the kernel must not
    // have reached the wire.
    print_result!(
        ours.connect((s.group, 9105)),
        ours.send(b"last"),
        Ok(s.peer_receive(&theirs))
    );
}

fn joining(s: &Fixture) {
    let (ours, (theirs, _)) = (UdpSocket::bind((s.any, 9106)).unwrap(), s.peer_udp());
    let check_not_a_member = || {
        print_result!(
            theirs.send_to(b"unheard", (s.group, 9106)),
            theirs.send_to(b"alone", s.local_addr(9106)),
            receive(&ours)
        );
    };
    check_not_a_member();
    print_result!(
        join(&ours, s.group),
        theirs.send_to(b"heard", (s.group, 9106))
    );
    // The datagram sent before the join may be delayed until after it.
    while receive(&ours).unwrap().0 != "heard" {}
    print_result!(leave(&ours, s.group));
    check_not_a_member();
}

fn bound_to_the_group(s: &Fixture) {
    let members = [s.group, s.group, s.any].map(|address| {
        let socket = udp_socket(s);
        socket.set_reuse_address(true).unwrap();
        let socket = socket.bind((address, 9107).into()).unwrap();
        join(&socket, s.group).map(|()| socket).unwrap()
    });
    let (theirs, _) = s.peer_udp();
    print_result!(
        theirs.send_to(b"alone", s.local_addr(9107)),
        theirs.send_to(b"to each", (s.group, 9107))
    );
    members
        .iter()
        .for_each(|member| print_result!(member.local_addr(), receive(member)));
}

fn link_local(s: &Fixture) {
    let peer_index = s.on_peer(interface_index);
    let (ours, theirs) = (
        UdpSocket::bind("[::]:9108").unwrap(),
        s.on_peer(|| std::net::UdpSocket::bind("[::]:9109"))
            .unwrap(),
    );
    theirs
        .send_to(b"anyone?", format!("[ff02::1%{peer_index}]:9108"))
        .unwrap();
    let (_, SocketAddr::V6(from)) = ours.recv_from(&mut [0; 9]).unwrap() else {
        panic!("not IPv6");
    };
    print_value!(
        from.ip().is_unicast_link_local(),
        from.scope_id() == interface_index()
    );
    print_result!(ours.send_to(b"here", from), Ok(s.peer_receive(&theirs).0));
}
