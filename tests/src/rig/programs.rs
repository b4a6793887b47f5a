//! Finds the workspace's programs.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

/// Names a directory in which they have been built already, so that root need not run cargo.
const BUILT: &str = "USNET_PROGRAMS";

/// The path of `usnetd`, `usnetctl`, one of those in `src/bin`, or `examples/hello`.
pub fn program(name: &str) -> PathBuf {
    static DIRECTORY: LazyLock<PathBuf> =
        LazyLock::new(|| env::var_os(BUILT).map_or_else(build, PathBuf::from));
    DIRECTORY.join(name)
}

/// Cargo builds another package's programs for no test, so a stale one could pass for the new.
fn build() -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR")).args([
        "build",
        "--quiet",
        "--workspace",
        "--all-targets",
    ]);
    cargo.args((!cfg!(debug_assertions)).then_some("--release"));
    assert!(cargo.status().unwrap().success(), "{cargo:?}");
    let ours = env::current_exe().unwrap();
    ours.ancestors()
        .skip(1)
        .find(|directory| !directory.ends_with("deps"))
        .unwrap()
        .into()
}
