//! A minimal web server with one thread per connection. Only the import differs from a `std::net`
//! program.
//!
//! Usage: `hello [ADDRESS:PORT]`, by default port 8080 of every address.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::{env, thread};

use usnet_sockets::{TcpListener, TcpStream};

fn main() -> io::Result<()> {
    let listener = TcpListener::bind(env::args().nth(1).unwrap_or("[::]:8080".into()))?;
    println!("listening on {}", listener.local_addr()?);
    for stream in listener.incoming() {
        let stream = stream?;
        thread::spawn(move || greet(stream));
    }
    Ok(())
}

fn greet(mut stream: TcpStream) -> io::Result<()> {
    for line in BufReader::new((&stream).take(16 * 1024)).lines() {
        if line?.is_empty() {
            break;
        }
    }
    let body = format!(
        "Hello, {}, from safe Rust.\n",
        stream.peer_addr()?.ip().to_canonical()
    );
    let head = format!(
        "HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    stream.write_all((head + &body).as_bytes())
}
