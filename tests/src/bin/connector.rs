//! Connects with the library's `hyper::Connector` or with hyper-util's `HttpConnector`, and prints
//! what came of it in the same words for both.
//!
//! Usage: `connector usnet|kernel URI [SETTING=VALUE...]`. Times are in milliseconds. After the
//! report it reads until the connection ends, and prints how.

use std::error::Error;
use std::time::Duration;
use std::{env, io, iter};

use hyper_util::client::legacy::connect::HttpConnector;
use tokio::io::AsyncReadExt;
use tower_service::Service;

/// A macro, because the two connectors have the same methods but no trait for them.
macro_rules! run {
    ($connector:expr, $uri:expr, $settings:expr, $stream:ident => $options:expr) => {{
        let mut connector = $connector;
        for setting in $settings {
            let (name, value) = setting.split_once('=').ok_or("a setting needs a value")?;
            let time = value.parse().ok().map(Duration::from_millis);
            match name {
                "timeout" => connector.set_connect_timeout(time),
                "eyeballs" => connector.set_happy_eyeballs_timeout(time),
                "attempt_delay" => connector.set_connection_attempt_delay(time),
                "keepalive" => connector.set_keepalive(time),
                "interval" => connector.set_keepalive_interval(time),
                "retries" => connector.set_keepalive_retries(Some(value.parse()?)),
                "nodelay" => connector.set_nodelay(value.parse()?),
                "linger" => connector.set_linger(time),
                "send" => connector.set_send_buffer_size(Some(value.parse()?)),
                "receive" => connector.set_recv_buffer_size(Some(value.parse()?)),
                "reuse" => _ = connector.set_reuse_address(value.parse()?),
                "interface" => _ = connector.set_interface(value),
                "from" => match value.split_once(',') {
                    Some((v4, v6)) => connector.set_local_addresses(v4.parse()?, v6.parse()?),
                    None => connector.set_local_address(Some(value.parse()?)),
                },
                _ => return Err(format!("unknown setting {name}").into()),
            }
        }
        match connector.call($uri.parse()?).await {
            Ok(connection) => {
                let mut $stream = connection.into_inner();
                let (from, to) = ($stream.local_addr()?.ip(), $stream.peer_addr()?.ip());
                let (nodelay, options) = ($stream.nodelay()?, $options);
                println!("{from} to {to}");
                println!(
                    "nodelay {nodelay}, keepalive {}, linger {:?}",
                    options.keepalive()?,
                    options.linger()?
                );
                println!(
                    "buffers {} {}",
                    options.send_buffer_size()?,
                    options.recv_buffer_size()?
                );
                let end = $stream.read_to_end(&mut Vec::new()).await;
                println!("ended {:?}", end.map_err(|error| error.kind()));
            }
            Err(error) => println!("{:?}", io_error_kind(&error).ok_or(error)?),
        }
    }};
}

fn io_error_kind(error: &(dyn Error + 'static)) -> Option<io::ErrorKind> {
    let mut causes = iter::successors(Some(error), |&error| error.source());
    causes.find_map(|cause| cause.downcast_ref().map(io::Error::kind))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    match &Vec::from_iter(env::args())[1..] {
        [stack, uri, settings @ ..] if stack == "usnet" => {
            run!(usnet_sockets::hyper::Connector::new(), uri, settings, stream => &stream);
        }
        [stack, uri, settings @ ..] if stack == "kernel" => {
            run!(HttpConnector::new(), uri, settings, stream => socket2::SockRef::from(&stream));
        }
        _ => return Err("usage: connector usnet|kernel URI [SETTING=VALUE...]".into()),
    }
    Ok(())
}
