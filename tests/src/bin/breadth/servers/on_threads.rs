//! The servers on blocking sockets.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::thread;

use super::super::blocking;
use super::{DIALLERS, REQUEST, listening, page, unknown};

pub(super) fn run(server: &str, address: SocketAddr) -> io::Result<()> {
    let mut buffer = [0; 2048];
    match server {
        "udp" => {
            let socket = listening(blocking::UdpSocket::bind(address))?;
            loop {
                let (len, peer) = socket.recv_from(&mut buffer)?;
                socket.send_to(&buffer[..len], peer)?;
            }
        }
        "writes" => {
            let (mut stream, _) = listening(blocking::TcpListener::bind(address))?.accept()?;
            loop {
                stream.write_all(&[0; 64])?;
            }
        }
        "dial" => {
            let (_, mut peer) = listening(blocking::TcpListener::bind(address))?.accept()?;
            peer.set_port(address.port());
            let dial = move || loop {
                let mut stream = blocking::TcpStream::connect(peer)?;
                stream.write_all(REQUEST)?;
                stream.read_to_end(&mut Vec::new())?;
            };
            let mut threads = Vec::from_iter((0..DIALLERS).map(|_| thread::spawn(dial)));
            threads.remove(0).join().unwrap()
        }
        "pages" => {
            let (listener, page) = (listening(blocking::TcpListener::bind(address))?, page());
            loop {
                let (mut stream, _) = listener.accept()?;
                thread::spawn(move || {
                    while let Ok(1..) = stream.read(&mut buffer)
                        && stream.write_all(page).is_ok()
                    {}
                });
            }
        }
        _ => Err(unknown(server)),
    }
}
