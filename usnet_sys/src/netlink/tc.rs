//! The `clsact` qdisc and our BPF filter on it. Unlike tcx, every supported kernel has these.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage::*;
use netlink_packet_route::tc::{
    TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcMessage, TcOption,
};

use super::Netlink;

/// Filters run by priority, and of those with one priority the newest runs first.
const PRIORITY: u32 = 1;
/// Our filter's `tcm_info`: its priority and protocol.
const INFO: u32 = PRIORITY << 16 | (libc::ETH_P_ALL as u16).to_be() as u32;
/// The handles that identify our filter among others of its priority. To get ahead of a newer
/// filter, ours is added again under the other handle.
const HANDLES: [u16; 2] = [0x7573, 0x7574];

const CLSACT_HANDLE: u32 = 0xffff << 16;

const INGRESS_ONLY: &str = "it has an `ingress` qdisc, with no egress hook; use `clsact` instead";

/// Which of an interface's two hooks.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names are plain")]
pub enum Direction {
    Ingress,
    Egress,
}

/// A hook of the interface with this index.
#[derive(Clone, Copy, Debug)]
pub struct Hook(pub u32, pub Direction);

fn message(interface: u32, parent: TcHandle, handle: TcHandle, kind: &str) -> TcMessage {
    let mut message = TcMessage::with_index(interface as i32);
    message.header.parent = parent;
    message.header.handle = handle;
    message.attributes.push(TcAttribute::Kind(kind.into()));
    message
}

/// The kind of a qdisc or filter, such as `bpf`.
pub(super) fn kind(message: &TcMessage) -> Option<&str> {
    message.attributes.iter().find_map(|it| match it {
        TcAttribute::Kind(kind) => Some(kind.as_str()),
        _ => None,
    })
}

fn qdisc(interface: u32) -> TcMessage {
    message(interface, TcHandle::CLSACT, CLSACT_HANDLE.into(), "clsact")
}

fn filter(Hook(interface, direction): Hook, handle: u16) -> TcMessage {
    let minor = match direction {
        Direction::Ingress => TcHandle::MIN_INGRESS,
        Direction::Egress => TcHandle::MIN_EGRESS,
    };
    let parent = (CLSACT_HANDLE | u32::from(minor)).into();
    let mut filter = message(interface, parent, u32::from(handle).into(), "bpf");
    filter.header.info = INFO;
    filter
}

/// Makes sure that the interface has a `clsact` qdisc, and says whether it had to be added.
pub fn ensure_qdisc(netlink: &mut Netlink, interface: u32) -> io::Result<bool> {
    let add = NewQueueDiscipline(qdisc(interface));
    match netlink.execute(add.clone(), NLM_F_CREATE | NLM_F_EXCL) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            // An empty change succeeds only if the existing qdisc is of the same kind.
            let is_clsact = netlink.execute(add, 0).is_ok();
            is_clsact
                .then_some(false)
                .ok_or(io::Error::other(INGRESS_ONLY))
        }
        result => result.map(|_| true),
    }
}

/// Removes the `clsact` qdisc with all its filters. Succeeds also if there is none.
pub fn remove_qdisc(netlink: &mut Netlink, interface: u32) -> io::Result<()> {
    match netlink.execute(DelQueueDiscipline(qdisc(interface)), 0) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINVAL)) => Ok(()),
        result => result,
    }
}

/// Installs our filter ahead of all others, in place of an earlier one of ours if there is one.
pub fn set_filter(netlink: &mut Netlink, hook: Hook, program: &OwnedFd) -> io::Result<()> {
    let before = filters(netlink, hook)?;
    let unused = HANDLES.into_iter().find(|it| !before.ours.contains(it));
    let handle = match before.is_first {
        true => before.ours[0],
        false => unused.unwrap_or(HANDLES[0]),
    };
    let options = [
        TcFilterBpfOption::ProgFd(program.as_raw_fd() as u32),
        TcFilterBpfOption::ProgName("usnetd".into()),
        TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
    ];
    let options = TcAttribute::Options(options.map(TcOption::Bpf).into());
    let mut new = filter(hook, handle);
    new.attributes.push(options);
    netlink.execute(NewTrafficFilter(new), NLM_F_CREATE)?;
    let mut earlier = before.ours.into_iter().filter(|&it| it != handle);
    earlier.try_for_each(|old| netlink.execute(DelTrafficFilter(filter(hook, old)), 0))
}

