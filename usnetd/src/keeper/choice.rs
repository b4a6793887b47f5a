//! Which backend an interface gets.

use std::fmt::Display;

use usnet_devices::backend::Backend;

use crate::options::Choice;

/// Calls `prepare` with the backend that the operator chose, or with each that `auto` would take
/// until one works. Returns what it made, and why that backend was the one.
pub(super) fn prepare<T, E: Display>(
    choice: Choice,
    zero_copy: bool,
    virtual_kind: Option<&str>,
    mut prepare: impl FnMut(Backend) -> Result<T, E>,
) -> Result<(T, String), E> {
    let xdp = Backend::Xdp { zero_copy };
    let (backend, why) = match (choice, virtual_kind) {
        (Choice::Packet, _) => (Backend::Packet, "as asked".into()),
        (Choice::Xdp, _) => (xdp, "as asked".into()),
        (Choice::Auto, Some(kind)) => (
            Backend::Packet,
            format!("it is a {kind} device, not a physical NIC"),
        ),
        (Choice::Auto, None) => match prepare(xdp) {
            Ok(prepared) => {
                return Ok((
                    prepared,
                    "it is a physical NIC whose driver supports XDP".into(),
                ));
            }
            Err(error) => (Backend::Packet, format!("xdp is not possible: {error}")),
        },
    };
    Ok((prepare(backend)?, why))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(
        choice: Choice,
        kind: Option<&str>,
        driver_has_xdp: bool,
    ) -> Result<(String, String), &'static str> {
        prepare(choice, false, kind, |backend| match backend {
            Backend::Xdp { .. } if !driver_has_xdp => Err("no driver support"),
            _ => Ok(backend.to_string()),
        })
    }

    #[test]
    fn auto_takes_xdp_only_on_a_physical_nic_that_supports_it() {
        assert_eq!(chosen(Choice::Auto, None, true).unwrap().0, "xdp");
        let (backend, why) = chosen(Choice::Auto, None, false).unwrap();
        assert_eq!(
            (&*backend, &*why),
            ("packet", "xdp is not possible: no driver support")
        );
        let (backend, why) = chosen(Choice::Auto, Some("veth"), true).unwrap();
        assert_eq!(
            (&*backend, &*why),
            ("packet", "it is a veth device, not a physical NIC")
        );
    }

    #[test]
    fn a_backend_that_was_asked_for_is_never_swapped_for_another() {
        assert_eq!(chosen(Choice::Xdp, None, false), Err("no driver support"));
    }
}
