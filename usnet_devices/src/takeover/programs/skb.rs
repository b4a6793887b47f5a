//! What a tc program sees of a frame (`struct __sk_buff`), and the verdicts that it can return.

use super::assembler::Condition::NotEqual;
use super::assembler::Register::{Context, R0};
use super::assembler::{Helper, Label, Operand, Program};

// Offsets of its fields.
pub(super) const LEN: i16 = 0;
pub(super) const PKT_TYPE: i16 = 4;
pub(super) const MARK: i16 = 8;
pub(super) const PROTOCOL: i16 = 16;
pub(super) const VLAN_PRESENT: i16 = 20;
pub(super) const VLAN_TCI: i16 = 24;
pub(super) const PRIORITY: i16 = 32;
pub(super) const IFINDEX: i16 = 40;

// Values of `pkt_type`. `PACKET_LOOPBACK` marks the kernel's local copy of a broadcast or
// multicast that it sent; no frame from the wire has it.
pub(super) const PACKET_HOST: i32 = 0;
pub(super) const PACKET_OTHERHOST: i32 = 3;
pub(super) const PACKET_LOOPBACK: i32 = 5;

/// `TC_ACT_UNSPEC` and `TCX_NEXT`: continue with other programs' hooks.
pub(super) const CONTINUE: i32 = -1;
/// `TC_ACT_SHOT`.
pub(super) const DROP: i32 = 2;

/// Ends a program with the labels `drop` and `pass`.
pub(super) fn drop_or_pass(program: &mut Program) {
    program.label("drop");
    program.exit(DROP);
    program.label("pass");
    program.exit(CONTINUE);
}

/// Copies `len` bytes at `from` in the frame to `to` on the stack, or jumps to `bad`.
pub(super) fn read(program: &mut Program, to: i16, from: impl Into<Operand>, len: i32, bad: Label) {
    let arguments = [Context.into(), from.into(), Operand::Local(to), len.into()];
    program.call(Helper::LoadBytes, &arguments);
    program.jump_if(R0, NotEqual, 0, bad);
}

/// The value that the [`PROTOCOL`] field has for an EtherType.
pub(super) fn protocol_field(ethertype: u16) -> i32 {
    ethertype.to_be().into()
}
