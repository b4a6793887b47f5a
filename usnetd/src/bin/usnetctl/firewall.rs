//! `allow`, `revoke` and `reload`: the commands that change the daemon's rules.

use std::io;
use std::path::Path;

use usnet_control::{Client, LinkName};
use usnetd::admin::{self, AdminRequest};
use usnetd::host::listeners::{self, Unreachable};
use usnetd::permits::{Grantee, Origin, Permit, Rule};

use crate::options::RuleArgs;
use crate::output::notice;

pub(crate) fn allow(
    control: &Path,
    mut ports: RuleArgs,
    to: LinkName,
    is_relayed: bool,
) -> io::Result<()> {
    ports
        .rules
        .iter()
        .try_for_each(Rule::reject_bare_port)
        .map_err(io::Error::other)?;
    let target = match to {
        _ if is_relayed => Grantee::Relay,
        LinkName::Host => Grantee::Kernel,
        _ => find_endpoint(control, to, &mut ports)?,
    };
    amend(control, ports, Some(target))
}

/// Translates an endpoint's number into a grantee that stays valid across a restart of the daemon.
/// Limits `ports` to the endpoint's interface, and fails if `--interface` differs.
fn find_endpoint(control: &Path, to: LinkName, ports: &mut RuleArgs) -> io::Result<Grantee> {
    let mut endpoints = Client::connect(control)?.endpoints()?.into_iter();
    let Some(found) = endpoints.find(|status| LinkName::Endpoint(status.endpoint) == to) else {
        let why = format!("{to} is neither the kernel nor in `usnetctl endpoints`");
        return Err(io::Error::other(why));
    };
    if *ports.interface.get_or_insert(found.interface.clone()) != found.interface {
        return Err(io::Error::other(format!("{to} is on {}", found.interface)));
    }
    match (found.static_endpoint, found.process, found.user) {
        _ if found.relay.is_some() => Err(io::Error::other(format!(
            "{to} is the relay's; use --relay"
        ))),
        (Some(name), ..) => Ok(Grantee::StaticEndpoint(name)),
        (None, Some(id @ 1..), user) => Ok(Grantee::Process { id, user }),
        _ => Err(io::Error::other(format!(
            "the process of {to} is outside usnetd's PID namespace, so a rule cannot refer to it"
        ))),
    }
}

/// Gives the ports to a grantee, or with `None` revokes them.
pub(crate) fn amend(control: &Path, ports: RuleArgs, to: Option<Grantee>) -> io::Result<()> {
    let permit = |rule: Rule| {
        Ok(Permit {
            rule: match ports.from {
                Some(peers) => rule.restricted_to(peers).map_err(io::Error::other)?,
                None => rule,
            },
            interface: ports.interface.clone(),
            to: to.clone(),
            origin: Origin::Usnetctl,
        })
    };
    let permits = ports
        .rules
        .into_iter()
        .map(permit)
        .collect::<io::Result<Vec<_>>>()?;
    // During an upgrade, the running daemon may know only the first form.
    let request = match <[_; 1]>::try_from(permits) {
        Ok([permit]) => AdminRequest::Amend(permit),
        Err(permits) => AdminRequest::AmendAll { permits },
    };
    change(control, request)
}

/// Sends the request, and warns of each kernel listener that it has made unreachable.
pub(crate) fn change(control: &Path, request: AdminRequest) -> io::Result<()> {
    let unreachable = || listeners::claims(control).and_then(|all| listeners::unreachable(&all));
    let before = unreachable().unwrap_or_default();
    let warnings = admin::call(control, request)?;
    let is_new = |now: &Unreachable| before.iter().all(|old| old.port != now.port);
    let new = Vec::from_iter(unreachable().into_iter().flatten().filter(is_new));
    for warning in warnings.into_iter().chain(listeners::describe(&new)) {
        notice(&format!("warning: {warning}"));
    }
    Ok(())
}
