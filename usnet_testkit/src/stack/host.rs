//! A complete single-threaded user of `usnet_stack`, with one link and one listener.

use std::cell::RefCell;
use std::io::{self, ErrorKind, Write};
use std::net::{IpAddr, Shutdown};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use nix::errno::Errno;
use usnet_devices::memory::MappedMemory;
use usnet_devices::queue::{Receive, Transmit, loopback};
use usnet_packet::host::RouteQuery;
use usnet_packet::{Batch, Frame, Mac, Pool, Reassembly, Tuple, offload, protocol};
use usnet_stack::ingress::{self, ParsedFrame, REASSEMBLY_LIMIT};
use usnet_stack::ip::{Addressing, IpLayer};
use usnet_stack::memory::MemoryPool;
use usnet_stack::options::Options;
use usnet_stack::tcp::IncomingSignal;
use usnet_stack::tcp::{Connection, Demux, Dispatch};
use usnet_stack::udp::{self, Datagram, Ports};
use usnet_stack::{AddressType, Duration, Events, Instant, Path, SocketQueue};

use super::environment::{INTERFACE, Kernel, Queue, Setup, interface};
use super::pattern::CHUNK;

/// The port that the host listens on, and connects to.
pub const PORT: u16 = 80;

/// The result of a read. `None` if it would block.
pub type Read = Option<Result<Vec<u8>, ErrorKind>>;
/// A UDP socket.
pub type UdpQueue = Rc<RefCell<SocketQueue<Datagram>>>;
type AcceptQueue = Rc<RefCell<SocketQueue<Rc<Socket>>>>;

/// A TCP socket.
pub struct Socket {
    /// Its tuple and interface.
    pub path: Path,
    connection: RefCell<Connection>,
}

impl Socket {
    fn new(connection: Connection) -> Rc<Self> {
        let (path, connection) = (connection.path(), RefCell::new(connection));
        Rc::new(Self { path, connection })
    }

    /// The events that are ready.
    pub fn events(&self) -> Events {
        self.connection.borrow().events()
    }

    /// Whether it is in CLOSED or TIME-WAIT.
    pub fn has_closed(&self) -> bool {
        !self.connection.borrow().is_open() && self.events().contains(Events::HANGUP)
    }

    /// `SO_ERROR`.
    pub fn take_error(&self) -> Option<io::Error> {
        self.connection.borrow_mut().take_error()
    }
}

fn enqueue(listener: &AcceptQueue, connection: Connection) -> Rc<Socket> {
    let socket = Socket::new(connection);
    listener.borrow_mut().push_connection(Rc::clone(&socket));
    socket
}

/// A stack that listens on [`PORT`], its clock, and the far end of its transmit queue.
pub struct Host {
    /// Its address.
    pub address: IpAddr,
    /// The address that [`Self::connect`] connects to.
    pub peer: IpAddr,
    /// The virtual time.
    pub now: Instant,
    /// Receives what the stack sends.
    pub sent: Box<dyn Receive>,
    /// The stack's IP layer.
    pub ip: RefCell<IpLayer<Queue>>,
    /// Answers the IP layer's questions.
    pub kernel: RefCell<Kernel>,
    /// The stack's UDP sockets.
    pub udp: Ports<UdpQueue>,
    /// The stack's memory budget.
    pub memory: Arc<MemoryPool>,
    tcp: RefCell<Demux<Rc<Socket>, AcceptQueue>>,
    listener: AcceptQueue,
    reassembly: RefCell<Reassembly>,
    mac: Mac,
    has_switch: bool,
    pool: RefCell<Pool>,
}

impl Host {
    /// Every address is on-link, and the peer is a permanent neighbour.
    pub fn new([address, peer]: [&str; 2], [mac, peer_mac]: [Mac; 2], setup: Setup) -> Self {
        let (transmit, sent) = loopback(setup.capabilities, setup.capacity).unwrap();
        let (address, peer) = (address.parse().unwrap(), peer.parse().unwrap());
        let memory = MemoryPool::new(setup.limits.memory, MappedMemory::default());
        let mut options = Options::default();
        options.defaults.congestion = setup.congestion;
        let listener = Rc::new(RefCell::new(SocketQueue::for_listener(options)));
        let mut tcp = Demux::new(setup.limits, Arc::clone(&memory));
        tcp.listen(&listener, (&[address], PORT), usize::MAX, setup.has_switch);
        let host = Self {
            address,
            peer,
            now: Instant::from_secs(1000),
            sent,
            ip: RefCell::new(IpLayer::new(true, setup.limits.mtu_reduction)),
            kernel: RefCell::new(Kernel::new(address)),
            udp: Ports::default(),
            tcp: RefCell::new(tcp),
            memory,
            listener,
            reassembly: RefCell::new(Reassembly::new(REASSEMBLY_LIMIT)),
            mac,
            has_switch: setup.has_switch,
            pool: RefCell::default(),
        };
        host.attach(transmit);
        host.set_tables(None, &[(peer, peer_mac)]);
        let query = RouteQuery::of(&Tuple::new(protocol::TCP, (address, PORT), (peer, PORT)));
        (host.kernel.borrow_mut()).look_up(host.now, &mut host.ip.borrow_mut(), query);
        host
    }

