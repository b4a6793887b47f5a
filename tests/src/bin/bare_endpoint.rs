//! An endpoint without a TCP stack or a shadow socket, which tests can run as any user.
//!
//! - `claim PROTOCOL ADDRESS` claims a port on `wire`, and exits.
//! - `flood FROM TO SECONDS BYTES` claims a UDP port and sends from it as fast as its ring allows.
//!   The frames go to an unused Ethernet address, and request segmentation at 500 bytes.
//! - `static PATH FROM TO` broadcasts one datagram through a static socket, and stays connected.

#![forbid(unsafe_code)]

use std::error::Error;
use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use usnet_control::{Claim, Client, Protocol, socket_path};
use usnet_devices::queue::Full;
use usnet_packet::Pool;
use usnet_sys::Seqpacket;
use usnet_testkit::frames::Sample;
use usnet_tests::rig::TIMEOUT;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let mut daemon = Client::connect(&socket_path())?;
    let mac = daemon.interfaces()?[0].mac;
    let mut attach = |protocol, address: &str| -> Result<_, Box<dyn Error>> {
        let (address, channel): (SocketAddr, _) = (address.parse()?, daemon.attach("wire", &[])?);
        daemon.claim(Claim::port(protocol, address.ip(), address.port()), None)?;
        Ok(channel.queues)
    };
    let datagram = |from, to, receiver, len| {
        let mut sample = Sample::udp(from, to).payload(&vec![0; len]);
        sample.macs = (mac, receiver);
        sample
    };
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["claim", protocol, address] => drop(attach(protocol.parse()?, address)?),
        ["flood", from, to, seconds, bytes] => {
            let (mut queues, frame) = (
                attach(Protocol::UDP, from)?,
                datagram(from, to, [2; 6], bytes.parse()?).segments(500),
            );
            let (queue, pool) = (&mut queues.transmit[0], &mut Pool::default());
            let end = Instant::now() + Duration::from_secs(seconds.parse()?);
            println!("flooding");
            while Instant::now() < end {
                let refused = std::iter::repeat_with(|| {
                    queue.enqueue(pool.copy(&frame, frame.offload), pool)
                })
                .take(1 << 16)
                .find_map(Result::err);
                queue.flush(pool);
                // The ring holds far more than the switch drains during this sleep, so it never
                // empties.
                if let Some(Full(frame)) = refused {
                    pool.recycle(frame);
                    std::thread::sleep(Duration::from_millis(2));
                }
            }
        }
        ["static", path, from, to] => {
            let socket = Seqpacket::connect(Path::new(path), TIMEOUT)?;
            nix::unistd::write(&socket, &datagram(from, to, [0xff; 6], 22).frame())?;
            std::thread::sleep(TIMEOUT);
        }
        _ => return Err("unknown command".into()),
    }
    Ok(())
}
