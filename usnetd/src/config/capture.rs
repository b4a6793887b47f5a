//! The options of a capture, which are the same for `usnetd --pcap` and `usnetctl capture`.

use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};
use usnet_control::{Filter, LinkName};
use usnet_packet::Cidr;

use crate::config::trimmed;

/// A file has room for the longest frame.
const LEAST_SIZE: u64 = 100_000;

/// What is captured, and how it is kept. `usnetctl` takes `pcap-` off the names.
#[derive(Args, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[group(skip)]
pub struct Options {
    /// Only frames on this interface
    #[arg(long = "pcap-interface", value_name = "IF", value_delimiter = ',', value_parser = trimmed::<String>)]
    pub on: Vec<String>,

    /// Only frames from or to this link: wire, kernel, switch, or an endpoint's number
    #[arg(long = "pcap-link", value_name = "LINK", value_delimiter = ',')]
    links: Vec<LinkName>,

    /// Only frames from or to these addresses
    #[arg(long = "pcap-host", value_name = "CIDR", value_delimiter = ',', value_parser = trimmed::<Cidr>)]
    hosts: Vec<Cidr>,

    /// Only frames from or to this port
    #[arg(long = "pcap-port", value_name = "PORT", value_delimiter = ',', value_parser = trimmed::<u16>)]
    ports: Vec<u16>,

    /// Only frames that are dropped or refused
    #[arg(long = "pcap-dropped")]
    dropped: bool,

    /// Keeps only so many bytes of each frame; 0 keeps all
    #[arg(long = "pcap-snaplen", value_name = "BYTES", default_value = "0")]
    snaplen: u32,

    /// The file's format, by default pcapng
    #[arg(long = "pcap-format", value_enum, ignore_case = true)]
    pub(crate) format: Option<Format>,

    /// Starts a new file before one would pass this size, such as 500K, 10M or 1G
    #[arg(long = "pcap-max-size", value_name = "SIZE", default_value = "1G", value_parser = size)]
    pub(crate) max_size: u64,

    /// Keeps so many files: FILE, and the older FILE.1, FILE.2 and so on
    #[arg(long = "pcap-max-files", value_name = "COUNT", default_value = "4", value_parser = clap::value_parser!(u16).range(1..=1000))]
    pub(crate) max_files: u16,
}

/// The formats of capture files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Format {
    /// With the link, the direction and the verdict of each frame
    Pcapng,
    /// Classic pcap, which has only the frames
    Pcap,
}

impl Options {
    /// What the writer needs to know.
    pub fn output(&self) -> Self {
        self.clone()
    }

    /// What the forwarder needs to know.
    pub fn filter(&self) -> Filter {
        Filter {
            interfaces: self.on.clone(),
            links: self.links.clone(),
            hosts: self.hosts.clone(),
            ports: self.ports.clone(),
            dropped: self.dropped,
            snap_length: Some(self.snaplen).filter(|&length| length != 0),
        }
    }
}

fn size(text: &str) -> Result<u64, String> {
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
    let bytes = bytes.filter(|&bytes| bytes >= LEAST_SIZE);
    bytes.ok_or_else(|| format!("{text:?} is not a size of 100K or more, such as 10M"))
}
