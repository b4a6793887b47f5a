//! usnetd as users install it: the Debian package under systemd, and `cargo install`.

use std::process::Command;
use std::{fs, thread};

use nix::sys::signal::Signal;
use usnet_control::SOCKET_VARIABLE;
use usnet_tests::deploys::request;
use usnet_tests::port_scan::PortScan;
use usnet_tests::rig::{
    Process, SERVER, Setup, Testbed, number_after, program, wait_for, wait_until,
};

use crate::support::{
    assert_has, assert_unchanged, at, echo, finish_echo, is_open, open_echo, ping, snapshot,
    stable_testbed,
};

pub(crate) fn the_programs_from_cargo_install_switch_traffic() {
    let bed = Testbed::new(Setup::PACKET);
    let mut daemon = bed.start("outside/installed/bin/usnetd", "--interface wire");
    daemon.wait_for_text("forwarding;");
    let (_service, _sshd) = (
        bed.service("serve [::]:80"),
        bed.kernel_service(&bed.server, "[::]:22"),
    );
    echo(&bed.client, at(SERVER[0], 80), 1_000_000);
    assert!(!is_open(&bed, 22) && bed.server.tcp_segments() == 0);
    assert_has(
        &bed.start("outside/installed/bin/usnetctl", "ports")
            .success(),
        &["[::]:80"],
    );
}

/// A Debian container that runs systemd, in the server's network namespace.
struct Container<'a> {
    bed: &'a Testbed,
    nspawn: Process,
    init: String,
}

impl<'a> Container<'a> {
    fn create(bed: &'a Testbed) -> Self {
        let unpack = format!(
            "mkdir tree; tar -xf {} -C tree; cp {} tree/; cp {} tree/usr/local/bin/my-service; cp {} tree/usr/local/bin/kernel-service; cp {} tree/usr/local/bin/",
            program("container.tar").display(),
            program("outside/usnetd.deb").display(),
            program("service_usnet").display(),
            program("service_kernel").display(),
            program("examples/deploy").display(),
        );
        bed.shell(&unpack).success();
        Self::boot(bed)
    }

    fn reboot(self) -> Self {
        let bed = self.bed;
        drop(self);
        Self::boot(bed)
    }

    fn boot(bed: &'a Testbed) -> Self {
        let name = bed.directory.path().file_name().unwrap().display();
        let mut nspawn = bed.shell(&format!(
            "exec systemd-nspawn --quiet --boot --directory tree --machine {name} --register no --keep-unit \
             --link-journal no --console read-only --network-namespace-path {} \
             --capability CAP_NET_ADMIN,CAP_BPF --system-call-filter bpf",
            bed.server.path()
        ));
        let children = format!("/proc/{0}/task/{0}/children", nspawn.id());
        let init = wait_for("systemd", || {
            assert!(nspawn.is_running());
            let children = fs::read_to_string(&children).unwrap();
            let is_it = |id: &&str| {
                fs::exists(format!("/proc/{id}/root/run/systemd/private")).unwrap_or(false)
                    && fs::read_to_string(format!("/proc/{id}/comm"))
                        .is_ok_and(|name| name == "systemd\n")
            };
            children.split_whitespace().find(is_it).map(String::from)
        });
        let container = Self { bed, nspawn, init };
        container.start("systemctl is-system-running --wait").wait();
        container
    }

    fn start(&self, line: &str) -> Process {
        let mut enter = Command::new("nsenter");
        enter.args(["--all", "--target", &self.init, "bash", "-ec", line]);
        let enter = enter
            .env("PATH", "/usr/sbin:/usr/bin")
            .env_remove(SOCKET_VARIABLE);
        self.bed.server.spawn(enter)
    }

    #[track_caller]
    fn run(&self, line: &str) -> String {
        self.start(line).success()
    }

    fn supervisor(&self) -> u32 {
        number_after("=", &self.run("systemctl show --property MainPID usnetd"))
    }

    #[track_caller]
    fn wait_for_service(&self) {
        wait_until("the service", || {
            let ports = self.run("usnetctl ports");
            ports.contains("[::]:80") && ports.contains("0.0.0.0:80")
        });
    }

    #[track_caller]
    fn wait_for_journal(&self, priority: &str, text: &str) {
        let read =
            format!("journalctl --output cat --unit usnetd --priority {priority}..{priority}");
        wait_until(text, || self.run(&read).contains(text));
    }
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let mut journal = self.start("journalctl --lines 30");
            journal.wait();
            eprintln!("{}", journal.stdout());
        }
        self.nspawn.stop(Signal::SIGTERM);
    }
}

