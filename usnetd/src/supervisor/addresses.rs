//! The host's IP addresses, as last sent to the forwarder.

use std::io;
use std::net::IpAddr;

use usnet_devices::host::Tables;
use usnet_packet::host::Addresses;
use usnet_sys::Context;

use crate::ipc::MAX_ADDRESSES;

pub(super) struct HostAddresses {
    tables: Tables,
    known: Addresses,
}

impl HostAddresses {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            tables: Tables::open()?,
            known: Addresses::default(),
        })
    }

    /// Sorted.
    pub(super) fn own(&self) -> &[IpAddr] {
        &self.known.own
    }

    /// Whether a socket could bind to `address`.
    pub(super) fn is_local(&self, address: IpAddr) -> bool {
        address.is_unspecified() || self.known.own.contains(&address)
    }

    pub(super) fn clear(&mut self) {
        self.known = Addresses::default();
    }

    /// Reads the addresses from the kernel, and returns them if they have changed.
    pub(super) fn update(&mut self) -> io::Result<Option<Addresses>> {
        let mut addresses = self.tables.addresses().context("listing addresses")?;
        let count = addresses.own.len();
        if count > MAX_ADDRESSES {
            tracing::warn!("endpoints can use only the first {MAX_ADDRESSES} of {count} addresses");
        }
        addresses.own.truncate(MAX_ADDRESSES);
        addresses.broadcast.truncate(MAX_ADDRESSES);
        let old = std::mem::replace(&mut self.known, addresses);
        Ok((old != self.known).then(|| self.known.clone()))
    }
}
