//! The options of a capture, shared by `usnetd --pcap` and `usnetctl capture`.

use std::str::FromStr;

use clap::{Args, ValueEnum};
use serde::{Deserialize, Deserializer, Serialize};
use usnet_control::{Filter, LinkName};
use usnet_packet::Cidr;

use super::values::{choice, defaults, list, one, trimmed};

/// The smallest `--pcap-max-size`: a file must have room for the longest frame.
const MIN_FILE_SIZE: u64 = 100_000;
const MAX_FILES: u16 = 1000;

/// Which frames are captured, and how they are stored. `usnetctl` drops the `pcap-` prefix.
#[derive(Args, Clone, Debug, PartialEq, Deserialize)]
#[group(skip)]
#[serde(default = "defaults", deny_unknown_fields)]
pub struct CaptureOptions {
    /// Captures only frames on this interface
    #[arg(long = "pcap-interface", value_name = "IF", value_delimiter = ',', value_parser = trimmed::<String>)]
    pub(super) captured_interfaces: Vec<String>,

    /// Captures only frames from or to this link: wire, kernel, switch, or an endpoint's number
    #[arg(long = "pcap-link", value_name = "LINK", value_delimiter = ',')]
    #[serde(deserialize_with = "list")]
    links: Vec<LinkName>,

    /// Captures only frames from or to these addresses
    #[arg(long = "pcap-host", value_name = "CIDR", value_delimiter = ',', value_parser = trimmed::<Cidr>)]
    #[serde(deserialize_with = "list")]
    hosts: Vec<Cidr>,

    /// Captures only frames from or to this port
    #[arg(long = "pcap-port", value_name = "PORT", value_delimiter = ',', value_parser = trimmed::<u16>)]
    #[serde(deserialize_with = "list")]
    ports: Vec<u16>,

    /// Captures only frames that are dropped or refused
    #[arg(long = "pcap-dropped")]
    dropped: bool,

    /// Truncates each frame to this many bytes; 0 keeps whole frames
    #[arg(long = "pcap-snaplen", value_name = "BYTES", default_value = "0")]
    #[serde(deserialize_with = "one")]
    snaplen: u32,

    /// The file format, by default pcapng
    #[arg(long = "pcap-format", ignore_case = true)]
    #[serde(deserialize_with = "some_format")]
    pub(super) format: Option<CaptureFormat>,

    /// Rotates the file before it exceeds this size, such as 500K, 10M or 1G
    #[arg(long = "pcap-max-size", value_name = "SIZE", default_value = "1G")]
    #[serde(deserialize_with = "one")]
    max_size: FileSize,

    /// Keeps this many files: FILE, and the older FILE.1, FILE.2 and so on
    #[arg(long = "pcap-max-files", value_name = "COUNT", default_value = "4")]
    #[serde(deserialize_with = "one")]
    max_files: FileCount,
}

impl CaptureOptions {
    /// The options that the forwarder applies.
    pub fn filter(&self) -> Filter {
        Filter {
            interfaces: self.captured_interfaces.clone(),
            links: self.links.clone(),
            hosts: self.hosts.clone(),
            ports: self.ports.clone(),
            dropped: self.dropped,
            snap_length: self.output().snap_length,
        }
    }

    /// The options that the file's writer applies.
    pub fn output(&self) -> CaptureOutput {
        CaptureOutput {
            format: self.format.unwrap_or(CaptureFormat::Pcapng),
            snap_length: Some(self.snaplen).filter(|&length| length != 0),
            max_size: self.max_size.0,
            max_files: self.max_files.0,
        }
    }
}

/// The format and the limits of a capture's files.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CaptureOutput {
    pub(crate) format: CaptureFormat,
    pub(crate) snap_length: Option<u32>,
    pub(crate) max_size: u64,
    pub(crate) max_files: u16,
}

/// The value of `--pcap-format`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum CaptureFormat {
    /// Records each frame's link, direction and verdict
    Pcapng,
    /// Classic pcap, which records only the frames
    Pcap,
}

fn some_format<'de, D: Deserializer<'de>>(input: D) -> Result<Option<CaptureFormat>, D::Error> {
    choice(input).map(Some)
}

/// A number of bytes, written with an optional binary suffix.
#[derive(Clone, Debug, PartialEq)]
struct FileSize(u64);

impl FromStr for FileSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let digits = text.trim().trim_end_matches(char::is_alphabetic);
        let shift = match &*text.trim()[digits.len()..].to_lowercase() {
            "" | "b" => Some(0),
            "k" | "kb" | "kib" => Some(10),
            "m" | "mb" | "mib" => Some(20),
            "g" | "gb" | "gib" => Some(30),
            _ => None,
        };
        let number = digits.trim().parse::<u64>().ok();
        let bytes = (number.zip(shift)).and_then(|(number, shift)| number.checked_mul(1 << shift));
        let size = bytes.filter(|&bytes| bytes >= MIN_FILE_SIZE).map(Self);
        size.ok_or_else(|| format!("{text:?} is not a size of 100K or more, such as 10M"))
    }
}

#[derive(Clone, Debug, PartialEq)]
struct FileCount(u16);

impl FromStr for FileCount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(count @ 1..=MAX_FILES) => Ok(Self(count)),
            _ => Err(format!("{text:?} is not a number from 1 to {MAX_FILES}")),
        }
    }
}
