//! `doctor`: checks what usnetd depends on, and says what to fix. It changes nothing.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::Path;

use serde::Serialize;
use usnet_control::{Client, Status};
use usnet_devices::backend::Backend;
use usnet_devices::host::limitations;
use usnet_devices::takeover::{NicReport, NicState, check_support, check_virtio};
use usnetd::host::listeners::{self, ClaimedPorts};
use usnetd::host::privileges;

use crate::output::{Output, table};
use crate::status::confinement;

const OLDEST_KERNEL: [u32; 2] = [6, 1];
const MAX_MTU: usize = 9216;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Level {
    Ok,
    /// Nothing is wrong, but an optional feature is unavailable.
    Note,
    Warning,
    /// usnetd cannot work until this is fixed.
    Problem,
}

#[derive(Serialize)]
struct Finding {
    level: Level,
    subject: String,
    /// What was found, and what to do about it.
    text: String,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

/// Fails if any finding is a [`Level::Problem`].
pub(crate) fn run(control: &Path, mut names: Vec<String>, output: &mut Output) -> io::Result<()> {
    let mut report = Findings::default();
    report.kernel()?;
    let is_privileged = report.privileges()?;
    if is_privileged {
        report.backends();
    }
    let status = report.daemon(Client::connect(control).and_then(|mut daemon| daemon.status()));
    match &status {
        _ if !names.is_empty() => {}
        Some(status) => names.extend(status.interfaces.iter().map(|it| it.interface.name.clone())),
        None => names = usable_interfaces()?,
    }
    let claims = match status {
        Some(_) => listeners::claims(control)?,
        None => ClaimedPorts::from_iter(names.iter().map(|name| (name.clone(), Vec::new()))),
    };
    for name in &names {
        report.interface(name, claims.contains_key(name) && status.is_some());
        if is_privileged {
            report.own_driver(name);
        }
    }
    report.routing()?;
    if is_privileged {
        report.host_firewall();
    }
    let when = match status {
        Some(_) => "",
        None => "once usnetd runs without a rule for it, ",
    };
    for warning in listeners::describe(&listeners::unreachable(&claims)?) {
        report.add(Level::Warning, "listener", format!("{when}{warning}"));
    }
    if status.is_some() {
        for text in listeners::suggest_relay(control)? {
            report.add(Level::Note, "listener", text);
        }
    }
    output.show(&report.0, |all| {
        let rows = all.iter().map(|finding| {
            let level = ["ok", "note", "WARNING", "PROBLEM"][finding.level as usize];
            [level.into(), finding.subject.clone(), finding.text.clone()]
        });
        table("RESULT SUBJECT FINDING", rows)
    })?;
    let levels = report.0.iter().map(|finding| finding.level);
    match levels.filter(|&level| level == Level::Problem).count() {
        0 => Ok(()),
        count => Err(io::Error::other(format!("problems to fix: {count}"))),
    }
}

/// The Ethernet interfaces that are up, are not part of a bridge or bond, and are not usnetd's own.
fn usable_interfaces() -> io::Result<Vec<String>> {
    let mut all = BTreeSet::from_iter(nix::ifaddrs::getifaddrs()?.map(|it| it.interface_name));
    let is_usable = |nic: NicReport| nic.is_up && nic.refusal.is_none();
    all.retain(|name| !name.starts_with("usnet") && NicReport::of(name).is_ok_and(is_usable));
    Ok(Vec::from_iter(all))
}

impl Findings {
    fn add(&mut self, level: Level, subject: &str, text: impl Into<String>) {
        self.0.push(Finding {
            level,
            subject: subject.into(),
            text: text.into(),
        });
    }

    fn kernel(&mut self) -> io::Result<()> {
        let release = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
        let (release, [major, minor]) = (release.trim(), OLDEST_KERNEL);
        let numbers = release.split(|c: char| !c.is_ascii_digit());
        let numbers = numbers.map_while(|number| number.parse::<u32>().ok());
        let (level, advice) = match numbers.ge(OLDEST_KERNEL) {
            true => (Level::Ok, String::new()),
            false => (Level::Problem, format!("; boot {major}.{minor} or later")),
        };
        self.add(level, "kernel", format!("Linux {release}{advice}"));
        Ok(())
    }

    fn privileges(&mut self) -> io::Result<bool> {
        let missing = privileges::missing()?.join(", ");
        let advice = "run usnetd as root; the checks of backends and the firewall need root too";
        let (level, text) = match missing.is_empty() {
            true => (Level::Ok, "enough to run usnetd".into()),
            false => (Level::Warning, format!("{missing} missing; {advice}")),
        };
        self.add(level, "privileges", text);
        Ok(missing.is_empty())
    }

