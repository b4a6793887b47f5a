//! The links that the loads run on, and the two servers that are compared on them.

use std::any::Any;
use std::net::SocketAddr;

use nix::sys::signal::Signal;
use usnet_tests::quic::Identity;
use usnet_tests::rig::{
    CLIENT, Host, Process, Setup, Testbed, debian_server, memory_of, wait_until,
};

use crate::delay_line::Path;

/// The kernel's server that can compete on [`Link::Long`].
pub(crate) const COMPETITOR: &str = "198.51.100.3:80";

#[derive(Clone, Copy)]
pub(crate) enum Link {
    /// A veth pair with its default offloads.
    Plain,
    /// Without TSO, GSO and GRO. The links below have them off too.
    NoOffloads,
    /// Through a bridge that loses 1% each way. All hosts use this congestion control.
    Lossy(&'static str),
    /// The same through an emulated path, which a third host's server can share.
    Long(&'static str, Path),
}

fn set_congestion_control(host: &Host, algorithm: &str) {
    // A namespace may not be allowed `cubic` here. usnet takes any name but `bbr` for CUBIC, and Linux follows the route.
    host.sysctl(
        "ipv4/tcp_congestion_control",
        &algorithm.replace("cubic", "reno"),
    );
    host.run(&format!(
        "ip route replace 198.51.100.0/24 dev wire congctl {algorithm}"
    ));
}

impl Link {
    /// Returns the testbed, and other hosts and processes that must live as long.
    pub(crate) fn build(self, setup: Setup) -> (Testbed, Box<dyn Any>) {
        match self {
            Self::Plain => (Testbed::new(setup), Box::new(())),
            Self::NoOffloads => {
                let bed = Testbed::new(setup);
                for host in [&bed.server, &bed.client] {
                    host.run("ethtool -K wire tso off gso off gro off");
                }
                (bed, Box::new(()))
            }
            Self::Lossy(algorithm) => {
                let (bed, middle) = Testbed::bridged(setup);
                middle.set_tcp_loss(10);
                for host in [&bed.server, &bed.client] {
                    set_congestion_control(host, algorithm);
                }
                (bed, Box::new(middle))
            }
            Self::Long(algorithm, path) => {
                let ((bed, middle), competitor) = (Testbed::bridged(setup), Host::default());
                competitor.join_bridge(&middle, "third", 1);
                competitor.run("ip address add 198.51.100.3/24 dev wire");
                let path = path.insert(&middle);
                for host in [&bed.server, &competitor] {
                    set_congestion_control(host, algorithm);
                }
                let service = bed.kernel_service(&competitor, COMPETITOR);
                (bed, Box::new((service, path, competitor, middle)))
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Side {
    Kernel,
    Usnet,
    /// The kernel's sockets, behind usnetd.
    Switched,
    /// The kernel's sockets, behind usnetd's relay.
    Relay,
    /// The kernel's sockets on loopback, behind HAProxy in TCP mode.
    HaProxy,
    /// The kernel's sockets in a further namespace, to which pasta forwards the port.
    Pasta,
    /// No stack at all: the [responder](crate::responder).
    Responder,
}

impl Side {
    pub(crate) const BOTH: [Self; 2] = [Self::Kernel, Self::Usnet];
}

/// The test service, once for each address, and usnetd if that needs it.
pub(crate) struct Server {
    services: Vec<Process>,
    forwarder: Option<u32>,
    daemon: Option<Process>,
    _responder: Option<Box<dyn Any>>,
}

impl Server {
    pub(crate) fn start(
        bed: &Testbed,
        side: Side,
        addresses: impl IntoIterator<Item = SocketAddr>,
    ) -> Self {
        Self::run(bed, side, "serve", addresses)
    }

    /// Whether pasta runs here.
    pub(crate) fn has_pasta(setup: Setup) -> bool {
        let bed = Testbed::new(setup);
        let mut pasta = Self::pasta(&bed, 80, "true");
        let works = pasta.wait().success();
        if !works {
            eprintln!("Leaving pasta out: {}", pasta.stderr());
        }
        works
    }

    fn pasta(bed: &Testbed, port: u16, line: &str) -> Process {
        // pasta copies the addresses of the interface that has the default route.
        let route = format!("ip route replace default via {}", CLIENT[0]);
        let options =
            "--foreground --quiet --runas 0 --ipv4-only --config-net -u none -T none -U none";
        bed.shell(&format!(
            "{route}; exec pasta {options} -t {port} -- setpriv --pdeathsig KILL {line}"
        ))
    }

    fn haproxy(bed: &Testbed, address: SocketAddr) -> Process {
        let settings = format!(
            "global\nmaxconn 4000\nlisten server\nmode tcp\nbind {address}\nserver only 127.0.0.1:{}\n\
             timeout connect 1m\ntimeout client 1m\ntimeout server 1m\n",
            address.port()
        );
        std::fs::write(bed.directory.path().join("haproxy.cfg"), settings).unwrap();
        bed.shell(&format!(
            "exec {} -db -f haproxy.cfg",
            debian_server("haproxy")
        ))
    }

    /// Starts the test service with `command`, such as `serve` or `axum`, or else `breadth SERVER`.
    pub(crate) fn run(
        bed: &Testbed,
        side: Side,
        command: &str,
        addresses: impl IntoIterator<Item = SocketAddr>,
    ) -> Self {
        let daemon = match side {
            Side::Usnet => Some(bed.daemon()),
            Side::Switched => Some(bed.daemon_with("--allow-kernel tcp:8000-8999")),
            Side::Relay => Some(bed.daemon_with("--relay tcp:8000-8999")),
            Side::Kernel | Side::HaProxy | Side::Pasta | Side::Responder => None,
        };
        let mut proxies = Vec::new();
        let start = |address: SocketAddr| {
            let mut service = match (side, address.port()) {
                _ if let Some(server) = command.strip_prefix("breadth ") => {
                    Identity::new(bed);
                    bed.shell(&format!("exec breadth {side:?} {server} {address}").to_lowercase())
                }
                (Side::Usnet, _) => bed.start("service_usnet", &format!("{command} {address}")),
                (Side::Pasta, port) => Self::pasta(
                    bed,
                    port,
                    &format!("service_kernel {command} 0.0.0.0:{port}"),
                ),
                (Side::HaProxy, port) => {
                    proxies.push(Self::haproxy(bed, address));
                    bed.start("service_kernel", &format!("{command} 127.0.0.1:{port}"))
                }
                _ => bed.start("service_kernel", &format!("{command} {address}")),
            };
            service.wait_for_text("listening");
            if let Side::Pasta | Side::HaProxy = side {
                let ask = format!("curl --silent --max-time 1 --noproxy * http://{address}/");
                wait_until("the proxy", || bed.client.start(&ask).wait().success());
            }
            service
        };
        let addresses = addresses.into_iter().filter(|_| side != Side::Responder);
        let mut services = Vec::from_iter(addresses.map(start));
        services.append(&mut proxies);
        let forwarder = daemon
            .as_ref()
            .map(|_| bed.control().status().unwrap().forwarder);
        Self {
            services,
            forwarder,
            daemon,
            _responder: (side == Side::Responder)
                .then(|| Box::new(crate::responder::start(&bed.server)) as _),
        }
    }

    /// The memory of the services and the forwarder.
    pub(crate) fn memory(&self) -> usize {
        self.services
            .iter()
            .map(Process::id)
            .chain(self.forwarder)
            .map(memory_of)
            .sum()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.services.clear();
        if let Some(daemon) = self.daemon.as_mut().filter(|_| !std::thread::panicking()) {
            assert!(daemon.stop(Signal::SIGTERM).success());
        }
    }
}
