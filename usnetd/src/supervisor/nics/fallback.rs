//! What happens to a NIC's traffic while no switch runs, from `--on-crash` and the permits.

use usnet_control::Protocol;
use usnet_devices::takeover::{Fallback, OpenPorts, RuleSet};
use usnet_packet::host::Interface;
use usnet_packet::{Cidr, Vlan};

use crate::config::OnCrash;
use crate::permits::{self, Grantee, Permit, Rule};
use crate::port_map::PortRange;

/// The fallback for the NIC `name`. The shield has separate rules for a VLAN only if a permit names
/// it.
pub(crate) fn fallback(
    on_crash: OnCrash,
    (permits, relays_outgoing): (&[Permit], bool),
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
        // The shield cannot tell which connections the kernel has begun, so it takes all for relayed.
        let all_tcp = Permit::configured(Rule::all_tcp(), None, Grantee::Relay);
        let all = applying.chain(relays_outgoing.then_some(&all_tcp));
        let rules = permits::resolve(all, |it| match it.to {
            Some(Grantee::Kernel) => Some(false),
            Some(Grantee::Relay) => Some(true),
            _ => None,
        });
        RuleSet {
            vlan,
            openings: rules
                .iter()
                .map(|(range, &is_relayed)| opening(range, is_relayed))
                .collect(),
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

fn opening(range: PortRange, is_relayed: bool) -> OpenPorts {
    let (claim, everybody) = (range.first, Cidr::new(range.first.address, 0));
    OpenPorts {
        peers: claim.remote.map_or(everybody, |remote| remote.address),
        protocol: (claim.protocol != Protocol::ANY).then_some(claim.protocol.0),
        ports: claim.port.map(|_| range.ports()),
        is_relayed,
    }
}
