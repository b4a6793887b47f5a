//! The BPF programs that steer frames. They read what the kernel has noted about a frame, such as
//! its mark or its queue. Only [`disown`] reads two bytes of the frame itself.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use crate::os::bpf::{self, Instruction, Map, ProgramKind};
use crate::packet::ethertype;

/// Marks a frame that the switch sent, to the wire or to the kernel. The hook that sees the mark
/// clears it, so routing and firewall rules never do.
pub(super) const SWITCHED: u32 = 0x7573_6e64;

/// The offsets of `mark` in `struct __sk_buff` and of `rx_queue_index` in `struct xdp_md`.
const MARK: i16 = 8;
const QUEUE: i16 = 16;
/// Those of `pkt_type` and `vlan_present` in `struct __sk_buff`.
const KIND: i16 = 4;
const HAS_TAG: i16 = 20;

/// `TC_ACT_UNSPEC`: go on to the operator's own filters.
const CONTINUE: i32 = -1;
const DISCARD: i32 = 2;
const XDP_PASS: i32 = 2;
const TO_EGRESS: i32 = 0;
const TO_INGRESS: i32 = 1;

const TAIL_CALL: Instruction = call(12);
const REDIRECT: Instruction = call(23);
const CHANGE_TYPE: Instruction = call(32);
const REDIRECT_MAP: Instruction = call(51);
const EXIT: Instruction = Instruction::new(0x95, 0, 0, 0, 0);

const fn call(helper: i32) -> Instruction {
    Instruction::new(0x85, 0, 0, 0, helper)
}

fn set(register: u8, value: i32) -> Instruction {
    Instruction::new(0xb7, register, 0, 0, value)
}

/// The context is in register 1.
fn read_context(register: u8, offset: i16) -> Instruction {
    Instruction::new(0x61, register, 1, offset, 0)
}

fn write_context(offset: i16, register: u8) -> Instruction {
    Instruction::new(0x63, 1, register, offset, 0)
}

fn skip_unless_equal(register: u8, value: i32, count: i16) -> Instruction {
    Instruction::new(0x55, register, 0, count, value)
}

fn set_to_map(register: u8, map: &Map) -> [Instruction; 2] {
    const MAP_DESCRIPTOR: u8 = 1;
    let descriptor = map.as_fd().as_raw_fd();
    [
        Instruction::new(0x18, register, MAP_DESCRIPTOR, 0, descriptor),
        Instruction::new(0, 0, 0, 0, 0),
    ]
}

fn redirect(interface: u32, direction: i32) -> [Instruction; 4] {
    [set(1, interface as i32), set(2, direction), REDIRECT, EXIT]
}

/// Lets a frame from the switch go on, and runs `otherwise` for any other.
fn unless_switched(otherwise: &[Instruction]) -> io::Result<OwnedFd> {
    let pass = [
        read_context(2, MARK),
        skip_unless_equal(2, SWITCHED as i32, 4),
        set(2, 0),
        write_context(MARK, 2),
        set(0, CONTINUE),
        EXIT,
    ];
    bpf::load(ProgramKind::TrafficControl, &[&pass, otherwise].concat())
}

/// Runs the program in `slot` of `programs`, or lets the frame go on if the slot is empty.
pub(super) fn gate(programs: &Map, slot: u32) -> io::Result<OwnedFd> {
    let rest = [set(3, slot as i32), TAIL_CALL, set(0, CONTINUE), EXIT];
    bpf::load(
        ProgramKind::TrafficControl,
        &[&set_to_map(2, programs)[..], &rest].concat(),
    )
}

/// Drops every frame.
pub(super) fn discard() -> io::Result<OwnedFd> {
    bpf::load(ProgramKind::TrafficControl, &[set(0, DISCARD), EXIT])
}

/// On the NIC's ingress: the kernel gets only what the switch gave it, and the copies of its own
/// broadcasts and multicasts that it loops back. No frame from a wire is of that kind.
pub(super) fn nic_ingress() -> io::Result<OwnedFd> {
    const LOOPED: i32 = 5;
    unless_switched(&[
        read_context(2, KIND),
        set(0, DISCARD),
        skip_unless_equal(2, LOOPED, 1),
        set(0, CONTINUE),
        EXIT,
    ])
}

/// On the ingress of a NIC under netmap's generic adapter, which gets a frame only after any VLAN
/// device has had its turn.
pub(super) fn untagged_only() -> io::Result<OwnedFd> {
    let code = [
        read_context(2, HAS_TAG),
        set(0, DISCARD),
        skip_unless_equal(2, 0, 1),
        set(0, CONTINUE),
        EXIT,
    ];
    bpf::load(ProgramKind::TrafficControl, &code)
}

/// On the ingress of a macvtap's parent. The macvtap gets only a copy of each broadcast and
/// multicast, and the original goes on to the kernel, which ignores it if it is another host's.
///
/// Two kinds are dropped, which the kernel would handle before the macvtap has them: tagged frames,
/// which go to any VLAN device, and IPv4 fragments for a group, which it reassembles.
pub(super) fn disown() -> io::Result<OwnedFd> {
    /// Offsets in `struct __sk_buff`, and of IPv4's flags and fragment offset in a frame.
    const PROTOCOL: i16 = 16;
    const FRAGMENT: i32 = 20;
    const THIS_HOST: i32 = 0;
    const OTHER_HOST: i32 = 3;
    let skip_if_equal = |register, value, count| Instruction::new(0x15, register, 0, count, value);
    let code = [
        // Reading the frame takes the context in register 6.
        Instruction::new(0xbf, 6, 1, 0, 0),
        read_context(7, KIND),
        read_context(8, PROTOCOL),
        read_context(2, HAS_TAG),
        skip_unless_equal(2, 0, 9),
        set(2, OTHER_HOST),
        CHANGE_TYPE,
        skip_if_equal(7, THIS_HOST, 4),
        skip_if_equal(7, OTHER_HOST, 3),
        skip_unless_equal(8, ethertype::IPV4.to_be().into(), 2),
        // Loads 16 bits, and skips if any of those that mark a fragment is set.
        Instruction::new(0x28, 0, 0, 0, FRAGMENT),
        Instruction::new(0x45, 0, 0, 2, 0x3fff),
        set(0, CONTINUE),
        EXIT,
        set(0, DISCARD),
        EXIT,
    ];
    bpf::load(ProgramKind::TrafficControl, &code)
}

/// On the NIC's egress: what the kernel sends goes to the switch first.
pub(super) fn nic_egress(tap: u32) -> io::Result<OwnedFd> {
    unless_switched(&redirect(tap, TO_EGRESS))
}

/// On the TAP's ingress: what the switch writes there arrives as if from the NIC.
pub(super) fn tap_ingress(nic: u32) -> io::Result<OwnedFd> {
    let mark = [set(2, SWITCHED as i32), write_context(MARK, 2)];
    bpf::load(
        ProgramKind::TrafficControl,
        &[&mark[..], &redirect(nic, TO_INGRESS)].concat(),
    )
}

/// In the NIC's driver: each frame goes to its queue's socket. Where there is none it goes on to
/// [`nic_ingress`].
pub(super) fn xdp(sockets: &Map) -> io::Result<OwnedFd> {
    let rest = [set(3, XDP_PASS), REDIRECT_MAP, EXIT];
    let code = [
        &[read_context(2, QUEUE)][..],
        &set_to_map(1, sockets),
        &rest,
    ]
    .concat();
    bpf::load(ProgramKind::Xdp, &code)
}
