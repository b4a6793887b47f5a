//! A service under a cgroup's memory limit, with thousands of peers.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use usnet_tests::rig::{SERVER, Setup, Testbed, parse_wrk_report, wait_until};

use crate::support::at;

pub(crate) const LOADS: [&str; 3] = ["wrk", "peers_that_never_read", "peers_that_are_never_read"];
const LIMIT: usize = 256 << 20;
const PEERS: usize = 5000;
const PAGE_LEN: usize = 200_000;

/// The directory in which to create a memory cgroup, and the name of its limit file. cgroup v2 does
/// not allow that below a group that has processes, so there it is the root.
pub(crate) fn parent() -> Option<(PathBuf, &'static str)> {
    let root = Path::new("/sys/fs/cgroup");
    let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
    if let Some((_, own)) = membership.lines().find_map(|it| it.split_once(":memory:/")) {
        let own = root.join("memory").join(own);
        return own.exists().then_some((own, "memory.limit_in_bytes"));
    }
    let controllers = fs::read_to_string(root.join("cgroup.subtree_control")).ok()?;
    (controllers.contains("memory")).then(|| (root.into(), "memory.max"))
}

/// A cgroup. It can be removed only after its processes have exited.
struct Cgroup(PathBuf);

impl Cgroup {
    fn new(name: &str) -> Self {
        let (parent, limit_file) = parent().unwrap();
        let group = Self(parent.join(format!("usnet-test-{}-{name}", std::process::id())));
        fs::create_dir(&group.0).unwrap();
        fs::write(group.0.join(limit_file), LIMIT.to_string()).unwrap();
        group
    }

    fn peak(&self) -> Option<usize> {
        let files = ["memory.max_usage_in_bytes", "memory.peak"];
        let text = (files.iter()).find_map(|file| fs::read_to_string(self.0.join(file)).ok());
        text?.trim().parse().ok()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

fn request(bed: &Testbed, text: &str) -> TcpStream {
    let mut stream = bed.client.connect(at(SERVER[0], 80)).unwrap();
    stream.write_all(text.as_bytes()).unwrap();
    stream
}

fn assert_serves(bed: &Testbed) {
    let mut page = Vec::new();
    let mut stream = request(bed, "GET /page HTTP/1.0\r\n\r\n");
    stream.read_to_end(&mut page).unwrap();
    assert!(page.ends_with(&[b'x'; PAGE_LEN]));
}

pub(crate) fn a_service_limited_to_256_mb_keeps_serving(load: &str) {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let (group, bed) = (Cgroup::new(load), Testbed::new(Setup::PACKET));
    let _daemon = bed.daemon();
    // The service is moved while it runs, so it must also notice a changed limit.
    let mut service = bed.service("axum [::]:80");
    fs::write(group.0.join("cgroup.procs"), service.id().to_string()).unwrap();

    let mut peers = Vec::new();
    match load {
        "wrk" => {
            let url = format!("http://{}/page", SERVER[0]);
            let report = bed
                .client
                .run(&format!("wrk -t1 -c2000 -d3 --timeout 100 {url}"));
            let (requests, has_failed) = parse_wrk_report(&report);
            assert!(requests > 0 && !has_failed, "{report}");
        }
        "peers_that_never_read" => {
            peers.extend((0..PEERS).map(|_| request(&bed, "GET /page HTTP/1.1\r\n\r\n")));
            for peer in &peers {
                assert_eq!(peer.peek(&mut [0]).unwrap(), 1);
            }
        }
        _ => {
            let upload = "POST /stuck HTTP/1.1\r\nContent-Length: 1000000\r\n\r\n";
            peers.extend((0..PEERS).map(|_| request(&bed, upload)));
            for mut peer in &peers {
                peer.set_nonblocking(true).unwrap();
                assert!(peer.write(&[0; 100_000]).unwrap() > 0);
            }
            wait_until("each to reach its handler", || {
                assert!(service.is_running());
                service.stdout().matches("stuck").count() == PEERS
            });
        }
    }
    assert_serves(&bed);
    assert!(service.is_running());
    // With swap, a service could survive although it exceeded the limit.
    assert!(
        group.peak().is_none_or(|peak| peak < LIMIT),
        "{:?}",
        group.peak()
    );
}
