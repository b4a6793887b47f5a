//! `metrics`: the counters in Prometheus's text format 0.0.4, which node_exporter reads from files.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use usnet_control::{COUNTERS, Client, EndpointStatus, InterfaceStatus, Status, Traffic};
use usnet_sys::Context;
use usnetd::log::printable;

use crate::output::{Output, notice};
use crate::services::{self, Service};

/// One sample's labels and value.
type Sample = (Vec<(&'static str, String)>, u64);

/// With a `file`, an unreachable daemon is not an error: the file must then say `usnetd_up 0`.
pub(crate) fn run(
    daemon: io::Result<Client>,
    file: Option<&Path>,
    output: &mut Output,
) -> io::Result<()> {
    if output.is_json {
        let why = "for the counters as JSON, use `usnetctl status --json`";
        return Err(io::Error::other(why));
    }
    let report = daemon.and_then(|mut daemon| Ok((daemon.status()?, services::all(&mut daemon)?)));
    let mut text = Exposition::default();
    let help = "Whether the daemon answers.";
    text.family("up", help, [(vec![], report.is_ok().into())]);
    match (report, file) {
        (Ok((status, endpoints)), _) => {
            text.daemon(&status);
            text.interfaces(&status.interfaces);
            text.endpoints(&endpoints);
            text.services(&endpoints);
        }
        (Err(error), None) => return Err(error),
        (Err(error), Some(_)) => notice(&error.to_string()),
    }
    match file {
        None => output.stream.write_all(text.0.as_bytes()),
        Some(path) => replace(path, &text.0).context(path.display()),
    }
}

/// Replaces the file atomically, so that a collector never reads half of it.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    if fs::symlink_metadata(path).is_ok_and(|old| !old.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let temporary = path.with_added_extension("new");
    let _ = fs::remove_file(&temporary);
    let mut file = File::create_new(&temporary)?;
    file.set_permissions(PermissionsExt::from_mode(0o644))?;
    file.write_all(text.as_bytes())?;
    fs::rename(temporary, path)
}

fn both_directions(labels: &[(&'static str, String)], traffic: Traffic) -> [Sample; 2] {
    let with = |direction: &str| [labels, &[("direction", direction.into())]].concat();
    let Traffic { received, sent } = traffic;
    [(with("received"), received), (with("sent"), sent)]
}

/// The output so far.
#[derive(Default)]
struct Exposition(String);

impl Exposition {
    /// Appends one metric. It is a counter if its name ends in `_total`, and otherwise a gauge.
    fn family(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = Sample>) {
        let is_counter = name.ends_with("_total");
        let kind = if is_counter { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP usnetd_{name} {help}");
        let _ = writeln!(self.0, "# TYPE usnetd_{name} {kind}");
        for (labels, value) in samples {
            let quoted = |text: &str| printable(text).replace('\\', "\\\\").replace('"', "\\\"");
            let pairs = (labels.iter()).map(|(key, text)| format!("{key}=\"{}\"", quoted(text)));
            let _ = match Vec::from_iter(pairs).join(",") {
                pairs if pairs.is_empty() => writeln!(self.0, "usnetd_{name} {value}"),
                pairs => writeln!(self.0, "usnetd_{name}{{{pairs}}} {value}"),
            };
        }
    }

    fn daemon(&mut self, status: &Status) {
        let only = |value| [(vec![], value)];
        let by_outcome = |(outcome, count): (&str, u64)| (vec![("outcome", outcome.into())], count);
        let labels = vec![
            ("release", status.release.clone()),
            ("on_crash", status.on_crash.clone()),
        ];
        let (written, lost) = (status.capture.written, status.capture.lost);
        let captured = [("written", written), ("lost", lost)];
        let datagrams = (status.prototype.iter()).map(|(outcome, &n)| by_outcome((outcome, n)));
        self.family("info", "The release and its settings.", [(labels, 1)]);
        let help = "Time since the forwarder started. Frame counters reset with it.";
        self.family("uptime_seconds", help, only(status.uptime));
        let help = "Forwarders that have failed.";
        self.family("forwarder_crashes_total", help, only(status.crashes));
        let help = "Attached relays, including those that only finish their connections.";
        self.family("relays", help, only(status.relays as u64));
        self.family("flows", "Flows in the table.", only(status.flows as u64));
        let help = "Tracked connections of services, including recently closed ones.";
        self.family("connections", help, only(status.connections as u64));
        let help = "Frames that captures have matched.";
        self.family("captured_frames_total", help, captured.map(by_outcome));
        let help = "Datagrams on the prototype's socket.";
        self.family("prototype_datagrams_total", help, datagrams);
    }

    fn interfaces(&mut self, all: &[InterfaceStatus]) {
        let name = |it: &InterfaceStatus| ("interface", it.interface.name.clone());
        let each = |value: fn(&InterfaceStatus) -> u64| {
            all.iter().map(move |it| (vec![name(it)], value(it)))
        };
        let frames = all.iter().flat_map(|it| {
            let links = it.frames.iter();
            links.flat_map(|(link, &frames)| {
                both_directions(&[name(it), ("link", link.clone())], frames)
            })
        });
        let dropped = all.iter().flat_map(|it| {
            (it.dropped.iter())
                .map(|(reason, &count)| (vec![name(it), ("reason", reason.clone())], count))
        });
        let help = "Whether the switch holds the interface.";
        self.family(
            "interface_up",
            help,
            each(|it| (it.backend != "none").into()),
        );
        let help = "Attached endpoints.";
        self.family("endpoints", help, each(|it| it.endpoints as u64));
        self.family("claims", "Claims in force.", each(|it| it.claims as u64));
        let help = "Frames that the switch has received from a kind of link, or sent to it.";
        self.family("frames_total", help, frames);
        let help = "Pings and packets for closed ports that the switch has answered.";
        self.family("answered_frames_total", help, each(|it| it.answered));
        let help = "Frames that the switch has dropped.";
        self.family("dropped_frames_total", help, dropped);
    }

    /// The counters are those that each service last sent the daemon, so a scrape never waits for one.
    fn services(&mut self, all: &[Service]) {
        for (name, help) in COUNTERS {
            let samples = all.iter().filter(|it| !it.is_duplicate()).filter_map(
                |Service {
                     status, program, ..
                 }| {
                    let labels = vec![
                        ("program", program.clone().unwrap_or_default()),
                        ("pid", status.process.unwrap_or_default().to_string()),
                        ("user", status.user.to_string()),
                        ("endpoint", status.endpoint.to_string()),
                    ];
                    Some((labels, *status.counters.get(name)?))
                },
            );
            self.family(&format!("service_{name}_total"), help, samples);
        }
    }

    fn endpoints(&mut self, all: &[Service]) {
        let each = |traffic: fn(&EndpointStatus) -> Traffic| {
            all.iter().map(|it| &it.status).flat_map(move |it| {
                let labels = [
                    ("interface", it.interface.clone()),
                    ("endpoint", it.endpoint.to_string()),
                    ("user", it.user.to_string()),
                ];
                both_directions(&labels, traffic(it))
            })
        };
        let help = "Frames that the switch has received from an endpoint, or sent to it.";
        self.family("endpoint_frames_total", help, each(|it| it.frames));
        let help = "Frames from an endpoint that were refused, and frames to it that were lost.";
        self.family("endpoint_dropped_frames_total", help, each(|it| it.dropped));
    }
}
