//! Each implementation of the queue interface, as a sending end joined to a receiving end.

use std::any::Any;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::{AtomicU16, Ordering};

use usnet_devices::backend::Backend;
use usnet_devices::backend::virtio::features::{ACCESS_PLATFORM, VERSION_1};
use usnet_devices::channel::{ring, unix};
use usnet_devices::direct::Device;
use usnet_devices::queue::{Queues, Receive, Transmit, loopback};
use usnet_packet::Capabilities;
use usnet_testkit::frames::HOST_MAC;
use usnet_testkit::queues::{Faults, Lossy, simulated_pipes};
use usnet_testkit::virtio::{Model, Offer};
use usnet_tests::rig::{EMULATED_NICS, Host, wait_until};

const LINK: Capabilities = Capabilities::offloading(1500);

pub(crate) struct Subject {
    pub(crate) transmit: Box<dyn Transmit>,
    pub(crate) receive: Box<dyn Receive>,
    /// Whatever must live as long as the two ends.
    pub(crate) _keep_alive: Box<dyn Any>,
}

pub(crate) type Make = fn() -> Subject;

/// Queues that refuse a frame when they are full, and report when they wake the receiver.
pub(crate) const IN_MEMORY: [(&str, Make); 4] = [
    ("loopback", plain_loopback),
    ("lossy_without_faults", lossy_without_faults),
    ("ring_to_endpoint", || shared_ring(true)),
    ("ring_to_switch", || shared_ring(false)),
];

/// Queues that refuse a frame when they are full, and leave waking to the kernel.
pub(crate) const BOUNDED: [(&str, Make); 2] = [
    ("netmap_layout_copying", || simulated_pipe(false)),
    ("netmap_layout_swapping", || simulated_pipe(true)),
];

/// Queues that go through the kernel, and need root.
pub(crate) const DEVICES: [(&str, Make); 5] = [
    ("macvtap", || nic_links(Backend::Macvtap)),
    ("unix_socket", unix_socket),
    ("packet", || nic_links(Backend::Packet)),
    ("xdp", || nic_links(Backend::Xdp { zero_copy: false })),
    ("tap", host_links),
];

/// Our driver on the device model, with all features and with none that is optional.
pub(crate) const MODELS: [(&str, Make); 2] = [
    ("virtio_model", || virtio_model(u64::MAX)),
    ("virtio_model_bare", || {
        virtio_model(VERSION_1 | ACCESS_PLATFORM)
    }),
];

fn virtio_model(features: u64) -> Subject {
    let model = Model::new(Offer {
        features,
        ..Offer::default()
    });
    let (controller, mut queues) = model.drive(1).unwrap();
    model.loop_back();
    let receiving = Queues {
        receive: std::mem::take(&mut queues.receive),
        transmit: Vec::new(),
    };
    join(queues, receiving, controller)
}

/// From one of the guest's emulated NICs to the other.
pub(crate) fn virtio() -> Subject {
    let [from, to] = EMULATED_NICS.map(|address| {
        let host = Host::with_emulated_nic(address);
        host.run("ip link set wire down");
        host.inside(|| Device::virtio(address, Some(HOST_MAC), HOST_MAC).unwrap())
    });
    join(from.queues, to.queues, (from.cleanup, to.cleanup))
}

pub(crate) fn plain_loopback() -> Subject {
    let (transmit, receive) = loopback(LINK, 1024).unwrap();
    Subject {
        transmit,
        receive,
        _keep_alive: Box::new(()),
    }
}

fn lossy_without_faults() -> Subject {
    let subject = plain_loopback();
    Subject {
        transmit: Box::new(Lossy::new(subject.transmit, Faults::default(), 0)),
        ..subject
    }
}

fn join(mut from: Queues, mut to: Queues, keep_alive: impl Any) -> Subject {
    let (transmit, receive) = (from.transmit.remove(0), to.receive.remove(0));
    Subject {
        transmit,
        receive,
        _keep_alive: Box::new((from, to, keep_alive)),
    }
}

fn shared_ring(to_endpoint: bool) -> Subject {
    let (switch, layout, descriptors) = ring::create(1, LINK).unwrap();
    let endpoint = ring::open(layout, descriptors, LINK).unwrap();
    if to_endpoint {
        join(switch, endpoint, ())
    } else {
        join(endpoint, switch, ())
    }
}

fn simulated_pipe(zero_copy: bool) -> Subject {
    let [from, to] = simulated_pipes(1, zero_copy).unwrap().remove(0);
    join(from, to, ())
}

fn unix_socket() -> Subject {
    let (one, other) = UnixDatagram::pair().unwrap();
    unix::enlarge_send_buffer(one.as_fd()).unwrap();
    join(
        unix::open(one.into(), 1500).unwrap(),
        unix::open(other.into(), 1500).unwrap(),
        (),
    )
}

/// A real pipe, which needs netmap's module.
pub(crate) fn netmap_pipe() -> Subject {
    static NUMBER: AtomicU16 = AtomicU16::new(0);
    let number = NUMBER.fetch_add(1, Ordering::Relaxed);
    let [from, to] = ['{', '}'].map(|end| {
        Device::netmap(&format!("vale9:p{number}{end}1"), None)
            .unwrap()
            .queues
    });
    join(from, to, ())
}

/// A host whose kernel sends nothing of its own.
fn silent_host() -> Host {
    let host = Host::default();
    host.sysctl("ipv6/conf/default/disable_ipv6", "1");
    host
}

/// From one end of a veth pair to the other.
fn nic_links(backend: Backend) -> Subject {
    let hosts = [silent_host(), silent_host()];
    hosts[0].add_veth(&hosts[1], "wire", 1);
    let [(from, first), (to, second)] =
        hosts.each_ref().map(|host| host.take_over("wire", backend));
    join(from.nic, to.nic, (first, second, hosts))
}

/// Into the kernel on one interface, across a bridge, and out of the kernel on another.
fn host_links() -> Subject {
    let hosts = [silent_host(), silent_host()];
    let host = &hosts[0];
    host.run("ip link add bridge0 up type bridge mcast_snooping 0");
    let [(from, first), (to, second)] = ["one", "two"].map(|name| {
        host.add_veth(&hosts[1], name, 1);
        // A bridge's port would be refused.
        let taken = host.take_over(name, Backend::Packet);
        host.run(&format!("ip link set {name} master bridge0"));
        wait_until("the bridge", || {
            host.run(&format!("bridge link show dev {name}"))
                .contains("forwarding")
        });
        taken
    });
    join(from.host, to.host, (first, second, hosts))
}
