//! The 2019 prototype's control protocol, byte for byte.

use std::fs;
use std::io::IoSliceMut;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;
use nix::sys::socket::{MsgFlags, UnixAddr, recvmsg};
use usnet_devices::backend::netmap::Registration;
use usnet_packet::{Batch, Pool, solicitation};
use usnet_sys::Seqpacket;
use usnet_testkit::frames::Sample;
use usnet_tests::rig::{CLIENT, Process, SERVER, Setup, TIMEOUT, Testbed, wait_until};

use crate::support::{at, echo, echo_frame, expect_hello, next_frame, send_hello};

const UDS: &str = r#"{"RequestUDS":["wire",1234]}"#;
const PIPE: &str = r#"{"RequestNetmapPipe":["wire",1234]}"#;
const FIELDS: &str = r#"{"dst_addr":{"Ipv4":"198.51.100.1"},"dst_port":7,"src_addr":null,"src_port":null,"protocol":17}"#;

fn socket_path(bed: &Testbed) -> PathBuf {
    bed.directory.path().join("usnetd.socket")
}

fn start(setup: Setup) -> (Testbed, Process) {
    let bed = Testbed::new(setup);
    let daemon = bed.daemon_with(&format!(
        "--allow-group 4000 --prototype-socket {}",
        socket_path(&bed).display()
    ));
    (bed, daemon)
}

