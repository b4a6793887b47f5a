//! Chooses a NIC's backend.

use std::fmt::Display;

use usnet_devices::backend::Backend;

use crate::config::BackendChoice;

/// The facts about the host and the NIC that decide the backend.
pub(super) struct Criteria {
    pub(super) has_netmap: bool,
    /// Whether another program has a tc egress hook, which AF_XDP would bypass.
    pub(super) has_egress_hooks: bool,
    /// Such as `veth`. `None` for a physical NIC.
    pub(super) virtual_kind: Option<String>,
    pub(super) netmap_zero_copy: bool,
    pub(super) xdp_zero_copy: bool,
}

/// Calls `set_up` with the backend that the operator chose. For `auto`, tries each suitable backend
/// until one works. Returns the backend, and the reason for it for the log.
pub(super) fn choose<E: Display>(
    choice: BackendChoice,
    criteria: &Criteria,
    mut set_up: impl FnMut(Backend) -> Result<(), E>,
) -> Result<(Backend, String), E> {
    let zero_copy = criteria.netmap_zero_copy;
    let netmap = Backend::Netmap { zero_copy };
    let zero_copy = criteria.xdp_zero_copy;
    let xdp = Backend::Xdp { zero_copy };
    let asked = match choice {
        BackendChoice::Netmap => Some(netmap),
        BackendChoice::Xdp => Some(xdp),
        BackendChoice::Packet => Some(Backend::Packet),
        BackendChoice::Macvtap => Some(Backend::Macvtap),
        BackendChoice::Auto => None,
    };
    if let Some(backend) = asked {
        return set_up(backend).map(|()| (backend, "as asked".into()));
    }
    let xdp_suits = criteria.virtual_kind.is_none() && !criteria.has_egress_hooks;
    let candidates = [
        (criteria.has_netmap).then_some((netmap, "its module is loaded")),
        xdp_suits.then_some((xdp, "it is a physical NIC whose driver supports XDP")),
    ];
    let mut reasons = Vec::new();
    for (backend, reason) in candidates.into_iter().flatten() {
        match set_up(backend) {
            Ok(()) => {
                reasons.push(reason.into());
                return Ok((backend, reasons.join("; ")));
            }
            Err(error) => reasons.push(format!("{backend} is not possible: {error}")),
        }
    }
    if let Some(kind) = &criteria.virtual_kind {
        reasons.push(format!("it is a {kind} device, not a physical NIC"));
    }
    if criteria.has_egress_hooks {
        reasons.push("another program has a hook on its egress".into());
    }
    set_up(Backend::Packet).map(|()| (Backend::Packet, reasons.join("; ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(
        choice: BackendChoice,
        has_netmap: bool,
        virtual_kind: Option<&str>,
        working: &str,
    ) -> Result<String, &'static str> {
        let criteria = Criteria {
            has_netmap,
            has_egress_hooks: working.contains("hooked"),
            virtual_kind: virtual_kind.map(String::from),
            netmap_zero_copy: true,
            xdp_zero_copy: false,
        };
        let attempt = |backend: Backend| {
            Some(backend.to_string())
                .filter(|name| working.contains(name))
                .map(drop)
                .ok_or("no")
        };
        choose(choice, &criteria, attempt).map(|(backend, why)| format!("{backend}: {why}"))
    }

    #[test]
    fn auto_takes_netmap_then_xdp_on_a_physical_nic_then_packet() {
        let auto = |has_netmap, kind, working| {
            chosen(BackendChoice::Auto, has_netmap, kind, working).unwrap()
        };
        assert_eq!(
            auto(true, Some("veth"), "netmap xdp packet"),
            "netmap: its module is loaded"
        );
        assert_eq!(
            auto(false, None, "netmap xdp packet"),
            "xdp: it is a physical NIC whose driver supports XDP"
        );
        assert_eq!(
            auto(true, None, "packet"),
            "packet: netmap is not possible: no; xdp is not possible: no"
        );
        assert_eq!(
            auto(false, Some("veth"), "xdp packet"),
            "packet: it is a veth device, not a physical NIC"
        );
        assert_eq!(
            auto(false, None, "xdp packet hooked"),
            "packet: another program has a hook on its egress"
        );
    }

    #[test]
    fn a_backend_that_was_asked_for_is_never_swapped_for_another() {
        assert_eq!(
            chosen(BackendChoice::Xdp, true, None, "netmap packet"),
            Err("no")
        );
    }
}
