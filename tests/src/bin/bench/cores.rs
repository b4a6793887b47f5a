//! Which cores the two hosts run on, and how busy the server's are.

use std::time::Instant;

use usnet_tests::rig::Testbed;

const CLIENT_CPU: usize = 0;
const SERVER_CPU: usize = 1;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cores {
    /// Everything on the server has one core, including its kernel's work, and the client has another.
    OneEach,
    /// The scheduler decides.
    Shared,
}

impl Cores {
    pub(crate) fn assign(self, bed: &mut Testbed) {
        if self == Self::OneEach {
            bed.client.pin(CLIENT_CPU);
            bed.server.pin(SERVER_CPU);
        }
    }

    /// The idle, iowait and steal time of each of the server's cores, in seconds.
    fn unused(self) -> Vec<f64> {
        let report = std::fs::read_to_string("/proc/stat").unwrap();
        let cores = report
            .lines()
            .skip(1)
            .take_while(|line| line.starts_with("cpu"));
        let servers = cores
            .enumerate()
            .filter(|it| self == Self::Shared || it.0 == SERVER_CPU);
        let unused = |(_, line): (_, &str)| {
            let ticks = Vec::from_iter(line.split(' ').skip(1).flat_map(str::parse::<f64>));
            (ticks[3] + ticks[4] + ticks[7]) / 100.0
        };
        servers.map(unused).collect()
    }

    /// Does `work`, and also returns for how many seconds the server's cores were busy meanwhile.
    pub(crate) fn time<T>(self, work: impl FnOnce() -> T) -> (T, f64) {
        let (start, before) = (Instant::now(), self.unused());
        let result = work();
        let elapsed = start.elapsed().as_secs_f64();
        let cores = self.unused().into_iter().zip(before);
        (
            result,
            cores
                .map(|(after, before)| elapsed - (after - before))
                .sum(),
        )
    }
}
