//! The shield: a small stateful firewall in BPF that protects the kernel while no switch runs.
//!
//! It passes traffic to the ports that the operator has opened, link control traffic such as ARP,
//! and the packets of the kernel's own connections. Everything else is dropped without an RST, so
//! that services' connections survive until the next switch starts.

use std::io;

use usnet_packet::{ETHERNET_HEADER_LEN, TcpFlags, ethertype, protocol};
use usnet_sys::bpf::{Map, MapKind};
use usnet_sys::netlink::tc::Direction;

use super::assembler::Condition::{Above, Below, Equal, HasAnyBitOf, NotEqual};
use super::assembler::Register::{Context, R0, R1, R7, R8, R9, Stack};
use super::assembler::{Helper, Label, Operand, Operation, Program, Width};
use super::flow_key::{IDENTIFICATION, IP_HEADER, IpVersion, Origin, TRANSPORT, VERSIONS, flow};
use super::rules::{END_OF_LOCALS, RuleSet, RuleTries};
use super::skb;
use super::skb::{PACKET_HOST, PACKET_LOOPBACK, drop_or_pass, protocol_field, read};

/// The most flows that are remembered. The least recently used one is evicted.
const MAX_FLOWS: u32 = 65_536;
/// The most fragmented datagrams to track. A separate map keeps them from evicting flows.
const MAX_DATAGRAMS: u32 = 4096;
/// How long a flow outlives the kernel's last packet on it, in seconds.
const FLOW_TIMEOUT_SECS: i32 = 180;

/// The stack offset of scratch space for BPF helpers' arguments. Nothing lies below it.
const SCRATCH: i16 = END_OF_LOCALS - 64;
/// Where a TCP header has its flags.
const TCP_FLAGS: i16 = 13;
const TCP: i32 = protocol::TCP as i32;
const UDP: i32 = protocol::UDP as i32;

/// The maps that the shield's programs use.
pub(crate) struct Shield {
    rules: RuleTries,
    /// When the kernel last sent a packet on each flow. It lets replies through where there is no
    /// connected socket: containers behind NAT, WireGuard, ping.
    flows: Map,
    /// When the first fragment of each accepted datagram passed.
    datagrams: Map,
}

impl Shield {
    pub(crate) fn new(sets: &[RuleSet]) -> io::Result<Self> {
        Ok(Self {
            rules: RuleTries::new(sets)?,
            flows: Map::new(MapKind::LruHash, flow::LEN as u32, 8, MAX_FLOWS)?,
            datagrams: Map::new(MapKind::LruHash, flow::LEN as u32, 8, MAX_DATAGRAMS)?,
        })
    }

    pub(super) fn write(&self, program: &mut Program, direction: Direction) {
        program.clear(SCRATCH, -SCRATCH);
        match direction {
            Direction::Ingress => self.filter(program),
            Direction::Egress => {
                self.rules.choose_set(program);
                for_each_version(program, |program, version| self.learn(program, version));
                program.jump("pass");
                drop_or_pass(program);
            }
        }
    }

    fn learn(&self, program: &mut Program, version: IpVersion) {
        version.read_addresses(program, Origin::Host, "pass");
        program.jump_if(R9, HasAnyBitOf, version.later_fragment, "pass");
        version.read_ports(program, Origin::Host, "pass", "pass");
        key_dhcp_by_ports(program, version);
        program.jump_if(R8, NotEqual, TCP, "expects an answer");
        // The peer of a relayed connection knows other sequence numbers than the kernel's.
        self.rules.search(program, version, "not relayed");
        program.label("not relayed");
        load_tcp_flags(program, "pass");
        program.jump_if(R0, HasAnyBitOf, TcpFlags::RST, "pass");
        program.label("expects an answer");
        remember(program, &self.flows);
    }

    fn filter(&self, program: &mut Program) {
        program.jump_if_field(skb::PKT_TYPE, Equal, PACKET_LOOPBACK, "pass");
        self.rules.choose_set(program);
        for_each_version(program, |program, version| self.filter_ip(program, version));
        program.load(R0, Width::U32, Context, skb::PROTOCOL);
        program.jump_if(R0, Equal, protocol_field(ethertype::ARP), "pass");
        program.jump_if(R0, Equal, protocol_field(ethertype::EAPOL), "pass");
        drop_or_pass(program);
    }

