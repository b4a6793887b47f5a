//! The check on a packet from the wire. `deliver` or `flood` then decides who gets it.

use super::context::Context;
use crate::switch::DropReason;

#[inline]
pub(super) fn check(cx: &Context<'_>) -> Result<(), DropReason> {
    match cx.host().is_martian(cx.ip.source, cx.ip.destination) {
        true => Err(DropReason::Martian),
        false => Ok(()),
    }
}
