//! The servers on Tokio.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::runtime::Builder;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::super::asynchronous;
use super::{DIALLERS, REQUEST, RESPONSE, listening};

pub(super) fn run(server: &str, address: SocketAddr) -> io::Result<()> {
    let threads = if server == "four-threads" { 4 } else { 1 };
    let runtime = Builder::new_multi_thread()
        .worker_threads(threads)
        .enable_all()
        .build()?;
    runtime.block_on(runtime.spawn(serve(server.into(), address)))?
}

async fn http(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
    let mut buffer = [0; 2048];
    while stream.read(&mut buffer).await? > 0 {
        stream.write_all(RESPONSE).await?;
    }
    Ok(())
}

async fn serve(server: String, address: SocketAddr) -> io::Result<()> {
    if server == "udp" {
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
        "writes" => {
            let (mut stream, _) = listener.accept().await?;
            loop {
                stream.write_all(&[0; 64]).await?;
            }
        }
        "dial" => {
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
