//! The links that the loads run on, and the two servers that are compared on them.

use std::any::Any;
use std::net::SocketAddr;

use nix::sys::signal::Signal;
use usnet_tests::rig::{Host, Process, Setup, Testbed, memory_of};

/// The kernel's server that competes on [`Link::Shared`].
pub(crate) const RIVAL: &str = "198.51.100.3:80";

#[derive(Clone, Copy)]
pub(crate) enum Link {
    /// A veth pair as it comes.
    Plain,
    /// Without TSO, GSO and GRO, as are the next two.
    NoOffloads,
    /// Through a bridge that loses 1% each way. Linux sends with this congestion control.
    Lossy(&'static str),
    /// Through a queue of 20 ms for 100 Mbit/s, which a third host's CUBIC also fills.
    Shared,
}

fn control_congestion(host: &Host, algorithm: &str) {
    host.run(&format!(
        "ip route replace 198.51.100.0/24 dev wire congctl {algorithm}"
    ));
}

impl Link {
    /// The testbed, and whatever else must live as long.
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
                middle.lose(10);
                for host in [&bed.server, &bed.client] {
                    control_congestion(host, algorithm);
                }
                (bed, Box::new(middle))
            }
            Self::Shared => {
                let ((bed, middle), rival) = (Testbed::bridged(setup), Host::default());
                rival.join_bridge(&middle, "third", 1);
                rival.run("ip address add 198.51.100.3/24 dev wire");
                middle.run("tc qdisc add dev right root tbf rate 100mbit burst 15k latency 20ms");
                for host in [&bed.server, &rival] {
                    control_congestion(host, "cubic");
                }
                let service = bed.kernel_service(&rival, RIVAL);
                (bed, Box::new((service, rival, middle)))
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Kernel,
    Usnet,
}

impl Side {
    pub(crate) const BOTH: [Self; 2] = [Self::Kernel, Self::Usnet];
}

/// The test service, once for each address, and usnetd if that needs it.
pub(crate) struct Server {
    services: Vec<Process>,
    forwarder: Option<u32>,
    daemon: Option<Process>,
}

impl Server {
    pub(crate) fn start(
        bed: &Testbed,
        side: Side,
        addresses: impl IntoIterator<Item = SocketAddr>,
    ) -> Self {
        let daemon = (side == Side::Usnet).then(|| bed.daemon());
        let start = |address: SocketAddr| match side {
            Side::Kernel => bed.kernel_service(&bed.server, &address.to_string()),
            Side::Usnet => bed.service(&format!("serve {address}")),
        };
        let services = addresses.into_iter().map(start).collect();
        let forwarder = daemon
            .as_ref()
            .map(|_| bed.control().status().unwrap().forwarder);
        Self {
            services,
            forwarder,
            daemon,
        }
    }

    /// That of all its processes that see packets.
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
