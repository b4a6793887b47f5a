//! What the model does with its queues: frames, and the commands of the control queue.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use usnet_devices::backend::virtio::features::{EVENT_IDX, MRG_RXBUF};
use usnet_devices::pci::Register;
use usnet_packet::Mac;
use usnet_sys::Mapping;

use super::virtqueue::Virtqueue;

/// The length of the header before each frame.
pub const HEADER_LEN: usize = 12;
/// The address that the device comes with.
pub const MAC: Mac = [2, 0, 0, 0, 0, 0x17];

/// What the device offers.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    /// Feature bits.
    pub features: u64,
    /// The size of each queue.
    pub queue_size: u16,
    /// The number of pairs of queues.
    pub pairs: u16,
}

impl Default for Offer {
    fn default() -> Self {
        Self {
            features: u64::MAX,
            queue_size: 256,
            pairs: 1,
        }
    }
}

/// All that the device knows.
pub struct State {
    pub(super) offer: Offer,
    /// The features that the driver has accepted.
    pub features: u64,
    /// The status register.
    pub status: u8,
    /// Whether the link is up.
    pub has_link: bool,
    /// The data of the latest command of each class and number.
    pub commands: BTreeMap<[u8; 2], Vec<u8>>,
    /// Reads that start at one of these registers get this byte, repeated.
    pub lies: Vec<(Register, u8)>,
    /// How many interrupts it has sent.
    pub interrupts_sent: usize,
    /// The receive and the transmit queue of each pair, and then the control queue.
    pub queues: Vec<Virtqueue>,
    /// What the IOMMU lets it reach.
    pub memory: Option<Mapping>,
    pub(super) interrupts: Vec<OwnedFd>,
    pub(super) is_bus_master: bool,
    pub(super) feature_half: usize,
    pub(super) selected_queue: usize,
}

impl State {
    pub(super) fn new(offer: Offer) -> Self {
        let queue = |_| Virtqueue::of_size(offer.queue_size);
        Self {
            offer,
            features: 0,
            status: 0,
            has_link: true,
            commands: BTreeMap::new(),
            lies: Vec::new(),
            interrupts_sent: 0,
            queues: (0..=2 * offer.pairs).map(queue).collect(),
            memory: None,
            interrupts: Vec::new(),
            is_bus_master: false,
            feature_half: 0,
            selected_queue: 0,
        }
    }

    fn queue(&mut self, index: usize) -> (&mut Virtqueue, &mut Mapping) {
        assert!(
            self.is_bus_master && self.status & 4 != 0,
            "the device has not been started"
        );
        (&mut self.queues[index], self.memory.as_mut().unwrap())
    }

    /// Adds these ids and lengths to a used ring, whatever they are, and interrupts if the driver asks for it.
    pub fn mark_used(&mut self, index: usize, used: &[[u32; 2]]) {
        let has_event_index = self.features & EVENT_IDX != 0;
        let (queue, memory) = self.queue(index);
        let vector = usize::from(queue.vector);
        queue.set_doorbell(memory, false, has_event_index);
        if queue.mark_used(memory, used, has_event_index)
            && let Some(interrupt) = self.interrupts.get(vector)
        {
            nix::unistd::write(interrupt, &1_u64.to_ne_bytes()).unwrap();
            self.interrupts_sent += 1;
        }
    }

    /// Asks for a queue's doorbell. Returns whether the device may sleep.
    pub fn request_doorbell(&mut self, index: usize) -> bool {
        let has_event_index = self.features & EVENT_IDX != 0;
        let (queue, memory) = self.queue(index);
        queue.set_doorbell(memory, true, has_event_index)
    }

    /// Gives the driver a header and a frame. Returns `false` if they do not fit in its buffers.
    pub fn receive(&mut self, pair: usize, packet: &[u8]) -> bool {
        let most = if self.features & MRG_RXBUF != 0 {
            u16::MAX
        } else {
            1
        };
        let (queue, memory) = self.queue(2 * pair);
        let (mut rest, mut used, mut first) = (packet, Vec::new(), None);
        for skipped in 0..queue.available(memory).min(most) {
            let (id, chain) = queue.peek(memory, skipped);
            assert!(chain.len() == 1 && chain[0].is_writable);
            let part = rest.split_off(..rest.len().min(chain[0].len)).unwrap();
            memory.write(chain[0].offset, part);
            used.push([id.into(), part.len() as u32]);
            let header = *first.get_or_insert(chain[0].offset);
            if rest.is_empty() {
                memory.write(header + HEADER_LEN - 2, &(used.len() as u16).to_le_bytes());
                queue.consume(used.len());
                self.mark_used(2 * pair, &used);
                return true;
            }
        }
        false
    }

    /// Takes a queue's next chain, without marking it as used: its id, what can be read, and where to write.
    pub fn take(&mut self, index: usize) -> Option<(u32, Vec<u8>, Option<usize>)> {
        let (queue, memory) = self.queue(index);
        let (id, chain) = (queue.available(memory) > 0).then(|| queue.peek(memory, 0))?;
        queue.consume(1);
        let mut bytes = Vec::new();
        for buffer in chain.iter().take_while(|it| !it.is_writable) {
            let start = bytes.len();
            bytes.resize(start + buffer.len, 0);
            memory.read(buffer.offset, &mut bytes[start..]);
        }
        Some((
            id.into(),
            bytes,
            chain.iter().find(|it| it.is_writable).map(|it| it.offset),
        ))
    }

    /// The next header and frame that the driver has sent.
    pub fn transmitted(&mut self, pair: usize) -> Option<Vec<u8>> {
        let (id, packet, writable) = self.take(2 * pair + 1)?;
        assert_eq!(
            (writable, &packet[HEADER_LEN - 2..HEADER_LEN]),
            (None, &[0; 2][..])
        );
        self.mark_used(2 * pair + 1, &[[id, 0]]);
        Some(packet)
    }

    pub(super) fn run_commands(&mut self, index: usize) {
        while let Some((id, command, answer)) = self.take(index) {
            self.commands
                .insert([command[0], command[1]], command[2..].into());
            self.queue(index).1.write(answer.unwrap(), &[0]);
            self.mark_used(index, &[[id, 1]]);
        }
    }
}
