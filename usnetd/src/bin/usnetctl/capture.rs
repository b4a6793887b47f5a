//! `capture`: has the daemon copy frames here, and writes them.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use usnet_control::Client;
use usnetd::capture::{self, Earlier, Writer};

use crate::options::Capture;
use crate::tell;

/// How long a reader that has stopped taking frames can delay the end.
const GRACE: Duration = Duration::from_secs(2);

pub(crate) fn run(
    mut daemon: Client,
    Capture {
        file,
        count,
        options,
    }: Capture,
) -> io::Result<()> {
    let file = file.filter(|path| path != Path::new("-"));
    if file.is_none() && io::stdout().is_terminal() {
        let why = "a capture is not text; use -w FILE, or pipe it into `tcpdump -r -`";
        return Err(io::Error::other(why));
    }
    usnetd::log::start();
    // First, so that a capture that is refused replaces no file.
    let (source, outlet) = capture::channel()?;
    daemon.capture(options.filter(), outlet.as_fd())?;
    drop(outlet);
    let mut writer = match &file {
        Some(path) => Writer::to_path(path, options, Earlier::Replaced)?,
        None => Writer::to_stream(
            io::stdout().as_fd().try_clone_to_owned().map(File::from)?,
            options,
        )?,
    };
    let signals = Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP;
    signals.thread_block()?;
    let (signals, stdout) = (SignalFd::new(&signals)?, io::stdout());
    let (has_ended, running) = io::pipe()?;
    let (written, (report, outcome)) = (Arc::new(AtomicU64::new(0)), mpsc::channel());
    // The source outlives the thread, or the frames after the last one wanted would count as lost.
    let source = Arc::new(source);
    let (counter, frames) = (Arc::clone(&written), Arc::clone(&source));
    std::thread::spawn(move || {
        let _ = report.send(writer.copy(&frames, count.unwrap_or(u64::MAX), &counter));
        drop(running);
    });
    if let Some(path) = &file {
        tell(&format!("capturing to {}", path.display()));
    }

    let mut ends = vec![
        PollFd::new(signals.as_fd(), PollFlags::POLLIN),
        PollFd::new(has_ended.as_fd(), PollFlags::POLLIN),
    ];
    // A pipe's reader may leave while no frame comes.
    ends.extend(
        file.is_none()
            .then(|| PollFd::new(stdout.as_fd(), PollFlags::empty())),
    );
    while poll(&mut ends, PollTimeout::NONE) == Err(nix::errno::Errno::EINTR) {}
    if ends.get(2).is_some_and(|pipe| pipe.any() == Some(true)) {
        return Ok(());
    }
    let counts = daemon.end_capture();
    let outcome = loop {
        let before = written.load(Ordering::Relaxed);
        match outcome.recv_timeout(GRACE) {
            Err(_) if written.load(Ordering::Relaxed) > before => {}
            outcome => break outcome.unwrap_or(Ok(())),
        }
    };
    if outcome
        .as_ref()
        .is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return Ok(());
    }
    let written = written.load(Ordering::Relaxed);
    let counts = counts.inspect_err(|_| tell(&format!("{written} frames written")))?;
    let unwritten = counts.written.saturating_sub(written);
    let lost = counts.lost + if count == Some(written) { 0 } else { unwritten };
    tell(&format!("{written} frames written, {lost} lost"));
    outcome
}
