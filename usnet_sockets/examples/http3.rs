//! An HTTP/3 server that greets its client, and a client that prints a page, on quinn and h3.
//!
//! Usage: `http3 serve ADDRESS:PORT CERTIFICATE.pem KEY.pem`, or
//! `http3 get ADDRESS:PORT TRUSTED.pem`

use std::env;
use std::error::Error;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use hyper::{Request, Response};
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::rustls::pki_types::pem::PemObject;
use quinn::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use quinn::rustls::{self, RootCertStore};

type BoxError = Box<dyn Error + Send + Sync>;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    match &Vec::from_iter(env::args())[1..] {
        [command, address, certificates, key] if command == "serve" => {
            serve(address.parse()?, certificates, key).await
        }
        [command, address, trusted] if command == "get" => get(address.parse()?, trusted).await,
        _ => Err("usage: http3 serve ADDRESS:PORT CERTIFICATE.pem KEY.pem | get ADDRESS:PORT TRUSTED.pem".into()),
    }
}

/// ring has no post-quantum key exchange, but it builds quickly. Any provider works.
#[allow(deprecated)]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

async fn serve(address: SocketAddr, certificates: &str, key: &str) -> Result<(), BoxError> {
    let certificates = CertificateDer::pem_file_iter(certificates)?.collect::<Result<_, _>>()?;
    let mut tls = rustls::ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates, PrivateKeyDer::from_pem_file(key)?)?;
    tls.alpn_protocols = vec![b"h3".into()];
    let config = quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));

    // Was quinn::Endpoint::server(config, address)?
    let endpoint = usnet_sockets::quinn::server(config, address).await?;
    println!("listening on {}", endpoint.local_addr()?);
    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(greet(incoming));
    }
    Err("the endpoint has lost its port".into())
}

async fn greet(incoming: quinn::Incoming) -> Result<(), BoxError> {
    let peer = incoming.remote_address().ip().to_canonical();
    let quic = h3_quinn::Connection::new(incoming.await?);
    let mut connection = h3::server::Connection::new(quic).await?;
    while let Some(request) = connection.accept().await? {
        let (_, mut stream) = request.resolve_request().await?;
        stream.send_response(Response::new(())).await?;
        let greeting = format!("Hello, {peer}, over HTTP/3.\n");
        stream.send_data(Bytes::from(greeting)).await?;
        stream.finish().await?;
    }
    Ok(())
}

async fn get(address: SocketAddr, trusted: &str) -> Result<(), BoxError> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(trusted)?)?;
    let mut tls = rustls::ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    tls.alpn_protocols = vec![b"h3".into()];
    let config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls)?));

    // Was quinn::Endpoint::client("[::]:0".parse()?)?
    let endpoint = usnet_sockets::quinn::client("[::]:0".parse()?).await?;
    let quic = endpoint.connect_with(config, address, &address.ip().to_string())?;
    let (mut driver, mut client) = h3::client::new(h3_quinn::Connection::new(quic.await?)).await?;
    tokio::spawn(async move { driver.wait_idle().await });

    let request = Request::get(format!("https://{address}/")).body(())?;
    let mut stream = client.send_request(request).await?;
    stream.finish().await?;
    stream.recv_response().await?;
    while let Some(mut data) = stream.recv_data().await? {
        io::stdout().write_all(&data.copy_to_bytes(data.remaining()))?;
    }
    drop(client);
    endpoint.wait_idle().await;
    Ok(())
}
