//! The BPF programs that steer frames. While the switch runs they go by what the kernel has noted
//! about a frame, such as its mark or its queue, and read at most a few bytes at fixed places.
//! Only the [`shield`] parses packets.

mod assembler;
mod header;
mod rules;
mod shield;
mod sinks;

use std::io;
use std::os::fd::OwnedFd;

use usnet_packet::ethertype;
use usnet_sys::bpf::{Map, ProgramKind};
use usnet_sys::tc::Direction;

use assembler::Register::{Context, R0, R7, R8, Stack};
use assembler::Test::{Equal, HasAnyBitOf, NotEqual};
use assembler::{Helper, Operand, Program, Width};
pub use rules::{OpenPorts, RuleSet};
pub(super) use shield::Shield;
pub(super) use sinks::Sinks;

/// Marks a frame that the switch sent, to the wire or to the kernel. The hook that sees the mark
/// clears it, so routing and firewall rules never do.
pub(crate) const SWITCHED: u32 = 0x7573_6e64;

/// Offsets in `struct __sk_buff`.
mod skb {
    pub(super) const LEN: i16 = 0;
    pub(super) const PKT_TYPE: i16 = 4;
    pub(super) const MARK: i16 = 8;
    pub(super) const PROTOCOL: i16 = 16;
    pub(super) const VLAN_PRESENT: i16 = 20;
    pub(super) const VLAN_TCI: i16 = 24;
    pub(super) const IFINDEX: i16 = 40;
}

/// Values of `pkt_type`. The last is for the copy that the kernel keeps of its own broadcast or
/// multicast; no frame from a wire has it.
const PACKET_HOST: i32 = 0;
const PACKET_OTHERHOST: i32 = 3;
const PACKET_LOOPBACK: i32 = 5;

/// `TC_ACT_UNSPEC` and `TCX_NEXT`: go on to other programs' hooks.
const CONTINUE: i32 = -1;
const DROP: i32 = 2;

/// What the hooks on a NIC do.
#[derive(Clone, Copy)]
pub(super) enum Duty<'a> {
    Pass,
    /// They divert all frames, by the TAP with this index.
    Divert(u32, &'a Sinks),
    /// They keep from the kernel what a macvtap lets pass.
    BesideMacvtap,
    /// The same for netmap.
    BesideNetmap(&'a Sinks),
    DropAll,
    Shield(&'a Shield),
}

impl Duty<'_> {
    fn write(self, program: &mut Program, direction: Direction) {
        match (self, direction) {
            (Self::Divert(tap, _), Direction::Egress) => {
                unless_switched(program, |_| ());
                redirect(program, tap, Direction::Egress);
            }
            (Self::Divert(_, sinks), Direction::Ingress) => {
                unless_switched(program, |program| sinks.take_probes(program));
                program.load(R0, Width::U32, Context, skb::PKT_TYPE);
                program.jump_if(R0, Equal, PACKET_LOOPBACK, "pass");
                drop_or_pass(program);
            }
            (Self::BesideMacvtap, Direction::Ingress) => beside_macvtap(program),
            // netmap's generic adapter gets a frame only after any VLAN device has had its turn.
            (Self::BesideNetmap(sinks), Direction::Ingress) => {
                sinks.take_probes(program);
                program.load(R0, Width::U32, Context, skb::VLAN_PRESENT);
                program.jump_if(R0, Equal, 0, "pass");
                drop_or_pass(program);
            }
            (Self::DropAll, _) => program.exit(DROP),
            // The forwarder may outlive the supervisor by a moment.
            (Self::Shield(shield), _) => {
                if let Direction::Ingress = direction {
                    sinks::drop_probes(program);
                }
                unless_switched(program, |_| ());
                shield.write(program, direction);
            }
            (Self::Pass, Direction::Ingress) => {
                sinks::drop_probes(program);
                program.exit(CONTINUE);
            }
            _ => program.exit(CONTINUE),
        }
    }

    pub(super) fn load(self, direction: Direction) -> io::Result<OwnedFd> {
        let mut program = Program::new();
        self.write(&mut program, direction);
        program.finish(ProgramKind::TrafficControl)
    }

    /// A program that runs the one for its direction in `programs`, and does this duty while there
    /// is none.
    pub(super) fn load_gate(self, direction: Direction, programs: &Map) -> io::Result<OwnedFd> {
        let (mut program, slot) = (Program::new(), direction as i32);
        program.call(
            Helper::TailCall,
            &[Context.into(), Operand::Map(programs), slot.into()],
        );
        self.write(&mut program, direction);
        program.finish(ProgramKind::TrafficControl)
    }
}

/// Ends a program with the labels `drop` and `pass`.
fn drop_or_pass(program: &mut Program) {
    program.label("drop");
    program.exit(DROP);
    program.label("pass");
    program.exit(CONTINUE);
}

/// Copies `len` bytes at `from` in the frame to `to` on the stack, or jumps to `short`.
fn read<'a>(
    program: &mut Program,
    to: i16,
    from: impl Into<Operand<'a>>,
    len: i32,
    short: &'static str,
) {
    let arguments = [Context.into(), from.into(), Operand::Local(to), len.into()];
    program.call(Helper::LoadBytes, &arguments);
    program.jump_if(R0, NotEqual, 0, short);
}

