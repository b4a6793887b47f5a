//! Who is woken, and what becomes of a listener's queue. The protocol's tests are in `usnet_stack`.

use std::io::{ErrorKind, Write};
use std::net::{IpAddr, Shutdown};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Poll, Wake, Waker};

use usnet_devices::queue::{Receive, loopback};
use usnet_packet::host::RouteQuery;
use usnet_packet::{Batch, Capabilities, Frame, Pool};
use usnet_stack::ip::Addressing;
use usnet_stack::options::{Limits, Options};
use usnet_stack::tcp::Connection;
use usnet_stack::udp::Message;
use usnet_stack::{AddressType, Duration, Instant, Path, SocketQueue};
use usnet_sys::Poller;
use usnet_testkit::frames::{HOST_MAC, PEER_MAC, Sample, parse_ip};
use usnet_testkit::stack::{
    ACK, FIN, INTERFACE, Kernel, PORT, RST, Script, Subject, V4, flags, interface,
};

use super::inbox::AcceptQueue;
use super::{Arrival, DeviceQueue, Inbox, SharedConnection, SharedStack};
use crate::events::{Events, UniqueKey, Waiter};

/// A stack with one shard and one listener, on a virtual clock.
struct Host {
    stack: SharedStack,
    listener: Arc<AcceptQueue>,
    sent: Box<dyn Receive>,
    address: IpAddr,
    now: Instant,
}

impl Host {
    /// Its transmit queue holds `capacity` frames.
    fn new(capacity: usize) -> Self {
        let [address, peer] = V4.map(|address| address.parse().unwrap());
        let (transmit, sent) = loopback(Capabilities::plain(1500), capacity).unwrap();
        let (waker, now) = (Waker::noop(), Instant::from_secs(1000));
        let stack = SharedStack::new([waker.clone()].into_iter(), waker, Limits::default());
        let (iface, queue) = (
            interface(HOST_MAC),
            DeviceQueue {
                queue: transmit,
                takes_signals: false,
            },
        );
        (stack.shards.ip()).attach(now, iface, Addressing::Copied, queue);
        let (mut kernel, mut query) = (Kernel::new(address), RouteQuery::to(peer));
        query.source = Some(address);
        kernel.configure(now, &mut stack.shards.ip(), &[(peer, PEER_MAC)]);
        kernel.look_up(now, &mut stack.shards.ip(), query);
        let listener = stack
            .tcp
            .listen((&[address], PORT), usize::MAX, Options::default(), false);
        Self {
            stack,
            listener,
            sent,
            address,
            now,
        }
    }

    fn take_sent(&mut self) -> Vec<Frame> {
        let mut batch = Batch::default();
        self.sent.dequeue(&mut batch, &mut Pool::default()).unwrap();
        batch.drain().collect()
    }

    fn update<T>(&self, shared: &SharedConnection, call: impl FnOnce(&mut Connection) -> T) -> T {
        (self.stack.tcp).update(self.now, shared, |locked| call(&mut locked.connection))
    }

    fn read(&self, shared: &SharedConnection) -> Poll<Result<Vec<u8>, ErrorKind>> {
        let mut bytes = Vec::new();
        let read = self.update(shared, |it| it.read(&mut |part| bytes.write(part).unwrap()));
        read.map_ok(|_| bytes).map_err(|error| error.kind())
    }

    fn write(&self, shared: &SharedConnection, bytes: &[u8]) -> Poll<Result<usize, ErrorKind>> {
        let written = self.update(shared, |it| it.write([bytes].into_iter()));
        written.map_err(|error| error.kind())
    }
}

impl Subject for Host {
    fn run(&mut self, frame: Option<Frame>, time: Duration) -> Vec<Frame> {
        let mut batch = Batch::default();
        frame.into_iter().for_each(|frame| batch.push(frame));
        (self.stack).handle_frames(self.now, INTERFACE, &mut batch, &mut Pool::default());
        let end = self.now + time;
        while let Some(due) = self
            .stack
            .handle_timers(0, self.now)
            .filter(|&due| due <= end)
        {
            self.now = due.max(self.now);
        }
        self.now = end;
        self.take_sent()
    }
}

fn open(script: &mut Script<Host>) -> Arc<SharedConnection> {
    script.handshake();
    let no_shadow = || Err::<(), _>(ErrorKind::WouldBlock.into());
    match script.host.listener.take(false, no_shadow) {
        Ok(Arrival::Stack(shared)) => shared,
        _ => panic!("there is nothing to accept"),
    }
}

fn established() -> (Script<Host>, Arc<SharedConnection>) {
    let mut script = Script::against(Host::new(64), V4);
    let shared = open(&mut script);
    (script, shared)
}

/// A waker that counts.
#[derive(Default)]
struct Counter(AtomicUsize);

