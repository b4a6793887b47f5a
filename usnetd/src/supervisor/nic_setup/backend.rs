//! Chooses a NIC's backend.

use usnet_devices::backend::Backend;

use crate::config::{BackendChoice, ForwarderOptions};

/// The backend, and the reason for it for the log.
///
/// `auto` tries nothing out. It takes `packet`, which works on every driver and resets no link, unless
/// the settings are meant for netmap.
pub(super) fn choose(options: &ForwarderOptions, has_netmap: bool) -> (Backend, &'static str) {
    let zero_copy = options.netmap_zero_copy;
    let netmap = Backend::Netmap { zero_copy };
    let zero_copy = options.xdp_zero_copy;
    let asked = match options.backend {
        BackendChoice::Netmap => netmap,
        BackendChoice::Xdp => Backend::Xdp { zero_copy },
        BackendChoice::Packet => Backend::Packet,
        BackendChoice::Macvtap => Backend::Macvtap,
        BackendChoice::Virtio => Backend::Virtio,
        BackendChoice::Auto if options.has_pipes() || (has_netmap && options.offers_pipes()) => {
            return (netmap, "the settings use its pipes");
        }
        BackendChoice::Auto => return (Backend::Packet, "it is safe on every NIC"),
    };
    (asked, "as asked")
}
