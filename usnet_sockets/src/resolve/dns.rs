//! A DNS client: hickory on our own sockets. Like glibc, it reads `/etc/hosts` and
//! `/etc/resolv.conf` for each lookup, and has no cache.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, panic, thread};

use hickory_resolver::config::{LookupIpStrategy, ResolveHosts};
use hickory_resolver::net::runtime::iocompat::AsyncIoTokioAsStd;
use hickory_resolver::net::runtime::{DnsUdpSocket, RuntimeProvider, TokioHandle, TokioTime};
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{Name, RecordType};
use hickory_resolver::{Hosts, Resolver};
use tokio::runtime::Builder;
use usnet_sys::{HostName, host_name};

use crate::reactor::{
    self, READABLE_OR_ERROR, Reactor, WRITABLE, impl_async_read, impl_async_write,
};
use crate::socket::{self, Datagrams, Socket, StackRef, Stream};

/// For a TCP connection to a DNS server, unless hickory gives a timeout.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Lookup {
    stack: StackRef,
    host: String,
    port: u16,
}

/// Whether `host` is an IP address. That includes short forms such as `0` and `127.1`.
fn is_numeric(host: &str) -> bool {
    host.contains(':') || host.splitn(4, '.').all(|part| part.parse::<u8>().is_ok())
}

impl Lookup {
    /// `None` if `address` is not a host name, or if the stack is the kernel's.
    pub(super) fn new<A: ?Sized>(stack: &StackRef, address: &A) -> io::Result<Option<Self>> {
        let parts = host_name(address).and_then(|name| match name {
            HostName::Apart(host, port) => Some((host, port)),
            HostName::Joined(text) => {
                let (host, port) = text.rsplit_once(':')?;
                Some((host, port.parse().ok()?))
            }
        });
        let Some((host, port)) = parts.filter(|(host, _)| !is_numeric(host)) else {
            return Ok(None);
        };
        let (stack, host) = (stack.clone(), host.into());
        Ok(stack.user_stack()?.map(|_| Self { stack, host, port }))
    }

    fn error(&self, why: impl fmt::Display) -> io::Error {
        let message = format!("failed to lookup address information: {}: {why}", self.host);
        io::Error::other(message)
    }

    /// Blocks on a new thread, since the caller may be in a Tokio runtime, where `block_on` panics.
    pub(super) fn run_on_new_thread(self) -> io::Result<Vec<SocketAddr>> {
        let thread = thread::Builder::new().spawn(|| self.run())?;
        thread.join().unwrap_or_else(|it| panic::resume_unwind(it))
    }

    /// Runs the lookup and blocks. It must not be called from an async task.
    pub(super) fn run(self) -> io::Result<Vec<SocketAddr>> {
        let name = Name::from_str_relaxed(&self.host).map_err(|error| self.error(error))?;
        let mut found = search_hosts_file(&name);
        if found.is_empty() {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            found = runtime.block_on(self.query_servers(name))?;
        }
        Ok(found.into_iter().map(|ip| (ip, self.port).into()).collect())
    }

    async fn query_servers(&self, name: Name) -> io::Result<Vec<IpAddr>> {
        let sockets = SocketProvider(self.stack.clone(), TokioHandle::default());
        let mut builder = Resolver::builder(sockets)
            .map_err(|error| self.error(format_args!("/etc/resolv.conf: {error}")))?;
        let options = builder.options_mut();
        options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
        options.use_hosts_file = ResolveHosts::Never;
        let found = async { builder.build()?.lookup_ip(name).await }.await;
        Ok(found.map_err(|error| self.error(error))?.iter().collect())
    }
}

/// Searches `/etc/hosts` separately, because hickory would still query the servers for the IP
/// version that the file lacks.
fn search_hosts_file(name: &Name) -> Vec<IpAddr> {
    let hosts = Hosts::from_system().unwrap_or_default();
    let find = |kind| hosts.lookup_static_host(&Query::query(name.to_lowercase(), kind));
    let lookups = [RecordType::A, RecordType::AAAA].map(find);
    let records = lookups.iter().flatten().flat_map(|lookup| lookup.answers());
    records.filter_map(|record| record.data.ip_addr()).collect()
}

#[derive(Clone)]
struct SocketProvider(StackRef, TokioHandle);

type BoxFuture<T> = Pin<Box<dyn Send + Future<Output = io::Result<T>>>>;

impl RuntimeProvider for SocketProvider {
    type Handle = TokioHandle;
    type Timer = TokioTime;
    type Udp = DnsSocket;
    type Tcp = AsyncIoTokioAsStd<DnsStream>;

    fn create_handle(&self) -> TokioHandle {
        self.1.clone()
    }

    fn connect_tcp(
        &self,
        server: SocketAddr,
        _: Option<SocketAddr>,
        timeout: Option<Duration>,
    ) -> BoxFuture<Self::Tcp> {
        let stack = self.0.clone();
        Box::pin(async move {
            reactor::answer(stack.before_connect(None, server)?).await?;
            let stream = socket::connect(&stack, server, true, None)?;
            let reactor = Reactor::new(stream.clone())?;
            tokio::time::timeout(timeout.unwrap_or(CONNECT_TIMEOUT), reactor.connected()).await??;
            let socket: &dyn Socket = &*stream;
            socket.set(|it| it.set_tcp_nodelay(true), |ours| ours.nodelay = true)?;
            Ok(AsyncIoTokioAsStd(DnsStream(reactor, stream)))
        })
    }

    fn bind_udp(&self, mut local: SocketAddr, server: SocketAddr) -> BoxFuture<DnsSocket> {
        // Bind to loopback for a loopback server, so that the lookup works without usnetd.
        if server.ip().is_loopback() {
            local.set_ip(server.ip());
        }
        // The kernel's choice is as random as hickory's, and such ports are claimed in batches.
        local.set_port(0);
        let stack = self.0.clone();
        Box::pin(async move {
            reactor::answer(stack.before_bind(local)?).await?;
            let socket = socket::bind_udp(&stack, local, true)?;
            reactor::answer(socket.pending()).await?;
            socket.connect(server)?;
            Ok(DnsSocket(Reactor::new(socket.clone())?, socket))
        })
    }
}

struct DnsStream(Reactor, Arc<dyn Stream>);

impl DnsStream {
    fn parts(&self) -> (&Reactor, &dyn Stream) {
        (&self.0, &*self.1)
    }
}

impl_async_read!(DnsStream);
impl_async_write!(DnsStream);

/// It is connected to the server, so that datagrams from other addresses are dropped.
struct DnsSocket(Reactor, Arc<dyn Datagrams>);

impl DnsUdpSocket for DnsSocket {
    type Time = TokioTime;

    fn poll_recv_from(
        &self,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<(usize, SocketAddr)>> {
        let limit = buffer.len();
        let mut put = |bytes: &[u8]| buffer[..bytes.len()].copy_from_slice(bytes);
        let receive = || self.1.receive(limit, false, &mut put);
        self.0.poll(cx, READABLE_OR_ERROR, receive)
    }

    fn poll_send_to(
        &self,
        cx: &mut Context<'_>,
        buf: &[u8],
        to: SocketAddr,
    ) -> Poll<io::Result<usize>> {
        self.0.poll(cx, WRITABLE, || self.1.send(buf, Some(to)))
    }
}
