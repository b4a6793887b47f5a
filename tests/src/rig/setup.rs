//! The combinations of backend, channel and threads that a test can run with.

use std::fmt;

/// A backend, and the channel that services get on it.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// The value of `--backend`.
    pub backend: &'static str,
    /// The channel that the library requests; empty for its default.
    pub channel: &'static str,
    /// An extra flag for usnetd, or empty.
    pub flag: &'static str,
    /// The veth pair's queues each way.
    pub queues: usize,
    /// The switch's workers, and a service's shards.
    pub threads: (usize, usize),
}

impl Setup {
    /// The `packet` backend.
    pub const PACKET: Self = Self {
        backend: "packet",
        channel: "",
        flag: "",
        queues: 1,
        threads: (1, 1),
    };
    /// The `xdp` backend.
    pub const XDP: Self = Self {
        backend: "xdp",
        ..Self::PACKET
    };
    /// The `macvtap` backend.
    pub const MACVTAP: Self = Self {
        backend: "macvtap",
        ..Self::PACKET
    };
    /// The `virtio` backend, which runs only in the guest, and one test at a time.
    pub const VIRTIO: Self = Self {
        backend: "virtio",
        ..Self::PACKET
    };
    /// The `netmap` backend, with pipes and zero copy.
    pub const NETMAP: Self = Self {
        backend: "netmap",
        ..Self::PACKET
    };

    /// Whether a killed daemon leaves the host cut off, whatever `--on-crash` says.
    pub fn always_fails_closed(&self) -> bool {
        matches!(self.backend, "macvtap" | "virtio")
    }

    /// The kind of channel that a service ends up with.
    pub fn expected_channel(&self) -> &'static str {
        match (self.channel, self.backend, self.flag) {
            ("", "netmap", flag) if flag != "--isolate" => "pipe",
            ("", ..) => "ring",
            (asked, ..) => asked,
        }
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}_{}{}",
            self.backend,
            self.expected_channel(),
            self.flag.replace("--", "_").replace('-', "_")
        )?;
        if self.queues > 1 {
            write!(f, "_{}_queues", self.queues)?;
        }
        match self.threads {
            (1, 1) => Ok(()),
            (workers, shards) => write!(f, "_{workers}_workers_{shards}_shards"),
        }
    }
}
