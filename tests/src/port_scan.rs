//! Continuously tries a kernel port that must stay unreachable.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::rig::{SERVER, Testbed};

const PORT: u16 = 5432;
const INTERVAL: Duration = Duration::from_millis(1);

/// The server's kernel listens on a TCP and a UDP port, and the client tries both every millisecond.
pub struct PortScan {
    listeners: (TcpListener, UdpSocket),
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<(u64, u64)>>,
}

impl PortScan {
    /// Starts the scan. The daemon or the shield must already protect the port.
    pub fn start(bed: &Testbed) -> Self {
        let any = SocketAddr::from(([0_u16; 8], PORT));
        let listen = || {
            (
                TcpListener::bind(any).unwrap(),
                UdpSocket::bind(any).unwrap(),
            )
        };
        let (listeners, stop) = (bed.server.inside(listen), Arc::new(AtomicBool::new(false)));
        let stopped = Arc::clone(&stop);
        let scan = move || {
            let (socket, mut attempts, mut connected) = (UdpSocket::bind("[::]:0").unwrap(), 0, 0);
            while !stopped.load(Ordering::Relaxed) {
                let to = SocketAddr::new(SERVER[attempts as usize % 2], PORT);
                let _ = socket.send_to(b"?", to);
                match TcpStream::connect_timeout(&to, INTERVAL) {
                    Err(error) if error.kind() == ErrorKind::TimedOut => {}
                    Err(_) => thread::sleep(INTERVAL),
                    Ok(_) => connected += 1,
                }
                attempts += 1;
            }
            (attempts, connected)
        };
        Self {
            listeners,
            stop,
            thread: Some(bed.client.inside(|| thread::spawn(scan))),
        }
    }

    /// Stops the scan. Returns the number of attempts, and how many reached the kernel.
    pub fn finish(mut self) -> (u64, u64) {
        self.stop.store(true, Ordering::Relaxed);
        let (attempts, connected) = self.thread.take().unwrap().join().unwrap();
        let datagrams = &self.listeners.1;
        datagrams.set_nonblocking(true).unwrap();
        let received = std::iter::from_fn(|| datagrams.recv(&mut [0]).ok());
        (attempts, connected + received.count() as u64)
    }
}

impl Drop for PortScan {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}
