//! Finds the workspace's programs.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{LazyLock, Once};

/// If set, the directory of the already built programs, so that root need not run cargo.
const BUILT: &str = "USNET_PROGRAMS";

/// The path of a program or other build product: `usnetd`, `usnetctl`, those in `src/bin`,
/// `examples/NAME`, `outside/NAME` from `scripts/build-outside`, or the output of
/// `scripts/build-container` or `scripts/build-servers`.
pub fn program(name: &str) -> PathBuf {
    static DIRECTORY: LazyLock<PathBuf> =
        LazyLock::new(|| env::var_os(BUILT).map_or_else(build, PathBuf::from));
    static SCRIPTS: [(&str, Once); 3] = [
        ("outside", Once::new()),
        ("container", Once::new()),
        ("servers", Once::new()),
    ];
    for (part, once) in SCRIPTS.iter().filter(|(part, _)| name.starts_with(part)) {
        let mut script = Command::new(format!(
            "{}/../scripts/build-{part}",
            env!("CARGO_MANIFEST_DIR")
        ));
        if env::var_os(BUILT).is_none() {
            once.call_once(|| assert!(script.arg(&*DIRECTORY).status().unwrap().success()));
        }
    }
    DIRECTORY.join(name)
}

/// The words of a shell command that starts a program from `scripts/build-servers`.
pub fn debian_server(name: &str) -> String {
    let (tree, machine) = (program("servers"), env::consts::ARCH);
    let tree = tree.display();
    format!("env LD_LIBRARY_PATH={tree}/usr/lib/{machine}-linux-gnu {tree}/usr/sbin/{name}")
}

/// Builds the workspace. `cargo test` does not build other packages' programs, so they could be
/// stale.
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
