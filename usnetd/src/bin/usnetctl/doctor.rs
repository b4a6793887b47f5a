//! `doctor`: checks what usnetd depends on, and says what to fix. It changes nothing.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::Path;

use serde::Serialize;
use usnet_control::{Client, Status};
use usnet_devices::backend::Backend;
use usnet_devices::takeover::{NicReport, NicState, check_support};
use usnetd::host::listeners::{self, Claims};
use usnetd::host::privileges;

use crate::table::table;
use crate::{Output, listings};

const OLDEST_KERNEL: [u32; 2] = [6, 1];
const MAX_MTU: usize = 9216;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Level {
    Ok,
    /// Nothing is wrong, but something cannot be had.
    Note,
    Warning,
    /// usnetd cannot work like this.
    Problem,
}

#[derive(Serialize)]
struct Finding {
    level: Level,
    subject: String,
    /// With what to do about it.
    text: String,
}

#[derive(Default)]
struct Report(Vec<Finding>);

/// Fails if there is a problem.
pub(crate) fn run(control: &Path, mut names: Vec<String>, output: &mut Output) -> io::Result<()> {
    let mut report = Report::default();
    report.kernel()?;
    let is_privileged = report.privileges()?;
    if is_privileged {
        report.backends();
    }
    let status = report.daemon(Client::connect(control).and_then(|mut daemon| daemon.status()));
    if names.is_empty() {
        names = match &status {
            Some(status) => {
                Vec::from_iter(status.interfaces.iter().map(|it| it.interface.name.clone()))
            }
            None => candidates()?,
        };
    }
    let claims = match status {
        Some(_) => listeners::claims(control)?,
        None => Claims::from_iter(names.iter().map(|name| (name.clone(), Vec::new()))),
    };
    for name in &names {
        report.interface(name, claims.contains_key(name) && status.is_some());
    }
    if is_privileged {
        report.host_firewall();
    }
    let when = if status.is_some() {
        ""
    } else {
        "once usnetd runs without a rule for it, "
    };
    for warning in listeners::describe(&listeners::unreachable(&claims)?) {
        report.add(Level::Warning, "listener", format!("{when}{warning}"));
    }
    output.show(&report.0, |all| {
        let rows = all.iter().map(|it| {
            let level = ["ok", "note", "WARNING", "PROBLEM"][it.level as usize];
            [level.into(), it.subject.clone(), it.text.clone()]
        });
        table(["RESULT", "SUBJECT", "FINDING"], rows)
    })?;
    match report
        .0
        .iter()
        .filter(|it| it.level == Level::Problem)
        .count()
    {
        0 => Ok(()),
        count => Err(io::Error::other(format!("problems to fix: {count}"))),
    }
}

/// The Ethernet interfaces that stand by themselves, and are in use.
fn candidates() -> io::Result<Vec<String>> {
    let all = BTreeSet::from_iter(nix::ifaddrs::getifaddrs()?.map(|entry| entry.interface_name));
    let suits = |name: &String| NicReport::of(name).is_ok_and(|it| it.is_up && it.master.is_none());
    Ok(all
        .into_iter()
        .filter(|name| !name.starts_with("usnet") && suits(name))
        .collect())
}

