//! An HTTP client on hyper. It writes the body of each URL to standard output.
//!
//! Usage: `fetch http://HOST/PATH...`

use std::env;
use std::error::Error;
use std::io::{self, Write};

use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use usnet_sockets::hyper::Connector;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let client = Client::builder(TokioExecutor::new()).build::<_, String>(Connector::new());
    for url in env::args().skip(1) {
        let body = client.get(url.parse()?).await?.into_body();
        io::stdout().write_all(&body.collect().await?.to_bytes())?;
    }
    Ok(())
}
