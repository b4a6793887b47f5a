//! Starts a virtio-net device (§5.1.5), and then reads its state and sets its filter. It sees no frame.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use usnet_packet::{ETHERNET_HEADER_LEN, Mac};
use usnet_sys::{eventfd, sealed_memory};

use super::VirtioQueues;
use super::features::{self, CTRL_MAC_ADDR, CTRL_RX, CTRL_VQ, Features, MQ, MRG_RXBUF};
use super::receive::BUFFER_LEN;
use super::ring::{BUFFERS, DEVICE_WRITES, FaultFlag, HAS_NEXT, MAX_SIZE, Ring, RingLayout};
use super::transmit::ARENA_LEN;
use super::transport::Transport;
use crate::backend::vnet::VIRTIO_HEADER_LEN;
use crate::pci::{Function, Register};

/// The fields of `struct virtio_net_config`, after the Ethernet address.
const STATUS: u64 = 6;
const MAX_PAIRS: u64 = 8;
const MTU: u64 = 10;
/// The class and the number of each command that we use (§5.1.6.5).
const SET_PROMISCUOUS: [u8; 2] = [0, 0];
const SET_ALL_MULTICAST: [u8; 2] = [0, 1];
const SET_MAC_TABLE: [u8; 2] = [1, 0];
const SET_MAC: [u8; 2] = [1, 1];
const SET_PAIRS: [u8; 2] = [4, 0];
/// For more unicast addresses than this, the device is made promiscuous.
const MAX_FILTER_LEN: usize = 64;
/// The control queue comes first in the memory. It carries one command at a time, in two descriptors.
const CONTROL: RingLayout = RingLayout::new(0, 2, 1024);
const ETHERNET_MTU: usize = 1500;
const VLAN_TAG_LEN: usize = 4;

/// The most memory that so many pairs of queues lock.
pub(super) fn max_memory(pairs: usize) -> usize {
    CONTROL.end + pairs * pair_layout(0, [MAX_SIZE; 2])[1].end
}

fn pair_layout(start: usize, sizes: [u16; 2]) -> [RingLayout; 2] {
    let receive = RingLayout::new(start, sizes[0], usize::from(sizes[0]) * BUFFER_LEN);
    [receive, RingLayout::new(receive.end, sizes[1], ARENA_LEN)]
}

/// The unicast frames that the device is to accept. It accepts all broadcast and multicast.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter {
    /// The device's own address.
    pub mac: Mac,
    /// Further addresses.
    pub others: Vec<Mac>,
    /// Whether it accepts every frame.
    pub is_promiscuous: bool,
}

/// The owner of a running device. Dropping it resets the device.
pub struct Controller {
    transport: Transport,
    features: Features,
    has_failed: FaultFlag,
    /// The control queue, with its index and its doorbell.
    control: Option<(Ring, u16, Register)>,
    filter: Option<Filter>,
}

impl Controller {
    /// Starts the device with up to `wanted_pairs` pairs of queues. Also returns what opens those.
    pub fn start(
        pci: Box<dyn Function>,
        wanted_pairs: u16,
    ) -> io::Result<(Self, VirtioQueues, Vec<OwnedFd>)> {
        let (mut transport, features) = Transport::open(pci)?;
        let max_pairs = match features.has(MQ) {
            true => transport
                .pci
                .read_u16(transport.config.at(MAX_PAIRS))?
                .min(0x7fff),
            false => 1,
        };
        let count = wanted_pairs
            .min(max_pairs)
            .min(transport.pci.msi_x_vectors()?);
        if count == 0 {
            return Err(io::Error::other(
                "the device has no queue with an MSI-X vector",
            ));
        }
        let (mut pairs, mut len) = (Vec::new(), CONTROL.end);
        for pair in 0..count {
            let sizes = [
                transport.queue_size(2 * pair)?,
                transport.queue_size(2 * pair + 1)?,
            ];
            len = pairs.push_mut(pair_layout(len, sizes))[1].end;
        }
        let memory = sealed_memory(c"usnet-virtio", (len + FaultFlag::LEN) as u64)?;
        transport.pci.map_dma(memory.as_fd(), len)?;
        transport.pci.enable_bus_mastering()?;
        let events = enable_pairs(&transport, &pairs)?;
        let mut controller = Self {
            transport,
            features,
            has_failed: FaultFlag::open(memory.as_fd(), len)?,
            control: None,
            filter: None,
        };
        if features.has(CTRL_VQ) {
            let (ring, queue) = (
                Ring::open(memory.as_fd(), CONTROL, features, len)?,
                2 * max_pairs,
            );
            controller.control = Some((
                ring,
                queue,
                controller.transport.enable_queue(queue, CONTROL, None)?,
            ));
        }
        controller.transport.start()?;
        if count > 1 {
            controller.command(SET_PAIRS, &count.to_le_bytes())?;
        }
        let buffers = match features.has(MRG_RXBUF) {
            true => u16::MAX.into(),
            false => BUFFER_LEN - VIRTIO_HEADER_LEN - ETHERNET_HEADER_LEN - VLAN_TAG_LEN,
        };
        let max_mtu = controller
            .device_mtu()?
            .map_or(buffers, |mtu| mtu.min(buffers));
        let descriptors = [memory].into_iter().chain(events).collect();
        Ok((
            controller,
            VirtioQueues {
                features,
                pairs,
                dma_len: len,
                max_mtu,
            },
            descriptors,
        ))
    }

