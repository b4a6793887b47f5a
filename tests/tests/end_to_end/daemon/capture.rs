//! Captures, as tshark and tcpdump read them.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::sys::signal::Signal;
use usnet_tests::rig::{CLIENT, Process, SERVER, Setup, Testbed, number_after, wait_until};

use crate::support::{assert_has, at, crash_forwarder, echo, is_open};

fn capture(bed: &Testbed, arguments: &str) -> Process {
    let mut capture = bed.shell(&format!("exec usnetctl capture {arguments}"));
    capture.wait_for_text("capturing to");
    capture
}

/// Returns how many frames were written, and lost.
fn finish(mut capture: Process) -> [usize; 2] {
    assert!(capture.stop(Signal::SIGINT).success());
    let report = capture.stderr();
    let last = report.lines().last().unwrap();
    ["usnetctl:", "written,"].map(|label| number_after(label, last))
}

/// Has tshark print a line for each frame. tshark fails on a damaged or truncated file.
fn read(bed: &Testbed, file: &str, fields: &str) -> String {
    let fields = fields.replace(' ', " -e ");
    let options = "-n -T fields -E separator=/s -E occurrence=f";
    bed.shell(&format!("tshark -r {file} {options} -e {fields}"))
        .success()
}

pub(crate) fn each_frame_has_its_link_direction_and_verdict() {
    let bed = Testbed::new(Setup::PACKET);
    let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    bed.shell("echo old >all; ln -s all link").success();
    assert_has(
        &bed.shell("usnetctl capture -w link").failure(),
        &["symbolic link"],
    );
    let all = capture(&bed, "-w all");
    echo(&bed.client, at(SERVER[0], 80), 1000);
    assert!(!is_open(&bed, 23));
    bed.server.run(&format!("ping -c1 -W60 {}", CLIENT[0]));
    let [written, lost] = finish(all);

    let fields =
        "frame.interface_name frame.packet_flags_direction frame.comment ip.src tcp.dstport";
    let frames = read(&bed, "all", fields);
    let expected = [
        "wire:wire 0x00000001 forward to endpoint 0: claim 198.51.100.2 80\n",
        "wire:endpoint 0 0x00000002 forward to wire: outgoing 198.51.100.1 ",
        "wire:wire 0x00000001 refuse: unsolicited 198.51.100.2 23\n",
        "wire:switch 0x00000002 forward to wire: answer 198.51.100.1 ",
        "wire:kernel 0x00000002 forward to wire: outgoing 198.51.100.1 ",
        "wire:wire 0x00000001 forward to kernel: flow 198.51.100.2 ",
    ];
    assert_has(&frames, &expected);
    assert_eq!((frames.lines().count(), lost), (written, 0));
    assert_eq!(
        fs::metadata(bed.directory.path().join("all"))
            .unwrap()
            .mode()
            & 0o777,
        0o600
    );
}

pub(crate) fn filters_select_frames_and_tcpdump_reads_from_a_pipe() {
    let bed = Testbed::new(Setup::PACKET);
    let (_daemon, _service) = (bed.daemon_with("--silent"), bed.service("serve [::]:80"));
    let captures = [
        "-w dropped --dropped --host 198.51.100.0/24",
        "-w short --port 80 --host 2001:db8::2 --snaplen 60 --format pcap",
        "-w kernel --link kernel --interface wire",
    ];
    let captures = captures.map(|arguments| capture(&bed, arguments));
    let mut live = bed.shell("usnetctl capture --port 9 | tcpdump -Z root -c1 -lnr -");
    live.wait_for_text("reading from file");
    SERVER
        .into_iter()
        .for_each(|address| echo(&bed.client, at(address, 80), 5000));
    bed.client
        .udp(at(CLIENT[0], 7))
        .send_to(b"?", at(SERVER[0], 9))
        .unwrap();
    assert_has(&live.success(), &["198.51.100.2.7 > 198.51.100.1.9"]);
    assert!(
        captures
            .map(finish)
            .iter()
            .all(|&[written, lost]| written > 0 && lost == 0)
    );

    assert_eq!(
        read(&bed, "dropped", "frame.comment udp.dstport"),
        "drop: unsolicited 9\n"
    );
    let short = read(&bed, "short", "eth.type frame.cap_len");
    assert!(short.lines().all(|line| line == "0x86dd 60"), "{short}");
    assert_has(&bed.shell("capinfos -t short").success(), &["- pcap\n"]);
    let kernels = read(&bed, "kernel", "frame.interface_name frame.comment");
    assert!(
        kernels.lines().all(|line| line.contains("kernel")),
        "{kernels}"
    );
    assert_has(
        &bed.start("usnetctl", "capture -i eth9").failure(),
        &["eth9"],
    );

    let mut counted = capture(&bed, "-w two -c 2");
    echo(&bed.client, at(SERVER[0], 80), 5000);
    counted.success();
    assert_has(&counted.stderr(), &["2 frames written, 0 lost"]);
}

