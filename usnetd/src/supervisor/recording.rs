//! The supervisor's side of `--pcap`. It holds the channel, so that one file outlasts any forwarder.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use super::Supervisor;
use crate::capture::{self, Options};
use crate::host::child::Child;
use crate::ipc::Command;

/// How long the recorder gets to write what is under way.
const GRACE: Duration = Duration::from_secs(2);
/// How long it gets to open the file. Clients' claims wait meanwhile, and those give up after 10 s.
const OPENING: Duration = Duration::from_secs(3);

pub(super) struct Recording {
    wish: (PathBuf, Options),
    outlet: Option<OwnedFd>,
    recorder: Child,
}

impl Recording {
    fn start(wish: &(PathBuf, Options)) -> io::Result<Self> {
        let (recorder, (source, outlet)) = (Child::spawn("recorder")?, capture::channel()?);
        recorder.socket.set_timeout(OPENING)?;
        let task = (std::path::absolute(&wish.0)?, wish.1.output());
        let sent = recorder.socket.send_with_fds(&task, &[source]);
        match sent.and_then(|()| recorder.socket.receive::<Result<(), String>>()) {
            Ok((outcome, _)) => outcome.map_err(io::Error::other)?,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let why = format!(
                    "{}: it does not open; a FIFO needs a reader",
                    wish.0.display()
                );
                return Err(io::Error::other(why));
            }
            Err(symptom) => return Err(recorder.into_failure(&symptom)),
        }
        Ok(Self {
            wish: wish.clone(),
            outlet: Some(outlet),
            recorder,
        })
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.outlet = None;
        self.recorder.exits_within(GRACE);
    }
}

impl Supervisor {
    /// Starts, replaces or ends the recorder, as the settings say.
    pub(super) fn renew_recording(&mut self) -> io::Result<()> {
        let has_ended = |old: &mut Recording| old.recorder.exits_within(Duration::ZERO);
        let wish = self.plan.config.pcap.as_ref();
        if self.recording.as_ref().map(|old| &old.wish) == wish
            && !self.recording.as_mut().is_some_and(has_ended)
        {
            return Ok(());
        }
        let new = wish.map(Recording::start).transpose()?;
        let _old = std::mem::replace(&mut self.recording, new);
        match self.forwarder {
            Some(_) => self.begin_recording(),
            None => Ok(()),
        }
    }

    pub(super) fn begin_recording(&mut self) -> io::Result<()> {
        let recording = self.recording.as_ref();
        let filter = recording.map(|it| it.wish.1.filter());
        let outlet = recording.and_then(|it| it.outlet.as_ref());
        let outlet = outlet.map(OwnedFd::try_clone).transpose()?;
        self.order(&Command::Capture(filter), Vec::from_iter(outlet))
    }
}