    fn read_config(&self, feature: u64, field: u64) -> io::Result<Option<u16>> {
        let read = || self.transport.pci.read_u16(self.transport.config.at(field));
        self.features.has(feature).then(read).transpose()
    }

    fn device_mtu(&self) -> io::Result<Option<usize>> {
        // §5.1.4.1 allows no lower value.
        Ok(self
            .read_config(features::MTU, MTU)?
            .filter(|&mtu| mtu >= 68)
            .map(usize::from))
    }

    /// The MTU that the device advises, or else Ethernet's.
    pub fn mtu(&self) -> io::Result<usize> {
        Ok(self.device_mtu()?.unwrap_or(ETHERNET_MTU))
    }

    /// The Ethernet address that the device came with, if it has one.
    pub fn mac(&self) -> io::Result<Option<Mac>> {
        let mut mac = Mac::default();
        for (offset, byte) in (0..)
            .zip(&mut mac)
            .filter(|_| self.features.has(features::MAC))
        {
            [*byte] = self.transport.pci.read(self.transport.config.at(offset))?;
        }
        Ok(Some(mac).filter(|&mac| mac != [0; 6] && !usnet_packet::is_group(mac)))
    }

    /// Whether the link is up. A device that does not say counts as up.
    pub fn has_link(&self) -> io::Result<bool> {
        Ok(self
            .read_config(features::STATUS, STATUS)?
            .is_none_or(|status| status & 1 != 0))
    }

    /// Whether the device has broken the protocol or asks for a reset. A new controller must then start it.
    pub fn has_failed(&self) -> bool {
        !self.transport.is_running().unwrap_or(false) || self.has_failed.is_set()
    }

    /// Sets the filter, if it has changed and the device has one.
    pub fn set_filter(&mut self, filter: &Filter) -> io::Result<()> {
        if self.filter.as_ref() == Some(filter) {
            return Ok(());
        }
        if self.features.has(CTRL_MAC_ADDR) && self.mac()? != Some(filter.mac) {
            self.command(SET_MAC, &filter.mac)?;
        }
        if self.features.has(CTRL_RX) {
            let mut unicast = [&[filter.mac], &filter.others[..]].concat();
            let is_promiscuous = filter.is_promiscuous || unicast.len() > MAX_FILTER_LEN;
            unicast.truncate(MAX_FILTER_LEN);
            // The unicast table, and an empty one for multicast.
            let tables = [
                &(unicast.len() as u32).to_le_bytes(),
                unicast.as_flattened(),
                &[0; 4],
            ];
            self.command(SET_MAC_TABLE, &tables.concat())?;
            self.command(SET_ALL_MULTICAST, &[1])?;
            self.command(SET_PROMISCUOUS, &[is_promiscuous.into()])?;
        }
        self.filter = Some(filter.clone());
        Ok(())
    }

    fn command(&mut self, command: [u8; 2], data: &[u8]) -> io::Result<()> {
        const OK: u8 = 0;
        let (ring, queue, doorbell) = self.control.as_mut().ok_or(io::ErrorKind::Unsupported)?;
        // The device's answer, and then the request.
        ring.memory
            .write(BUFFERS, &[&[!OK], &command[..], data].concat());
        ring.describe(0, BUFFERS + 1, command.len() + data.len(), HAS_NEXT);
        ring.describe(1, BUFFERS, 1, DEVICE_WRITES);
        ring.offer(0);
        ring.publish();
        self.transport.pci.write(*doorbell, &queue.to_le_bytes())?;
        let finished = self
            .transport
            .pci
            .wait("a command", || Ok(ring.used()? > 0));
        finished.map_err(|_| ring.fault("does not answer commands"))?;
        ring.take();
        match ring.memory.read_array(BUFFERS) {
            [OK] => Ok(()),
            _ => Err(io::Error::other(format!(
                "the device refuses the command {command:?}"
            ))),
        }
    }
}

/// Enables the queues, and returns each pair's interrupt and its two doorbells.
fn enable_pairs(transport: &Transport, pairs: &[[RingLayout; 2]]) -> io::Result<Vec<OwnedFd>> {
    let interrupts = pairs
        .iter()
        .map(|_| eventfd())
        .collect::<io::Result<Vec<_>>>()?;
    transport.pci.set_interrupts(&interrupts)?;
    let mut events = Vec::new();
    for ((pair, &[receive, transmit]), interrupt) in (0..).zip(pairs).zip(interrupts) {
        events.push(interrupt);
        for (queue, layout, vector) in [
            (2 * pair, receive, Some(pair)),
            (2 * pair + 1, transmit, None),
        ] {
            let doorbell = transport.enable_queue(queue, layout, vector)?;
            transport
                .pci
                .add_doorbell(doorbell, queue, events.push_mut(eventfd()?).as_fd())?;
        }
    }
    Ok(events)
}
