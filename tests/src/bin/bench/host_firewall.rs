//! The cost of applying the host's firewall to services, with ufw's default rules.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use usnet_tests::rig::{SERVER, Testbed};
use usnet_tests::syn_flood::SynFlood;

use crate::Parameters;
use crate::links::{Server, Side};
use crate::loads::{self, Load};
use crate::statistics::row;

pub(crate) const SHORT: &str = "ufw, short connections";
pub(crate) const FLOODED: &str = "ufw, 20,000 SYNs a second";
const SYNS_PER_MILLISECOND: u32 = 20;

fn behind_ufw(parameters: &Parameters) -> Testbed {
    let bed = Testbed::new(parameters.setup);
    bed.enable_ufw(&["allow 8000:8999/tcp"]);
    bed
}

fn rate(bed: &Testbed, load: Load, address: SocketAddr, time: Duration) -> f64 {
    let measurement = load(&bed.client, address, time).expect_no_failures();
    measurement.work / measurement.seconds
}

/// axum's rate without rules and with them, in turn.
pub(crate) fn short(parameters: &Parameters) {
    let beds = [Testbed::new(parameters.setup), behind_ufw(parameters)];
    let (mut rates, mut shares) = ([vec![], vec![]], [vec![], vec![]]);
    let mut addresses = (8000..).map(|port| SocketAddr::new(SERVER[0], port));
    for _ in 0..parameters.runs {
        for (index, side) in Side::BOTH.into_iter().enumerate() {
            let address = addresses.next().unwrap();
            let [without, with] = beds.each_ref().map(|bed| {
                let _server = Server::run(bed, side, "axum", [address]);
                rate(bed, loads::short, address, parameters.time)
            });
            rates[index].push(with / 1e3);
            shares[index].push(100.0 * with / without);
        }
    }
    row(SHORT, "k requests/s", rates);
    row(SHORT, "% of no rules", shares);
}

/// axum's keep-alive request rate, alone and during a SYN flood on its port.
pub(crate) fn flooded(parameters: &Parameters) {
    let (mut shares, mut entries) = ([vec![], vec![]], [vec![], vec![]]);
    for _ in 0..parameters.runs {
        for (index, side) in Side::BOTH.into_iter().enumerate() {
            let (bed, address) = (behind_ufw(parameters), SocketAddr::new(SERVER[0], 8000));
            let mut flood = SynFlood::new(&bed, address);
            let _server = Server::run(&bed, side, "axum", [address]);
            let requests = || rate(&bed, loads::keep_alive::<64>, address, parameters.time);
            let alone = requests();
            let beside = thread::scope(|scope| {
                let (load, start, mut sent) = (scope.spawn(requests), Instant::now(), 0);
                while !load.is_finished() {
                    let due = start.elapsed().as_millis() as u32 * SYNS_PER_MILLISECOND;
                    flood.send(due - std::mem::replace(&mut sent, due));
                    thread::sleep(Duration::from_millis(1));
                }
                load.join().unwrap()
            });
            shares[index].push(100.0 * beside / alone);
            entries[index].push(bed.server.conntrack_entries().into());
        }
    }
    row(
        &format!("{FLOODED}: keep-alive requests"),
        "% of alone",
        shares,
    );
    row(&format!("{FLOODED}: conntrack"), "entries", entries);
}
