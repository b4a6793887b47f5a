//! A test host: a network namespace, and the commands that tests run in it.

use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::panic::resume_unwind;
use std::process::{Command, Stdio};
use std::thread;

use nix::sched::{CloneFlags, CpuSet, sched_setaffinity, setns, unshare};
use nix::sys::signal::SigSet;
use nix::unistd::Pid;
use usnet_devices::backend::{Backend, Links};
use usnet_devices::takeover::Takeover;

use super::{IS_PROBE, Process, TIMEOUT};

/// A network namespace, and the only CPU that it may use.
pub struct Host(File, Option<usize>);

/// A takeover of a test host's interface. Dropping it releases the interface from inside that
/// host's namespace, never from the caller's.
pub struct TakeoverGuard(Host, Option<Takeover>);

impl Drop for TakeoverGuard {
    fn drop(&mut self) {
        let takeover = self.1.take();
        self.0.inside(|| drop(takeover));
    }
}

impl Default for Host {
    fn default() -> Self {
        let namespace = thread::spawn(|| {
            unshare(CloneFlags::CLONE_NEWNET).expect("making a network namespace");
            File::open("/proc/thread-self/ns/net").unwrap()
        });
        let host = Self(namespace.join().unwrap(), None);
        host.run("ip link set lo up");
        // No duplicate address detection and no router solicitations: addresses are usable at once,
        // and an idle host is silent.
        for setting in ["accept_dad", "router_solicitations"] {
            host.sysctl(&format!("ipv6/conf/default/{setting}"), "0");
        }
        host
    }
}

impl Host {
    /// Opens a host that another process created, by its [path](Self::path).
    pub fn at(path: &str) -> Self {
        Self(File::open(path).unwrap(), None)
    }

