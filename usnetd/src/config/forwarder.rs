//! The forwarder's options, their limits, and the checks that involve more than one value.

use std::path::{Path, PathBuf};

use usnet_packet::Mac;

use super::static_endpoint::StaticEndpoint;
use super::values::{BackendChoice, UserAddresses, WorkerCount};
use crate::admin;
use crate::permits::{self, Grantee, Permit};
use crate::switch::MAX_WORKERS;

/// The most NICs. The status of all interfaces must fit in one control message.
pub(crate) const MAX_NICS: usize = 16;
/// The most static endpoints, and the most values of `--add-mac`.
const MAX_STATIC: usize = 64;
const MAX_KERNEL_RULES: usize = 32_768;
/// The most rules of static endpoints, and the most values of `--allow-address` or `--allow-pipe`.
const MAX_RULES: usize = 512;
/// The size of `sockaddr_un.sun_path`, less the terminating NUL.
const MAX_SOCKET_PATH: usize = 107;

/// On failure, the name of the setting to blame and what is wrong with it.
type Checked = Result<(), (&'static str, String)>;

/// A reload that changes any of these options replaces the forwarder.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ForwarderOptions {
    pub(crate) interfaces: Vec<String>,
    pub(crate) backend: BackendChoice,
    pub(super) user: String,
    pub(crate) workers: WorkerCount,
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

    /// Whether clients are expected that ask for netmap pipes.
    pub(crate) fn offers_pipes(&self) -> bool {
        !self.isolate && (!self.allow_pipe.is_empty() || self.prototype_socket.is_some())
    }

    /// `kernel_rules`, followed by the permits for the static endpoints.
    pub(super) fn permits(&self, kernel_rules: &[Permit]) -> Vec<Permit> {
        let mut permits = kernel_rules.to_vec();
        for endpoint in &self.static_endpoints {
            for rule in endpoint.rules.iter().cloned() {
                let to = Grantee::StaticEndpoint(endpoint.name.clone());
                permits.push(Permit::configured(
                    rule,
                    Some(endpoint.interface.clone()),
                    to,
                ));
            }
        }
        permits
    }

    pub(super) fn validate(&self, kernel_rules: &[Permit], control_socket: &Path) -> Checked {
        // The limits come first, because the later checks take quadratic time.
        self.check_limits(kernel_rules.len())?;
        self.check_interfaces(kernel_rules)?;
        self.check_socket_paths(control_socket)?;
        self.check_combinations(kernel_rules)?;
        let all = self.permits(kernel_rules);
        for name in &self.interfaces {
            let on_interface = all.iter().filter(|permit| permit.applies_to(&[name]));
            if let Some((ports, _)) = permits::find_conflict(on_interface, Some) {
                let why = format!("{ports} is assigned twice");
                return Err((self.static_setting(), why));
            }
        }
        Ok(())
    }

    /// The setting to blame for a problem with the static endpoints as a whole.
    fn static_setting(&self) -> &'static str {
        (self.static_endpoints.last()).map_or("static_pipes", StaticEndpoint::setting)
    }

    fn check_limits(&self, kernel_rules: usize) -> Checked {
        let limit = |setting, count: usize, max, what: &str| match count <= max {
            true => Ok(()),
            false => Err((setting, format!("at most {max} {what}"))),
        };
        let (processors, addresses) = (self.processors.len(), self.allow_address.len());
        limit("interfaces", self.interfaces.len(), MAX_NICS, "interfaces")?;
        limit("processors", processors, MAX_WORKERS, "processors")?;
        limit("macs", self.macs.len(), MAX_STATIC, "addresses")?;
        limit("allow_kernel", kernel_rules, MAX_KERNEL_RULES, "rules")?;
        limit("allow_pipe", self.allow_pipe.len(), MAX_RULES, "users")?;
        limit("allow_address", addresses, MAX_RULES, "values")?;
        let (setting, endpoints) = (self.static_setting(), &self.static_endpoints);
        let rules = endpoints.iter().map(|endpoint| endpoint.rules.len()).sum();
        limit(setting, endpoints.len(), MAX_STATIC, "static endpoints")?;
        limit(setting, rules, MAX_RULES, "rules of static endpoints")
    }

    fn check_interfaces(&self, kernel_rules: &[Permit]) -> Checked {
        let names = &self.interfaces;
        if let Some(index) = (1..names.len()).find(|&i| names[..i].contains(&names[i])) {
            return Err(("interfaces", format!("{} is given twice", names[index])));
        }
        let of_rules = kernel_rules.iter().flat_map(|rule| &rule.interface);
        let of_rules = of_rules.map(|name| ("allow_kernel", name));
        let of_endpoints = (self.static_endpoints()).map(|it| (it.setting(), &it.interface));
        for (setting, name) in of_rules.chain(of_endpoints) {
            if !names.contains(name) {
                let why = format!("it names {name}, which is not one of the interfaces");
                return Err((setting, why));
            }
        }
        Ok(())
    }

    fn check_socket_paths(&self, control_socket: &Path) -> Checked {
        let sockets = (self.static_endpoints()).map(|it| ("static_sockets", &it.socket));
        let mut used = vec![control_socket];
        for (setting, path) in sockets.chain([("prototype_socket", &self.prototype_socket)]) {
            if let Some(path) = path.as_deref().filter(|path| used.contains(path)) {
                let why = format!("two sockets have the path {}", path.display());
                return Err((setting, why));
            }
            used.extend(path.as_deref());
        }
        if admin::socket_path(control_socket).as_os_str().len() > MAX_SOCKET_PATH {
            return Err(("control_socket", "the path is too long for a socket".into()));
        }
        Ok(())
    }

    fn check_combinations(&self, kernel_rules: &[Permit]) -> Checked {
        let may_be_netmap = matches!(self.backend, BackendChoice::Auto | BackendChoice::Netmap);
        let (setting, why) = if self.xdp_zero_copy && self.backend != BackendChoice::Xdp {
            ("xdp_zero_copy", "it needs the backend xdp")
        } else if self.has_pipes() && !may_be_netmap {
            let why = "static pipes need the netmap backend; --static-socket works on all";
            ("static_pipes", why)
        } else if self.isolate && !self.allow_pipe.is_empty() {
            ("allow_pipe", "with isolate, nobody gets a pipe")
        } else if !self.kernel && !kernel_rules.is_empty() {
            let why = "with no_host_rings, no port can be opened to the kernel";
            ("allow_kernel", why)
        } else {
            return Ok(());
        };
        Err((setting, why.into()))
    }
}
