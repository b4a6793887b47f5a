//! The supervisor's handle on the recorder, the process that writes the file of `--pcap`.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use usnet_control::Filter;

use crate::capture;
use crate::config::CaptureOptions;
use crate::host::child::Child;

/// How long the recorder may take to open the file. Claims wait meanwhile, and time out after 10 s.
const OPEN_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a stopping recorder may take to write the frames that are still queued.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// The file to write, and how.
type Pcap = (PathBuf, CaptureOptions);

pub(super) struct Recorder {
    pcap: Pcap,
    /// The socket that frames are sent to. The recorder exits when its last copy is closed, so
    /// keeping one here lets a single file span several forwarders.
    sink: Option<OwnedFd>,
    child: Child,
}

impl Recorder {
    pub(super) fn start(pcap: &Pcap) -> io::Result<Self> {
        let (path, options) = pcap;
        let (child, (source, sink)) = (Child::spawn("recorder")?, capture::channel()?);
        let socket = &child.socket;
        socket.set_timeout(OPEN_TIMEOUT)?;
        let sent = socket.send_with_fds(&(std::path::absolute(path)?, options.output()), &[source]);
        match sent.and_then(|()| socket.receive::<Result<(), String>>()) {
            Ok((opened, _)) => opened.map_err(io::Error::other)?,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                let why = "opening it timed out; a FIFO needs a reader";
                return Err(io::Error::other(format!("{}: {why}", path.display())));
            }
            Err(error) => return Err(child.into_failure(&error)),
        }
        Ok(Self {
            pcap: pcap.clone(),
            sink: Some(sink),
            child,
        })
    }

    /// Whether the process is still running, and with these settings.
    pub(super) fn is_recording(&mut self, pcap: &Pcap) -> bool {
        self.pcap == *pcap && !self.child.exits_within(Duration::ZERO)
    }

    /// What the forwarder needs: which frames to capture, and the socket to send them to.
    pub(super) fn input(&self) -> io::Result<(Filter, OwnedFd)> {
        let sink = self.sink.as_ref().ok_or(ErrorKind::NotConnected)?;
        Ok((self.pcap.1.filter(), sink.try_clone()?))
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.sink = None;
        self.child.exits_within(FLUSH_TIMEOUT);
    }
}
