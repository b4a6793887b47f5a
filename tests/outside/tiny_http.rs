//! A service on tiny_http. Nothing in it knows of usnet.

use std::{env, io};

use tiny_http::{Response, Server};

fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let server = Server::http(env::args().nth(1).unwrap_or_default())?;
    println!("listening");
    for mut request in server.incoming_requests() {
        let body = io::read_to_string(request.as_reader())?;
        let peer = request.remote_addr().ok_or("no peer")?.ip().to_canonical();
        request.respond(Response::from_string(format!(
            "tiny_http has {body} from {peer}\n"
        )))?;
    }
    Ok(())
}
