//! The list of tests for how a service ends, how much memory it takes and what its TCP accepts.

use usnet_tests::harness::Suite;

pub(crate) fn add_to(_suite: &mut Suite) {}