    /// Replaces the link's transmit queue.
    pub fn attach(&self, queue: Box<dyn Transmit>) {
        (self.ip.borrow_mut()).attach(
            self.now,
            interface(self.mac),
            Addressing::Copied,
            Queue(queue, self.has_switch),
        );
    }

    /// Sets the default gateway and the permanent neighbours.
    pub fn set_tables(&self, gateway: Option<IpAddr>, permanent: &[(IpAddr, Mac)]) {
        let (ip, mut kernel) = (&mut *self.ip.borrow_mut(), self.kernel.borrow_mut());
        kernel.route.gateway = gateway;
        kernel.configure(self.now, ip, permanent);
    }

    /// Flushes the transmit queue, and returns the IP layer's deadline.
    pub fn flush(&self) -> Option<Instant> {
        (self.kernel.borrow_mut()).answer(self.now, &mut self.ip.borrow_mut());
        self.ip.borrow_mut().flush(self.now, &mut ())
    }

    /// Takes the frames that the stack has sent.
    pub fn take_sent(&mut self) -> Vec<Frame> {
        let (mut frames, mut batch) = (Vec::new(), Batch::default());
        loop {
            self.sent.dequeue(&mut batch, self.pool.get_mut()).unwrap();
            if batch.is_empty() {
                return frames;
            }
            frames.extend(batch.drain());
        }
    }

    /// Passes frames to the stack, in batches as large as possible.
    pub fn deliver(&mut self, frames: impl IntoIterator<Item = Frame>) {
        let (mut frames, mut batch) = (frames.into_iter().peekable(), Batch::default());
        while frames.peek().is_some() {
            while let Some(frame) = frames.next_if(|_| !batch.is_full()) {
                batch.push(frame);
            }
            let mut touched = Vec::new();
            offload::merge(
                &mut batch,
                &mut self.pool.borrow_mut(),
                |mut frame, pool| {
                    let reassembly = || self.reassembly.borrow_mut();
                    let socket = match usnet_stack::tcp::parse_signal(INTERFACE, &mut frame) {
                        Some(IncomingSignal::Handover(state, first)) if self.has_switch => {
                            let (now, ip) = (self.now, || self.ip.borrow_mut());
                            let adopted =
                                self.tcp
                                    .borrow_mut()
                                    .adopt(now, (state, first), &ip, enqueue);
                            adopted.send_reply(now, &ip)
                        }
                        _ => ingress::parse(self.now, INTERFACE, &mut frame, pool, reassembly)
                            .and_then(|incoming| self.dispatch(incoming)),
                    };
                    touched
                        .extend(socket.filter(|new| !touched.iter().any(|it| Rc::ptr_eq(it, new))));
                    pool.recycle(frame);
                },
            );
            touched.iter().for_each(|socket| _ = self.transmit(socket));
            self.flush();
        }
    }

    /// Returns the connection that got the frame, which is still to transmit.
    fn dispatch(&self, incoming: ParsedFrame<'_>) -> Option<Rc<Socket>> {
        let (now, ip) = (self.now, || self.ip.borrow_mut());
        match incoming {
            ParsedFrame::Segment(segment) => {
                let look_up =
                    || (self.tcp.borrow_mut()).handle_segment(now, &segment, &ip, enqueue);
                let mut dispatch = look_up();
                if let Dispatch::Connection(socket) = &dispatch
                    && segment.is_syn()
                {
                    self.transmit(socket);
                    dispatch = look_up();
                }
                let socket = dispatch.send_reply(now, &ip)?;
                (socket.connection.borrow_mut()).handle_segment(now, segment, &ip);
                return Some(socket);
            }
            ParsedFrame::TcpError(error) => {
                let socket = self.tcp.borrow().table.connection(&error.tuple)?;
                (socket.connection.borrow_mut()).handle_icmp_error(now, &error, &ip);
                return Some(socket);
            }
            ParsedFrame::Datagram(datagram) => {
                let (kind, mut copy) = (ip().accept_datagram(now, &datagram)?, None);
                let (path, payload) = (&datagram.path, (datagram.payload(), datagram.ecn()));
                let enqueue = |socket: &UdpQueue| {
                    udp::enqueue(&mut socket.borrow_mut(), path, payload, &mut copy);
                };
                if !self.udp.for_each_receiver(path, kind, enqueue) {
                    ip().reject_datagram(now, &datagram, kind);
                }
            }
            ParsedFrame::UdpError(error) => {
                let effect = self.udp.handle_icmp_error(INTERFACE, &error)?;
                (effect.path_mtu).inspect(|&mtu| ip().path_mtus.set(now, error.tuple.remote, mtu));
                let (socket, errno) = effect.report?;
                socket.borrow_mut().error = Some(errno);
            }
            ParsedFrame::Control(packet, frame) => {
                ip().handle_control(now, INTERFACE, &packet, frame)
            }
        }
        None
    }

