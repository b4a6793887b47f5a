//! A server and a client on one link, with helpers to run the real programs on them.

use std::fs::{self, Permissions};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;
use usnet_control::{Client, InterfaceStatus, SOCKET_VARIABLE};

use super::{Host, Process, Setup, program};

const fn addresses(host: u8) -> [IpAddr; 2] {
    let v6 = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host as u16);
    [
        IpAddr::V4(Ipv4Addr::new(198, 51, 100, host)),
        IpAddr::V6(v6),
    ]
}

/// The server's IPv4 and IPv6 address.
pub const SERVER: [IpAddr; 2] = addresses(1);
/// The client's IPv4 and IPv6 address.
pub const CLIENT: [IpAddr; 2] = addresses(2);
/// Spare addresses on the same link, which a test can assign to either host.
pub const SECOND: [IpAddr; 2] = addresses(7);
/// Addresses on the same link that no host has.
pub const UNASSIGNED: [IpAddr; 2] = addresses(9);

/// Two hosts, joined by a veth pair called `wire` with its default offloads. For netmap, the
/// client's offloads are off.
pub struct Testbed {
    /// Where usnetd and the services run.
    pub server: Host,
    /// An ordinary Linux host.
    pub client: Host,
    /// Scratch space that every user can read.
    pub directory: TempDir,
    setup: Setup,
}

impl Testbed {
    /// Creates the hosts. Nothing runs on them yet.
    pub fn new(setup: Setup) -> Self {
        if setup.backend == "virtio" {
            return Self::on_emulated_nics(setup);
        }
        let (server, client) = (Host::default(), Host::default());
        server.add_veth(&client, "wire", setup.queues);
        Self::configure(server, client, setup)
    }

    /// Creates the hosts with a third between them, which bridges its ports `left` and `right`.
    /// Segmentation offloads are off, so the bridge drops single segments, as a real network does.
    pub fn bridged(setup: Setup) -> (Self, Host) {
        let [server, middle, client] = [(); 3].map(|()| Host::default());
        middle.run("ip link add name bridge up type bridge mcast_snooping 0");
        server.join_bridge(&middle, "left", setup.queues);
        client.join_bridge(&middle, "right", setup.queues);
        (Self::configure(server, client, setup), middle)
    }

    /// Creates the hosts on the test guest's two NICs, which only one test can have at a time.
    pub fn on_emulated_nics(setup: Setup) -> Self {
        let [server, client] = super::EMULATED_NICS.map(Host::with_emulated_nic);
        Self::configure(server, client, setup)
    }

    fn configure(server: Host, client: Host, setup: Setup) -> Self {
        for (host, [v4, v6]) in [(&server, SERVER), (&client, CLIENT)] {
            host.run(&format!("ip address add {v4}/24 dev wire"));
            host.run(&format!("ip address add {v6}/64 dev wire nodad"));
        }
        if setup.backend == "netmap" {
            client.prepare_as_netmap_peer();
        }
        let directory = tempfile::Builder::new()
            .prefix("usnet")
            .permissions(Permissions::from_mode(0o755))
            .tempdir()
            .unwrap();
        Self {
            server,
            client,
            directory,
            setup,
        }
    }

    /// The control socket's path, in a directory that the daemon has to make.
    pub fn socket(&self) -> PathBuf {
        self.directory.path().join("run/control")
    }

    /// One of our programs, with its arguments split at spaces, set to use that socket.
    pub fn command(&self, name: &str, arguments: &str) -> Command {
        self.command_at(program(name), arguments)
    }

    /// As [`Self::command`], for a user and group other than root.
    pub fn command_as(&self, (user, group): (u32, u32), name: &str, arguments: &str) -> Command {
        // The build directory may be readable only by root. `install` makes the copy, because a
        // file that this process had open for writing during a fork would fail with `ETXTBSY`.
        let copy = self.directory.path().join(name);
        if !fs::exists(&copy).unwrap() {
            self.server
                .spawn(Command::new("install").arg(program(name)).arg(&copy))
                .success();
        }
        let mut command = self.command_at(copy, arguments);
        command.uid(user).gid(group).current_dir("/");
        command
    }

    fn command_at(&self, path: PathBuf, arguments: &str) -> Command {
        let mut command = Command::new(path);
        command
            .args(arguments.split_whitespace())
            .env(SOCKET_VARIABLE, self.socket())
            .env_remove("RUST_LOG")
            .env_remove("USNET_SOCKETS");
        if !self.setup.channel.is_empty() {
            command.env(
                "USNET_SOCKETS",
                format!("usnetd,channel={}", self.setup.channel),
            );
        }
        command.env("USNET_SOCKETS_SHARDS", self.setup.threads.1.to_string());
        command
    }

