//! The control thread, with a stand-in for the supervisor.

use std::sync::Arc;

use serde_json::Value;
use usnet_sys::Seqpacket;
use usnet_testkit::fuzz_control::{self, MEMBERS};
use usnetd::control::ClientKind;

#[test]
fn no_messages_panic_the_server_or_outlast_their_client() {
    let mut random = fastrand::Rng::with_seed(5);
    let mut line = || {
        let request = (128_u8.next_multiple_of(MEMBERS.len() as u8)) + random.u8(..11);
        let changes = Vec::from_iter((0..random.u8(..3)).map(|_| random.u8(120..)));
        [&[random.u8(16..32), request][..], &changes, b"\n"].concat()
    };
    let mut script = || Vec::from_iter((0..32).flat_map(|_| line()));
    let served = (0..300).map(|_| fuzz_control::run(&script()));
    assert!(served.sum::<usize>() > 1000);
}

/// A refusal would be final, and a service that is claiming its port again would lose it.
#[test]
fn a_client_is_not_refused_because_the_supervisor_died() {
    let [(supervisor, ours), (client, theirs)] = [(); 2].map(|()| Seqpacket::pair().unwrap());
    let running = std::thread::spawn(move || {
        let mut forwarder = fuzz_control::forwarder(ours);
        let kind = ClientKind::Control(Arc::new(theirs));
        forwarder.registry.clients.add(kind, None, 0).unwrap();
        forwarder.run()
    });
    let request = |members| nix::unistd::write(&client, format!("{{{members}}}").as_bytes());
    request(MEMBERS[0]).unwrap();
    assert_eq!(client.receive::<Value>().unwrap().0["reply"], "attached");
    request(MEMBERS[1]).unwrap();
    supervisor.receive::<Value>().unwrap();
    supervisor.hang_up();
    running.join().unwrap().unwrap_err();
    assert!(!client.is_readable());
}