impl Counter {
    fn get(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

impl Wake for Counter {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

/// Registers a waiter by `watch`, for which nothing may be ready. Returns its key and its counter.
fn count_wakes(
    interest: Events,
    edge_triggered: bool,
    watch: impl FnOnce(Waiter<'_>) -> Events,
) -> (UniqueKey, Arc<Counter>) {
    let (key, counter) = (UniqueKey::new(), Arc::<Counter>::default());
    let waker = &Arc::clone(&counter).into();
    assert!(
        watch(Waiter {
            key,
            interest,
            waker,
            group: None,
            edge_triggered
        })
        .is_empty()
    );
    (key, counter)
}

fn reader(shared: &SharedConnection) -> (UniqueKey, Arc<Counter>) {
    count_wakes(Events::READABLE, false, |waiter| shared.watch(waiter))
}

#[test]
fn each_waiter_is_woken_once_and_a_removed_one_never() {
    let (mut script, shared) = established();
    let waiters = [(); 3].map(|()| reader(&shared));
    shared.unwatch(waiters[1].0);
    script.send(ACK, b"one");
    script.send(ACK, b"two");
    assert_eq!(waiters.map(|(_, wakes)| wakes.get()), [1, 0, 1]);
}

#[test]
fn an_edge_triggered_waiter_is_woken_at_each_edge() {
    let (mut script, shared) = established();
    let interest = Events::READABLE | Events::READ_CLOSED;
    let (_, wakes) = count_wakes(interest, true, |waiter| shared.watch(waiter));
    script.send(ACK, b"one");
    script.send(ACK, b"two");
    assert_eq!(wakes.get(), 2);
    script.send(ACK, b"");
    assert!(script.host.read(&shared).is_ready());
    assert_eq!(wakes.get(), 2);
    script.send(FIN, b"");
    assert_eq!(wakes.get(), 3);
}

#[test]
fn a_segment_wakes_only_the_reader_of_its_own_socket() {
    let (mut script, first) = established();
    script.peer_port += 1;
    let connections = [first, open(&mut script)];
    let waiters = connections.each_ref().map(|shared| reader(shared));
    script.send(ACK, b"hello");
    assert_eq!(waiters.map(|(_, wakes)| wakes.get()), [0, 1]);
}

#[test]
fn a_write_wakes_the_switch_before_it_returns() {
    let (mut script, shared) = established();
    let poller = Poller::new().unwrap();
    poller.watch(script.host.sent.readiness(), 0).unwrap();
    let wakeups = || {
        poller
            .wait(Some(std::time::Duration::ZERO))
            .unwrap()
            .count()
    };
    assert!(script.host.sent.prepare_to_sleep() && wakeups() == 0);
    assert_eq!(script.host.write(&shared, b"x"), Poll::Ready(Ok(1)));
    assert_eq!(wakeups(), 1);
}

#[test]
fn shutdown_wakes_a_blocked_reader_and_refuses_later_writes() {
    let (Script { host, .. }, shared) = established();
    let (_, wakes) = reader(&shared);
    host.update(&shared, |it| it.shutdown(Shutdown::Both))
        .unwrap();
    assert_eq!(wakes.get(), 1);
    assert_eq!(host.read(&shared), Poll::Ready(Ok(vec![])));
    assert_eq!(
        host.write(&shared, b"x"),
        Poll::Ready(Err(ErrorKind::BrokenPipe))
    );
}

#[test]
fn dropping_a_listener_resets_its_queue_and_spares_what_was_accepted() {
    let (mut script, shared) = established();
    script.peer_port += 1;
    script.handshake();
    let host = &script.host;
    host.stack.tcp.unlisten(host.now, &host.listener);
    assert_eq!(flags(&script.take_sent()), [RST | ACK]);
    assert!(shared.lock().connection.is_open());
}

#[test]
fn a_dropped_listeners_queue_goes_to_another_listener_on_its_port() {
    let (mut script, _accepted) = established();
    script.peer_port += 1;
    script.handshake();
    let (host, options) = (&script.host, Options::default());
    let heir = host
        .stack
        .tcp
        .listen((&[host.address], PORT), 0, options, true);
    host.stack.tcp.unlisten(host.now, &host.listener);
    assert!(heir.pop().unwrap().lock().connection.is_open());
    assert!(script.take_sent().is_empty());
}

#[test]
fn a_full_queue_blocks_a_udp_sender_until_it_has_room_and_loses_nothing() {
    let mut host = Host::new(4);
    let socket = Inbox::new(SocketQueue::new(Options::default()));
    (host.stack.udp.ports.write()).bind(Arc::clone(&socket), &[host.address], PORT, false);
    let tuple = parse_ip(&Sample::udp("198.51.100.2:999", "198.51.100.1:80").frame()).inbound();
    let route = (
        Path {
            interface: INTERFACE,
            tuple,
        },
        AddressType::Unicast,
    );
    let send = |host: &Host| {
        let sent = host
            .stack
            .udp
            .send(host.now, &socket, route, &Message::plain(&[0; 10]));
        sent.map(drop).map_err(|error| error.kind())
    };
    let accepted = (0..100).take_while(|_| send(&host).is_ok()).count();
    assert_eq!((accepted, send(&host)), (5, Err(ErrorKind::WouldBlock)));
    let (_, wakes) = count_wakes(Events::WRITABLE, false, |waiter| {
        socket.watch(waiter, || Events::NONE)
    });

    let first = host.take_sent().len();
    assert_eq!(
        first + host.run(None, Duration::from_secs(1)).len(),
        accepted
    );
    assert_eq!((wakes.get(), send(&host)), (1, Ok(())));
}