    /// Runs `work` on a thread in this namespace. Sockets and children that it creates stay there.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter = || {
            setns(&self.0, CloneFlags::CLONE_NEWNET).expect("entering a network namespace");
            if let Some(cpu) = self.1 {
                let mut only = CpuSet::new();
                only.set(cpu).unwrap();
                sched_setaffinity(Pid::from_raw(0), &only).unwrap();
            }
            work()
        };
        thread::scope(|scope| scope.spawn(enter).join())
            .unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Confines the programs that start from now on, and the kernel's work on what `wire` receives, to a CPU.
    pub fn pin(&mut self, cpu: usize) {
        self.1 = Some(cpu);
        let steer = format!(
            "mount -t sysfs none /sys; echo {:x} | tee /sys/class/net/wire/queues/rx-*/rps_cpus",
            1 << cpu
        );
        (self.spawn(Command::new("unshare").args(["--mount", "sh", "-ec", &steer]))).success();
    }

    /// Starts a program on this host.
    pub fn spawn(&self, command: &mut Command) -> Process {
        self.spawn_with_input(command, Stdio::null())
    }

    /// As [`Self::spawn`], with this standard input.
    pub fn spawn_with_input(&self, command: &mut Command, input: Stdio) -> Process {
        self.inside(|| {
            // The program inherits this thread's signal mask, in which the harness blocks SIGCHLD.
            SigSet::empty().thread_set_mask().unwrap();
            Process::spawn(command, input)
        })
    }

    /// Starts a command line, which is split at spaces.
    pub fn start(&self, line: &str) -> Process {
        let mut words = line.split_whitespace();
        self.spawn(Command::new(words.next().unwrap()).args(words))
    }

    /// Runs a command line that must succeed, and returns its output.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.start(line).success()
    }

    /// Sets one of this host's values under `/proc/sys/net`.
    pub fn sysctl(&self, name: &str, value: &str) {
        self.inside(|| fs::write(format!("/proc/sys/net/{name}"), value))
            .unwrap();
    }

    /// A path to the namespace, as `ip ... netns` accepts it.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// The ids of the running processes on this host that have this name.
    pub fn processes_named(&self, name: &str) -> Vec<u32> {
        let namespace = fs::read_link(self.path()).unwrap();
        let is_it = |id: &u32| {
            fs::read_to_string(format!("/proc/{id}/comm")).is_ok_and(|it| it.trim_end() == name)
                && fs::read_link(format!("/proc/{id}/ns/net")).is_ok_and(|it| it == namespace)
        };
        let entries = fs::read_dir("/proc").unwrap().flatten();
        let ids = entries.filter_map(|it| it.file_name().to_str()?.parse().ok());
        ids.filter(is_it).collect()
    }

    /// Joins two hosts by a veth pair with the same name at both ends.
    pub fn add_veth(&self, other: &Self, name: &str, queues: usize) {
        let far = other.path();
        let queues = format!("numrxqueues {queues} numtxqueues {queues}");
        self.run(&format!(
            "ip link add {name} {queues} type veth peer name {name} {queues} netns {far}"
        ));
        for host in [self, other] {
            host.run(&format!("ip link set {name} up"));
        }
        for host in [self, other] {
            host.wait_until_up(name);
        }
    }

    /// Waits for the kernel to notice that an interface has its link, which can take a second.
    pub fn wait_until_up(&self, name: &str) {
        super::wait_until("the link", || {
            self.run(&format!("ip link show {name}"))
                .contains("state UP")
        });
    }

    /// Makes this host's end of `wire` behave like a physical link for a peer that uses netmap.
    ///
    /// netmap cannot handle checksum or segmentation offloads. Its generic adapter also sends from
    /// a ring of skbs, and reuses them even if a socket behind the veth peer still holds them. A
    /// rule that modifies each packet makes this host's kernel copy it.
    pub fn prepare_as_netmap_peer(&self) {
        self.run("ethtool -K wire tx off tso off gso off");
        let commands = [
            "add table inet copy",
            "add chain inet copy early { type filter hook prerouting priority 0; }",
            "add rule inet copy early ip ttl set 64",
            "add rule inet copy early meta l4proto tcp ip6 hoplimit set 64",
        ];
        self.run(&format!("nft {}", commands.join("; ")));
    }

    /// Joins this host's `wire`, without segmentation offloads, to the bridge in `middle` as `port`.
    pub fn join_bridge(&self, middle: &Self, port: &str, queues: usize) {
        self.add_veth(middle, "wire", queues);
        self.run("ethtool -K wire tso off gso off gro off");
        middle.run("ip link set wire down");
        middle.run(&format!("ip link set wire name {port} master bridge up"));
        super::wait_until("the bridge", || {
            middle
                .run(&format!("bridge link show dev {port}"))
                .contains("forwarding")
        });
    }

    /// Makes the middle host of a bridged testbed drop this many TCP segments per thousand, each
    /// way.
    pub fn set_tcp_loss(&self, per_mille: u32) {
        self.run("nft flush ruleset; add table netdev loss");
        for side in ["left", "right"] {
            let chain = format!(
                "add chain netdev loss {side} {{ type filter hook ingress device {side} priority 0; }}"
            );
            let rule = format!(
                "meta l4proto tcp numgen random mod 1000 <= {} drop",
                per_mille - 1
            );
            self.run(&format!("nft {chain}; add rule netdev loss {side} {rule}"));
        }
    }

    /// Takes one of this host's interfaces over in this process.
    pub fn take_over(&self, name: &str, backend: Backend) -> (Links, TakeoverGuard) {
        self.inside(|| {
            let mut takeover = Takeover::new(name).unwrap();
            let (handover, descriptors) = takeover.prepare(backend).unwrap();
            let links = handover.open(descriptors).unwrap();
            takeover.activate().unwrap();
            (
                links,
                TakeoverGuard(Self(self.0.try_clone().unwrap(), self.1), Some(takeover)),
            )
        })
    }

    /// Connects a kernel socket, with timeouts on all calls.
    pub fn connect(&self, to: SocketAddr) -> io::Result<TcpStream> {
        let stream = self.inside(|| TcpStream::connect_timeout(&to, TIMEOUT))?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        Ok(stream)
    }

    /// Binds a kernel UDP socket, with a read timeout.
    pub fn udp(&self, address: SocketAddr) -> UdpSocket {
        let socket = self.inside(|| UdpSocket::bind(address)).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket
    }

    /// Starts a DHCP server on `wire`.
    pub fn dnsmasq(&self, options: &str) -> Process {
        let fixed = "--no-daemon --conf-file=/dev/null --port=0 --interface=wire --leasefile-ro --no-ping --log-facility=-";
        let mut server = self.start(&format!("dnsmasq {fixed} {options}"));
        server.wait_for_text("IP range");
        server
    }

    /// The segments of both IP versions that this host's kernel has received.
    pub fn tcp_segments(&self) -> u64 {
        self.counter("TcpInSegs")
    }

    /// Starts counting the TCP and UDP packets from the given peers that reach this host's IP
    /// layer. The counting rules make the switch send firewall probes, which are excluded.
    pub fn count_arrivals(&self, [v4, v6]: [IpAddr; 2]) -> impl Fn() -> u64 + '_ {
        let chain = "add chain inet arrivals early { type filter hook prerouting priority -400; }";
        let rules = [format!("ip saddr {v4}"), format!("ip6 saddr {v6}")].map(|from| {
            format!(
                "add rule inet arrivals early {from} meta l4proto {{ tcp, udp }} counter name seen"
            )
        });
        self.run(&format!(
            "nft add table inet arrivals; add counter inet arrivals seen; {chain}; \
             add rule inet arrivals early {IS_PROBE} accept; {}",
            rules.join("; ")
        ));
        || self.nft_counter("inet arrivals seen")
    }

    /// The packets in an nftables counter. `name` is its family, table and name.
    pub fn nft_counter(&self, name: &str) -> u64 {
        super::number_after("packets", &self.run(&format!("nft list counter {name}")))
    }

    /// The entries in this host's conntrack table.
    pub fn conntrack_entries(&self) -> u32 {
        let read = || std::fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count");
        self.inside(read).unwrap().trim().parse().unwrap()
    }

    /// One of the kernel's counters, by the name that `nstat` gives it.
    pub fn counter(&self, name: &str) -> u64 {
        let report = self.run(&format!("nstat --ignore --noupdate --zeros {name}"));
        super::number_after(name, &report)
    }
}