/// The value that `skb::PROTOCOL` has for an ethertype.
fn protocol_field(ethertype: u16) -> i32 {
    ethertype.to_be().into()
}

fn redirect(program: &mut Program, interface: u32, direction: Direction) {
    let flags = i32::from(matches!(direction, Direction::Ingress));
    program.call(Helper::Redirect, &[(interface as i32).into(), flags.into()]);
    program.exit(R0);
}

/// Lets a frame from the switch go on, after `first`. Any other comes to the code that follows.
fn unless_switched(program: &mut Program, first: impl FnOnce(&mut Program)) {
    program.load(R0, Width::U32, Context, skb::MARK);
    program.jump_if(R0, NotEqual, SWITCHED as i32, "not switched");
    program.set(R0, 0);
    program.store(Width::U32, Context, skb::MARK, R0);
    first(program);
    program.exit(CONTINUE);
    program.label("not switched");
}

/// On the ingress of a macvtap's parent. The macvtap gets only a copy of each broadcast and
/// multicast, and the original goes on to the kernel, which ignores it if it is another host's.
///
/// Two kinds are dropped, which the kernel would handle before the macvtap has them: tagged frames,
/// which go to any VLAN device, and IPv4 fragments for a group, which it reassembles.
fn beside_macvtap(program: &mut Program) {
    /// Where a frame has IPv4's flags and fragment offset.
    const FRAGMENT_FIELD: i32 = 20;
    program.load(R0, Width::U32, Context, skb::VLAN_PRESENT);
    program.jump_if(R0, NotEqual, 0, "drop");
    program.load(R7, Width::U32, Context, skb::PKT_TYPE);
    program.load(R8, Width::U32, Context, skb::PROTOCOL);
    program.call(
        Helper::ChangeType,
        &[Context.into(), PACKET_OTHERHOST.into()],
    );
    program.jump_if(R7, Equal, PACKET_HOST, "pass");
    program.jump_if(R7, Equal, PACKET_OTHERHOST, "pass");
    program.jump_if(R8, NotEqual, protocol_field(ethertype::IPV4), "pass");
    program.store(Width::U64, Stack, -8, 0);
    read(program, -8, FRAGMENT_FIELD, 2, "drop");
    program.load_big_endian(R0, -8);
    program.jump_if(R0, HasAnyBitOf, 0x3fff, "drop");
    program.jump("pass");
    drop_or_pass(program);
}

/// On the TAP's ingress: what the switch writes there arrives as if from the NIC.
pub(super) fn reinject(nic: u32) -> io::Result<OwnedFd> {
    let mut program = Program::new();
    program.set(R0, SWITCHED as i32);
    program.store(Width::U32, Context, skb::MARK, R0);
    redirect(&mut program, nic, Direction::Ingress);
    program.finish(ProgramKind::TrafficControl)
}

/// On the ingress of a TAP that has the host's addresses.
pub(super) fn take_probes(sinks: &Sinks) -> io::Result<OwnedFd> {
    let mut program = Program::new();
    sinks.take_probes(&mut program);
    program.exit(CONTINUE);
    program.finish(ProgramKind::TrafficControl)
}

/// In the NIC's driver: each frame goes to its queue's socket. Where there is none it goes on to
/// the ingress hook.
pub(crate) fn xdp(sockets: &Map) -> io::Result<OwnedFd> {
    /// The offset of `rx_queue_index` in `struct xdp_md`.
    const QUEUE: i16 = 16;
    const XDP_PASS: i32 = 2;
    let mut program = Program::new();
    program.load(R7, Width::U32, Context, QUEUE);
    program.call(
        Helper::RedirectMap,
        &[Operand::Map(sockets), R7.into(), XDP_PASS.into()],
    );
    program.exit(R0);
    program.finish(ProgramKind::Xdp)
}