    fn filter_ip(&self, program: &mut Program, version: IpVersion) {
        version.read_addresses(program, Origin::Peer, "drop");
        program.jump_if(R9, HasAnyBitOf, version.later_fragment, "later fragment");
        version.read_ports(program, Origin::Peer, "rules", "drop");
        program.label("rules");
        self.rules.search(program, version, "not opened");
        jump_unless_routed(program, version, "accept");

        program.label("not opened");
        program.jump_if(R8, Equal, version.icmp, "icmp");
        program.jump_if(R8, Equal, UDP, "udp");
        program.jump_if(R8, Equal, TCP, "tcp");
        if version.number == 4 {
            pass_igmp_query(program, version);
        }
        find(program, &self.flows, "accept");

        program.label("udp");
        jump_if_connected(program, version, Helper::LookupUdp, "accept");
        key_dhcp_by_ports(program, version);
        find(program, &self.flows, "accept");

        program.label("tcp");
        load_tcp_flags(program, "drop");
        // Drop a SYN even on a known flow: it would open a new connection to a listener on that
        // port.
        program.apply(R0, Operation::And, TcpFlags::SYN | TcpFlags::ACK);
        program.jump_if(R0, Equal, TcpFlags::SYN, "drop");
        jump_if_connected(program, version, Helper::LookupTcp, "accept");
        find(program, &self.flows, "accept");

        program.label("icmp");
        self.filter_icmp(program, version);

        // Only the first fragment has the ports. Later fragments pass if the first one has passed.
        program.label("later fragment");
        key_by_datagram(program);
        find(program, &self.datagrams, "pass");
        program.label("accept");
        program.jump_if(R9, Equal, 0, "pass");
        key_by_datagram(program);
        remember(program, &self.datagrams);
    }

    fn filter_icmp(&self, program: &mut Program, version: IpVersion) {
        const MLD_QUERY: i32 = 130;
        const ROUTER_SOLICITATION: i32 = 133;
        const NEIGHBOUR_ADVERTISEMENT: i32 = 136;
        program.load(R0, Width::U8, Stack, TRANSPORT);
        program.jump_if(R0, NotEqual, version.echo_reply, "no echo");
        find(program, &self.flows, "accept");
        program.label("no echo");
        program.jump_if(R9, NotEqual, 0, "drop");
        for &error in version.errors {
            program.jump_if(R0, Equal, error, "error");
        }
        if version.number == 6 {
            program.jump_if(R0, NotEqual, MLD_QUERY, "no query");
            pass_with_hop_limit(program, version, 1);
            program.label("no query");
            program.jump_if(R0, Below, ROUTER_SOLICITATION, "drop");
            program.jump_if(R0, Above, NEIGHBOUR_ADVERTISEMENT, "drop");
            pass_with_hop_limit(program, version, 255);
        } else {
            program.jump("drop");
        }

        program.label("error");
        program.apply(R7, Operation::Add, 8);
        version.read_addresses(program, Origin::Host, "drop");
        version.read_ports(program, Origin::Host, "drop", "drop");
        find(program, &self.flows, "pass");
    }
}

/// Stores the current time under the key on the stack, and passes the packet.
fn remember(program: &mut Program, map: &Map) {
    program.call(Helper::Nanoseconds, &[]);
    program.store(Width::U64, Stack, SCRATCH, R0);
    let [key, value] = [flow::KEY, SCRATCH].map(Operand::Local);
    program.call(Helper::MapUpdate, &[map.into(), key, value, 0.into()]);
    program.jump("pass");
}

/// Jumps to `live` if the key on the stack is in the map and has not timed out, and otherwise to
/// `drop`.
fn find(program: &mut Program, map: &Map, live: Label) {
    program.look_up(map, flow::KEY);
    program.jump_if(R0, Equal, 0, "drop");
    program.load(R7, Width::U64, R0, 0);
    program.set(R1, FLOW_TIMEOUT_SECS);
    program.apply(R1, Operation::Multiply, 1_000_000_000);
    program.apply(R7, Operation::Add, R1);
    program.call(Helper::Nanoseconds, &[]);
    program.jump_if(R0, Below, R7, live);
    program.jump("drop");
}

fn pass_with_hop_limit(program: &mut Program, version: IpVersion, hop_limit: i32) {
    program.jump_if_byte(IP_HEADER + version.hop_limit, Equal, hop_limit, "pass");
    program.jump("drop");
}

/// Calls `write` for each IP version, with `R7` at the IP header. Its code must end in a jump.
fn for_each_version(program: &mut Program, write: impl Fn(&mut Program, IpVersion)) {
    for version in VERSIONS {
        let ethertype = protocol_field(version.ethertype);
        program.jump_if_field(skb::PROTOCOL, NotEqual, ethertype, "other version");
        program.set(R7, ETHERNET_HEADER_LEN as i32);
        write(program, version);
        program.label("other version");
    }
}

