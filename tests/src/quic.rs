//! quinn's endpoints on the library or on the kernel, and a small protocol to run between them.
//!
//! Each stream is one request: eight bytes that give the length of the answer, and then any number
//! of bytes of the [`BLOCK`] pattern. The answer is that pattern too. Both sides check every byte.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use quinn::rustls::RootCertStore;
use quinn::rustls::pki_types::pem::PemObject;
use quinn::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use quinn::{ClientConfig, Connection, Endpoint, RecvStream, SendStream, ServerConfig};
use tokio::runtime::{Builder, Handle, Runtime};
use usnet_sockets::Stack;

use crate::pattern::BLOCK;
use crate::rig::{CLIENT, Host, SERVER, Testbed};

/// The files of a self-signed certificate for the name `test` and for both hosts' addresses.
pub struct Identity {
    /// The certificate, in PEM.
    pub certificate: PathBuf,
    /// Its key, in PEM.
    pub key: PathBuf,
}

impl Identity {
    /// Creates the files in the testbed's directory.
    pub fn new(bed: &Testbed) -> Self {
        let [certificate, key] = ["certificate", "key"].map(|it| bed.directory.path().join(it));
        let addresses =
            String::from_iter(SERVER.iter().chain(&CLIENT).map(|it| format!(",IP:{it}")));
        bed.client.run(&format!(
            "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext basicConstraints=CA:FALSE \
             -addext subjectAltName=DNS:test{addresses} -keyout {} -out {}",
            key.display(),
            certificate.display()
        ));
        Self { certificate, key }
    }

    /// An endpoint on `host` that can both accept and connect, and runs on the current runtime.
    /// Without a `stack` it has quinn's own socket.
    pub fn endpoint(&self, host: &Host, stack: Option<&Stack>, address: SocketAddr) -> Endpoint {
        let certificate = CertificateDer::from_pem_file(&self.certificate).unwrap();
        let key = PrivateKeyDer::from_pem_file(&self.key).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(certificate.clone()).unwrap();
        let server = ServerConfig::with_single_cert(vec![certificate], key).unwrap();
        let runtime = Handle::current();
        let endpoint = host.inside(|| {
            let _context = runtime.enter();
            match stack {
                Some(stack) => {
                    let socket = stack.bind_udp(address)?;
                    usnet_sockets::quinn::endpoint(Default::default(), Some(server), socket)
                }
                None => Endpoint::server(server, address),
            }
        });
        let (mut endpoint, client) = (
            endpoint.unwrap(),
            ClientConfig::with_root_certificates(Arc::new(roots)),
        );
        endpoint.set_default_client_config(client.unwrap());
        endpoint
    }
}

/// A Tokio runtime with one worker thread.
pub fn runtime() -> Runtime {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(1).enable_all().build().unwrap()
}

/// Connects `client` to `server` at `address`, and has the server answer requests on its `runtime`.
/// Returns the client's connection and the server's.
pub async fn connect(
    client: &Endpoint,
    (server, runtime): (&Endpoint, &Handle),
    address: SocketAddr,
) -> [Connection; 2] {
    let (connecting, server) = (client.connect(address, "test").unwrap(), server.clone());
    let accepting = runtime.spawn(async move {
        let connection = server.accept().await.unwrap().await.unwrap();
        tokio::spawn(answer_all(connection.clone()));
        connection
    });
    [connecting.await.unwrap(), accepting.await.unwrap()]
}

async fn answer_all(connection: Connection) {
    while let Ok((send, mut receive)) = connection.accept_bi().await {
        tokio::spawn(async move {
            let mut len = [0; 8];
            receive.read_exact(&mut len).await.unwrap();
            check(receive).await;
            write(send, u64::from_be_bytes(len) as usize).await;
        });
    }
}

/// Sends `up` bytes, and then receives `down` bytes.
pub async fn request(connection: &Connection, up: usize, down: usize) {
    let (mut send, receive) = connection.open_bi().await.unwrap();
    send.write_all(&(down as u64).to_be_bytes()).await.unwrap();
    write(send, up).await;
    assert_eq!(check(receive).await, down);
}

async fn write(mut stream: SendStream, len: usize) {
    for start in (0..len).step_by(BLOCK.len()) {
        let block = &BLOCK[..BLOCK.len().min(len - start)];
        stream.write_all(block).await.unwrap();
    }
    stream.finish().unwrap();
}

/// Reads to the end, and returns the length.
async fn check(mut stream: RecvStream) -> usize {
    let mut total = 0;
    loop {
        let expected = &BLOCK[total % BLOCK.len()..];
        let Some(chunk) = stream.read_chunk(expected.len(), true).await.unwrap() else {
            return total;
        };
        assert!(
            expected.starts_with(&chunk.bytes),
            "a wrong byte after {total}"
        );
        total += chunk.bytes.len();
    }
}
