//! BPF code that reads a packet's addresses, protocol and ports into a flow's key on the stack.

use usnet_packet::{ethertype, protocol};

use super::assembler::Condition::{Equal, NotEqual};
use super::assembler::Register::{R0, R7, R8, R9, Stack};
use super::assembler::{Label, Operation, Program, Width};
use super::skb::read;

/// The stack offsets of a flow's key. It starts with the IPv6 form of `struct bpf_sock_tuple`, as
/// seen in an arriving packet.
pub(super) mod flow {
    pub(crate) const KEY: i16 = -40;
    pub(crate) const LEN: i16 = 40;
    pub(crate) const REMOTE: i16 = KEY;
    pub(crate) const LOCAL: i16 = KEY + 16;
    pub(crate) const REMOTE_PORT: i16 = KEY + 32;
    pub(crate) const LOCAL_PORT: i16 = KEY + 34;
    pub(crate) const PROTOCOL: i16 = KEY + 36;
    pub(crate) const VERSION: i16 = KEY + 37;
}

/// The stack offset of a copy of the IP header.
pub(super) const IP_HEADER: i16 = flow::KEY - 40;
/// The stack offset of a copy of the transport header's first bytes.
pub(super) const TRANSPORT: i16 = IP_HEADER - 16;
/// The stack offset of a copy of the IP identification.
pub(super) const IDENTIFICATION: i16 = TRANSPORT - 8;

/// What differs between IPv4 and IPv6. Offsets are in the IP header.
#[derive(Clone, Copy)]
pub(super) struct IpVersion {
    pub(super) number: i32,
    pub(super) family: i32,
    pub(super) ethertype: u16,
    pub(super) header_len: i32,
    pub(super) address_len: i16,
    pub(super) protocol: i16,
    pub(super) hop_limit: i16,
    /// The fragment offset's bits in the fragment field. They are zero only in the first fragment.
    pub(super) later_fragment: i32,
    pub(super) icmp: i32,
    pub(super) echo_request: i32,
    pub(super) echo_reply: i32,
    pub(super) errors: &'static [i32],
    /// The server's port and the client's.
    pub(super) dhcp_ports: (i32, i32),
}

pub(super) const VERSIONS: [IpVersion; 2] = [
    IpVersion {
        number: 4,
        family: libc::AF_INET,
        ethertype: ethertype::IPV4,
        header_len: 20,
        address_len: 4,
        protocol: 9,
        hop_limit: 8,
        later_fragment: 0x1fff,
        icmp: protocol::ICMP as i32,
        echo_request: 8,
        echo_reply: 0,
        errors: &[3, 11, 12],
        dhcp_ports: (67, 68),
    },
    IpVersion {
        number: 6,
        family: libc::AF_INET6,
        ethertype: ethertype::IPV6,
        header_len: 40,
        address_len: 16,
        protocol: 6,
        hop_limit: 7,
        later_fragment: 0xfff8,
        icmp: protocol::ICMPV6 as i32,
        echo_request: 128,
        echo_reply: 129,
        errors: &[1, 2, 3, 4],
        dhcp_ports: (547, 546),
    },
];

/// Who sent a packet.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    Peer,
    Host,
}

impl Origin {
    /// The stack offsets for the packet's source and destination, given those of the remote and the
    /// local end.
    fn order(self, remote: i16, local: i16) -> [i16; 2] {
        match self {
            Self::Peer => [remote, local],
            Self::Host => [local, remote],
        }
    }
}

