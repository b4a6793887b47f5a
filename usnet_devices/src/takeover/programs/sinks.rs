//! Keeps the switch's firewall probes from the kernel's sockets.
//!
//! A probe must pass all of netfilter's hooks and then have no effect: no listener may answer it,
//! and no program may read it. So the ingress hook assigns it to a *sink*, a socket of ours that
//! drops everything, as TPROXY would. Raw sockets still get their copy.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use usnet_packet::{ETHERNET_HEADER_LEN, probe, protocol};
use usnet_sys::bpf::{Map, MapKind};
use usnet_sys::socket;

use super::assembler::Condition::{Equal, NotEqual};
use super::assembler::Register::{Context, R0, R7, R8, Stack};
use super::assembler::{Helper, Operation, Program, Width};
use super::flow_key::VERSIONS;
use super::skb;
use super::skb::{DROP, protocol_field, read};

const PROTOCOLS: [u8; 2] = [protocol::TCP, protocol::UDP];
/// The stack offset for bytes that are read from the frame.
const BYTES: i16 = -8;

/// A socket for each IP version and each of [`PROTOCOLS`], in that order.
pub(crate) struct Sinks {
    map: Map,
    _sockets: Vec<OwnedFd>,
}

impl Sinks {
    pub(crate) fn open() -> io::Result<Self> {
        let (map, mut sockets) = (Map::of_descriptors(MapKind::Sockets, 4)?, Vec::new());
        let kinds = [true, false].map(|ipv4| PROTOCOLS.map(|protocol| (ipv4, protocol)));
        for (place, &(ipv4, protocol)) in (0..).zip(kinds.as_flattened()) {
            if let Some(socket) = socket::sink(ipv4, protocol == protocol::TCP)? {
                map.set(place, socket.as_fd())?;
                sockets.push(socket);
            }
        }
        Ok(Self {
            map,
            _sockets: sockets,
        })
    }

    /// Writes code that assigns a probe to its sink, or drops it if that fails, and then continues.
    ///
    /// The packet's own protocol selects the sink, so a packet that imitates a probe is merely
    /// lost.
    pub(super) fn take_probes(&self, program: &mut Program) {
        recognise_probe(program);
        program.store(Width::U32, Stack, BYTES, R7);
        program.look_up(&self.map, BYTES);
        program.jump_if(R0, Equal, 0, "no sink");
        program.set(R7, R0);
        program.call(Helper::AssignSocket, &[Context.into(), R7.into(), 0.into()]);
        program.set(R8, R0);
        program.call(Helper::ReleaseSocket, &[R7.into()]);
        program.jump_if(R8, Equal, 0, "no probe");
        program.label("no sink");
        program.exit(DROP);
        program.label("no probe");
    }
}

/// Writes code that drops a probe and otherwise continues. The forwarder may still send probes just
/// after the hooks have switched to their fallback.
pub(super) fn drop_probes(program: &mut Program) {
    recognise_probe(program);
    program.exit(DROP);
    program.label("no probe");
}

/// Continues with the index of a probe's sink in `R7`, or jumps to `no probe`.
fn recognise_probe(program: &mut Program) {
    program.clear(BYTES, 8);
    for (first_sink, version) in [0, 2].into_iter().zip(VERSIONS) {
        let segment = ETHERNET_HEADER_LEN as i32 + version.header_len;
        let len = segment + probe::LEN as i32;
        program.jump_if_field(skb::LEN, NotEqual, len, "other version");
        let ethertype = protocol_field(version.ethertype);
        program.jump_if_field(skb::PROTOCOL, NotEqual, ethertype, "other version");
        let signature = segment + probe::SIGNATURE_OFFSET as i32;
        read(program, BYTES, signature, 8, "no probe");
        for (place, &word) in [0, 4].into_iter().zip(probe::SIGNATURE.as_chunks().0) {
            program.load(R0, Width::U32, Stack, BYTES + place);
            program.jump_if(R0, NotEqual, i32::from_ne_bytes(word), "no probe");
        }
        let field = ETHERNET_HEADER_LEN as i32 + i32::from(version.protocol);
        read(program, BYTES, field, 1, "no probe");
        program.load(R0, Width::U8, Stack, BYTES);
        program.set(R7, first_sink);
        for protocol in PROTOCOLS {
            program.jump_if(R0, Equal, protocol, "probe");
            program.apply(R7, Operation::Add, 1);
        }
        program.jump("no probe");
        program.label("other version");
    }
    program.jump("no probe");
    program.label("probe");
}
