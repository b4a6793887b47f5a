//! The limits on settings, and the checks that involve more than one value.

use std::path::Path;

use super::forwarder::ForwarderOptions;
use super::static_endpoint::StaticEndpoint;
use super::values::{BackendChoice, KernelRule};
use crate::permits;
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
/// The admin socket's path is the control socket's with this extension added.
pub(crate) const ADMIN_SOCKET_EXTENSION: &str = "admin";

/// On failure, the name of the setting to blame and what is wrong with it.
type Checked = Result<(), (&'static str, String)>;

pub(super) fn validate(
    options: &ForwarderOptions,
    kernel_rules: &[KernelRule],
    control_socket: &Path,
) -> Checked {
    // The limits come first, because the later checks take quadratic time.
    check_limits(options, kernel_rules)?;
    check_interfaces(options, kernel_rules)?;
    check_socket_paths(options, control_socket)?;
    check_combinations(options, kernel_rules)?;
    check_port_conflicts(options, kernel_rules)
}

/// The setting to blame for a problem with the static endpoints as a whole.
fn static_setting(options: &ForwarderOptions) -> &'static str {
    (options.static_endpoints.last()).map_or("static_pipes", StaticEndpoint::setting)
}

fn check_limits(options: &ForwarderOptions, kernel_rules: &[KernelRule]) -> Checked {
    let limit = |setting, count: usize, max, what: &str| match count <= max {
        true => Ok(()),
        false => Err((setting, format!("at most {max} {what}"))),
    };
    let ForwarderOptions {
        interfaces,
        processors,
        macs,
        allow_pipe,
        allow_address,
        static_endpoints: endpoints,
        ..
    } = options;
    limit("interfaces", interfaces.len(), MAX_NICS, "interfaces")?;
    limit("processors", processors.len(), MAX_WORKERS, "processors")?;
    limit("macs", macs.len(), MAX_STATIC, "addresses")?;
    limit(
        "allow_kernel",
        kernel_rules.len(),
        MAX_KERNEL_RULES,
        "rules",
    )?;
    limit("allow_pipe", allow_pipe.len(), MAX_RULES, "users")?;
    limit("allow_address", allow_address.len(), MAX_RULES, "values")?;
    let setting = static_setting(options);
    let rules = endpoints.iter().map(|endpoint| endpoint.rules.len()).sum();
    limit(setting, endpoints.len(), MAX_STATIC, "static endpoints")?;
    limit(setting, rules, MAX_RULES, "rules of static endpoints")
}

fn check_interfaces(options: &ForwarderOptions, kernel_rules: &[KernelRule]) -> Checked {
    let names = &options.interfaces;
    for (index, name) in names.iter().enumerate() {
        if names[..index].contains(name) {
            return Err(("interfaces", format!("{name} is given twice")));
        }
    }
    let of_rules = kernel_rules.iter();
    let of_rules = of_rules.filter_map(|rule| Some(("allow_kernel", rule.interface.as_ref()?)));
    let of_endpoints = options.static_endpoints();
    let of_endpoints = of_endpoints.map(|endpoint| (endpoint.setting(), &endpoint.interface));
    for (setting, name) in of_rules.chain(of_endpoints) {
        if !names.contains(name) {
            let why = format!("it names {name}, which is not one of the interfaces");
            return Err((setting, why));
        }
    }
    Ok(())
}

fn check_socket_paths(options: &ForwarderOptions, control_socket: &Path) -> Checked {
    let endpoints = options.static_endpoints();
    let sockets = endpoints.map(|endpoint| ("static_sockets", &endpoint.socket));
    let mut used = vec![control_socket];
    for (setting, path) in sockets.chain([("prototype_socket", &options.prototype_socket)]) {
        let Some(path) = path.as_deref() else {
            continue;
        };
        if used.contains(&path) {
            return Err((
                setting,
                format!("two sockets are to be at {}", path.display()),
            ));
        }
        used.push(path);
    }
    let admin_socket = control_socket.with_added_extension(ADMIN_SOCKET_EXTENSION);
    if admin_socket.as_os_str().len() > MAX_SOCKET_PATH {
        return Err(("control_socket", "the path is too long for a socket".into()));
    }
    Ok(())
}

fn check_combinations(options: &ForwarderOptions, kernel_rules: &[KernelRule]) -> Checked {
    let may_be_netmap = matches!(options.backend, BackendChoice::Auto | BackendChoice::Netmap);
    let (setting, why) = if options.xdp_zero_copy && options.backend != BackendChoice::Xdp {
        ("xdp_zero_copy", "it needs the backend xdp")
    } else if options.has_pipes() && !may_be_netmap {
        let why = "static pipes need the netmap backend; --static-socket works on all";
        ("static_pipes", why)
    } else if options.isolate && !options.allow_pipe.is_empty() {
        ("allow_pipe", "with isolate, nobody gets a pipe")
    } else if !options.kernel && !kernel_rules.is_empty() {
        let why = "with no_host_rings, no port can be opened to the kernel";
        ("allow_kernel", why)
    } else {
        return Ok(());
    };
    Err((setting, why.into()))
}

fn check_port_conflicts(options: &ForwarderOptions, kernel_rules: &[KernelRule]) -> Checked {
    let all = options.permits(kernel_rules);
    for name in &options.interfaces {
        let on_interface = all.iter().filter(|permit| permit.applies_to(&[name]));
        if let Some((ports, _)) = permits::find_conflict(on_interface, Some) {
            let why = format!("{ports} is given away twice");
            return Err((static_setting(options), why));
        }
    }
    Ok(())
}