    /// Returns whether a flush is needed.
    fn transmit(&self, socket: &Socket) -> bool {
        let transmitted =
            (socket.connection.borrow_mut()).transmit(self.now, &|| self.ip.borrow_mut());
        if let Some(event) = transmitted.event {
            (self.tcp.borrow_mut())
                .table
                .handle_event(self.now, &socket.path.tuple, event);
        }
        transmitted.needs_flush
    }

    /// Changes a connection, and sends what follows from that.
    pub fn update<T>(&self, socket: &Socket, change: impl FnOnce(&mut Connection) -> T) -> T {
        let result = change(&mut socket.connection.borrow_mut());
        if self.transmit(socket) {
            self.flush();
        }
        result
    }

    /// Runs at most 256 timers and as many blocked flows, and returns the next deadline.
    fn handle_timers(&self) -> Option<Instant> {
        let (now, ip) = (self.now, || self.ip.borrow_mut());
        let handle = |socket: Option<Rc<Socket>>, event: fn(&mut Connection)| {
            if let Some(socket) = socket {
                event(&mut socket.connection.borrow_mut());
                self.transmit(&socket);
            }
        };
        let find = |tuple| self.tcp.borrow().table.connection(&tuple);
        for expired in std::iter::from_fn(|| self.tcp.borrow_mut().pop_expired(now)).take(256) {
            handle(expired.send_reply(now, &ip), Connection::handle_timeout);
        }
        for tuple in std::iter::from_fn(|| ip().pop_unblocked()).take(256) {
            match tuple.protocol {
                protocol::UDP => (self.udp.sockets(tuple.local_port))
                    .for_each(|socket| socket.borrow_mut().is_blocked = false),
                _ => handle(find(tuple), Connection::handle_unblocked),
            }
        }
        let unreachable = ip().expire_neighbours(now);
        for tuple in unreachable {
            handle(find(tuple), Connection::handle_unreachable);
        }
        self.reassembly.borrow_mut().expire(now.secs() as u32);
        let deadlines = [
            self.flush(),
            self.tcp.borrow().table.deadline(),
            self.memory.trim(now),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Runs all expired timers, and returns the next deadline. Panics if the stack spins.
    pub fn run_timers(&self) -> Option<Instant> {
        let mut deadlines = (0..1000).map(|_| self.handle_timers());
        deadlines
            .find(|deadline| deadline.is_none_or(|due| due > self.now))
            .expect("a timer fires without end")
    }

    /// Advances the clock, and stops at each deadline on the way.
    pub fn advance(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(deadline) = self.run_timers().filter(|&due| due <= end) {
            self.now = deadline;
        }
        self.now = end;
    }

    /// Advances the clock by whole seconds.
    pub fn wait(&mut self, seconds: u64) {
        self.advance(Duration::from_secs(seconds));
    }

    /// One of the stack's counters, by the name that `nstat` gives it.
    pub fn counter(&self, name: &str) -> u64 {
        let mut all = self.tcp.borrow().counters;
        all += self.ip.borrow().counters;
        all.iter().find(|it| it.0 == name).unwrap().1
    }

    /// Takes the next connection from the accept queue.
    pub fn accept(&self) -> Option<Rc<Socket>> {
        self.listener.borrow_mut().pop()
    }

    /// Closes the listener. The connections in its queue are handed to the switch, or else reset.
    pub fn unlisten(&self) {
        let ip = || self.ip.borrow_mut();
        self.tcp.borrow_mut().unlisten(&self.listener, &ip);
        while let Some(socket) = self.accept() {
            match self.has_switch {
                true => self.update(&socket, |it| it.hand_over(self.now, &ip)),
                false => self.reset(&socket),
            }
        }
        self.flush();
    }

    /// Connects to the peer from one of `ports`. `None` if all are in use.
    pub fn connect(&self, ports: &[u16]) -> Option<Rc<Socket>> {
        self.connect_to(self.peer, ports).unwrap()
    }

    /// Connects to [`PORT`] of `remote`.
    pub fn connect_to(&self, remote: IpAddr, ports: &[u16]) -> Result<Option<Rc<Socket>>, Errno> {
        let tuple = |&port: &u16| Tuple::new(protocol::TCP, (self.address, port), (remote, PORT));
        let is_free = |tuple: &Tuple| self.tcp.borrow().table.is_free(tuple, true);
        let Some(tuple) = ports.iter().map(tuple).find(is_free) else {
            return Ok(None);
        };
        let (interface, options) = (INTERFACE, self.listener.borrow().options);
        let path = Path { interface, tuple };
        let socket = (self.tcp.borrow_mut()).connect(self.now, path, options, Socket::new)?;
        self.update(&socket, |_| ());
        Ok(Some(socket))
    }

    /// The result of the handshake. `None` while it is in progress.
    pub fn connected(&self, socket: &Socket) -> Option<Result<(), ErrorKind>> {
        ready(socket.connection.borrow_mut().poll_connected())
    }

    /// `None` if it would block.
    pub fn read_into(
        &self,
        socket: &Socket,
        mut buffer: &mut [u8],
    ) -> Option<Result<usize, ErrorKind>> {
        let read = (socket.connection.borrow_mut()).read(&mut |bytes| buffer.write(bytes).unwrap());
        ready(read).inspect(|_| self.update(socket, |_| ()))
    }

    /// Reads up to [`CHUNK`] bytes.
    pub fn read(&self, socket: &Socket) -> Read {
        let mut bytes = vec![0; CHUNK];
        let result = self.read_into(socket, &mut bytes)?;
        Some(result.map(|len| bytes[..len].to_vec()))
    }

    /// Returns how many bytes were written without blocking.
    pub fn write(&self, socket: &Socket, bytes: &[u8]) -> Result<usize, ErrorKind> {
        ready(self.update(socket, |it| it.write([bytes].into_iter()))).unwrap_or(Ok(0))
    }

    /// Changes a socket's options.
    pub fn configure(&self, socket: &Socket, change: impl FnOnce(&mut Options)) {
        self.update(socket, |connection| change(&mut connection.options));
    }

    /// Sends a FIN after the written data, unless the connection has closed.
    pub fn shutdown_write(&self, socket: &Socket) {
        let _ = self.update(socket, |connection| connection.shutdown(Shutdown::Write));
    }

    /// As `close(2)`.
    pub fn close(&self, socket: Rc<Socket>) {
        self.update(&socket, |connection| connection.close(self.now));
    }

    /// Closes the connection with an RST.
    pub fn reset(&self, socket: &Socket) {
        self.update(socket, |connection| connection.reset(self.now));
    }

    /// Binds a UDP socket to [`PORT`] of `address`.
    pub fn bind_udp(&mut self, address: IpAddr) -> UdpQueue {
        let socket = Rc::new(RefCell::new(SocketQueue::new(Options::default())));
        self.udp.bind(Rc::clone(&socket), &[address], PORT, false);
        socket
    }

    /// Sends a unicast datagram.
    pub fn send_datagram(
        &self,
        socket: &UdpQueue,
        path: Path,
        payload: &[u8],
    ) -> Result<(), Errno> {
        self.send_message(socket, path, &udp::Message::plain(payload))
    }

    /// As [`Self::send_datagram`], with segments, ECN or a ban on fragments.
    pub fn send_message(
        &self,
        socket: &UdpQueue,
        path: Path,
        message: &udp::Message<'_>,
    ) -> Result<(), Errno> {
        message.check_length(&path)?;
        let mut socket = socket.borrow_mut();
        socket.error.take().map_or(Ok(()), Err)?;
        let (route, mut query) = ((path, AddressType::Unicast), RouteQuery::of(&path.tuple));
        query.traffic_class = socket.options.ip.routed_class(query.destination);
        (self.kernel.borrow_mut()).look_up(self.now, &mut self.ip.borrow_mut(), query);
        let sent = udp::send(
            &mut self.ip.borrow_mut(),
            self.now,
            route,
            &socket.options,
            message,
        );
        if matches!(sent, Err(Errno::EAGAIN)) && !std::mem::replace(&mut socket.is_blocked, true) {
            (self.ip.borrow_mut()).block(self.now, (&path, route.1), socket.options.ip);
        }
        self.flush();
        sent.map(drop)
    }

    /// The numbers of half-open, open and closed tuples.
    pub fn counts(&self) -> [usize; 3] {
        let counts = self.tcp.borrow().table.counts;
        [counts.half_open, counts.open, counts.closed]
    }

    /// The bytes that are charged to the budget.
    pub fn memory(&self) -> usize {
        self.memory.allocated()
    }
}

fn ready<T>(poll: Poll<io::Result<T>>) -> Option<Result<T, ErrorKind>> {
    match poll {
        Poll::Ready(result) => Some(result.map_err(|error| error.kind())),
        Poll::Pending => None,
    }
}
