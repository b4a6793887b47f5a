//! A fuzz harness that turns any bytes into clients' messages to a real forwarder, in both control
//! protocols. A stand-in for the supervisor grants every privileged request.

use std::cell::RefCell;
use std::sync::Arc;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use serde_json::Value;
use usnet_packet::Vlan;
use usnet_packet::host::Interface;
use usnet_sys::Seqpacket;
use usnetd::control::{ClientKind, Nic};
use usnetd::forwarder::Forwarder;
use usnetd::ipc::{Command, ForwarderConfig, LegacyEvent, LegacyResponse, PrivilegedReply};
use usnetd::legacy;
use usnetd::switch::InterfaceId;

const WIRE: InterfaceId = InterfaceId(0);
/// The first id after those of the NICs.
const VLAN: InterfaceId = InterfaceId(16);
const USERS: [u32; 4] = [0, 1000, 1000, 1001];

/// Members of a JSON request. A script's byte from 128 up stands for one of these, and any other
/// byte for itself. The first 11 are whole requests. The rest modify one, since a repeated name
/// overrides.
pub const MEMBERS: &[&str] = &[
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
    r#""stack":18446744073709551615,"addresses":["198.51.100.7"]"#,
    r#""request":"update","claim":[{"protocol":"tcp","address":"::","port":80,"socket":9,"keep":true}]"#,
    r#""request":"update","release":[{"protocol":"tcp","address":"::","port":80}]"#,
    r#""after":{"protocol":"tcp","address":"0.0.0.0","port":1}"#,
    r#""stack":1,"inspectable":true"#,
    r#""request":"inspect","endpoint":0"#,
    r#""request":"report","inspections_read":255,"counters":{"TcpInSegs":1,"x":2}"#,
];
/// The same for the prototype's protocol.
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

thread_local! {
    static FORWARDER: RefCell<Forwarder> = {
        let (supervisor, ours) = Seqpacket::pair().unwrap();
        std::thread::spawn(move || {
            while let Ok((report, _)) = supervisor.receive::<Value>() {
                let granted = match report["Request"]["AuthoriseBinds"]["binds"].as_array() {
                    Some(binds) => PrivilegedReply::Binds(vec![Ok(true); binds.len()]),
                    None => PrivilegedReply::Done,
                };
                supervisor.send(&Command::PrivilegedReply(Ok(granted))).unwrap();
            }
        });
        RefCell::new(forwarder(ours))
    };
}

/// An unconfined forwarder with two workers, a NIC `wire` without queues, and a VLAN `seven` on that.
pub fn forwarder(supervisor: Seqpacket) -> Forwarder {
    let mut config = ForwarderConfig::default();
    config.settings.workers = 2;
    let mut forwarder = Forwarder::new(supervisor, config).unwrap();
    let interface = |name: &str, index| Interface {
        name: name.into(),
        index,
        mac: [2; 6],
        mtu: 1500,
    };
    let vlan = Vlan {
        protocol: 0x8100,
        id: 7,
    };
    let (registry, wire) = (&mut forwarder.registry, interface("wire", 1));
    registry
        .open_nic(WIRE, Nic::default(), wire.clone(), Default::default())
        .unwrap();
    let vlans = vec![(vlan, interface("seven", 2))];
    registry.update_nic(WIRE, wire, vlans, Vec::new()).unwrap();
    forwarder
}

fn expand(bytes: &[u8], words: &[&str], separator: &str) -> String {
    let word = |&byte: &u8| match byte {
        128.. => format!("{separator}{}", words[usize::from(byte) % words.len()]),
        _ => char::from(byte).into(),
    };
    bytes.iter().map(word).collect()
}

/// Sends one message for each line of `script`. A line's first byte selects the client and the protocol.
///
/// Checks that nothing panics, that each request gets exactly one reply, that only root can claim more
/// than one port at once, and that clients leave nothing behind. Returns how many requests succeeded.
pub fn run(script: &[u8]) -> usize {
    FORWARDER.with_borrow_mut(|forwarder| {
        let served = send_messages(forwarder, script);
        let registry = &mut forwarder.registry;
        registry.workers.all(|worker, _| {
            let mut claims = worker.switch().claims(WIRE).list_after(None).flatten();
            assert!(
                claims.all(|(range, holder, _)| range.first.port.is_some() || holder.user == 0)
            );
        });
        registry.remove_clients(|_| true);
        for id in [WIRE, VLAN] {
            let left = registry.workers.all(move |worker, _| {
                let switch = worker.switch();
                let claims = switch.claims(id);
                claims.count() + claims.groups().count() + switch.topology[id].endpoints.len()
            });
            assert_eq!(left, 0);
        }
        served
    })
}

fn send_messages(forwarder: &mut Forwarder, script: &[u8]) -> usize {
    let (relay, supervisor) = Seqpacket::pair().unwrap();
    let clients = USERS.map(|user| {
        let (ours, theirs) = Seqpacket::pair().unwrap();
        // As an accepted socket, it must not block.
        fcntl(&theirs, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
        let kind = ClientKind::Control(Arc::new(theirs));
        let id = forwarder.registry.clients.add(kind, None, user).unwrap();
        (id, ours)
    });
    let mut served = 0;
    for line in script.split(|&byte| byte == b'\n').take(32) {
        let Some((&choice, bytes)) = line.split_first().filter(|_| line.len() < 500) else {
            continue;
        };
        let who = usize::from(choice & 3);
        if choice & 12 == 12 {
            let datagram = LegacyEvent::Datagram {
                sender: who.to_string(),
                process: 0,
                user: USERS[who],
                text: expand(bytes, DATAGRAMS, ""),
            };
            supervisor.send(&datagram).unwrap();
            legacy::serve(&relay, &mut forwarder.registry).unwrap();
            supervisor.receive::<LegacyResponse>().unwrap();
            continue;
        }
        let text = match choice & 12 {
            0 => format!(" {}", expand(bytes, MEMBERS, "")),
            _ => format!("{{\"\":0{}}}", expand(bytes, MEMBERS, ",")),
        };
        let (id, socket) = &clients[who];
        nix::unistd::write(socket, text.as_bytes()).unwrap();
        assert!(forwarder.handle_event(id.0).unwrap());
        let (reply, _) = socket.receive::<Value>().unwrap();
        served += usize::from(reply["reply"].as_str().unwrap() != "refused");
        assert!(!socket.is_readable());
    }
    served
}
