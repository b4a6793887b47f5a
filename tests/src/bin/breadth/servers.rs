//! One small server for each kind of work. The parent module imports the socket types.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;

use mio::{Events, Interest, Poll, Token};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::runtime::Builder;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::{asynchronous, blocking, polled};

const RESPONSE: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 13\r\n\r\nHello, world\n";
const REQUEST: &[u8] = b"GET / HTTP/1.0\r\n\r\n";
/// How many outgoing requests run at once.
const DIALLERS: usize = 16;

fn listening<T>(socket: io::Result<T>) -> io::Result<T> {
    socket.inspect(|_| println!("listening"))
}

pub(crate) fn run(server: &str, address: SocketAddr) -> io::Result<()> {
    let mut buffer = [0; 2048];
    match server {
        "udp" => {
            let socket = listening(blocking::UdpSocket::bind(address))?;
            loop {
                let (len, peer) = socket.recv_from(&mut buffer)?;
                socket.send_to(&buffer[..len], peer)?;
            }
        }
        "writes" => {
            let (mut stream, _) = listening(blocking::TcpListener::bind(address))?.accept()?;
            loop {
                stream.write_all(&[0; 64])?;
            }
        }
        // The first peer has a server on the same port.
        "dial" => {
            let (_, mut peer) = listening(blocking::TcpListener::bind(address))?.accept()?;
            peer.set_port(address.port());
            let dial = move || loop {
                let mut stream = blocking::TcpStream::connect(peer)?;
                stream.write_all(REQUEST)?;
                stream.read_to_end(&mut Vec::new())?;
            };
            let mut threads = Vec::from_iter((0..DIALLERS).map(|_| thread::spawn(dial)));
            threads.remove(0).join().unwrap()
        }
        "mio-udp" => {
            let (mut poll, mut socket) =
                (Poll::new()?, listening(polled::UdpSocket::bind(address))?);
            poll.registry()
                .register(&mut socket, Token(0), Interest::READABLE)?;
            let mut events = Events::with_capacity(1);
            loop {
                poll.poll(&mut events, None)?;
                while let Ok((len, peer)) = socket.recv_from(&mut buffer) {
                    socket.send_to(&buffer[..len], peer)?;
                }
            }
        }
        "mio" => http_on_mio(address),
        _ => {
            let threads = if server == "four-threads" { 4 } else { 1 };
            let runtime = Builder::new_multi_thread()
                .worker_threads(threads)
                .enable_all()
                .build()?;
            runtime.block_on(runtime.spawn(on_tokio(server.into(), address)))?
        }
    }
}

fn http_on_mio(address: SocketAddr) -> io::Result<()> {
    let (mut poll, mut listener) = (Poll::new()?, listening(polled::TcpListener::bind(address))?);
    poll.registry()
        .register(&mut listener, Token(0), Interest::READABLE)?;
    let (mut events, mut streams, mut buffer) =
        (Events::with_capacity(256), HashMap::new(), [0; 2048]);
    let mut tokens = (1..).map(Token);
    loop {
        poll.poll(&mut events, None)?;
        for event in &events {
            while event.token() == Token(0)
                && let Ok((mut stream, _)) = listener.accept()
                && let Some(token) = tokens.next()
            {
                poll.registry()
                    .register(&mut stream, token, Interest::READABLE)?;
                streams.insert(token, stream);
            }
            // The clients send one request at a time, and each in one segment.
            let is_done = streams.get_mut(&event.token()).is_some_and(|stream| {
                match stream.read(&mut buffer) {
                    Ok(1..) => {
                        stream.write_all(RESPONSE).is_err() || buffer.starts_with(&REQUEST[..14])
                    }
                    Ok(0) => true,
                    Err(error) => error.kind() != ErrorKind::WouldBlock,
                }
            });
            if is_done {
                streams.remove(&event.token());
            }
        }
    }
}

async fn http(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
    let mut buffer = [0; 2048];
    while stream.read(&mut buffer).await? > 0 {
        stream.write_all(RESPONSE).await?;
    }
    Ok(())
}

async fn on_tokio(server: String, address: SocketAddr) -> io::Result<()> {
    if server == "tokio-udp" {
        let (socket, mut buffer) = (
            listening(asynchronous::UdpSocket::bind(address).await)?,
            [0; 2048],
        );
        loop {
            let (len, peer) = socket.recv_from(&mut buffer).await?;
            socket.send_to(&buffer[..len], peer).await?;
        }
    }
    let listener = listening(asynchronous::TcpListener::bind(address).await)?;
    match server.as_str() {
        "tokio-writes" => {
            let (mut stream, _) = listener.accept().await?;
            loop {
                stream.write_all(&[0; 64]).await?;
            }
        }
        "tokio-dial" => {
            let (_, mut peer) = listener.accept().await?;
            peer.set_port(address.port());
            let dial = move |_| async move {
                loop {
                    let mut stream = asynchronous::TcpStream::connect(peer).await?;
                    stream.write_all(REQUEST).await?;
                    stream.read_to_end(&mut Vec::new()).await?;
                }
            };
            let mut tasks = tokio::task::JoinSet::from_iter((0..DIALLERS).map(dial));
            tasks.join_next().await.unwrap()?
        }
        "tls" => {
            let certificate = CertificateDer::from_pem_file("certificate").unwrap();
            let key = PrivateKeyDer::from_pem_file("key").unwrap();
            #[allow(deprecated, reason = "ring builds quickly")]
            let provider = tokio_rustls::rustls::crypto::ring::default_provider();
            let builder = ServerConfig::builder_with_provider(provider.into())
                .with_safe_default_protocol_versions();
            let config = builder
                .unwrap()
                .with_no_client_auth()
                .with_single_cert(vec![certificate], key);
            let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
            loop {
                let (stream, _) = listener.accept().await?;
                stream.set_nodelay(true)?;
                let handshake = acceptor.accept(stream);
                tokio::spawn(async { http(handshake.await?).await });
            }
        }
        "grpc" => {
            let without_delay = |(stream, _): (asynchronous::TcpStream, _)| {
                stream.set_nodelay(true).map(|()| stream)
            };
            let incoming = futures_util::stream::poll_fn(|cx| {
                listener
                    .poll_accept(cx)
                    .map(|accepted| Some(accepted.and_then(without_delay)))
            });
            let (_reporter, health) = tonic_health::server::health_reporter();
            let server = tonic::transport::Server::builder().add_service(health);
            server
                .serve_with_incoming(incoming)
                .await
                .map_err(io::Error::other)
        }
        _ => loop {
            tokio::spawn(http(listener.accept().await?.0));
        },
    }
}
