//! The programs for the NIC's hooks, for the TAP and for XDP.

use std::io;
use std::os::fd::OwnedFd;

use usnet_packet::ethertype;
use usnet_sys::bpf::{Map, ProgramKind};
use usnet_sys::netlink::tc::Direction;

use super::assembler::Condition::{Equal, HasAnyBitOf, NotEqual};
use super::assembler::Register::{Context, R0, R7, R8, Stack};
use super::assembler::{Helper, Program, Width};
use super::classes::Classes;
use super::shield::Shield;
use super::sinks::Sinks;
use super::skb::{
    CONTINUE, DROP, PACKET_HOST, PACKET_LOOPBACK, PACKET_OTHERHOST, drop_or_pass, protocol_field,
    read,
};
use super::{sinks, skb};
use crate::backend::packet::SWITCHED;

/// The maps that a NIC's hooks use while the switch runs.
pub(crate) struct HookMaps {
    pub(crate) sinks: Sinks,
    pub(crate) classes: Classes,
}

/// What the hooks on a NIC do.
#[derive(Clone, Copy)]
pub(crate) enum HookAction<'a> {
    /// Let all frames through, except firewall probes on the ingress.
    Pass,
    /// Send the kernel's frames to the TAP with this index, and drop the wire's. Only what the
    /// switch sends gets through.
    Divert(u32, &'a HookMaps),
    /// Keep from the kernel the frames that a macvtap does not take.
    BesideMacvtap(&'a HookMaps),
    /// Keep from the kernel the frames that netmap does not take.
    BesideNetmap(&'a HookMaps),
    /// Let all frames through: the interface is a TAP, to which only the switch writes.
    OnStandIn(&'a HookMaps),
    /// Drop all frames.
    DropAll,
    /// Filter frames with the shield.
    Shield(&'a Shield),
}

impl HookAction<'_> {
    fn write(self, program: &mut Program, direction: Direction) {
        match (self, direction) {
            (Self::Divert(tap, HookMaps { classes, .. }), Direction::Egress) => {
                pass_if_switched(program, |program| classes.restore(program));
                classes.save(program);
                redirect(program, tap, Direction::Egress);
            }
            (Self::Divert(_, HookMaps { sinks, .. }), Direction::Ingress) => {
                pass_if_switched(program, |program| sinks.take_probes(program));
                program.jump_if_field(skb::PKT_TYPE, Equal, PACKET_LOOPBACK, "pass");
                drop_or_pass(program);
            }
            (Self::BesideMacvtap(_), Direction::Ingress) => beside_macvtap(program),
            (Self::BesideMacvtap(HookMaps { classes, .. }), Direction::Egress) => {
                classes.restore(program);
                program.exit(CONTINUE);
            }
            // Drop tagged frames: a VLAN device would get them before netmap's generic adapter
            // does.
            (Self::BesideNetmap(HookMaps { sinks, .. }), Direction::Ingress) => {
                sinks.take_probes(program);
                program.jump_if_field(skb::VLAN_PRESENT, Equal, 0, "pass");
                drop_or_pass(program);
            }
            (Self::OnStandIn(HookMaps { sinks, .. }), Direction::Ingress) => {
                route_if_asked(program);
                sinks.take_probes(program);
                program.exit(CONTINUE);
            }
            (Self::DropAll, _) => program.exit(DROP),
            // The forwarder may outlive the supervisor by a moment.
            (Self::Shield(shield), _) => {
                if let Direction::Ingress = direction {
                    sinks::drop_probes(program);
                }
                pass_if_switched(program, |_| ());
                shield.write(program, direction);
            }
            (Self::Pass, Direction::Ingress) => {
                sinks::drop_probes(program);
                program.exit(CONTINUE);
            }
            _ => program.exit(CONTINUE),
        }
    }

    pub(crate) fn load(self, direction: Direction) -> io::Result<OwnedFd> {
        load_tc(|program| self.write(program, direction))
    }

    /// Loads a gate: a program that tail-calls the entry for its direction in `programs`, and takes
    /// the action `self` if that entry is empty.
    pub(crate) fn load_gate(self, direction: Direction, programs: &Map) -> io::Result<OwnedFd> {
        let arguments = [Context.into(), programs.into(), (direction as i32).into()];
        load_tc(|program| {
            program.call(Helper::TailCall, &arguments);
            self.write(program, direction);
        })
    }
}

fn load_tc(write: impl FnOnce(&mut Program)) -> io::Result<OwnedFd> {
    let mut program = Program::new();
    write(&mut program);
    program.finish(ProgramKind::TrafficControl)
}

fn redirect(program: &mut Program, interface: u32, direction: Direction) {
    let flags = i32::from(matches!(direction, Direction::Ingress));
    program.call(Helper::Redirect, &[(interface as i32).into(), flags.into()]);
    program.exit(R0);
}

/// Writes code that clears the mark of a frame from the switch, runs `first` and passes the frame.
/// Any other frame continues with the code that follows.
fn pass_if_switched(program: &mut Program, first: impl FnOnce(&mut Program)) {
    program.jump_if_field(skb::MARK, NotEqual, SWITCHED as i32, "not switched");
    program.set(R0, 0);
    program.store(Width::U32, Context, skb::MARK, R0);
    first(program);
    program.exit(CONTINUE);
    program.label("not switched");
}

/// For the ingress of a macvtap's parent. The macvtap gets only a copy of each broadcast and
/// multicast, and the original continues to the kernel. So frames are marked `PACKET_OTHERHOST`,
/// which makes the kernel ignore them.
///
/// Two kinds are dropped, because the kernel would handle them before the macvtap: tagged frames,
/// which go to a VLAN device, and multicast or broadcast IPv4 fragments, which it reassembles.
fn beside_macvtap(program: &mut Program) {
    /// Where a frame has IPv4's flags and fragment offset.
    const FRAGMENT_FIELD: i32 = 20;
    program.jump_if_field(skb::VLAN_PRESENT, NotEqual, 0, "drop");
    program.load(R7, Width::U32, Context, skb::PKT_TYPE);
    program.load(R8, Width::U32, Context, skb::PROTOCOL);
    let arguments = [Context.into(), PACKET_OTHERHOST.into()];
    program.call(Helper::ChangeType, &arguments);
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

/// Writes code that has the kernel send a service's packet on the device that
/// [its Ethernet header names](usnet_packet::signal::via_device). The kernel finds the next hop there, and
/// netfilter does not see the packet. Any other frame continues with the code that follows.
fn route_if_asked(program: &mut Program) {
    /// The stack offset of a copy of both Ethernet addresses: eight zero bytes, and then the ifindex.
    const ADDRESSES: i16 = -16;
    const DEVICE: i16 = ADDRESSES + 8;
    program.clear(ADDRESSES, 16);
    read(program, ADDRESSES, 0, 12, "not to be routed");
    program.load(R0, Width::U64, Stack, ADDRESSES);
    program.jump_if(R0, NotEqual, 0, "not to be routed");
    program.call(Helper::PopVlan, &[Context.into()]);
    program.load_big_endian_word(R7, DEVICE);
    let arguments = [R7.into(), 0.into(), 0.into(), 0.into()];
    program.call(Helper::RedirectToNeighbour, &arguments);
    program.exit(R0);
    program.label("not to be routed");
}

/// For the ingress of a TAP that is used only for [`route_if_asked`].
pub(crate) fn route_only() -> io::Result<OwnedFd> {
    load_tc(|program| {
        route_if_asked(program);
        program.exit(DROP);
    })
}

/// For the TAP's ingress: a frame that the switch writes there arrives as if from the NIC.
pub(crate) fn reinject(nic: u32) -> io::Result<OwnedFd> {
    load_tc(|program| {
        route_if_asked(program);
        program.set(R0, SWITCHED as i32);
        program.store(Width::U32, Context, skb::MARK, R0);
        redirect(program, nic, Direction::Ingress);
    })
}

/// For a TAP that has the host's addresses, and so carries the kernel's frames without redirection.
pub(crate) fn beside_addresses(maps: &HookMaps, direction: Direction) -> io::Result<OwnedFd> {
    load_tc(|program| {
        match direction {
            Direction::Ingress => {
                route_if_asked(program);
                maps.sinks.take_probes(program);
            }
            Direction::Egress => maps.classes.save(program),
        }
        program.exit(CONTINUE);
    })
}

/// For XDP: sends each frame to its queue's socket. If the queue has none, the frame continues to
/// the ingress hook.
pub(crate) fn xdp(sockets: &Map) -> io::Result<OwnedFd> {
    /// The offset of `rx_queue_index` in `struct xdp_md`.
    const QUEUE: i16 = 16;
    const XDP_PASS: i32 = 2;
    let mut program = Program::new();
    program.load(R7, Width::U32, Context, QUEUE);
    let arguments = [sockets.into(), R7.into(), XDP_PASS.into()];
    program.call(Helper::RedirectMap, &arguments);
    program.exit(R0);
    program.finish(ProgramKind::Xdp)
}
