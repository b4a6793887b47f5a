//! What is to guard each interface while no switch does, and `--shield`, which sets that up at boot.

use std::io::{self, ErrorKind};

use nix::net::if_::if_nametoindex;
use usnet_control::Protocol;
use usnet_devices::takeover::{Fallback, OpenPorts, RuleSet, Takeover};
use usnet_packet::host::Interface;
use usnet_packet::{Cidr, Vlan};
use usnet_sys::Context;

use crate::config::{Config, OnCrash};
use crate::host::privileges;
use crate::permits::{self, Permit, Target};
use crate::port_map::PortRange;

fn opening(range: PortRange) -> OpenPorts {
    let (claim, everybody) = (range.first, Cidr::new(range.first.address, 0));
    OpenPorts {
        peers: claim.remote.map_or(everybody, |remote| remote.address),
        protocol: (claim.protocol != Protocol::ANY).then_some(claim.protocol.0),
        ports: claim.port.map(|_| range.ports()),
    }
}

/// The fallback for the NIC called `name`. A VLAN has rules of its own only if a permit names it.
pub(super) fn fallback(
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
    let rule_set = |vlan, own_name| {
        let there = permits.iter().filter(|it| it.applies_to(&[own_name, name]));
        let open = permits::resolve(there, |it| (it.to == Some(Target::Kernel)).then_some(()));
        RuleSet {
            vlan,
            openings: open.iter().map(|(range, ())| opening(range)).collect(),
        }
    };
    let is_named = |name| permits.iter().any(|it| it.interface.as_ref() == Some(name));
    let named = vlans
        .iter()
        .filter(|(_, interface)| is_named(&interface.name));
    let named = named.map(|(vlan, interface)| rule_set(Some(vlan.id), &interface.name));
    Fallback::Shield([rule_set(None, name)].into_iter().chain(named).collect())
}

/// Puts the shield before each of the configuration's interfaces that is there and that no daemon holds.
pub(super) fn raise(config: &Config) -> io::Result<()> {
    privileges::require()?;
    if config.on_crash == OnCrash::Open {
        tracing::info!("on_crash is open, so nothing is shielded");
        return Ok(());
    }
    let permits = config.permits();
    let guard = |name: &str| {
        let mut takeover = Takeover::new(name)?;
        takeover.set_fallback(fallback(OnCrash::Shield, &permits, name, &[]))?;
        takeover.apply_fallback()
    };
    let outcomes = config
        .forwarder
        .interfaces
        .iter()
        .map(|name| match guard(name) {
            Err(error)
                if error.kind() == ErrorKind::ResourceBusy || if_nametoindex(&**name).is_err() =>
            {
                tracing::info!("{name}: {error}");
                Ok(())
            }
            outcome => (outcome.context(name)).inspect(|()| tracing::info!("{name} is shielded")),
        });
    // One that fails must not leave the later ones open.
    Vec::from_iter(outcomes).into_iter().collect()
}