    fn backends(&mut self) {
        let zero_copy = false;
        for (backend, advice) in [
            (
                Backend::Packet,
                "it needs the module tun, BPF and packet sockets",
            ),
            (Backend::Xdp { zero_copy }, "it needs CONFIG_XDP_SOCKETS"),
            (Backend::Macvtap, "to use it, run `modprobe macvtap`"),
            (Backend::Netmap { zero_copy }, "it is optional"),
        ] {
            let level = match backend {
                Backend::Packet => Level::Problem,
                _ => Level::Note,
            };
            let subject = format!("backend {backend}");
            match check_support(backend) {
                Ok(()) => self.add(Level::Ok, &subject, "available"),
                Err(error) => self.add(level, &subject, format!("{error}; {advice}")),
            }
        }
    }

    fn own_driver(&mut self, name: &str) {
        match check_virtio(name) {
            Ok(()) => self.add(Level::Ok, "backend virtio", format!("available for {name}")),
            Err(error) => self.add(
                Level::Note,
                "backend virtio",
                format!("not for {name}: {error}"),
            ),
        }
    }

    fn daemon(&mut self, status: io::Result<Status>) -> Option<Status> {
        let status = status.inspect_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                self.add(Level::Note, "daemon", "not running")
            }
            _ => self.add(Level::Warning, "daemon", error.to_string()),
        });
        let status = status.ok()?;
        let confinement = confinement(&status.confinement);
        let text = format!("usnetd {}: {confinement}", status.release);
        self.add(Level::Ok, "daemon", text);
        if status.release != env!("CARGO_PKG_VERSION") {
            let text = "its release differs from usnetctl's; run `systemctl restart usnetd`";
            self.add(Level::Warning, "daemon", text);
        }
        if status.confinement.landlock.is_none() {
            let text = "for Landlock, add it to the kernel's lsm= option";
            self.add(Level::Note, "daemon", text);
        }
        if let crashes @ 1.. = status.crashes {
            let text = format!("{crashes} forwarders have failed; the log says why");
            self.add(Level::Warning, "daemon", text);
        }
        Some(status)
    }

    fn interface(&mut self, name: &str, is_switched: bool) {
        let nic = match NicReport::of(name) {
            Ok(nic) => nic,
            Err(error) => return self.add(Level::Problem, name, format!("{error}; see `ip link`")),
        };
        let (is_held, mtu) = (nic.state == NicState::Daemon, nic.mtu);
        let findings_before = self.0.len();
        for text in limitations::of_interface(name).unwrap_or_default() {
            let is_refused = nic.refusal.as_ref() == Some(&text);
            self.add(
                if is_refused {
                    Level::Problem
                } else {
                    Level::Warning
                },
                name,
                text,
            );
        }
        if let Some(obstacle) = nic.obstacle {
            self.add(Level::Problem, name, obstacle);
        }
        let leftover = match nic.state {
            NicState::Shielded => Some((Level::Warning, "it is shielded, and no usnetd runs")),
            NicState::Shut => Some((
                Level::Problem,
                "usnetd exited and left it closed to all traffic",
            )),
            NicState::Abandoned => Some((Level::Warning, "usnetd exited without restoring it")),
            _ => None,
        };
        if let Some((level, what)) = leftover {
            let text = format!("{what}; start usnetd, or run `usnetd --release`");
            self.add(level, name, text);
        }
        if mtu > MAX_MTU {
            let text = format!("its MTU is {mtu}; run `ip link set {name} mtu {MAX_MTU}`");
            self.add(Level::Problem, name, text);
        }
        let mut warn = |text: &str| self.add(Level::Warning, name, text);
        if !nic.is_up {
            warn(&format!("it is down; run `ip link set {name} up`"));
        } else if !nic.has_carrier {
            warn("it has no link; check the cable");
        }
        for device in nic.merging.iter().filter(|_| is_held) {
            let fix = format!("ethtool -K {device} gro off lro off rx-gro-hw off");
            warn(&format!(
                "GRO or LRO is on, so TCP is parsed before the switch gets it; run `{fix}`"
            ));
        }
        if self.0.len() == findings_before {
            let state = match (is_switched, is_held) {
                (true, _) => "switched",
                (false, true) => "a running usnetd has taken it over",
                (false, false) => "usnetd can take it",
            };
            self.add(Level::Ok, name, format!("{state}; MTU {mtu}"));
        }
    }

    fn routing(&mut self) -> io::Result<()> {
        let found = [limitations::of_rules()?, limitations::of_routes()?];
        if found == [None, None] {
            self.add(
                Level::Ok,
                "routing",
                "services can follow all routes and rules",
            );
        }
        for text in found.into_iter().flatten() {
            self.add(Level::Warning, "routing", text);
        }
        Ok(())
    }

    fn host_firewall(&mut self) {
        if usnetd::supervisor::has_ipsec_policies().unwrap_or(false) {
            let text = "services cannot carry the traffic that the host's policies cover; run those \
                        that must with USNET_SOCKETS=host";
            self.add(Level::Warning, "ipsec", text);
        }
        let (level, text) = match usnetd::supervisor::has_netfilter_rules() {
            Ok(false) => (Level::Ok, "the host has no rules".into()),
            Ok(true) => (Level::Ok, "the host's rules apply to services too".into()),
            Err(error) => (Level::Note, format!("nftables cannot be read: {error}")),
        };
        self.add(level, "firewall", text);
    }
}
