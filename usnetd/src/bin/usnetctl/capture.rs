//! `capture`: receives copies of frames from the daemon, and writes them to a file or a pipe.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use usnet_control::Client;
use usnetd::capture::{self, CaptureWriter, ExistingFile};

use crate::options::CaptureArgs;
use crate::output::notice;

/// After the capture ends, the writer is abandoned if it makes no progress for this long.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) fn run(mut daemon: Client, arguments: CaptureArgs) -> io::Result<()> {
    let (count, options, stdout) = (arguments.count, arguments.options, io::stdout());
    let file = arguments.file.filter(|path| path != Path::new("-"));
    if file.is_none() && stdout.is_terminal() {
        let why = "a capture is not text; use -w FILE, or pipe it into `tcpdump -r -`";
        return Err(io::Error::other(why));
    }
    usnetd::log::init();
    // Ask the daemon first, so that a refused capture does not replace the file.
    let (receiver, sender) = capture::channel()?;
    daemon.capture(options.filter(), sender.as_fd())?;
    drop(sender);
    let output = options.output();
    let mut writer = match &file {
        Some(path) => CaptureWriter::to_path(path, output, ExistingFile::Replace)?,
        None => CaptureWriter::to_stream(stdout.as_fd().try_clone_to_owned()?.into(), output)?,
    };
    let signals = Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP;
    signals.thread_block()?;
    let signals = SignalFd::new(&signals)?;

    // The writer runs on a thread, because a write to a pipe can block for ever. The thread closes
    // `running` when it ends, which makes `finished` readable.
    let (finished, running) = io::pipe()?;
    let (report, result) = mpsc::channel();
    let written = Arc::new(AtomicU64::new(0));
    // The socket stays open after the thread ends, or frames beyond `count` would count as lost.
    let receiver = Arc::new(receiver);
    let (counter, source) = (Arc::clone(&written), Arc::clone(&receiver));
    std::thread::spawn(move || {
        let _ = report.send(writer.copy(&source, count.unwrap_or(u64::MAX), &counter));
        drop(running);
    });

    let mut events = vec![
        PollFd::new(signals.as_fd(), PollFlags::POLLIN),
        PollFd::new(finished.as_fd(), PollFlags::POLLIN),
    ];
    match &file {
        Some(path) => notice(&format!("capturing to {}", path.display())),
        // `POLLERR` shows that the pipe's reader has exited, even while there is nothing to write.
        None => events.push(PollFd::new(stdout.as_fd(), PollFlags::empty())),
    }
    while poll(&mut events, PollTimeout::NONE) == Err(Errno::EINTR) {}
    if events.get(2).is_some_and(|pipe| pipe.any() == Some(true)) {
        return Ok(());
    }

    let counts = daemon.end_capture();
    let result = match drain(&result, &written) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
        result => result,
    };
    let written = written.load(Ordering::Relaxed);
    let counts = counts.inspect_err(|_| notice(&format!("{written} frames written")))?;
    let unwritten = counts.written.saturating_sub(written);
    let lost = counts.lost + if count == Some(written) { 0 } else { unwritten };
    notice(&format!("{written} frames written, {lost} lost"));
    result
}

/// Waits for the writer's result, for as long as it keeps writing frames.
fn drain(result: &mpsc::Receiver<io::Result<()>>, written: &AtomicU64) -> io::Result<()> {
    loop {
        let before = written.load(Ordering::Relaxed);
        match result.recv_timeout(DRAIN_TIMEOUT) {
            Err(_) if written.load(Ordering::Relaxed) > before => {}
            result => return result.unwrap_or(Ok(())),
        }
    }
}
