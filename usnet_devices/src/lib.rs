//! Moves Ethernet frames for `usnetd` and `usnet_sockets`. Every backend and channel implements
//! the two traits in [`queue`].
//!
//! # Stable items
//!
//! A program that gives `usnet_sockets` a device of its own needs [`queue`], [`offload`],
//! [`Frame`], [`Pool`], [`Offload`], [`TransportChecksum`] and [`MAX_FRAME_LEN`]. These stay
//! compatible between releases.
//!
//! # Items for the rest of usnet
//!
//! These may change in any release.
//!
//! | Module | Job |
//! |---|---|
//! | [`channel`] | Queues between the switch and an endpoint: a shared ring or a Unix socket |
//! | [`backend`] | Queues on a NIC: `AF_PACKET`, `AF_XDP`, netmap, macvtap, TAP and our driver for virtio-net |
//! | [`pci`] | Takes a PCI device from the kernel, for a driver of ours |
//! | [`takeover`] | Puts the switch between a NIC and the kernel, and undoes that |
//! | [`direct`] | Opens a device for one stack alone, without the switch |
//! | [`memory`] | Gives a stack its large buffers |
//! | [`host`] | Reads the kernel's interfaces, addresses and routes |
//!
//! # Frames in shared memory
//!
//! The shared ring, `AF_PACKET`, `AF_XDP` and virtio copy each frame into private memory before anything
//! parses it. The netmap backend with zero-copy does not: a frame is parsed in netmap's buffer,
//! which every process with a pipe in that region can write. Such a process must be trusted.

#![forbid(unsafe_code)]

pub mod backend;
pub mod channel;
pub mod direct;
pub mod host;
pub mod memory;
pub mod pci;
pub mod queue;
pub mod takeover;

pub use usnet_packet::{Frame, MAX_FRAME_LEN, Offload, Pool, TransportChecksum};

/// Does in software what the next link cannot: checksums, segmentation and fragmentation.
pub mod offload {
    pub use usnet_packet::offload::{Unfit, fit, suits};
}
