//! Puts the flags, the variables and the file together. Each wins over the next.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{CommandFactory, Parser};
use usnet_packet::parse_mac;

use super::prototype::{self, Settings};
use super::source::Source;
use super::{Config, Flags, ForwarderOptions, Static, file, rule};
use crate::config::capture::Format;
use crate::log;

/// Where each option was given, by its id.
#[derive(Debug, Default)]
pub(super) struct Places(BTreeMap<String, String>);

impl Places {
    /// For the start of a message.
    pub(super) fn of(&self, option: &str) -> &str {
        self.0.get(option).map_or("the settings", String::as_str)
    }
}

impl PartialEq for Places {
    /// Settings are the same wherever they stand.
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

fn or_else<T>(flag: Vec<T>, fallback: Vec<T>) -> Vec<T> {
    if flag.is_empty() { fallback } else { flag }
}

impl Source<'_> {
    pub(super) fn merge(self) -> Result<Config, String> {
        let file = self.document.as_ref();
        let file = file.map(|document| (document.path.as_path(), document.text.as_str()));
        let is_old = file.is_some_and(|(path, text)| prototype::recognises(path, text));
        let mut old = Settings::read(file.filter(|_| is_old), self.variable)?;
        let entries = file
            .filter(|_| !is_old)
            .map(|(path, text)| file::read(path, text));
        let entries = entries.transpose()?.unwrap_or_default();

        let mut line = vec![OsString::from("usnetd")];
        let given = Flags::command().try_get_matches_from(line.iter().chain(&self.arguments));
        let given = given.map_err(|error| error.to_string())?;
        let mut places = Places::default();
        for option in Flags::command().get_arguments() {
            let (id, name) = (option.get_id().as_str(), option.get_long());
            let flag = format!("--{}", name.unwrap_or_default());
            let winner = match given.value_source(id) {
                Some(ValueSource::CommandLine) => Some(flag.clone()),
                Some(ValueSource::EnvVariable) => option.get_env().map(|v| v.display().to_string()),
                _ => old.place(id).map(String::from),
            };
            let place = match (winner, entries.iter().find(|entry| entry.option == id)) {
                (None, Some(entry)) => {
                    line.extend(entry.arguments.iter().map(OsString::from));
                    entry.place.clone()
                }
                (Some(winner), Some(entry)) => {
                    let warning = format!("{}: ignored, since {winner} is given", entry.place);
                    old.warnings.push(warning);
                    winner
                }
                (winner, None) => winner.unwrap_or(flag),
            };
            places.0.insert(id.into(), place);
        }
        // Theirs first, or a bare `--prototype-socket` of the file's would take the file's name.
        line.splice(1..1, self.arguments.into_iter().filter(|word| word != "--"));
        let flags = Flags::try_parse_from(line).map_err(|error| error.to_string())?;
        let config = combine(flags, old, places)?;
        Ok(Config {
            file: self.document,
            ..config
        })
    }
}

/// Takes from the prototype's settings what the flags leave open.
fn combine(mut flags: Flags, old: Settings, places: Places) -> Result<Config, String> {
    let old_interfaces = old.list("INTERFACES", rule::interface)?;
    // Whoever names the interfaces in the prototype's way has its clients too.
    let old_socket = (flags.interfaces.is_empty() && !old_interfaces.is_empty())
        .then(|| prototype::SOCKET.into());
    let opened = old.list("DEBUG_PORTS", prototype::entry)?.into_iter();
    let opened = opened.map(|(interface, rule)| (Some(interface), rule));
    let allow_kernel = flags.allow_kernel.into_iter().map(|rule| (None, rule));
    let pipes = old.list("STATIC_PIPES", prototype::entry)?.into_iter();
    let pipes = pipes.map(|(interface, rule)| Static {
        interface,
        rules: vec![rule],
        socket: None,
    });
    let mut statics = or_else(flags.static_pipes, pipes.collect());
    statics.extend(flags.static_sockets);
    let old_pcap = old.text("PCAP_LOG")?.filter(|_| flags.pcap.is_none());
    if old_pcap.is_some() {
        flags.capture.format.get_or_insert(Format::Pcap);
    }
    let log = flags.log.or(old.one("RUST_LOG", log::parse_filter)?);
    Ok(Config {
        forwarder: ForwarderOptions {
            interfaces: or_else(flags.interfaces, old_interfaces),
            backend: flags.backend,
            user: flags.user,
            workers: flags.workers,
            processors: flags.processors,
            busy_poll: flags.busy_poll,
            prototype_socket: flags.prototype_socket.or(old_socket),
            allow_address: flags.allow_address,
            allow_pipe: flags.allow_pipe,
            statics,
            isolate: flags.isolate,
            netmap_zero_copy: !(flags.no_zero_copy || old.switch("NO_ZERO_COPY")?),
            xdp_zero_copy: flags.xdp_zero_copy,
            kernel: !(flags.no_host_rings || old.switch("NO_HOST_RINGS")?),
            macs: or_else(flags.macs, old.list("ADD_MACS", parse_mac)?),
        },
        control_socket: flags.control_socket,
        allow_group: flags.allow_group.or(old.text("ALLOW_GID")?),
        allow_kernel: or_else(allow_kernel.collect(), opened.collect()),
        silent: flags.silent,
        on_crash: flags.on_crash,
        pcap: (flags.pcap.or(old_pcap.map(PathBuf::from))).map(|path| (path, flags.capture)),
        log: log.unwrap_or_else(|| "info".into()),
        warnings: old.warnings,
        file: None,
        places,
    })
}
