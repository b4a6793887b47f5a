//! Replaces the example `deploy` again and again, while clients keep sending it requests.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use nix::sys::signal::Signal;

use crate::rig::{Host, Process, SERVER, TIMEOUT, wait_until};

/// What the clients have seen.
#[derive(Debug, Default)]
pub struct Outcome {
    /// How many requests were answered.
    pub answered: usize,
    /// The error of each other request.
    pub failures: Vec<io::ErrorKind>,
    /// The pids in the answers.
    servers: BTreeSet<u32>,
}

/// Whether the new process starts before the old one stops, or after it has exited.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    /// As with `SO_REUSEPORT`.
    StartFirst,
    /// As with `systemctl restart`.
    StopFirst,
}

/// Sends a request on `stream`, and returns the pid in the answer.
pub fn request(mut stream: TcpStream) -> io::Result<u32> {
    let mut answer = String::new();
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    stream.read_to_string(&mut answer)?;
    let pid = answer.lines().last().and_then(|pid| pid.parse().ok());
    pid.ok_or(io::ErrorKind::UnexpectedEof.into())
}

/// Makes `deploys` deploys on port 80 under `clients` clients. `start` gets the number of the process
/// to start. Each process serves requests before it is replaced.
pub fn run(
    client: &Host,
    (deploys, clients): (usize, usize),
    order: Order,
    start: impl Fn(usize) -> Process,
) -> Outcome {
    let (outcome, is_over) = (Mutex::new(Outcome::default()), AtomicBool::new(false));
    let load = |index: usize| {
        let to = SocketAddr::new(SERVER[index % 2], 80);
        while !is_over.load(Ordering::Relaxed) {
            let result = TcpStream::connect_timeout(&to, TIMEOUT).and_then(request);
            let mut outcome = outcome.lock().unwrap();
            match result {
                Ok(pid) => {
                    outcome.answered += 1;
                    outcome.servers.insert(pid);
                }
                Err(error) => outcome.failures.push(error.kind()),
            }
        }
    };
    let has_served = |server: &Process| outcome.lock().unwrap().servers.contains(&server.id());
    let stop = |server: &mut Process| assert!(server.stop(Signal::SIGTERM).success());
    let mut server = start(0);
    server.wait_for_text("listening");
    // The clients must not be faster than the first claim.
    let first = SocketAddr::new(SERVER[0], 80);
    wait_until("an answer", || {
        client.connect(first).and_then(request).is_ok()
    });
    thread::scope(|scope| {
        let _ends_the_load = SetOnDrop(&is_over);
        for index in 0..clients {
            scope.spawn(move || client.inside(|| load(index)));
        }
        for number in 1..=deploys {
            wait_until("a request to the server", || has_served(&server));
            if order == Order::StopFirst {
                stop(&mut server);
            }
            let mut next = start(number);
            next.wait_for_text("listening");
            if order == Order::StartFirst {
                stop(&mut server);
            }
            server = next;
        }
        wait_until("a request to the last server", || has_served(&server));
    });
    outcome.into_inner().unwrap()
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
