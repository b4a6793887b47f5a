//! A service of a project that has only `usnet_sockets` and a logger. It takes one request at a time.

use std::io::{self, BufRead, BufReader, Write};

use usnet_sockets::net::TcpListener;

fn main() -> io::Result<()> {
    env_logger::Builder::new().parse_filters("info").init();
    let listener = TcpListener::bind(std::env::args().nth(1).unwrap_or_default())?;
    println!("listening");
    for stream in listener.incoming() {
        let mut stream = stream?;
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        if lines.take_while(|line| !line.is_empty()).count() > 0 {
            stream.write_all(b"HTTP/1.0 200 OK\r\n\r\nserved\n")?;
        }
    }
    Ok(())
}
