//! The record of what was changed on a NIC, which is stored as JSON in the alias of its TAP.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::host::link::Link;

/// What has to be undone. Later releases must be able to read it, so fields may only be added.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Record {
    /// The ethtool features that were requested before we turned some off.
    pub(super) offloads: Vec<u32>,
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
    /// Whether the hooks keep the wire from the kernel once their owner is gone.
    #[serde(rename = "closed")]
    pub(super) guarded: bool,
    /// Whether they do that with the shield, instead of dropping everything.
    pub(super) shield: bool,
}

impl Record {
    /// Reads a TAP's record. An alias that is not one counts as an empty record.
    pub(super) fn of(tap: &Link) -> Self {
        serde_json::from_str(&tap.alias).unwrap_or_default()
    }

    /// An alias holds only 255 bytes, so fields that are false or null are left out.
    pub(super) fn to_alias(&self) -> serde_json::Result<String> {
        let mut fields: BTreeMap<String, Value> = serde_json::from_value(json!(self))?;
        fields.retain(|_, value| !matches!(value, Value::Null | Value::Bool(false)));
        serde_json::to_string(&fields)
    }
}