fn add(fields: &str) -> String {
    format!(r#"{{"AddMatch":{fields}}}"#)
}

struct Client(UnixDatagram, PathBuf);

impl Client {
    fn new(bed: &Testbed, name: &str) -> Self {
        let socket = UnixDatagram::bind(bed.directory.path().join(name)).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self(socket, socket_path(bed))
    }

    fn send(&self, request: &str) {
        self.0.send_to(request.as_bytes(), &self.1).unwrap();
    }

    /// Checks where the reply comes from, and that only descriptors come with it.
    fn ask_for_bytes(&self, request: &str) -> (Vec<u8>, Vec<OwnedFd>) {
        self.send(request);
        let mut reply = vec![0; 65_536];
        let parts = &mut [IoSliceMut::new(&mut reply)];
        let peeked =
            recvmsg::<UnixAddr>(self.0.as_raw_fd(), parts, None, MsgFlags::MSG_PEEK).unwrap();
        let (len, has_more) = (peeked.bytes, peeked.flags.contains(MsgFlags::MSG_CTRUNC));
        assert_eq!(peeked.address.unwrap().path(), Some(&*self.1));
        let mut descriptors = Vec::new();
        let _ = Seqpacket::from(OwnedFd::from(self.0.try_clone().unwrap()))
            .receive_into::<()>(&mut descriptors);
        assert_eq!(descriptors.len(), usize::from(has_more));
        reply.truncate(len);
        (reply, descriptors)
    }

    fn ask(&self, request: &str) -> String {
        let (reply, descriptors) = self.ask_for_bytes(request);
        assert!(descriptors.is_empty());
        String::from_utf8(reply).unwrap()
    }

    fn channel(&self) -> UnixDatagram {
        let (reply, mut descriptors) = self.ask_for_bytes(UDS);
        assert_eq!(reply, b"$");
        descriptors.remove(0).into()
    }
}

pub(crate) fn a_stack_written_for_the_prototype_works(setup: Setup) {
    let (bed, _daemon) = start(setup);
    let client = Client::new(&bed, "client");
    let channel = client.channel();
    let _its_kernel_socket = bed
        .server
        .inside(|| std::net::UdpSocket::bind("0.0.0.0:7"))
        .unwrap();
    assert_eq!(client.ask(&add(FIELDS)), "OK");
    let peer = send_hello(&bed, 7);
    echo_frame(&channel);
    expect_hello(&peer);

    // The stack does its own ARP, and gets replies on a port for which it added no match.
    let mac = bed.status().interface.mac;
    channel
        .send(&solicitation(mac, SERVER[0], CLIENT[0], &mut Pool::default()).unwrap())
        .unwrap();
    let peers_mac = next_frame(&channel, [8, 6])[6..12].try_into().unwrap();
    let hello =
        Sample::udp("198.51.100.1:5555", &peer.local_addr().unwrap().to_string()).payload(b"hello");
    channel
        .send(
            &Sample {
                macs: (mac, peers_mac),
                ..hello
            }
            .frame(),
        )
        .unwrap();
    expect_hello(&peer);
    peer.send_to(b"again", at(SERVER[0], 5555)).unwrap();
    assert_eq!(&next_frame(&channel, [8, 0])[42..47], b"again");

    let narrowed = r#"{"dst_addr":{"Ipv6":"2001:db8::1"},"dst_port":9,"src_addr":{"Ipv6":"2001:db8::2"},"protocol":6}"#;
    assert_eq!(client.ask(&add(narrowed)), "OK");
    let used = r#"{"QueryUsedPortsAnswer":{"listening":[[17,{"Ipv4":"198.51.100.1"},7]],"connected":[[6,{"Ipv6":"2001:db8::1"},9],[17,{"Ipv4":"198.51.100.1"},5555]]}}"#;
    assert_eq!(client.ask(r#""QueryUsedPorts""#), used);

    let rival = Client::new(&bed, "rival");
    let _channel = rival.channel();
    assert_eq!(rival.ask(&add(FIELDS)), "ER");
    client.send(&format!(r#"{{"RemoveMatch":{FIELDS}}}"#));
    assert_eq!(rival.ask(&add(FIELDS)), "OK");
    client.send(r#""DeleteClient""#);
    rival.send(r#""DeleteClient""#);
    assert_eq!(
        client.ask(r#""QueryUsedPorts""#),
        r#"{"QueryUsedPortsAnswer":{"listening":[],"connected":[]}}"#
    );
    assert_eq!(
        client.ask_for_bytes(PIPE).0.len(),
        if setup.backend == "netmap" { 60 } else { 2 }
    );
}

pub(crate) fn a_pipe_comes_with_the_kernels_nmreq() {
    let (bed, _daemon) = start(Setup::NETMAP);
    let client = Client::new(&bed, "client");
    let (nmreq, mut descriptors) = client.ask_for_bytes(PIPE);
    assert_eq!(&nmreq[..5], b"wire\0");
    let mut pipe = usnet_devices::backend::netmap::open(
        &Registration::try_from(nmreq).unwrap(),
        descriptors.remove(0),
        1500,
    )
    .unwrap();
    assert_eq!(client.ask(&add(FIELDS)), "OK");
    let (_peer, mut batch) = (send_hello(&bed, 7), Batch::default());
    wait_until("the datagram", || {
        pipe.receive[0]
            .dequeue(&mut batch, &mut Pool::default())
            .unwrap();
        batch
            .drain()
            .any(|frame| frame.get(42..47) == Some(b"hello"))
    });
}

pub(crate) fn bad_requests_get_er_or_are_counted_and_claim_nothing() {
    let (bed, _daemon) = start(Setup::PACKET);
    let client = Client::new(&bed, "client");
    assert_eq!(client.ask(&add(FIELDS)), "ER", "it has no channel");
    assert_eq!(client.ask(&UDS.replace("wire", "eth9")), "ER");
    let _channel = client.channel();
    for (good, bad) in [
        ("198.51.100.1", "198.51.100"),
        ("198.51.100.1", "0.0.0.0"),
        (r#""src_addr":null"#, r#""src_addr":{"Ipv4":"nonsense"}"#),
        (r#""src_addr":null"#, r#""src_addr":{"Ipv4":"0.0.0.0"}"#),
        (r#""src_port":null"#, r#""src_port":5"#),
        ("dst_port", "dstport"),
        (":7,", ":70000,"),
        (FIELDS, "\u{0}"),
    ] {
        assert_eq!(client.ask(&add(&FIELDS.replace(good, bad))), "ER", "{bad}");
    }
    client.send(&" ".repeat(50_000));
    UnixDatagram::unbound()
        .unwrap()
        .send_to(UDS.as_bytes(), socket_path(&bed))
        .unwrap();
    assert_eq!(client.ask(""), "ER");
    let status = bed.control().status().unwrap();
    assert_eq!(
        (
            status.prototype["malformed"],
            status.prototype["refused"],
            status.interfaces[0].claims
        ),
        (8, 5, 0)
    );
    assert_eq!(
        client.ask(&add(r#"{"dst_addr":{"Ipv4":"198.51.100.1"},"protocol":1}"#)),
        "OK"
    );
}

pub(crate) fn a_client_that_never_reads_blocks_nobody() {
    let (bed, _daemon) = start(Setup::PACKET);
    let (never_reads, client) = (Client::new(&bed, "hog"), Client::new(&bed, "client"));
    // For a connected socket, only the daemon's send buffer limits the queue.
    never_reads.0.connect(&never_reads.1).unwrap();
    let _channel = client.channel();
    for _ in 0..100 {
        (0..20).for_each(|_| never_reads.send(r#""QueryUsedPorts""#));
        assert_eq!(client.ask(&add(FIELDS)), "OK");
    }
    assert!(bed.control().status().unwrap().prototype["unanswered"] > 1900);
    let _service = bed.service("serve [::]:80");
    echo(&bed.client, at(SERVER[0], 80), 1000);
}

pub(crate) fn a_dead_client_is_noticed_and_only_root_claims_a_protocol() {
    let (bed, _daemon) = start(Setup::PACKET);
    let own = bed.directory.path().join("own");
    fs::create_dir(&own).unwrap();
    std::os::unix::fs::chown(&own, Some(4001), None).unwrap();
    let script = "import os, socket, sys, signal\ns = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)\ns.bind(os.path.abspath('client'))\n\
                  for request in sys.argv[2:]: s.sendto(request.encode(), sys.argv[1]); print(s.recv(9).decode(), end=' ', flush=True)\n\
                  print('done', flush=True)\nsignal.pause()";
    let mut python = Command::new("/usr/bin/python3");
    python.args(["-c", script]).arg(socket_path(&bed)).args([
        UDS,
        &add(&FIELDS.replace(":7,", ":7000,")),
        &add(&FIELDS.replace(":7,", ":null,")),
    ]);
    python.current_dir(own).uid(4001).gid(4000);
    let mut client = bed.server.spawn(&mut python);
    client.wait_for_text("done");
    assert_eq!(
        (&*client.stdout(), bed.status().claims),
        ("$ OK ER done\n", 1)
    );
    client.stop(Signal::SIGKILL);
    wait_until("its removal", || {
        (bed.status().endpoints, bed.status().claims) == (0, 0)
    });
}
