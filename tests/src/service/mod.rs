//! The test service. It is built twice, on `std::net` and on `usnet_sockets`: the parent module
//! imports the socket types.
//!
//! - `serve ADDRESS` answers each connection on a thread, as [`server`] describes.
//! - `axum ADDRESS` answers HTTP with axum, on Tokio's default runtime. `/page` has 200 KB, and
//!   `/stuck` never reads a request's body.
//! - `serve-once ADDRESS` accepts one connection, drops the listener, and then answers it.
//! - `serve-later ADDRESS FILE` is `serve`, but accepts nothing until the file exists.
//! - `send ADDRESS BYTES HOW` writes the pattern and exits at once. HOW is `return`, `exit`, or
//!   `thread`, which returns while another thread is reading the stream.
//! - `echo ADDRESS BYTES CONNECTIONS ROUNDS` checks an echo server, with that many connections at
//!   once in each round.
//! - `addresses ADDRESS` connects, and prints both addresses as it and the server see them.
//! - More are in [`exchanges`] and [`many_sockets`].

mod exchanges;
mod many_sockets;
pub(super) mod server;
mod sockets;

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::path::Path;
use std::{env, thread};

use usnet_tests::pattern::{check_echo, pattern};
use usnet_tests::rig::wait_until;

use super::{TcpListener, TcpStream};
use sockets::async_socket;

pub(super) fn run() -> io::Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let number = |text: &str| text.parse::<usize>().map_err(io::Error::other);
    let socket_address = |text: &str| text.parse::<SocketAddr>().map_err(io::Error::other);
    let runtime = tokio::runtime::Runtime::new;
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => serve(&listen(address)?),
        ["axum", address] => runtime()?.block_on(axum(socket_address(address)?)),
        ["hold", address] => runtime()?.block_on(many_sockets::hold(socket_address(address)?)),
        ["dial", address, count] => {
            runtime()?.block_on(many_sockets::dial(socket_address(address)?, number(count)?))
        }
        ["ask", address, count] => many_sockets::ask(socket_address(address)?, number(count)?),
        ["answer", address] => {
            exchanges::echo_datagrams(address)?;
            serve(&listen(address)?)
        }
        ["call", to, from, ref udp @ ..] => {
            let (to, from) = (socket_address(to)?, socket_address(from)?);
            runtime()?.block_on(exchanges::call(to, from, udp == ["connected"]))
        }
        ["idle", address] => runtime()?.block_on(exchanges::idle(socket_address(address)?)),
        ["serve-later", address, file] => {
            let listener = listen(address)?;
            wait_until(file, || Path::new(file).exists());
            serve(&listener)
        }
        ["send", address, bytes, how] => {
            let mut stream = TcpStream::connect(address)?;
            stream.write_all(&pattern(number(bytes)?))?;
            println!("written");
            match how {
                "exit" => std::process::exit(0),
                "thread" => drop(thread::spawn(move || {
                    eprintln!("{:?}", stream.read(&mut [0]))
                })),
                _ => {}
            }
            Ok(())
        }
        ["serve-once", address] => {
            let (stream, _) = listen(address)?.try_clone()?.accept()?;
            println!("closed");
            server::serve_connection(stream)?;
            // Stay alive, so that the test sees the connection end by itself, not at exit.
            loop {
                thread::park();
            }
        }
        ["echo", address, bytes, connections, rounds] => {
            let (bytes, connections) = (number(bytes)?, number(connections)?);
            (0..number(rounds)?).try_for_each(|_| echo(address, bytes, connections))
        }
        ["addresses", address] => {
            let (mut stream, mut answer) = (TcpStream::connect(address)?, String::new());
            stream.write_all(b"A")?;
            println!("{} {}", stream.peer_addr()?, stream.local_addr()?);
            stream.read_to_string(&mut answer)?;
            println!("{answer}");
            Ok(())
        }
        _ => Err(io::Error::other("unknown command")),
    }
}

fn serve(listener: &TcpListener) -> io::Result<()> {
    for stream in listener.incoming() {
        let stream = stream?;
        thread::spawn(|| server::serve_connection(stream));
    }
    Ok(())
}

async fn axum(address: SocketAddr) -> io::Result<()> {
    let socket = async_socket(address)?;
    socket.bind(address)?;
    // The two `TcpListener::bind`s use different backlogs, and the kernel's would overflow under
    // `wrk -c1000`.
    let listener = socket.listen(4096)?;
    println!("listening on {}", listener.local_addr()?);
    let hello = axum::routing::get(async || "Hello, world\n");
    static PAGE: [u8; 200_000] = [b'x'; 200_000];
    let stuck = async |_unread: axum::body::Body| {
        println!("stuck");
        std::future::pending::<()>().await
    };
    let router = axum::Router::new()
        .route("/", hello)
        .route("/page", axum::routing::get(async || &PAGE[..]))
        .route("/stuck", axum::routing::post(stuck));
    axum::serve(listener, router).await
}

pub(super) fn listen(address: &str) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address)?;
    println!("listening on {}", listener.local_addr()?);
    Ok(listener)
}

fn echo(address: &str, bytes: usize, connections: usize) -> io::Result<()> {
    let streams: Vec<_> = (0..connections)
        .map(|_| TcpStream::connect(address))
        .collect::<Result<_, _>>()?;
    thread::scope(|scope| {
        for mut stream in streams {
            stream.write_all(b"E")?;
            let clone = stream.try_clone()?;
            scope.spawn(move || {
                check_echo(&stream, bytes, |_| clone.shutdown(Shutdown::Write).unwrap())
            });
        }
        Ok(())
    })
}
