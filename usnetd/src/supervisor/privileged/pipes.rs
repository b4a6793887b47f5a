//! Opens netmap pipes for endpoints.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;

use usnet_devices::backend::netmap::{PortKind, Registration};
use usnet_devices::takeover::Takeover;

/// The ids are below this. Static pipes have higher ones.
const PIPE_IDS: u16 = 4000;

/// The switch's end, then the endpoint's.
pub(crate) type PipeEnds = Vec<(Registration, OwnedFd)>;

/// Hands out pipe ids round-robin.
#[derive(Default)]
pub(super) struct PipeIds {
    last: u16,
}

impl PipeIds {
    /// Skips any pipe of which one end is still open. Such a pipe would deliver an earlier
    /// endpoint's frames, or let that endpoint read the new one's.
    pub(super) fn open_next(&mut self, nic: &Takeover, poll_sends: bool) -> io::Result<PipeEnds> {
        let open = |id| -> io::Result<PipeEnds> {
            let switchs_end = nic.open_pipe(PortKind::Slave(id), false)?;
            Ok(vec![
                switchs_end,
                nic.open_pipe(PortKind::Master(id), poll_sends)?,
            ])
        };
        for _ in 0..PIPE_IDS {
            self.last = (self.last + 1) % PIPE_IDS;
            match open(self.last) {
                Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
                result => return result,
            }
        }
        Err(ErrorKind::ResourceBusy.into())
    }
}
