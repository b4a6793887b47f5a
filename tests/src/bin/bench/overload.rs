//! More frames from the wire than the switch can carry.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use nix::sys::socket::{setsockopt, sockopt};
use usnet_tests::rig::{CLIENT, SERVER, Testbed};

use crate::Parameters;
use crate::statistics::{median, short, summary};

const NAME: &str = "overload";
/// The UDP payload of a 64-byte frame, and how many such frames one send makes with UDP GSO.
const PAYLOAD: usize = 22;
const BURST: usize = 64;

/// The frames go to the kernel, which is the switch's slowest path: one system call each. That lets
/// a client on another core offer twice the load that the switch can carry.
pub(crate) fn run(parameters: &Parameters) {
    if !parameters.wants(NAME) {
        return;
    }
    let (bed, to) = (
        Testbed::new(parameters.setup),
        SocketAddr::new(SERVER[0], 9),
    );
    bed.client.run("ethtool -K wire tx-udp-segmentation off");
    let (_daemon, _sink) = (bed.daemon_with("--allow-kernel udp:9"), bed.server.udp(to));
    let socket = bed.client.udp(SocketAddr::new(CLIENT[0], 9));
    setsockopt(&socket, sockopt::UdpGsoSegment, &(PAYLOAD as i32)).unwrap();
    // Returns what was offered and what was carried, in frames a second.
    let offer = |rate: f64, time: Duration| {
        let carried = || bed.status().frames["host"].sent as f64;
        let (start, before, mut sent) = (Instant::now(), carried(), 0.0);
        while start.elapsed() < time {
            if sent < rate * start.elapsed().as_secs_f64() {
                sent += socket
                    .send_to(&[0; PAYLOAD * BURST], to)
                    .map_or(0.0, |_| BURST as f64);
            }
        }
        let (carried, seconds) = (carried() - before, start.elapsed().as_secs_f64());
        std::thread::sleep(Duration::from_millis(100));
        (sent / seconds, carried / seconds)
    };
    let mut figures = [(); 3].map(|()| Vec::new());
    for _ in 0..parameters.runs {
        // The load rises from far below until a quarter of it is lost, so that the peak is found
        // even if the switch collapses beyond it.
        let (mut rate, mut peak) = (50_000.0, 0.0_f64);
        while peak > 0.75 * rate || peak == 0.0 {
            rate *= 1.15;
            peak = peak.max(offer(rate, parameters.time / 8).1.max(1.0));
        }
        let (offered, carried) = offer(2.0 * peak, parameters.time / 2);
        for (list, figure) in
            figures
                .iter_mut()
                .zip([peak / 1e6, offered / peak, 100.0 * carried / peak])
        {
            list.push(figure);
        }
    }
    let [peak, offered, carried] = figures;
    let (peak, offered) = (short(median(peak)), short(median(offered)));
    println!(
        "| {NAME}: offered {offered} times its peak of {peak} Mpps | % of the peak | {} | 90 |",
        summary(carried)
    );
}
