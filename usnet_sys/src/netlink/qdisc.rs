//! Saves an interface's root qdisc with its classes and filters, and restores it.

use std::collections::BTreeMap;
use std::io;

use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage::*;
use netlink_packet_route::tc::{TcHandle, TcHeader, TcMessage};

use super::tc::kind;
use super::{Netlink, RawMessage};

/// Qdiscs, classes and filters as the kernel dumped them. It accepts most of these messages back as
/// requests.
#[derive(Debug, Default)]
pub struct Tree(Vec<RawMessage>);

fn qdiscs(netlink: &mut Netlink, interface: u32) -> io::Result<Vec<(TcMessage, RawMessage)>> {
    let all = netlink.dump_raw(GetQueueDiscipline(TcMessage::default()))?;
    let ours = |raw| {
        let qdisc = tc_message(&raw)?;
        let TcHeader { index, parent, .. } = qdisc.header;
        (index == interface as i32 && parent != TcHandle::CLSACT).then_some((qdisc, raw))
    };
    Ok(all.into_iter().filter_map(ours).collect())
}

/// The root qdisc's kind and handle, such as `htb 1:`. Empty if it is the kernel's default.
pub fn root(netlink: &mut Netlink, interface: u32) -> io::Result<String> {
    for (qdisc, _) in qdiscs(netlink, interface)? {
        let (parent, handle) = (qdisc.header.parent, qdisc.header.handle);
        if let (TcHandle::ROOT, Some(kind)) = (parent, kind(&qdisc))
            && handle != TcHandle::UNSPEC
        {
            return Ok(format!("{kind} {:x}:", handle.major));
        }
    }
    Ok(String::new())
}

/// Deletes the root qdisc, so that the kernel's default returns.
pub fn reset(netlink: &mut Netlink, interface: u32) -> io::Result<()> {
    let mut root = TcMessage::with_index(interface as i32);
    root.header.parent = TcHandle::ROOT;
    netlink.execute(DelQueueDiscipline(root), 0)
}

fn tc_message(raw: &RawMessage) -> Option<TcMessage> {
    match raw.parse()? {
        NewQueueDiscipline(it) | NewTrafficClass(it) | NewTrafficFilter(it) => Some(it),
        _ => None,
    }
}

/// Sorts classes by depth. htb silently puts a class at the root if its parent does not exist yet.
fn parents_first(mut classes: Vec<RawMessage>) -> Vec<RawMessage> {
    let number = |handle: TcHandle| (handle.major, handle.minor);
    let parents: BTreeMap<_, _> = classes
        .iter()
        .filter_map(tc_message)
        .map(|class| (number(class.header.handle), number(class.header.parent)))
        .collect();
    classes.sort_by_cached_key(|class| {
        let own = tc_message(class).map(|class| number(class.header.handle));
        let ancestors = std::iter::successors(own, |class| parents.get(class).copied());
        ancestors.take(parents.len() + 1).count()
    });
    classes
}

/// Patches the dumps of htb and u32, which the kernel refuses as requests unless they are changed.
fn make_request(raw: &mut RawMessage) {
    let attribute = |len: u16, kind: u16, value: u32| {
        let header = [len, kind].map(u16::to_ne_bytes);
        [header.as_flattened(), &value.to_ne_bytes()].concat()
    };
    let (old, new) = match tc_message(raw).as_ref().and_then(kind) {
        // `TCA_HTB_INIT` begins with a version, which must come without its minor number.
        Some("htb") => (attribute(24, 2, 0x3_0011), attribute(24, 2, 3)),
        // `TCA_U32_FLAGS` must not say "not in hardware".
        Some("u32") => (attribute(8, 11, 1 << 3), attribute(8, 11, 0)),
        _ => return,
    };
    if let Some(start) = raw.0.windows(old.len()).position(|bytes| bytes == old) {
        raw.0[start..][..new.len()].copy_from_slice(&new);
    }
}

impl Tree {
    /// Saves an interface's tree. It is empty if the interface has only the default qdisc.
    pub fn save(netlink: &mut Netlink, interface: u32) -> io::Result<Self> {
        let on_interface = TcMessage::with_index(interface as i32);
        let (mut tree, mut filters) = (Vec::new(), Vec::new());
        for (qdisc, raw) in qdiscs(netlink, interface)? {
            if qdisc.header.handle != TcHandle::UNSPEC {
                let mut under = on_interface.clone();
                under.header.parent = qdisc.header.handle;
                filters.extend(netlink.dump_raw(GetTrafficFilter(under))?);
                tree.push(raw);
            }
        }
        if !tree.is_empty() {
            let classes = netlink.dump_raw(GetTrafficClass(on_interface))?;
            tree.extend(parents_first(classes));
        }
        tree.extend(filters);
        tree.iter_mut().for_each(make_request);
        Ok(Self(tree))
    }

    /// Rebuilds the tree in place of the default qdisc. Returns whether all of it is back.
    pub fn restore(self, netlink: &mut Netlink, interface: u32) -> io::Result<bool> {
        let (count, mut left) = (self.0.len(), self.0);
        // Repeat until there is no progress: a child fails until its parent exists, and an entry
        // that the kernel creates by itself always fails.
        loop {
            let before = left.len();
            let flags = NLM_F_CREATE | NLM_F_EXCL | NLM_F_ACK;
            left.retain(|raw| netlink.collect(raw.clone(), flags).is_err());
            if left.len() == before {
                return Ok(count > 0 && Self::save(netlink, interface)?.0.len() == count);
            }
        }
    }
}