/// Removes our filters, and returns what was installed before.
pub fn remove_filters(netlink: &mut Netlink, hook: Hook) -> io::Result<Filters> {
    let before = filters(netlink, hook)?;
    for &handle in &before.ours {
        netlink.execute(DelTrafficFilter(filter(hook, handle)), 0)?;
    }
    Ok(before)
}

/// The filters on one hook.
#[derive(Debug, Default)]
pub struct Filters {
    /// The handles of our filters, in the order in which they run.
    ours: Vec<u16>,
    /// Whether one of ours runs before all others.
    pub is_first: bool,
    /// Whether another program has a filter.
    pub others: bool,
    /// Whether another filter has our priority with a different kind or protocol, which the kernel
    /// does not allow beside ours.
    blocks_ours: bool,
}

/// Lists the filters on one hook.
pub fn filters(netlink: &mut Netlink, hook: Hook) -> io::Result<Filters> {
    let mut request = TcMessage::with_index(hook.0 as i32);
    request.header.parent = filter(hook, 0).header.parent;
    // Other chains run only if a filter jumps to them.
    request.attributes.push(TcAttribute::Chain(0));
    let mut found = Filters::default();
    for answer in netlink.dump(GetTrafficFilter(request))? {
        let NewTrafficFilter(filter) = answer else {
            continue;
        };
        let (info, TcHandle { major, minor }) = (filter.header.info, filter.header.handle);
        let is_like_ours = info == INFO && kind(&filter) == Some("bpf");
        if is_like_ours && major == 0 && HANDLES.contains(&minor) {
            found.is_first |= !found.others;
            found.ours.push(minor);
        } else if filter.header.handle != TcHandle::UNSPEC {
            // Entries without a handle are skipped: they only head a priority's list.
            found.others = true;
            found.blocks_ours |= info >> 16 == PRIORITY && !is_like_ours;
        }
    }
    Ok(found)
}

fn has_ingress_qdisc(netlink: &mut Netlink, interface: u32) -> io::Result<bool> {
    let is_ingress =
        |it: &TcMessage| it.header.index == interface as i32 && kind(it) == Some("ingress");
    let qdiscs = netlink.dump(GetQueueDiscipline(TcMessage::default()))?;
    Ok((qdiscs.iter()).any(|it| matches!(it, NewQueueDiscipline(qdisc) if is_ingress(qdisc))))
}

/// Removes a qdisc or filter that prevents ours from being added, and returns its description.
pub fn remove_obstacle(netlink: &mut Netlink, hook: Hook) -> io::Result<Option<&'static str>> {
    // A request without a kind, handle or protocol deletes whatever is there.
    let (request, what) = if has_ingress_qdisc(netlink, hook.0)? {
        let mut any = qdisc(hook.0);
        any.attributes.clear();
        (DelQueueDiscipline(any), "an `ingress` qdisc")
    } else if filters(netlink, hook)?.blocks_ours {
        let mut any = filter(hook, 0);
        any.attributes.clear();
        any.header.info = PRIORITY << 16;
        (DelTrafficFilter(any), "a tc filter at priority 1")
    } else {
        return Ok(None);
    };
    netlink.execute(request, 0).map(|_| Some(what))
}

/// Describes what would prevent our filters from being added, if anything does.
pub fn obstacle(netlink: &mut Netlink, interface: u32) -> io::Result<Option<&'static str>> {
    if has_ingress_qdisc(netlink, interface)? {
        return Ok(Some(INGRESS_ONLY));
    }
    let has_conflict = filters(netlink, Hook(interface, Direction::Ingress))?.blocks_ours
        || filters(netlink, Hook(interface, Direction::Egress))?.blocks_ours;
    Ok(has_conflict.then_some("it has a tc filter at priority 1; move that to 2 or later"))
}
