//! The `clsact` qdisc and its BPF filters, which every supported kernel has.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::tc::{
    TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcMessage, TcOption,
};

use super::netlink::Netlink;

/// Our filter comes first, and this handle tells it from others of the same priority.
const PRIORITY: u32 = 1;
const HANDLE: TcHandle = TcHandle {
    major: 0,
    minor: 0x7573,
};

const INGRESS_ONLY: &str = "it has an `ingress` qdisc, with no egress hook; use `clsact` instead";

#[derive(Clone, Copy, Debug)]
pub(crate) enum Direction {
    Ingress,
    Egress,
}

fn message(interface: u32, parent: TcHandle, handle: TcHandle, kind: &str) -> TcMessage {
    let mut message = TcMessage::with_index(interface as i32);
    message.header.parent = parent;
    message.header.handle = handle;
    message.attributes.push(TcAttribute::Kind(kind.into()));
    message
}

fn qdisc(interface: u32) -> TcMessage {
    message(
        interface,
        TcHandle::CLSACT,
        TcHandle {
            major: 0xffff,
            minor: 0,
        },
        "clsact",
    )
}

fn filter(interface: u32, direction: Direction) -> TcMessage {
    let minor = match direction {
        Direction::Ingress => TcHandle::MIN_INGRESS,
        Direction::Egress => TcHandle::MIN_EGRESS,
    };
    let mut filter = message(
        interface,
        TcHandle {
            major: 0xffff,
            minor,
        },
        HANDLE,
        "bpf",
    );
    filter.header.info = PRIORITY << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
    filter
}

/// Makes sure that the interface has a `clsact` qdisc, and says whether it had to be added.
pub(crate) fn ensure_qdisc(netlink: &mut Netlink, interface: u32) -> io::Result<bool> {
    let add = RouteNetlinkMessage::NewQueueDiscipline(qdisc(interface));
    match netlink.request(add.clone(), NLM_F_CREATE | NLM_F_EXCL) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            // A change of nothing succeeds only if the qdisc in that place is of the same kind.
            netlink
                .request(add, 0)
                .map_err(|_| io::Error::other(INGRESS_ONLY))?;
            Ok(false)
        }
        result => result.map(|_| true),
    }
}

/// Succeeds also if there is none.
pub(crate) fn remove_qdisc(netlink: &mut Netlink, interface: u32) -> io::Result<()> {
    match netlink.request(RouteNetlinkMessage::DelQueueDiscipline(qdisc(interface)), 0) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINVAL)) => Ok(()),
        result => result.map(drop),
    }
}

/// Installs our filter, in place of an earlier one of ours if there is one.
pub(crate) fn set_filter(
    netlink: &mut Netlink,
    interface: u32,
    direction: Direction,
    program: BorrowedFd<'_>,
) -> io::Result<()> {
    let options = [
        TcFilterBpfOption::ProgFd(program.as_raw_fd() as u32),
        TcFilterBpfOption::ProgName("usnetd".into()),
        TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
    ];
    let mut filter = filter(interface, direction);
    filter
        .attributes
        .push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
    netlink
        .request(RouteNetlinkMessage::NewTrafficFilter(filter), NLM_F_CREATE)
        .map(drop)
}

pub(crate) fn remove_filter(
    netlink: &mut Netlink,
    interface: u32,
    direction: Direction,
) -> io::Result<()> {
    netlink
        .request(
            RouteNetlinkMessage::DelTrafficFilter(filter(interface, direction)),
            0,
        )
        .map(drop)
}

/// What is installed in one direction.
#[derive(Debug, Default)]
pub(crate) struct Filters {
    /// Whether our filter is.
    pub(crate) ours: bool,
    /// Whether anyone else has one.
    pub(crate) others: bool,
    /// Whether one of those has our priority.
    pub(crate) rival: bool,
}

pub(crate) fn filters(
    netlink: &mut Netlink,
    interface: u32,
    direction: Direction,
) -> io::Result<Filters> {
    let ours = filter(interface, direction).header;
    let mut request = TcMessage::with_index(ours.index);
    request.header.parent = ours.parent;
    let mut found = Filters::default();
    for answer in netlink.dump(RouteNetlinkMessage::GetTrafficFilter(request))? {
        let RouteNetlinkMessage::NewTrafficFilter(filter) = answer else {
            continue;
        };
        if (filter.header.info, filter.header.handle) == (ours.info, ours.handle) {
            found.ours = true;
        } else if filter.header.handle != TcHandle::UNSPEC {
            // Without a handle it is the heading of a priority, not a filter.
            found.others = true;
            found.rival |= filter.header.info >> 16 == PRIORITY;
        }
    }
    Ok(found)
}

/// What stands in the way of our filters.
pub(crate) fn obstacle(netlink: &mut Netlink, interface: u32) -> io::Result<Option<&'static str>> {
    let is_ingress = |answer: &RouteNetlinkMessage| {
        matches!(answer, RouteNetlinkMessage::NewQueueDiscipline(qdisc)
            if qdisc.header.index == interface as i32
                && qdisc.attributes.contains(&TcAttribute::Kind("ingress".into())))
    };
    let qdiscs = netlink.dump(RouteNetlinkMessage::GetQueueDiscipline(TcMessage::default()))?;
    if qdiscs.iter().any(is_ingress) {
        return Ok(Some(INGRESS_ONLY));
    }
    let rival = filters(netlink, interface, Direction::Ingress)?.rival
        || filters(netlink, interface, Direction::Egress)?.rival;
    Ok(rival.then_some("it has a tc filter at priority 1; move that to 2 or later"))
}
