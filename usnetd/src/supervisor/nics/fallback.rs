//! What happens to a NIC's traffic while no switch runs, from `--on-crash` and the permits.

use usnet_control::Protocol;
use usnet_devices::takeover::{Fallback, OpenPorts, RuleSet};
use usnet_packet::host::Interface;
use usnet_packet::{Cidr, Vlan};

use crate::config::OnCrash;
use crate::permits::{self, Grantee, Permit};
use crate::port_map::PortRange;

/// The fallback for the NIC `name`. The shield has separate rules for a VLAN only if a permit names
/// it.
pub(crate) fn fallback(
    on_crash: OnCrash,
    permits: &[Permit],
    name: &str,
    vlans: &[(Vlan, Interface)],
) -> Fallback {
    match on_crash {
        OnCrash::Open => return Fallback::Open,
        OnCrash::Closed => return Fallback::Closed,
        OnCrash::Shield => {}
    }
    let rule_set = |vlan, interface| {
        let applying = permits
            .iter()
            .filter(|it| it.applies_to(&[interface, name]));
        let open = permits::resolve(applying, |it| {
            (it.to == Some(Grantee::Kernel)).then_some(())
        });
        RuleSet {
            vlan,
            openings: open.iter().map(|(range, ())| opening(range)).collect(),
        }
    };
    let mut rule_sets = vec![rule_set(None, name)];
    for (vlan, Interface { name, .. }) in vlans {
        if permits.iter().any(|it| it.interface.as_ref() == Some(name)) {
            rule_sets.push(rule_set(Some(vlan.id), name));
        }
    }
    Fallback::Shield(rule_sets)
}

fn opening(range: PortRange) -> OpenPorts {
    let (claim, everybody) = (range.first, Cidr::new(range.first.address, 0));
    OpenPorts {
        peers: claim.remote.map_or(everybody, |remote| remote.address),
        protocol: (claim.protocol != Protocol::ANY).then_some(claim.protocol.0),
        ports: claim.port.map(|_| range.ports()),
    }
}