fn load_tcp_flags(program: &mut Program, short: Label) {
    read(program, TRANSPORT, R7, i32::from(TCP_FLAGS) + 1, short);
    program.load(R0, Width::U8, Stack, TRANSPORT + TCP_FLAGS);
}

/// Turns the flow's key into a datagram's: the IP identification replaces the ports.
fn key_by_datagram(program: &mut Program) {
    program.copy(flow::REMOTE_PORT, IDENTIFICATION, 4);
}

fn pass_igmp_query(program: &mut Program, version: IpVersion) {
    const QUERY: i32 = 0x11;
    program.jump_if(R8, NotEqual, protocol::IGMP, "no query");
    program.jump_if(R9, NotEqual, 0, "drop");
    read(program, TRANSPORT, R7, 8, "drop");
    program.jump_if_byte(TRANSPORT, NotEqual, QUERY, "drop");
    pass_with_hop_limit(program, version, 1);
    program.label("no query");
}

/// Clears the addresses in a DHCP client's flow key: a reply's differ from its request's.
fn key_dhcp_by_ports(program: &mut Program, version: IpVersion) {
    let (server, client) = version.dhcp_ports;
    program.jump_if(R8, NotEqual, UDP, "no dhcp");
    program.load_big_endian(R0, flow::REMOTE_PORT);
    program.load_big_endian(R1, flow::LOCAL_PORT);
    program.jump_if(R0, NotEqual, server, "no dhcp");
    program.jump_if(R1, NotEqual, client, "no dhcp");
    program.clear(flow::REMOTE, flow::REMOTE_PORT - flow::REMOTE);
    program.label("no dhcp");
}

/// Jumps to `label` unless the kernel would forward the packet. Open ports apply only to packets
/// for the host itself.
fn jump_unless_routed(program: &mut Program, version: IpVersion, label: Label) {
    // Offsets in `struct bpf_fib_lookup`.
    const IFINDEX: i16 = 8;
    const SOURCE: i16 = 16;
    const DESTINATION: i16 = 32;
    // `BPF_FIB_LKUP_RET_*`.
    const NOT_FORWARDED: i32 = 4;
    const FORWARDING_DISABLED: i32 = 5;
    // The kernel forwards only frames for its own Ethernet address.
    program.jump_if_field(skb::PKT_TYPE, NotEqual, PACKET_HOST, label);
    program.store(Width::U8, Stack, SCRATCH, version.family);
    program.load(R0, Width::U32, Context, skb::IFINDEX);
    program.store(Width::U32, Stack, SCRATCH + IFINDEX, R0);
    program.copy(SCRATCH + SOURCE, flow::REMOTE, version.address_len);
    program.copy(SCRATCH + DESTINATION, flow::LOCAL, version.address_len);
    let arguments = [Context.into(), Operand::Local(SCRATCH), 64.into(), 0.into()];
    program.call(Helper::FibLookup, &arguments);
    program.jump_if(R0, Equal, NOT_FORWARDED, label);
    program.jump_if(R0, Equal, FORWARDING_DISABLED, label);
}

/// Jumps if the kernel has a socket that is connected to the packet's sender.
fn jump_if_connected(program: &mut Program, version: IpVersion, lookup: Helper, label: Label) {
    /// The offset of `state` in `struct bpf_sock`.
    const STATE: i16 = 72;
    // The states of sockets without a peer.
    const CLOSED: i32 = 7;
    const LISTENING: i32 = 10;
    const THIS_NAMESPACE: i32 = -1;
    let len = version.address_len;
    program.copy(SCRATCH, flow::REMOTE, len);
    program.copy(SCRATCH + len, flow::LOCAL, len);
    program.copy(SCRATCH + 2 * len, flow::REMOTE_PORT, 4);
    let (tuple, tuple_len) = (Operand::Local(SCRATCH), i32::from(2 * len + 4));
    let (namespace, flags) = (THIS_NAMESPACE.into(), 0.into());
    let arguments = [Context.into(), tuple, tuple_len.into(), namespace, flags];
    program.call(lookup, &arguments);
    program.jump_if(R0, Equal, 0, "not connected");
    program.load(R7, Width::U32, R0, STATE);
    program.call(Helper::ReleaseSocket, &[R0.into()]);
    program.jump_if(R7, Equal, CLOSED, "not connected");
    program.jump_if(R7, NotEqual, LISTENING, label);
    program.label("not connected");
}