pub(crate) fn the_package_runs_under_systemd_from_install_to_removal() {
    let (bed, _) = stable_testbed(Setup::PACKET);
    let host = Container::create(&bed);
    let (before, examples) = (snapshot(&bed), "/usr/share/doc/usnetd/examples");
    host.run("dpkg --install /usnetd.deb");
    assert_eq!(
        host.start("systemctl is-enabled usnetd").wait().code(),
        Some(1)
    );
    host.start("systemctl start usnetd").failure();
    host.wait_for_journal("err", "/etc/usnet/usnetd.toml: no interface is given");
    assert_unchanged(&bed, &before);

    let manual = host.run("zcat /usr/share/man/man8/usnet{d,ctl,ctl-capture}.8.gz");
    assert_has(&manual, &[r"\-\-on\-crash", "doctor", r"\-\-snaplen"]);
    let complete = ". /usr/share/bash-completion/completions/usnetctl; COMP_WORDS=(usnetctl expl) COMP_CWORD=1";
    assert_eq!(
        host.run(&format!(
            "{complete}; _usnetctl usnetctl expl usnetctl; echo $COMPREPLY"
        )),
        "explain\n"
    );
    host.run("systemd-analyze verify --man=no /lib/systemd/system/usnetd*");
    host.run(
        "systemd-analyze security --offline yes --threshold 27 /lib/systemd/system/usnetd.service",
    );

    let edit = |from: &str, to: &str| {
        host.run(&format!(
            "sed -i 's/^{from}.*/{to}/' /etc/usnet/usnetd.toml"
        ))
    };
    edit("#interfaces", r#"interfaces = ["wire"]"#);
    edit("#relay =", r#"relay = ["tcp:443"]"#);
    edit(
        "#pcap =",
        r#"pcap = "\/var\/log\/usnetd\/a.pcapng"\npcap_snaplen = 64"#,
    );
    host.run(&format!(
        "cd /etc/systemd/system; sed 's/my-service$/& serve [::]:80/' {examples}/my-service.service >my-service.service
        for port in 22 443 3306; do printf '[Service]\nExecStart=kernel-service serve [::]:%s' $port >port$port.service; done
        mkdir usnetd.service.d; printf '[Service]\nWatchdogSec=10' >usnetd.service.d/watchdog.conf
        systemctl daemon-reload; systemctl start port22 port443 port3306"
    ));
    wait_until("the listeners", || {
        bed.server.run("ss -Hlnt").lines().count() == 3
    });
    host.run("systemctl enable --now usnetd; usnetctl status; usnetctl allow udp:53; systemctl start my-service");
    host.wait_for_journal("warning", "port3306.service listens on tcp:3306");
    assert_has(
        &host.run("usnetctl status"),
        &["as usnetd;", "seccomp", "on a crash: shield"],
    );
    host.wait_for_service();
    // The unit's sandbox does not block the firewall probes.
    bed.server.run("nft add table inet host; add chain inet host in { type filter hook input priority 0; }; add rule inet host in tcp sport 1 drop");
    let explain = |port| format!("usnetctl explain tcp 198.51.100.2:{port} 198.51.100.1:80");
    wait_until("the rule", || host.run(&explain(1)).contains("drops it"));
    assert_has(&host.run(&explain(2)), &["forward"]);
    assert_has(
        &host.run("usnetctl explain tcp 198.51.100.1:80 198.51.100.2:2"),
        &["forward"],
    );
    let (streams, scan) = (
        [80, 22, 443].map(|port| open_echo(&bed.client, at(SERVER[0], port))),
        PortScan::start(&bed),
    );

    let is_replaced_by = |cause: &str| {
        let supervisor = host.supervisor();
        host.run(cause);
        wait_until(cause, || ![0, supervisor].contains(&host.supervisor()));
        host.run("systemctl start usnetd");
        streams.iter().for_each(ping);
    };
    streams.iter().for_each(ping);
    is_replaced_by("systemctl restart usnetd");
    is_replaced_by("systemctl kill --signal KILL --kill-whom main usnetd");
    is_replaced_by("systemctl kill --signal STOP --kill-whom main usnetd");
    host.run("rm /etc/systemd/system/usnetd.service.d/watchdog.conf");
    is_replaced_by("dpkg --install /usnetd.deb");

    edit("#backend", "backend = 7");
    host.start("systemctl reload usnetd").failure();
    is_replaced_by("systemctl restart usnetd");
    host.wait_for_journal("err", "the earlier settings stay in force");
    edit("backend", r#"backend = "xdp""#);
    assert_has(
        &host.run("systemctl reload usnetd; usnetctl status"),
        &["backend xdp"],
    );
    is_replaced_by("systemctl restart usnetd");
    assert_has(&host.run("usnetctl ports"), &["[::]:53"]);
    streams
        .iter()
        .for_each(|stream| finish_echo(stream, 1_000_000));
    assert_eq!(scan.finish().1, 0);

    // With the example socket unit, a request waits while its service is stopped.
    host.run(&format!(
        "cd /etc/systemd/system; sed s/80/81/ {examples}/my-service.socket >deploy.socket
        sed 's/my-service$/deploy/' {examples}/my-service.service >deploy.service
        systemctl daemon-reload; systemctl start deploy.socket deploy.service"
    ));
    wait_until("the claim", || {
        host.run("usnetctl ports").contains("[::]:81")
    });
    let ask = || {
        bed.client
            .connect(at(SERVER[0], 81))
            .and_then(request)
            .unwrap()
    };
    let first = ask();
    host.run("systemctl stop deploy.service");
    thread::scope(|scope| {
        let waiting = scope.spawn(ask);
        wait_until("the SYN", || bed.client.run("ss -Hnt").contains("SYN-SENT"));
        host.run("systemctl start deploy.service");
        assert_ne!(waiting.join().unwrap(), first);
    });
    host.run("systemctl stop deploy.socket deploy.service");

    let metrics = "/var/lib/prometheus/node-exporter";
    host.run(&format!(
        "mkdir -p {metrics}; systemctl start usnetd-metrics.timer"
    ));
    let scrape = format!("cat {metrics}/usnetd.prom || true");
    wait_until("the metrics", || host.run(&scrape).contains("usnetd_up 1"));

    host.run("systemctl stop usnetd");
    assert_unchanged(&bed, &before);
    assert!(is_open(&bed, 3306) && bed.server.processes_named("usnetd-relay").is_empty());
    // A stop also releases the interface if the daemon has to be killed.
    host.run(
        "printf '[Service]\\nKillSignal=SIGKILL' >/etc/systemd/system/usnetd.service.d/stop.conf",
    );
    host.run("systemctl daemon-reload; systemctl start usnetd");
    host.run("systemctl stop usnetd; rm /etc/systemd/system/usnetd.service.d/stop.conf");
    assert_unchanged(&bed, &before);

    host.run(&format!(
        "cp {examples}/macvtap.conf /etc/systemd/system/usnetd.service.d; systemctl daemon-reload"
    ));
    edit("backend", r#"backend = "macvtap""#);
    host.run("systemctl start usnetd");
    host.wait_for_service();
    assert!(!host.run("usnetctl ports").contains("[::]:53"));
    echo(&bed.client, at(SERVER[1], 80), 100_000);
    let restarts = host.run("systemctl show --value --property NRestarts my-service");
    assert_eq!(restarts, "0\n");
    host.run("dpkg --remove usnetd");
    assert_unchanged(&bed, &before);
}

pub(crate) fn the_package_shields_at_boot_and_when_an_interface_comes_late() {
    let bed = Testbed::new(Setup::PACKET);
    let _sshd = bed.kernel_service(&bed.server, "[::]:22");
    let host = Container::create(&bed);
    host.run(
        "dpkg --install /usnetd.deb; echo 'interfaces = [\"wire\", \"late\"]' >>/etc/usnet/usnetd.toml
        systemctl enable usnetd; systemctl mask usnetd
        # udev keeps out of containers. There it hears of this namespace's interfaces, and changes no device.
        for unit in systemd-udevd.service systemd-udevd-{control,kernel}.socket; do
            mkdir /etc/systemd/system/$unit.d
            printf '[Unit]\\nConditionPathIsReadWrite=' >/etc/systemd/system/$unit.d/run.conf
        done",
    );
    let host = host.reboot();
    let scan = PortScan::start(&bed);
    let order = host.run("systemctl show --property Before,ActiveState usnetd-shield");
    assert_has(&order, &["network-pre.target", "=active"]);
    echo(&bed.client, at(SERVER[0], 22), 1000);

    // Adds an interface and waits for udev, as a network manager does.
    let plug_in = |host: &Container<'_>| {
        host.run("udevadm control --ping");
        bed.server.run("ip link add late type veth");
        host.run("udevadm wait --timeout 100 /sys/class/net/late; udevadm settle");
    };
    let unplug = || bed.server.run("ip link delete late");
    plug_in(&host);
    assert_has(
        &host.run("usnetctl doctor --interface late"),
        &["it is shielded"],
    );
    unplug();
    host.run("systemctl unmask usnetd");
    plug_in(&host);
    wait_until("the daemon", || {
        host.start("usnetctl status").wait().success()
    });
    assert_eq!(scan.finish().1, 0);

    host.run("systemctl stop usnetd");
    wait_until("the shield's end", || {
        !(host.start("systemctl is-active usnetd-shield").wait()).success()
    });
    unplug();
    plug_in(&host);
    assert!(!bed.server.run("ip link").contains("usnet"));

    // Without its only interface the daemon fails at boot, and starts when the interface appears.
    unplug();
    host.run("sed -i 's/\"wire\", //' /etc/usnet/usnetd.toml");
    let host = host.reboot();
    host.run("systemctl is-failed usnetd");
    plug_in(&host);
    assert!(bed.server.run("ip link").contains("usnet"));
    wait_until("the daemon", || {
        host.start("usnetctl status").wait().success()
    });
}