pub(crate) fn the_daemons_file_is_rotated_and_outlasts_a_forwarder() {
    let bed = Testbed::new(Setup::PACKET);
    let path = |name| bed.directory.path().join(name);
    fs::write(path("a"), "the last daemon's").unwrap();
    let limits = "--pcap-max-size 100k --pcap-max-files 3";
    let mut daemon = bed.daemon_with(&format!("--pcap {} {limits}", path("a").display()));
    assert_eq!(
        fs::read_to_string(path("a.1")).unwrap(),
        "the last daemon's"
    );
    let _service = bed.service("serve [::]:80");
    echo(&bed.client, at(SERVER[0], 80), 500_000);
    crash_forwarder(&bed, Signal::SIGKILL);
    echo(&bed.client, at(SERVER[1], 80), 10);
    assert!(daemon.stop(Signal::SIGTERM).success());

    let files = ["a.2", "a.1", "a"].map(|name| {
        let file = fs::metadata(path(name)).unwrap();
        assert!(file.len() <= 102_400 && file.mode() & 0o777 == 0o600);
        read(&bed, name, "ip.src ipv6.src tcp.dstport")
    });
    assert_has(&files.concat(), &["198.51.100.1 ", "2001:db8::2 80"]);
    assert!(!path("a.3").exists());
}

pub(crate) fn a_slow_reader_and_a_full_disk_lose_only_captured_frames() {
    let bed = Testbed::new(Setup::PACKET);
    let lost = || bed.control().status().unwrap().capture.lost;
    let mut daemon = bed.shell(
        "mkdir disk; exec unshare --mount sh -ec 'mount -t tmpfs -o size=1m tmpfs disk
        head -c 900000 /dev/zero >disk/ballast; exec usnetd --interface wire --backend packet --pcap disk/a'",
    );
    daemon.wait_for_text("forwarding;");
    let (_service, disk) = (
        bed.service("serve [::]:80"),
        format!("/proc/{}/cwd/disk", daemon.id()),
    );
    echo(&bed.client, at(SERVER[0], 80), 10_000_000);
    daemon.wait_for_text("the capture loses frames until there is room");
    assert!(lost() > 0);
    let length = || fs::metadata(format!("{disk}/a")).unwrap().len();
    fs::remove_file(format!("{disk}/ballast")).unwrap();
    wait_until("the capture to go on", || length() > 500_000);
    let kept = fs::File::open(format!("{disk}/a")).unwrap();
    assert!(daemon.stop(Signal::SIGTERM).success());
    let kept = format!(
        "/proc/{}/fd/{}",
        std::process::id(),
        std::os::fd::AsRawFd::as_raw_fd(&kept)
    );
    assert!(read(&bed, &kept, "frame.len").lines().count() > 10);

    let (_daemon, mut stopped) = (bed.daemon(), capture(&bed, "-w slow"));
    wait_until("the service", || bed.status().claims == 2);
    stopped.signal(Signal::SIGSTOP);
    echo(&bed.client, at(SERVER[0], 80), 10_000_000);
    stopped.signal(Signal::SIGCONT);
    let [written, reported] = finish(stopped);
    assert!(reported > 0 && reported as u64 == lost());
    assert_eq!(read(&bed, "slow", "frame.len").lines().count(), written);
}