impl Report {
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
        let numbers = release.split(|letter: char| !letter.is_ascii_digit());
        match numbers
            .map_while(|number| number.parse::<u32>().ok())
            .ge(OLDEST_KERNEL)
        {
            true => self.add(Level::Ok, "kernel", format!("Linux {release}")),
            false => {
                let text = format!("Linux {release}; boot {major}.{minor} or later");
                self.add(Level::Problem, "kernel", text);
            }
        }
        Ok(())
    }

    fn privileges(&mut self) -> io::Result<bool> {
        let missing = privileges::missing()?.join(", ");
        match missing.is_empty() {
            true => self.add(Level::Ok, "privileges", "enough to run usnetd"),
            false => {
                let advice =
                    "run usnetd as root, and this too to check backends and the host's firewall";
                self.add(
                    Level::Warning,
                    "privileges",
                    format!("{missing} missing; {advice}"),
                );
            }
        }
        Ok(missing.is_empty())
    }

    fn backends(&mut self) {
        let zero_copy = false;
        for (backend, otherwise, advice) in [
            (
                Backend::Packet,
                Level::Problem,
                "it needs the module tun, BPF and packet sockets",
            ),
            (
                Backend::Xdp { zero_copy },
                Level::Note,
                "it needs CONFIG_XDP_SOCKETS",
            ),
            (
                Backend::Macvtap,
                Level::Note,
                "`modprobe macvtap` if you want it",
            ),
            (Backend::Netmap { zero_copy }, Level::Note, "it is optional"),
        ] {
            let subject = format!("backend {backend}");
            match check_support(backend) {
                Ok(()) => self.add(Level::Ok, &subject, "available"),
                Err(error) => self.add(otherwise, &subject, format!("{error}; {advice}")),
            }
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
        let confinement = listings::confinement(&status.confinement);
        self.add(
            Level::Ok,
            "daemon",
            format!("usnetd {}: {confinement}", status.release),
        );
        if status.release != env!("CARGO_PKG_VERSION") {
            let text = "it is not of this usnetctl's release; `systemctl restart usnetd`";
            self.add(Level::Warning, "daemon", text);
        }
        if status.confinement.landlock.is_none() {
            self.add(
                Level::Note,
                "daemon",
                "for Landlock, add it to the kernel's lsm= option",
            );
        }
        if status.crashes > 0 {
            let text = format!(
                "{} forwarders have failed; the log says why",
                status.crashes
            );
            self.add(Level::Warning, "daemon", text);
        }
        Some(status)
    }

    fn interface(&mut self, name: &str, is_switched: bool) {
        let it = match NicReport::of(name) {
            Ok(survey) => survey,
            Err(error) => {
                return self.add(Level::Problem, name, format!("{error}; see `ip link`"));
            }
        };
        let (is_held, mtu) = (it.state == NicState::Daemon, it.mtu);
        let release = "start usnetd, or run `usnetd --release`";
        let faults = [
            it.obstacle
                .map(|obstacle| (Level::Problem, obstacle.to_owned())),
            (it.state == NicState::Shielded).then(|| {
                (
                    Level::Warning,
                    format!("it is shielded, and no usnetd runs; {release}"),
                )
            }),
            (it.state == NicState::Shut).then(|| {
                (
                    Level::Problem,
                    format!("a usnetd that is gone has left it shut; {release}"),
                )
            }),
            (it.state == NicState::Abandoned).then(|| {
                (
                    Level::Warning,
                    format!("a usnetd that is gone has left changes; {release}"),
                )
            }),
            (mtu > MAX_MTU).then(|| {
                (
                    Level::Problem,
                    format!("its MTU is {mtu}; `ip link set {name} mtu {MAX_MTU}`"),
                )
            }),
            (!it.is_up).then(|| {
                (
                    Level::Warning,
                    format!("it is down; `ip link set {name} up`"),
                )
            }),
            (it.is_up && !it.has_carrier)
                .then(|| (Level::Warning, "it has no link; check the cable".into())),
            (it.master).map(|master| {
                (
                    Level::Warning,
                    format!("it is part of {master}; give usnetd that instead"),
                )
            }),
            (is_held && it.gro).then(|| {
                (
                    Level::Warning,
                    format!("the kernel parses TCP before the switch; `ethtool -K {name} gro off`"),
                )
            }),
        ];
        if faults.iter().all(Option::is_none) {
            let state = match (is_switched, is_held) {
                (true, _) => "switched",
                (false, true) => "a usnetd holds it",
                (false, false) => "usnetd can take it",
            };
            self.add(Level::Ok, name, format!("{state}; MTU {mtu}"));
        }
        for (level, text) in faults.into_iter().flatten() {
            self.add(level, name, text);
        }
    }

    fn host_firewall(&mut self) {
        match usnetd::supervisor::has_netfilter_rules() {
            Ok(false) => self.add(Level::Ok, "firewall", "the host has no rules"),
            Ok(true) => self.add(
                Level::Ok,
                "firewall",
                "the host's rules apply to services too",
            ),
            Err(error) => self.add(
                Level::Note,
                "firewall",
                format!("nftables cannot be read: {error}"),
            ),
        }
    }
}