    /// Starts one of our programs on the server.
    pub fn start(&self, name: &str, arguments: &str) -> Process {
        self.server.spawn(&mut self.command(name, arguments))
    }

    /// Starts usnetd on `wire` with further `arguments`, and waits until it forwards.
    pub fn daemon_with(&self, arguments: &str) -> Process {
        let Setup { backend, flag, .. } = self.setup;
        let mut line = format!("--interface wire --backend {backend} {flag} {arguments}");
        if self.setup.threads.0 > 1 {
            line += &format!(" --workers {}", self.setup.threads.0);
        }
        let mut daemon = self.start("usnetd", &line);
        daemon.wait_for_text("forwarding;");
        daemon
    }

    /// Starts usnetd on `wire`, and waits until it forwards.
    pub fn daemon(&self) -> Process {
        self.daemon_with("")
    }

    /// Starts the test service on the library, and waits until it listens.
    pub fn service(&self, arguments: &str) -> Process {
        let mut service = self.start("service_usnet", arguments);
        service.wait_for_text("listening");
        service
    }

    /// Starts the test service on the kernel's sockets, and waits until it listens.
    pub fn kernel_service(&self, host: &Host, address: &str) -> Process {
        let mut service =
            host.spawn(&mut self.command("service_kernel", &format!("serve {address}")));
        service.wait_for_text("listening");
        service
    }

    /// Runs `usnetctl`, which must succeed, and returns its output.
    #[track_caller]
    pub fn ctl(&self, arguments: &str) -> String {
        self.start("usnetctl", arguments).success()
    }

    /// As [`Self::ctl`], with `--json`.
    #[track_caller]
    pub fn json(&self, arguments: &str) -> serde_json::Value {
        serde_json::from_str(&self.ctl(&format!("--json {arguments}"))).unwrap()
    }

    /// Runs a bash command line on the server, in the scratch directory, with our programs in
    /// `PATH`.
    pub fn shell(&self, line: &str) -> Process {
        let path = format!(
            "{}:{}",
            program("").display(),
            std::env::var("PATH").unwrap()
        );
        let mut shell = self.command_at("bash".into(), "-o pipefail -ec");
        self.server.spawn(
            shell
                .arg(line)
                .env("PATH", path)
                .current_dir(&self.directory),
        )
    }

    /// Enables ufw on the server, with its default rules and `rules`. It uses a copy of `/etc/ufw`,
    /// and changes sysctls only in the server's namespace.
    pub fn enable_ufw(&self, rules: &[&str]) {
        let script = format!(
            "cp -a /etc/ufw .; cp /usr/share/ufw/iptables/user*.rules ufw; sed -i s/ENABLED=yes/ENABLED=no/ ufw/ufw.conf
            unshare --mount sh -ec 'mount --bind ufw /etc/ufw; ufw {}; ufw --force enable'",
            rules.join("; ufw ")
        );
        self.shell(&script).success();
    }

    /// Gives the server this many IPv6 routes in table 7, which no rule uses.
    pub fn add_unused_routes(&self, count: u32) {
        let route = |number: u32| {
            let (high, low) = (number >> 16, number & 0xffff);
            format!("route add 2001:db8:f{high:x}:{low:x}::/64 dev wire table 7\n")
        };
        let file = self.directory.path().join("routes");
        fs::write(&file, String::from_iter((0..count).map(route))).unwrap();
        self.server.run(&format!("ip -batch {}", file.display()));
    }

    /// A connection to the control socket.
    pub fn control(&self) -> Client {
        Client::connect(&self.socket()).unwrap()
    }

    /// The device that has the server's addresses while the daemon runs.
    pub fn device(&self) -> String {
        let index = self.status().interface.index;
        let name = self.server.inside(|| nix::net::if_::if_indextoname(index));
        name.unwrap().into_string().unwrap()
    }

    /// Whether the daemon has noticed that the server has firewall rules. This runs `explain` as an
    /// ordinary user, which sends no probe.
    pub fn applies_host_firewall(&self) -> bool {
        let line = format!("explain tcp {} {}:1", CLIENT[0], SERVER[0]);
        let mode = fs::metadata(self.socket()).unwrap().permissions();
        fs::set_permissions(self.socket(), Permissions::from_mode(0o666)).unwrap();
        let mut explain = self.command_as((65_534, 65_534), "usnetctl", &line);
        let explanation = self.server.spawn(&mut explain).success();
        fs::set_permissions(self.socket(), mode).unwrap();
        explanation.contains("if the host firewall agrees")
    }

    /// The daemon's status of `wire`.
    pub fn status(&self) -> InterfaceStatus {
        self.control().status().unwrap().interfaces.remove(0)
    }
}
