//! The servers on mio.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;

use mio::event::Source;
use mio::{Events, Interest, Poll, Token};

use super::super::polled::{TcpListener, TcpStream, UdpSocket};
use super::{DIALLERS, REQUEST, RESPONSE, listening, page, unknown};

const LISTENER: Token = Token(usize::MAX);
const BOTH: Interest = Interest::READABLE.add(Interest::WRITABLE);

struct Sockets(Poll);

impl Sockets {
    fn add<S: Source>(&self, mut socket: S, token: Token, interest: Interest) -> io::Result<S> {
        self.0.registry().register(&mut socket, token, interest)?;
        Ok(socket)
    }

    fn listen(&self, address: SocketAddr) -> io::Result<TcpListener> {
        let listener = listening(TcpListener::bind(address))?;
        self.add(listener, LISTENER, Interest::READABLE)
    }

    /// Repeats `call` until it does not block.
    fn retry<T>(&mut self, mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        loop {
            match unless_blocked(call())? {
                Some(result) => return Ok(result),
                None => self.0.poll(&mut Events::with_capacity(1), None)?,
            }
        }
    }

    fn accept_one(&mut self, address: SocketAddr) -> io::Result<(TcpStream, SocketAddr)> {
        let listener = self.listen(address)?;
        self.retry(|| listener.accept())
    }
}

fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}

/// Writes as much as fits, and leaves the rest in `unsent`.
fn send(stream: &mut TcpStream, unsent: &mut &[u8]) -> io::Result<()> {
    while !unsent.is_empty()
        && let Some(len) = unless_blocked(stream.write(unsent))?
    {
        *unsent = &unsent[len..];
    }
    Ok(())
}

pub(super) fn run(server: &str, address: SocketAddr) -> io::Result<()> {
    let mut sockets = Sockets(Poll::new()?);
    match server {
        "udp" => {
            let (socket, mut buffer) = (listening(UdpSocket::bind(address))?, [0; 2048]);
            let socket = sockets.add(socket, Token(0), Interest::READABLE)?;
            loop {
                let (len, peer) = sockets.retry(|| socket.recv_from(&mut buffer))?;
                socket.send_to(&buffer[..len], peer)?;
            }
        }
        "writes" => {
            let (stream, _) = sockets.accept_one(address)?;
            let mut stream = sockets.add(stream, Token(0), Interest::WRITABLE)?;
            loop {
                sockets.retry(|| stream.write(&[0; 64]))?;
            }
        }
        "dial" => {
            let (_, mut peer) = sockets.accept_one(address)?;
            peer.set_port(address.port());
            dial(sockets, peer)
        }
        "http" => http(sockets, address, (RESPONSE, Interest::READABLE)),
        "pages" => http(sockets, address, (page(), BOTH)),
        _ => Err(unknown(server)),
    }
}

fn dial(mut sockets: Sockets, peer: SocketAddr) -> io::Result<()> {
    let open = |sockets: &Sockets, index| {
        let stream = sockets.add(TcpStream::connect(peer)?, Token(index), BOTH)?;
        io::Result::Ok((stream, REQUEST))
    };
    let mut calls = Result::<Vec<_>, _>::from_iter((0..DIALLERS).map(|it| open(&sockets, it)))?;
    let (mut events, mut response) = (Events::with_capacity(DIALLERS), Vec::new());
    loop {
        sockets.0.poll(&mut events, None)?;
        for Token(index) in events.iter().map(|event| event.token()) {
            let (stream, unsent) = &mut calls[index];
            send(stream, unsent)?;
            if unless_blocked(stream.read_to_end(&mut response))?.is_some() {
                calls[index] = open(&sockets, index)?;
            }
            response.clear();
        }
    }
}

/// A `response` that may not fit into the send buffer needs an `interest` in writing.
fn http(
    mut sockets: Sockets,
    address: SocketAddr,
    (response, interest): (&[u8], Interest),
) -> io::Result<()> {
    let (listener, mut events) = (sockets.listen(address)?, Events::with_capacity(256));
    let (mut streams, mut tokens, mut buffer) = (HashMap::new(), (0..).map(Token), [0; 2048]);
    loop {
        sockets.0.poll(&mut events, None)?;
        for event in &events {
            while event.token() == LISTENER
                && let Ok((stream, _)) = listener.accept()
                && let Some(token) = tokens.next()
            {
                streams.insert(token, (sockets.add(stream, token, interest)?, &[][..]));
            }
            let Some((stream, unsent)) = streams.get_mut(&event.token()) else {
                continue;
            };
            // The clients send one request at a time, and each in one segment.
            let is_last = match unless_blocked(stream.read(&mut buffer)) {
                Ok(None) => false,
                Ok(Some(1..)) => {
                    *unsent = response;
                    buffer.starts_with(&REQUEST[..14])
                }
                _ => true,
            };
            if send(stream, unsent).is_err() || is_last {
                streams.remove(&event.token());
            }
        }
    }
}
