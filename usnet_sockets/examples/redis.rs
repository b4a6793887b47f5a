//! A Redis client on the crate redis. It runs a command, and prints the reply.
//!
//! Usage: `redis HOST:PORT COMMAND [ARGUMENT...]`

use std::env;
use std::error::Error;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, RedisConnectionInfo};
use usnet_sockets::tokio::TcpStream;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let [_, address, command, arguments @ ..] = &Vec::from_iter(env::args())[..] else {
        return Err("usage: redis HOST:PORT COMMAND [ARGUMENT...]".into());
    };
    // The user, the password and the database go here.
    let settings = RedisConnectionInfo::default();

    // Instead of `client.get_multiplexed_async_connection()`.
    let stream = TcpStream::connect(address.as_str()).await?;
    stream.set_nodelay(true)?;
    let options = AsyncConnectionConfig::new();
    let (mut connection, driver) =
        MultiplexedConnection::new_with_config(&settings, stream, options).await?;
    tokio::spawn(driver);

    let reply: String = redis::cmd(command)
        .arg(arguments)
        .query_async(&mut connection)
        .await?;
    println!("{reply}");
    Ok(())
}
