//! Saving an interface's root qdisc with all that hangs from it, and putting it back.

use std::io;

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::tc::{TcAttribute, TcHandle, TcMessage};

use super::netlink::{Netlink, Raw};

/// Qdiscs, classes and filters, each as the kernel described it. It takes the same words back.
#[derive(Debug, Default)]
pub(crate) struct Tree(Vec<Raw>);

fn qdiscs(netlink: &mut Netlink, interface: u32) -> io::Result<Vec<(TcMessage, Raw)>> {
    let all = netlink.dump_raw(RouteNetlinkMessage::GetQueueDiscipline(TcMessage::default()))?;
    let ours = |raw: Raw| match raw.parse()? {
        RouteNetlinkMessage::NewQueueDiscipline(qdisc)
            if qdisc.header.index == interface as i32
                && qdisc.header.parent != TcHandle::CLSACT =>
        {
            Some((qdisc, raw))
        }
        _ => None,
    };
    Ok(all.into_iter().filter_map(ours).collect())
}

/// The kind and handle of the root qdisc, or nothing if it is the kernel's default.
pub(crate) fn root(netlink: &mut Netlink, interface: u32) -> io::Result<String> {
    let configured = |qdisc: &TcMessage| {
        qdisc.header.parent == TcHandle::ROOT && qdisc.header.handle != TcHandle::UNSPEC
    };
    let root = qdiscs(netlink, interface)?
        .into_iter()
        .map(|(qdisc, _)| qdisc)
        .find(configured);
    let name = |root: TcMessage| {
        root.attributes
            .iter()
            .find_map(|attribute| match attribute {
                TcAttribute::Kind(kind) => Some(format!("{kind} {:x}:", root.header.handle.major)),
                _ => None,
            })
    };
    Ok(root.and_then(name).unwrap_or_default())
}

/// Goes back to the kernel's default.
pub(crate) fn reset(netlink: &mut Netlink, interface: u32) -> io::Result<()> {
    let mut root = TcMessage::with_index(interface as i32);
    root.header.parent = TcHandle::ROOT;
    netlink
        .request(RouteNetlinkMessage::DelQueueDiscipline(root), 0)
        .map(drop)
}

impl Tree {
    pub(crate) fn save(netlink: &mut Netlink, interface: u32) -> io::Result<Self> {
        let on_interface = TcMessage::with_index(interface as i32);
        let (mut tree, mut filters) = (Vec::new(), Vec::new());
        for (qdisc, raw) in qdiscs(netlink, interface)? {
            if qdisc.header.handle != TcHandle::UNSPEC {
                let mut under = on_interface.clone();
                under.header.parent = qdisc.header.handle;
                filters.extend(netlink.dump_raw(RouteNetlinkMessage::GetTrafficFilter(under))?);
                tree.push(raw);
            }
        }
        if !tree.is_empty() {
            tree.extend(netlink.dump_raw(RouteNetlinkMessage::GetTrafficClass(on_interface))?);
        }
        tree.extend(filters);
        Ok(Self(tree))
    }

    /// Rebuilds the tree in the place of the default qdisc, and says whether all of it is back.
    pub(crate) fn restore(self, netlink: &mut Netlink, interface: u32) -> io::Result<bool> {
        let (count, mut left) = (self.0.len(), self.0);
        // A child fails until its parent is there, and what the kernel makes by itself always does.
        loop {
            let before = left.len();
            left.retain(|raw| netlink.replay(raw, NLM_F_CREATE | NLM_F_EXCL).is_err());
            if left.len() == before {
                return Ok(count > 0 && Self::save(netlink, interface)?.0.len() == count);
            }
        }
    }
}
