//! A test harness that skips the tests that need root when run without it, and says so.

use libtest_mimic::{Arguments, Trial};
use nix::sys::signal::{SigSet, Signal};

/// If this variable is set, skipping a test fails the whole run.
const EVERYTHING: &str = "USNET_TEST_EVERYTHING";

/// The tests of one test program.
#[derive(Default)]
pub struct Suite {
    trials: Vec<Trial>,
    left_out: usize,
}

impl Suite {
    /// Adds a test that needs no privileges.
    pub fn add(&mut self, name: impl Into<String>, test: impl FnOnce() + Send + 'static) {
        self.trials.push(Trial::test(name, || {
            test();
            Ok(())
        }));
    }

    /// Adds a test that needs root, to create network namespaces.
    pub fn add_privileged(
        &mut self,
        name: impl Into<String>,
        test: impl FnOnce() + Send + 'static,
    ) {
        self.add(name, test);
        if !nix::unistd::geteuid().is_root() {
            self.left_out += 1;
            let trial = self.trials.pop().map(|trial| trial.with_ignored_flag(true));
            self.trials.extend(trial);
        }
    }

    /// Runs the tests that the command line selects, and exits. The filter may be a comma-separated
    /// list of substrings.
    pub fn run(mut self) -> ! {
        // One test's SIGCHLD could otherwise fail another's read with EINTR: a read with a timeout is
        // never restarted. All threads inherit this mask.
        SigSet::from(Signal::SIGCHLD).thread_block().unwrap();
        let mut arguments = Arguments::from_args();
        // The tests mostly wait for other processes, so four can run at once. Not in the guest: there
        // they share two NICs, and netmap's memory pool, which one test exhausts.
        arguments.test_threads.get_or_insert(
            if crate::rig::in_guest() || crate::rig::has_netmap() {
                1
            } else {
                4
            },
        );
        if let Some(filter) = arguments.filter.take_if(|filter| filter.contains(',')) {
            self.trials
                .retain(|trial| filter.split(',').any(|part| trial.name().contains(part)));
        }
        if self.left_out > 0 {
            eprintln!(
                "Leaving out {} tests that need root. scripts/test runs them.",
                self.left_out
            );
            assert!(
                std::env::var_os(EVERYTHING).is_none(),
                "{EVERYTHING} is set, and this is not root"
            );
        }
        libtest_mimic::run(&arguments, self.trials).exit()
    }
}

/// Adds tests that need root, named after their functions. With `for VALUES =>`, each test is added
/// once for every value, and is called with that value.
#[macro_export]
macro_rules! privileged {
    ($suite:expr, for $values:expr => $($test:path),+ $(,)?) => {$(
        for value in $values {
            $suite.add_privileged(format!("{}::{value}", stringify!($test)), move || $test(value));
        }
    )+};
    ($suite:expr, $($test:path),+ $(,)?) => {$(
        $suite.add_privileged(stringify!($test), $test);
    )+};
}