impl IpVersion {
    /// Reads the IP header at offset `R7` of the frame, or jumps to `bad`. Afterwards `R7` is the
    /// offset of the transport header, `R8` its protocol, and `R9` zero unless it is a fragment.
    ///
    /// IP options are accepted only on IGMP and ICMPv6, and only with a router alert's length.
    pub(super) fn read_addresses(self, program: &mut Program, sender: Origin, bad: Label) {
        program.clear(flow::KEY, flow::LEN);
        read(program, IP_HEADER, R7, self.header_len, bad);
        let source = IP_HEADER + self.header_len as i16 - 2 * self.address_len;
        let [first, second] = sender.order(flow::REMOTE, flow::LOCAL);
        program.copy(first, source, self.address_len);
        program.copy(second, source + self.address_len, self.address_len);
        program.load(R8, Width::U8, Stack, IP_HEADER + self.protocol);
        program.apply(R7, Operation::Add, self.header_len);
        match self.number {
            4 => read_rest_of_ipv4(program, bad),
            _ => read_extension_header(program, bad),
        }
        program.store(Width::U8, Stack, flow::PROTOCOL, R8);
        program.store(Width::U8, Stack, flow::VERSION, self.number);
    }

    /// Reads the ports at offset `R7`, or an echo's identifier. Jumps to `no_flow` for other ICMP,
    /// and to `bad` if the packet is too short.
    pub(super) fn read_ports(
        self,
        program: &mut Program,
        sender: Origin,
        no_flow: Label,
        bad: Label,
    ) {
        for with_ports in (0..=u8::MAX).filter(|&it| protocol::has_ports(it)) {
            program.jump_if(R8, Equal, with_ports, "has ports");
        }
        program.jump_if(R8, NotEqual, self.icmp, "ports are read");
        read(program, TRANSPORT, R7, 8, bad);
        let echo = match sender {
            Origin::Peer => self.echo_reply,
            Origin::Host => self.echo_request,
        };
        program.jump_if_byte(TRANSPORT, NotEqual, echo, no_flow);
        program.copy(flow::LOCAL_PORT, TRANSPORT + 4, 2);
        program.jump("ports are read");

        program.label("has ports");
        read(program, TRANSPORT, R7, 8, bad);
        let [first, second] = sender.order(flow::REMOTE_PORT, flow::LOCAL_PORT);
        program.copy(first, TRANSPORT, 2);
        program.copy(second, TRANSPORT + 2, 2);
        program.label("ports are read");
    }
}

fn read_rest_of_ipv4(program: &mut Program, bad: Label) {
    const NO_OPTIONS: i32 = 0x45;
    const ONE_OPTION: i32 = 0x46;
    const MORE_FRAGMENTS_AND_OFFSET: i32 = 0x3fff;
    program.load(R0, Width::U8, Stack, IP_HEADER);
    program.jump_if(R0, Equal, NO_OPTIONS, "options are skipped");
    program.jump_if(R0, NotEqual, ONE_OPTION, bad);
    program.jump_if(R8, NotEqual, protocol::IGMP, bad);
    program.apply(R7, Operation::Add, 4);
    program.label("options are skipped");
    program.copy(IDENTIFICATION, IP_HEADER + 4, 2);
    program.load_big_endian(R9, IP_HEADER + 6);
    program.apply(R9, Operation::And, MORE_FRAGMENTS_AND_OFFSET);
}

/// Skips one eight-byte hop-by-hop or fragment header. Any other extension header is treated as the
/// packet's protocol, which no rule opens.
fn read_extension_header(program: &mut Program, bad: Label) {
    const HOP_BY_HOP: i32 = 0;
    const FRAGMENT: i32 = 44;
    program.set(R9, 0);
    program.jump_if(R8, Equal, HOP_BY_HOP, "extension");
    program.jump_if(R8, NotEqual, FRAGMENT, "no extension");
    program.label("extension");
    read(program, TRANSPORT, R7, 8, bad);
    program.apply(R7, Operation::Add, 8);
    program.set(R0, R8);
    program.load(R8, Width::U8, Stack, TRANSPORT);
    program.jump_if(R0, Equal, FRAGMENT, "fragment header");
    program.jump_if(R8, NotEqual, protocol::ICMPV6, bad);
    program.jump_if_byte(TRANSPORT + 1, NotEqual, 0, bad);
    program.jump("no extension");
    program.label("fragment header");
    program.copy(IDENTIFICATION, TRANSPORT + 4, 4);
    program.load_big_endian(R9, TRANSPORT + 2);
    program.label("no extension");
}
