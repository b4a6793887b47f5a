//! The XDP program on a NIC, and the map by which it sends each queue's frames to a socket.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};

use usnet_sys::bpf::{Map, MapKind};
use usnet_sys::{Context, ethtool};

use super::nic_lock::NicLock;
use super::programs;
use crate::backend::XdpQueues;
use crate::host::netdev::Netdev;

/// All sockets are handed over in one message, which holds at most 253 descriptors.
const MAX_QUEUES: u32 = 250;

pub(super) type NewQueues = (XdpQueues, Vec<OwnedFd>);

/// The map of an attached XDP program. Once its sockets are closed, the program passes every frame on.
pub(super) struct XdpRedirect {
    map: Map,
    zero_copy: bool,
    /// The number of queues whose sockets are in the map.
    active: u32,
    /// The sockets of further queues, which [`Self::activate`] has yet to put in the map.
    pending: Vec<OwnedFd>,
}

impl XdpRedirect {
    /// Attaches the program, which passes every frame on until [`Self::activate`].
    pub(super) fn attach(lock: &mut NicLock) -> io::Result<Self> {
        let map =
            Map::of_descriptors(MapKind::XdpSockets, MAX_QUEUES).context("creating a BPF map")?;
        let program = programs::xdp(&map).context("loading BPF")?;
        (lock.attach_xdp(program.as_fd())).context("attaching XDP in its driver")?;
        Ok(Self {
            map,
            zero_copy: false,
            active: 0,
            pending: Vec::new(),
        })
    }

    /// Starts afresh. Any earlier sockets must be closed, which has removed them from the map.
    pub(super) fn reset(&mut self, zero_copy: bool) {
        (self.zero_copy, self.active) = (zero_copy, 0);
    }

    /// Prepares a socket for each receive queue that has none. Returns `None` if all have one.
    pub(super) fn add_queues(&mut self, nic: &Netdev) -> io::Result<Option<NewQueues>> {
        self.pending.clear();
        let receive_queues = ethtool::receive_queues(&nic.name)?;
        if receive_queues > MAX_QUEUES {
            let why = format!("it has more than {MAX_QUEUES} queues");
            return Err(io::Error::new(ErrorKind::Unsupported, why));
        }
        let new = self.active..receive_queues;
        let count = new.len();
        if count == 0 {
            return Ok(None);
        }
        let (queues, descriptors) = XdpQueues::prepare(nic, new, self.zero_copy)?;
        let sockets = descriptors[..count].iter().map(OwnedFd::try_clone);
        self.pending = sockets.collect::<io::Result<_>>()?;
        Ok(Some((queues, descriptors)))
    }

    /// Sends each new queue's frames to its socket, which must be bound by now.
    pub(super) fn activate(&mut self) -> io::Result<()> {
        let first = self.active;
        self.active += self.pending.len() as u32;
        let mut sockets = (first..).zip(self.pending.drain(..));
        sockets.try_for_each(|(queue, socket)| self.map.set(queue, socket.as_fd()))
    }
}
