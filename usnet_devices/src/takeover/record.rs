//! The record of what was changed on a NIC. It is kept in the alias of the NIC's TAP, and so outlasts its owner.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::BorrowedFd;

use netlink_packet_route::link::LinkAttribute;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use usnet_sys::netlink::Netlink;
use usnet_sys::tap;

use super::lower::Merging;
use crate::host::netdev::Netdev;

/// What has to be undone, as JSON in the TAP's alias. Later releases must be able to read it, so
/// fields may only be added.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct UndoRecord {
    /// The ethtool features that were requested before we turned some off.
    pub(super) offloads: Vec<u32>,
    /// The devices below the NIC whose merging we have turned off.
    pub(super) lower: Vec<Merging>,
    /// The ids of our XDP programs that may be attached.
    pub(super) xdp: Vec<u32>,
    /// Whether our tc filters may be installed.
    #[serde(rename = "hooks")]
    pub(super) tc_filters: bool,
    /// The ids of our tcx programs that may be attached.
    #[serde(rename = "tcx")]
    pub(super) programs: Vec<u32>,
    pub(super) added_clsact: bool,
    /// The root qdisc before netmap replaced it, as `qdisc::root` describes it.
    pub(super) root_qdisc: Option<String>,
    /// Whether the NIC's addresses and routes may be on the TAP.
    pub(super) moved_addresses: bool,
    /// The name of the backend that the changes were made for.
    pub(super) backend: String,
    /// Whether the hooks still guard the kernel after usnetd has died.
    #[serde(rename = "closed")]
    pub(super) guarded: bool,
    /// Whether the hooks then run the shield, instead of dropping everything.
    pub(super) shield: bool,
    /// Set if the NIC may have been taken from its driver.
    pub(super) pci: Option<PciRecord>,
}

impl UndoRecord {
    /// Reads a TAP's record. An alias that does not parse counts as an empty record.
    pub(super) fn of(tap: &Netdev) -> Self {
        serde_json::from_str(&tap.alias).unwrap_or_default()
    }

    /// An alias holds only 255 bytes, so fields that are false, null or empty are left out.
    fn to_alias(&self) -> serde_json::Result<String> {
        let mut fields: BTreeMap<String, Value> = serde_json::from_value(json!(self))?;
        fields.retain(|_, value| ![json!(null), json!(false), json!([])].contains(value));
        serde_json::to_string(&fields)
    }
}

/// What the record says of a NIC that is taken from its driver. The names are short to fit in the alias.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct PciRecord {
    #[serde(rename = "a")]
    pub(super) address: String,
    #[serde(rename = "n")]
    pub(super) name: String,
    /// How many queues the kernel's driver used.
    #[serde(rename = "q")]
    pub(super) queues: u32,
}

/// What it takes to change a NIC and to record that.
pub(super) struct Journal<'a> {
    pub(super) netlink: &'a mut Netlink,
    /// The NIC's index.
    pub(super) nic: u32,
    pub(super) tap: &'a Netdev,
    pub(super) device: BorrowedFd<'a>,
    /// Change it only through [`Self::update_record`].
    pub(super) record: &'a mut UndoRecord,
}

impl Journal<'_> {
    /// Records a change before it is made, and makes the TAP persistent.
    pub(super) fn update_record(&mut self, change: impl FnOnce(&mut UndoRecord)) -> io::Result<()> {
        change(self.record);
        let alias = LinkAttribute::IfAlias(self.record.to_alias()?);
        self.tap.set(self.netlink, alias)?;
        tap::persist(self.device, true)
    }
}
