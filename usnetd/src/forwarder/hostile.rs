//! Turns any bytes into what clients say to a real server, for tests and the fuzzer. A stand-in for
//! the supervisor grants every favour.

use std::sync::{Arc, LazyLock, Mutex};

use serde_json::Value;
use usnet_packet::Vlan;
use usnet_packet::host::Interface;
use usnet_sys::Seqpacket;

use super::clients::Tie;
use super::interfaces::Opened;
use super::server::Server;
use crate::ipc::{Command, ForwarderConfig, LegacyEvent, LegacyResponse};
use crate::switch::InterfaceId;

const WIRE: InterfaceId = InterfaceId(0);
const USERS: [u32; 4] = [0, 1000, 1000, 1001];

/// A byte from 128 up stands for one of these, and any other for itself. Of two members with one
/// name the later counts, so each after the requests changes one.
const MEMBERS: &[&str] = &[
    r#""version":1,"request":"attach","interface":"wire""#,
    r#""version":1,"request":"claim","protocol":"tcp","address":"0.0.0.0","port":80"#,
    r#""version":1,"request":"release","protocol":"tcp","address":"0.0.0.0","port":80"#,
    r#""version":1,"request":"ports","interface":"wire""#,
    r#""version":1,"request":"status""#,
    r#""version":1,"request":"watch""#,
    r#""version":1,"request":"endpoints""#,
    r#""version":1,"request":"flows","from":18446744073709551615"#,
    r#""version":1,"request":"explain","protocol":"tcp","source":"203.0.113.9","destination":"198.51.100.1""#,
    r#""version":1,"request":"capture""#,
    r#""version":1,"request":"end_capture""#,
    r#""destination":"ff0e::db8:0:1","source":"::""#,
    r#""version":2"#,
    r#""interface":"seven""#,
    r#""channels":["pipe","x","socket"]"#,
    r#""pairs":18446744073709551615,"offloads":true"#,
    r#""protocol":"udp""#,
    r#""protocol":"any","port":null"#,
    r#""address":"198.51.100.1""#,
    r#""address":"ff0e::db8:0:1","protocol":"17""#,
    r#""address":"::""#,
    r#""port":0"#,
    r#""port":null"#,
    r#""shared":true"#,
    r#""remote":{"address":"203.0.113.9","port":1}"#,
    r#""remote":{"address":"203.0.113.0/24"}"#,
    r#""remote":{"address":"::/0"}"#,
    r#""after":{"protocol":"tcp","address":"0.0.0.0","port":1}"#,
];
const DATAGRAMS: &[&str] = &[
    r#"{"RequestUDS":["wire",1]}"#,
    r#"{"RequestNetmapPipe":["wire",1]}"#,
    r#"{"AddMatch":{"dst_addr":{"Ipv4":"198.51.100.1"},"protocol":6"#,
    r#"{"RemoveMatch":{"dst_addr":{"Ipv4":"198.51.100.1"},"protocol":6"#,
    r#","dst_port":80"#,
    r#","src_addr":{"Ipv6":"::1"}"#,
    r#","src_addr":{"Ipv4":"203.0.113.9"},"src_port":1"#,
    "}}",
    r#""QueryUsedPorts""#,
    r#""DeleteClient""#,
];

static SERVER: LazyLock<Mutex<Server>> = LazyLock::new(|| {
    let (supervisor, ours) = Seqpacket::pair().unwrap();
    std::thread::spawn(move || {
        while supervisor.receive::<Value>().is_ok() {
            supervisor
                .send(&Command::PrivilegedReply(Ok(Vec::new())))
                .unwrap();
        }
    });
    Mutex::new(server_under(ours))
});

/// A server with a NIC and a VLAN on it, whose supervisor is at the other end of this socket.
fn server_under(supervisor: Seqpacket) -> Server {
    let mut policy = ForwarderConfig::default();
    policy.settings.workers = 2;
    let mut server = Server::new(supervisor, policy, Default::default()).unwrap();
    let interface = |name: &str, index| Interface {
        name: name.into(),
        index,
        mac: [2; 6],
        mtu: 1500,
    };
    let vlan = (
        Vlan {
            protocol: 0x8100,
            id: 7,
        },
        interface("seven", 2),
    );
    server.opened.insert(WIRE, Opened::default());
    server
        .describe(WIRE, interface("wire", 1), vec![vlan])
        .unwrap();
    server
}

