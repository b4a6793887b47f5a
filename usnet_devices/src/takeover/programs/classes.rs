//! Keeps the mark and the priority of the kernel's packets, by which qdiscs and filters classify them.
//!
//! A frame loses both on its way through the switch. So the hook that diverts it notes them for its
//! flow, and the hook that lets it out sets them again.

use std::io;

use usnet_sys::bpf::{Map, MapKind};

use super::assembler::Condition::{Equal, HasAnyBitOf, NotEqual};
use super::assembler::Register::{Context, R0, R7, R8, R9, Stack};
use super::assembler::{Helper, Operand, Program, Width};
use super::flow_key::{IDENTIFICATION, Origin, VERSIONS, flow};
use super::skb::{self, protocol_field};

/// The most flows with a mark or a priority. The least recently used one is evicted.
const MAX_FLOWS: u32 = 16_384;
/// The fields that are kept, each with its offset in a map's value.
const FIELDS: [(i16, i16); 2] = [(skb::MARK, 0), (skb::PRIORITY, 4)];
/// The stack offset of a new value.
const VALUE: i16 = IDENTIFICATION - 8;

/// The mark and the priority of each flow's latest packet.
pub(crate) struct Classes(Map);

impl Classes {
    pub(crate) fn new() -> io::Result<Self> {
        Map::new(MapKind::LruHash, flow::LEN as u32, 8, MAX_FLOWS).map(Self)
    }

    /// Writes code that notes a frame's class, and then continues.
    pub(super) fn save(&self, program: &mut Program) {
        self.look_up(program);
        program.load(R7, Width::U32, Context, skb::MARK);
        program.load(R8, Width::U32, Context, skb::PRIORITY);
        program.jump_if(R0, Equal, 0, "new flow");
        program.store(Width::U32, R0, 0, R7);
        program.store(Width::U32, R0, 4, R8);
        program.jump("class is done");

        program.label("new flow");
        program.jump_if(R7, NotEqual, 0, "has a class");
        program.jump_if(R8, Equal, 0, "class is done");
        program.label("has a class");
        program.store(Width::U32, Stack, VALUE, R7);
        program.store(Width::U32, Stack, VALUE + 4, R8);
        let (key, value) = (Operand::Local(flow::KEY), Operand::Local(VALUE));
        program.call(Helper::MapUpdate, &[(&self.0).into(), key, value, 0.into()]);
        program.label("class is done");
    }

    /// Writes code that gives a frame its flow's class, and then continues.
    pub(super) fn restore(&self, program: &mut Program) {
        self.look_up(program);
        program.jump_if(R0, Equal, 0, "class is done");
        for (field, offset) in FIELDS {
            program.load(R7, Width::U32, R0, offset);
            program.store(Width::U32, Context, field, R7);
        }
        program.label("class is done");
    }

    /// Points `R0` at the flow's value or sets it to zero. Jumps to `class is done` unless it is IP.
    fn look_up(&self, program: &mut Program) {
        program.clear(VALUE, -VALUE);
        for version in VERSIONS {
            let ethertype = protocol_field(version.ethertype);
            program.jump_if_field(skb::PROTOCOL, NotEqual, ethertype, "other version");
            program.set(R7, usnet_packet::ETHERNET_HEADER_LEN as i32);
            version.read_addresses(program, Origin::Host, "class is done");
            program.jump_if(R9, HasAnyBitOf, version.later_fragment, "key is read");
            version.read_ports(program, Origin::Host, "key is read", "key is read");
            program.jump("key is read");
            program.label("other version");
        }
        program.jump("class is done");
        program.label("key is read");
        program.look_up(&self.0, flow::KEY);
    }
}
