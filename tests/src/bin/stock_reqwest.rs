//! Writes the body of a URL to standard output, with an unchanged reqwest on the kernel's sockets.

#![forbid(unsafe_code)]

use std::error::Error;
use std::io::{self, Write};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let url = std::env::args().nth(1).ok_or("no URL")?;
    let client = reqwest::Client::builder().no_proxy().build()?;
    let response = client.get(url).send().await?.error_for_status()?;
    Ok(io::stdout().write_all(&response.bytes().await?)?)
}
