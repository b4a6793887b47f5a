//! Which backend an interface gets.

use std::fmt::Display;

use usnet_devices::backend::Backend;

use crate::config::BackendChoice;

/// What `auto` goes by.
#[derive(Clone, Copy)]
pub(super) struct Circumstances<'a> {
    pub(super) has_netmap: bool,
    /// Whether another program has a hook on the egress, which AF_XDP would send past.
    pub(super) has_egress_hooks: bool,
    /// The kind of software device that the interface is.
    pub(super) virtual_kind: Option<&'a str>,
    pub(super) netmap_zero_copy: bool,
    pub(super) xdp_zero_copy: bool,
}

/// Calls `prepare` with the backend that the operator chose, or with each that `auto` would take
/// until one works. Returns what it made, and why that backend was the one.
pub(super) fn prepare<T, E: Display>(
    choice: BackendChoice,
    circumstances: Circumstances<'_>,
    mut prepare: impl FnMut(Backend) -> Result<T, E>,
) -> Result<(T, String), E> {
    let netmap = Backend::Netmap {
        zero_copy: circumstances.netmap_zero_copy,
    };
    let xdp = Backend::Xdp {
        zero_copy: circumstances.xdp_zero_copy,
    };
    let asked = match choice {
        BackendChoice::Netmap => netmap,
        BackendChoice::Xdp => xdp,
        BackendChoice::Packet => Backend::Packet,
        BackendChoice::Macvtap => Backend::Macvtap,
        BackendChoice::Auto => {
            let mut reasons = Vec::new();
            let candidates = [
                (netmap, circumstances.has_netmap, "its module is loaded"),
                (
                    xdp,
                    circumstances.virtual_kind.is_none() && !circumstances.has_egress_hooks,
                    "it is a physical NIC whose driver supports XDP",
                ),
            ];
            for (backend, _, why) in candidates.into_iter().filter(|&(_, suits, _)| suits) {
                match prepare(backend) {
                    Ok(prepared) => {
                        return Ok((prepared, [reasons, vec![why.into()]].concat().join("; ")));
                    }
                    Err(error) => reasons.push(format!("{backend} is not possible: {error}")),
                }
            }
            reasons.extend(
                circumstances
                    .virtual_kind
                    .map(|kind| format!("it is a {kind} device, not a physical NIC")),
            );
            let hooked = circumstances.has_egress_hooks;
            reasons.extend(hooked.then(|| "another program has a hook on its egress".into()));
            return Ok((prepare(Backend::Packet)?, reasons.join("; ")));
        }
    };
    Ok((prepare(asked)?, "as asked".into()))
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
        let circumstances = Circumstances {
            has_netmap,
            has_egress_hooks: working.contains("hooked"),
            virtual_kind,
            netmap_zero_copy: true,
            xdp_zero_copy: false,
        };
        let attempt = |backend: Backend| {
            Some(backend.to_string())
                .filter(|name| working.contains(name))
                .ok_or("no")
        };
        prepare(choice, circumstances, attempt).map(|(backend, why)| format!("{backend}: {why}"))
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
