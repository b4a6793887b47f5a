//! Runs a list of tests, and says so when it leaves out those that need root.

use libtest_mimic::{Arguments, Trial};

/// When this is set, a test that cannot run fails the whole run.
const EVERYTHING: &str = "USNET_TEST_EVERYTHING";

/// The tests of one test program.
#[derive(Default)]
pub struct Suite {
    trials: Vec<Trial>,
    left_out: usize,
}

impl Suite {
    /// Adds a test that anyone can run.
    pub fn add(&mut self, name: impl Into<String>, test: impl FnOnce() + Send + 'static) {
        self.trials.push(Trial::test(name, || {
            test();
            Ok(())
        }));
    }

    /// Adds a test that makes network namespaces.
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

    /// Runs the tests that the command line selects, and exits. Its filter may be several parts of
    /// names, with commas between them.
    pub fn run(mut self) -> ! {
        let mut arguments = Arguments::from_args();
        // Much of the time goes into waiting for other processes.
        // But netmap's memory is the whole machine's, and one test uses it up.
        arguments
            .test_threads
            .get_or_insert(if crate::rig::has_netmap() { 1 } else { 4 });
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

/// Adds tests that need root under the names of their functions. After `for`, each is added once
/// for every value in the list, and gets that value.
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
