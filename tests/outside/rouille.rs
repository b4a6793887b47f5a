//! A service on rouille, which stands on tiny_http. Nothing in it knows of usnet.

use std::{env, io};

use rouille::{Response, Server};

fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let server = Server::new(env::args().nth(1).unwrap_or_default(), |request| {
        let body = request
            .data()
            .and_then(|data| io::read_to_string(data).ok());
        let (body, peer) = (
            body.unwrap_or_default(),
            request.remote_addr().ip().to_canonical(),
        );
        Response::text(format!("rouille has {body} from {peer}\n"))
    })?;
    println!("listening");
    server.run();
    Ok(())
}
