//! A packet from the wire is dropped if its addresses are impossible, and otherwise goes to the
//! local stacks that `flood` or `deliver` finds.

use usnet_packet::is_group;

use super::context::{Context, Decision};
use super::deliver::deliver;
use super::flood::Flooder;
use super::services::Services;
use crate::switch::DropReason;
use crate::switch::flows::Flows;

#[inline]
pub(super) fn classify(
    cx: &Context,
    flows: &mut Flows,
    services: &mut Services,
    flooder: &mut Flooder,
) -> Result<Decision, DropReason> {
    if cx.host().is_martian(cx.ip.source, cx.ip.destination) {
        Err(DropReason::Martian)
    } else if cx.host().is_group(cx.ip.destination) || is_group(cx.packet.destination_mac) {
        flooder.multicast(cx, services).map(Decision::Verdict)
    } else {
        deliver(cx, flows, services)
    }
}
