//! A child process that does not outlive its test.

use std::fs;
use std::process::{Child, Command, ExitStatus, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use super::{wait_for, wait_until};

/// A running or finished program. Dropping it kills it; if the test has failed, it also prints
/// what the program wrote to standard error.
pub struct Process {
    child: Child,
    line: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub(super) fn spawn(command: &mut Command, input: Stdio) -> Self {
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        command
            .stdin(input)
            .stdout(stdout.reopen().unwrap())
            .stderr(stderr.reopen().unwrap());
        let line = format!("{command:?}");
        let child = command.spawn().unwrap_or_else(|error| {
            panic!("{line}: {error}; scripts/test installs what the tests need")
        });
        Self {
            child,
            line,
            stdout,
            stderr,
        }
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()).into()
    }

    /// Its standard error so far.
    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into()
    }

    /// Whether it has not exited.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits until it has written `text` to either stream.
    #[track_caller]
    pub fn wait_for_text(&mut self, text: &str) {
        wait_until(text, || {
            let running = self.is_running();
            let found = self.stdout().contains(text) || self.stderr().contains(text);
            assert!(
                found || running,
                "{} exited without writing {text:?}",
                self.line
            );
            found
        });
    }

    /// Sends it a signal.
    pub fn signal(&mut self, signal: Signal) {
        assert!(self.is_running(), "{} has exited", self.line);
        kill(Pid::from_raw(self.id() as i32), signal).unwrap();
    }

    /// Waits for it to exit.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for(&self.line, || self.child.try_wait().unwrap())
    }

    /// Sends it a signal and waits for it to exit.
    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.wait()
    }

    /// Waits for it to succeed, and returns its output.
    #[track_caller]
    pub fn success(&mut self) -> String {
        let status = self.wait();
        assert!(status.success(), "{}: {status}", self.line);
        self.stdout()
    }

    /// Waits for it to exit with status 1 and no standard output, and returns its standard error.
    #[track_caller]
    pub fn failure(&mut self) -> String {
        let outcome = (self.wait().code(), self.stdout());
        assert_eq!(outcome, (Some(1), String::new()), "{}", self.line);
        self.stderr()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- {}\n{}", self.line, self.stderr());
        }
    }
}
