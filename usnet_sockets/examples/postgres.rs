//! A PostgreSQL client on tokio-postgres. It runs a query, and prints the first column of each row,
//! which must be text.
//!
//! Usage: `postgres HOST:PORT 'user=NAME password=SECRET' QUERY`

use std::env;
use std::error::Error;

use tokio_postgres::{Config, NoTls};
use usnet_sockets::tokio::TcpStream;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let [_, address, config, query] = &Vec::from_iter(env::args())[..] else {
        return Err("usage: postgres HOST:PORT CONFIG QUERY".into());
    };
    let config: Config = config.parse()?;

    // Instead of `config.connect(NoTls)`. The host, port, timeouts and keep-alive in `config` are
    // not used: set what you need on the stream.
    let stream = TcpStream::connect(address.as_str()).await?;
    stream.set_nodelay(true)?;
    let (client, connection) = config.connect_raw(stream, NoTls).await?;
    tokio::spawn(connection);

    for row in client.query(query.as_str(), &[]).await? {
        println!("{}", row.try_get::<_, &str>(0)?);
    }
    Ok(())
}
