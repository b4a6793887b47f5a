//! The settings that are fixed for a forwarder's lifetime.

use std::path::PathBuf;

use usnet_packet::Mac;

use super::static_endpoint::StaticEndpoint;
use super::values::{BackendChoice, KernelRule, UserAddresses, Workers};
use crate::permits::{Origin, Permit, Rule, Target};

/// A reload that changes any of these replaces the forwarder.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ForwarderOptions {
    pub(crate) interfaces: Vec<String>,
    pub(crate) backend: BackendChoice,
    pub(super) user: String,
    pub(crate) workers: Workers,
    /// The CPUs that the workers are pinned to, if any.
    pub(crate) processors: Vec<usize>,
    pub(crate) busy_poll: bool,
    pub(crate) prototype_socket: Option<PathBuf>,
    pub(super) allow_address: Vec<UserAddresses>,
    pub(super) allow_pipe: Vec<String>,
    pub(super) static_endpoints: Vec<StaticEndpoint>,
    pub(crate) isolate: bool,
    pub(crate) netmap_zero_copy: bool,
    pub(crate) xdp_zero_copy: bool,
    /// Whether the kernel gets any traffic. False with `--no-host-rings`.
    pub(crate) kernel: bool,
    /// Additional Ethernet addresses of this host.
    pub(crate) macs: Vec<Mac>,
}

impl ForwarderOptions {
    pub(crate) fn static_endpoints(&self) -> impl Iterator<Item = &StaticEndpoint> {
        self.static_endpoints.iter()
    }

    pub(crate) fn has_pipes(&self) -> bool {
        (self.static_endpoints()).any(|endpoint| endpoint.socket.is_none())
    }

    /// The permits for `kernel_rules`, followed by those for the static endpoints.
    pub(super) fn permits(&self, kernel_rules: &[KernelRule]) -> Vec<Permit> {
        let permit = |rule: &Rule, interface, target| Permit {
            rule: rule.clone(),
            interface,
            to: Some(target),
            origin: Origin::Configuration,
        };
        let mut permits = Vec::new();
        for KernelRule { interface, rule } in kernel_rules {
            permits.push(permit(rule, interface.clone(), Target::Kernel));
        }
        for endpoint in self.static_endpoints() {
            for rule in &endpoint.rules {
                let target = Target::StaticEndpoint(endpoint.name.clone());
                permits.push(permit(rule, Some(endpoint.interface.clone()), target));
            }
        }
        permits
    }
}
