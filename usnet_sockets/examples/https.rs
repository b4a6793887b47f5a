//! An HTTPS server on rustls and hyper, for HTTP/2 and HTTP/1.1. It echoes the request body.
//!
//! Usage: `https ADDRESS:PORT CERTIFICATE.pem KEY.pem`

use std::convert::Infallible;
use std::env;
use std::error::Error;
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use usnet_sockets::tokio::{TcpListener, TcpStream};

type BoxError = Box<dyn Error + Send + Sync>;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, address, certificates, key] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: https ADDRESS:PORT CERTIFICATE.pem KEY.pem".into());
    };
    let certificates = CertificateDer::pem_file_iter(certificates)?.collect::<Result<_, _>>()?;
    // ring has no post-quantum key exchange, but it builds quickly. Any provider works.
    #[allow(deprecated)]
    let provider = ring::default_provider();
    let mut config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates, PrivateKeyDer::from_pem_file(key)?)?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    let acceptor = TlsAcceptor::from(Arc::new(config));

    let listener = TcpListener::bind(address).await?;
    println!("listening on {}", listener.local_addr()?);
    loop {
        tokio::spawn(serve(acceptor.clone(), listener.accept().await?.0));
    }
}

async fn serve(acceptor: TlsAcceptor, stream: TcpStream) -> Result<(), BoxError> {
    let stream = TokioIo::new(acceptor.accept(stream).await?);
    auto::Builder::new(TokioExecutor::new())
        .serve_connection(stream, service_fn(echo))
        .await
}

async fn echo(request: Request<Incoming>) -> Result<Response<Incoming>, Infallible> {
    Ok(Response::new(request.into_body()))
}
