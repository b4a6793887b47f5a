//! QUIC and HTTP/3 on the library, against quinn on the kernel's sockets.

use std::net::IpAddr;

use nix::sys::signal::Signal;
use quinn::{Connection, Endpoint};
use tokio::runtime::Handle;
use tokio::time::timeout;
use usnet_tests::quic::{self, Identity, request};
use usnet_tests::rig::{CLIENT, Host, SECOND, SERVER, Setup, TIMEOUT, Testbed};

use crate::support::{add_host_behind_router, at, build_stack};

const ANY: [u8; 16] = [0; 16];

/// Runs `test` on a Tokio runtime, and fails if it hangs.
pub(super) fn block_on(test: impl Future<Output = ()>) {
    let limited = async { timeout(TIMEOUT, test).await.expect("the test hangs") };
    quic::runtime().block_on(limited);
}

/// A dual-stack endpoint on port 443 of the server, on the library.
fn our_endpoint(bed: &Testbed, identity: &Identity) -> Endpoint {
    let stack = bed.server.inside(|| build_stack(bed, "usnetd"));
    identity.endpoint(&bed.server, Some(&stack), at(ANY.into(), 443))
}

async fn connect(client: &Endpoint, server: &Endpoint, address: IpAddr) -> [Connection; 2] {
    quic::connect(client, (server, &Handle::current()), at(address, 443)).await
}

/// The datagrams that the host's kernel has received and sent.
fn kernel_datagrams(host: &Host) -> u64 {
    let names = [
        "UdpInDatagrams",
        "UdpOutDatagrams",
        "Udp6InDatagrams",
        "Udp6OutDatagrams",
    ];
    names.map(|name| host.counter(name)).iter().sum()
}

pub(crate) fn streams_arrive_intact_whichever_side_connects(setup: Setup) {
    let bed = Testbed::new(setup);
    bed.server
        .run(&format!("ip address add {}/24 dev wire", SECOND[0]));
    bed.server
        .run(&format!("ip address add {}/64 dev wire nodad", SECOND[1]));
    let (_daemon, identity) = (bed.daemon(), Identity::new(&bed));
    block_on(async {
        let ours = our_endpoint(&bed, &identity);
        let theirs = identity.endpoint(&bed.client, None, at(ANY.into(), 443));
        // The client ignores replies that come from the host's other address.
        for address in SERVER.into_iter().chain(SECOND) {
            let [client, server] = connect(&theirs, &ours, address).await;
            request(&client, 500_000, 500_000).await;
            assert_eq!(server.local_ip().unwrap().to_canonical(), address);
            let sent = server.stats().udp_tx;
            assert!(sent.ios < sent.datagrams, "no batches: {sent:?}");
        }
        for address in CLIENT {
            let [client, _server] = connect(&ours, &theirs, address).await;
            request(&client, 500_000, 500_000).await;
        }
    });
    assert_eq!(kernel_datagrams(&bed.server), 0);
}

pub(crate) fn one_endpoint_serves_local_and_remote_peers_across_a_restart() {
    let bed = Testbed::new(Setup::PACKET);
    let (mut daemon, identity) = (bed.daemon(), Identity::new(&bed));
    block_on(async {
        let ours = our_endpoint(&bed, &identity);
        let [local, remote] =
            [&bed.server, &bed.client].map(|host| identity.endpoint(host, None, at(ANY.into(), 0)));
        let clients = [
            connect(&local, &ours, [127, 0, 0, 1].into()).await,
            connect(&local, &ours, SERVER[1]).await,
            connect(&remote, &ours, SERVER[0]).await,
        ];
        let all_at_once = || {
            let [first, second, third] = clients
                .each_ref()
                .map(|[it, _]| request(it, 300_000, 300_000));
            async { tokio::join!(first, second, third) }
        };
        all_at_once().await;
        daemon.stop(Signal::SIGKILL);
        request(&clients[0][0], 300_000, 300_000).await;
        let _daemon = bed.daemon();
        all_at_once().await;
    });
}

pub(crate) fn quinn_finds_the_path_mtu_and_slows_down_for_ecn_marks() {
    let bed = Testbed::new(Setup::PACKET);
    let (far, _) = add_host_behind_router(&bed);
    bed.client.run("ip link set beyond mtu 1400");
    let (_daemon, identity) = (bed.daemon(), Identity::new(&bed));
    block_on(async {
        let ours = our_endpoint(&bed, &identity);
        let theirs = identity.endpoint(&far, None, at(ANY.into(), 0));
        for (address, headers) in SERVER.into_iter().zip([28, 48]) {
            let [client, server] = connect(&theirs, &ours, address).await;
            // The search ends within 20 bytes of the limit. Fragments would let it go beyond.
            while server.stats().path.current_mtu + headers < 1400 - 40 {
                request(&client, 0, 20_000).await;
            }
            request(&client, 0, 500_000).await;
            let path = server.stats().path;
            assert!(
                path.current_mtu + headers <= 1400 && path.lost_plpmtud_probes > 0,
                "{path:?}"
            );
        }
        assert_eq!(
            far.counter("IpReasmReqds") + far.counter("Ip6ReasmReqds"),
            0
        );

        // The router marks only what is ECN-capable. Each loss is at most one congestion event.
        let sides = connect(&theirs, &ours, SERVER[0]).await;
        let chain = "add chain ip marks routed { type filter hook forward priority 0; }";
        let rule = "add rule ip marks routed ip ecn ect0 ip ecn set ce";
        bed.client
            .run(&format!("nft add table ip marks; {chain}; {rule}"));
        let has_reacted = |side: &Connection| {
            let path = side.stats().path;
            path.congestion_events > path.lost_packets
        };
        while !sides.iter().all(has_reacted) {
            request(&sides[0], 100, 100).await;
        }
    });
}

pub(crate) fn h3_serves_and_fetches() {
    let bed = Testbed::new(Setup::PACKET);
    // A client reaches IPv4 from `[::]` even so, as quinn's does.
    bed.server.sysctl("ipv6/bindv6only", "1");
    let (_daemon, identity) = (bed.daemon(), Identity::new(&bed));
    let (certificate, key) = (identity.certificate.display(), identity.key.display());
    let ours = |arguments: &str| bed.start("examples/http3", arguments);
    let theirs = |arguments: &str| {
        let mut command = bed.command("examples/http3", arguments);
        bed.client.spawn(command.env("USNET_SOCKETS", "host"))
    };
    for (server, client) in SERVER.into_iter().zip(CLIENT) {
        let serve = |address| format!("serve {} {certificate} {key}", at(address, 443));
        let get = |address| format!("get {} {certificate}", at(address, 443));
        let mut servers = [ours(&serve(server)), theirs(&serve(client))];
        servers
            .iter_mut()
            .for_each(|it| it.wait_for_text("listening"));
        assert_eq!(
            theirs(&get(server)).success(),
            format!("Hello, {client}, over HTTP/3.\n")
        );
        assert_eq!(
            ours(&get(client)).success(),
            format!("Hello, {server}, over HTTP/3.\n")
        );
        let refusal = ours(&serve(server)).failure();
        assert!(refusal.contains("AddrInUse"), "{refusal}");
    }
    assert_eq!(kernel_datagrams(&bed.server), 0);
}