fn expand(bytes: &[u8], words: &[&str], between: &str) -> String {
    let word = |&byte: &u8| match byte {
        128.. => format!("{between}{}", words[usize::from(byte) % words.len()]),
        _ => char::from(byte).into(),
    };
    bytes.iter().map(word).collect()
}

/// Checks that nothing panics, that each request gets one reply, that only root gets more than a
/// port, and that clients leave nothing behind. Returns how many requests were not refused.
pub fn messages(script: &[u8]) -> usize {
    let server = &mut *SERVER.lock().unwrap();
    let (relay, supervisor) = Seqpacket::pair().unwrap();
    let clients = USERS.map(|user| {
        let (ours, theirs) = Seqpacket::pair().unwrap();
        (
            server
                .admit(Tie::Control(Arc::new(theirs)), None, user)
                .unwrap(),
            ours,
        )
    });
    let mut served = 0;
    for line in script.split(|&byte| byte == b'\n').take(32) {
        let Some((&choice, bytes)) = line.split_first().filter(|_| line.len() < 500) else {
            continue;
        };
        let who = usize::from(choice & 3);
        if choice & 12 == 12 {
            let (sender, text) = (who.to_string(), expand(bytes, DATAGRAMS, ""));
            supervisor
                .send(&LegacyEvent::Datagram {
                    sender,
                    process: 0,
                    user: USERS[who],
                    text,
                })
                .unwrap();
            server.hear_relay(&relay).unwrap();
            supervisor.receive::<LegacyResponse>().unwrap();
            continue;
        }
        let text = match choice & 12 {
            0 => format!(" {}", expand(bytes, MEMBERS, "")),
            _ => format!("{{\"\":0{}}}", expand(bytes, MEMBERS, ",")),
        };
        let (token, socket) = &clients[who];
        nix::unistd::write(socket, text.as_bytes()).unwrap();
        assert!(server.hear_client(*token));
        let (reply, _) = socket.receive::<Value>().unwrap();
        served += usize::from(reply["reply"].as_str().unwrap() != "refused");
        assert!(!socket.is_readable());
    }
    server.workers.all(|plane, _| {
        let mut claims = plane.switch().claims(WIRE).list_after(None).flatten();
        assert!(claims.all(|(range, holder, _)| range.first.port.is_some() || holder.user == 0));
    });
    while let Some(&token) = server.clients.keys().next() {
        server.dismiss(token);
    }
    for &id in server.switched.keys() {
        let left = server.workers.all(move |plane, _| {
            let switch = plane.switch();
            switch.claims(id).count()
                + switch.claims(id).groups().count()
                + switch.endpoints(id).count()
        });
        assert_eq!(left, 0);
    }
    served
}

#[test]
fn no_messages_panic_the_server_or_outlast_their_client() {
    let mut dice = fastrand::Rng::with_seed(5);
    let mut line = || {
        let request = (128_u8.next_multiple_of(MEMBERS.len() as u8)) + dice.u8(..11);
        let changes = Vec::from_iter((0..dice.u8(..3)).map(|_| dice.u8(120..)));
        [&[dice.u8(16..32), request][..], &changes, b"\n"].concat()
    };
    let mut script = || Vec::from_iter((0..32).flat_map(|_| line()));
    assert!((0..300).map(|_| messages(&script())).sum::<usize>() > 1000);
}

/// A refusal would be final, and a service that is claiming its port again would lose it.
#[test]
fn a_client_is_not_refused_because_the_supervisor_died() {
    let [(supervisor, ours), (client, theirs)] = [(); 2].map(|()| Seqpacket::pair().unwrap());
    let running = std::thread::spawn(move || {
        let mut server = server_under(ours);
        let tie = Tie::Control(Arc::new(theirs));
        server.admit(tie, None, 0).unwrap();
        server.run()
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
