//! Socket filters that drop packets by their metadata, without reading them.

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use libc::{BPF_ABS, BPF_ALU, BPF_JEQ, BPF_JMP, BPF_LD, BPF_MOD, BPF_RET, BPF_W};
use nix::sys::socket::{SockType, getsockopt, sockopt};
use socket2::{SockFilter, SockRef};

use super::raw;
use crate::bpf::{self, Instruction, ProgramKind};

const ACCEPT: SockFilter = instruction(BPF_RET, 0, u32::MAX);
const DROP: SockFilter = instruction(BPF_RET, 0, 0);

const fn instruction(code: u32, skip_if_true: u8, constant: u32) -> SockFilter {
    SockFilter::new(code as u16, skip_if_true, 0, constant)
}

/// Selects the receive queues whose number modulo `count` is `index`.
#[derive(Clone, Copy)]
pub struct QueueShare {
    /// This socket's number, from 0.
    pub index: u32,
    /// The number of sockets that share the queues.
    pub count: u32,
}

/// Makes the socket drop each packet whose `metadata` (an `SKF_AD_*` offset) is one of up to 255
/// `values`. With a `share`, it also drops the packets from all other receive queues.
pub fn drop_where(
    socket: BorrowedFd<'_>,
    metadata: i32,
    values: &[u32],
    share: Option<QueueShare>,
) -> io::Result<()> {
    let count = u8::try_from(values.len()).map_err(|_| ErrorKind::InvalidInput)?;
    let load = |at| instruction(BPF_LD | BPF_W | BPF_ABS, 0, (libc::SKF_AD_OFF + at) as u32);
    let skip_if = |value, distance| instruction(BPF_JMP | BPF_JEQ, distance, value);
    let mut code = Vec::new();
    if let Some(QueueShare { index, count }) = share {
        let modulo = instruction(BPF_ALU | BPF_MOD, 0, count);
        code.extend([load(libc::SKF_AD_QUEUE), modulo, skip_if(index, 1), DROP]);
    }
    code.push(load(metadata));
    for (&value, distance_to_drop) in values.iter().zip((1..=count).rev()) {
        code.push(skip_if(value, distance_to_drop));
    }
    code.extend([ACCEPT, DROP]);
    SockRef::from(&socket).attach_filter(&code)
}

/// Makes the socket drop every packet.
pub fn drop_all(socket: BorrowedFd<'_>) -> io::Result<()> {
    SockRef::from(&socket).attach_filter(&[DROP])
}

/// Makes a TCP listener or a UDP socket drop all that arrives on `interfaces`.
///
/// The socket then neither serves nor resets a peer there. Recent kernels require `CAP_NET_ADMIN`
/// to put a filter on a TCP socket.
pub fn ignore_interfaces(socket: BorrowedFd<'_>, interfaces: &[u32]) -> io::Result<()> {
    check_has_no_connection(socket)?;
    drop_where(socket, libc::SKF_AD_IFINDEX, interfaces, None)
}

fn check_has_no_connection(socket: BorrowedFd<'_>) -> io::Result<()> {
    let is_datagram = getsockopt(&socket, sockopt::SockType)? == SockType::Datagram;
    if !is_datagram && !getsockopt(&socket, sockopt::AcceptConn)? {
        let message = "the socket is not listening";
        return Err(io::Error::new(ErrorKind::InvalidInput, message));
    }
    Ok(())
}

/// The filter of [`ignore_interfaces`] as an eBPF program, for many sockets. The kernel compiles a
/// classic filter again for each socket, which takes longer than creating the socket. Loading this one
/// needs `CAP_BPF`.
pub struct InterfaceFilter(OwnedFd);

impl InterfaceFilter {
    /// Loads the program, for at most 255 interfaces.
    pub fn new(interfaces: &[u32]) -> io::Result<Self> {
        const LOAD_WORD: u8 = 0x61;
        const JUMP_IF_EQUAL_32: u8 = 0x16;
        const MOVE_32: u8 = 0xb4;
        const EXIT: Instruction = Instruction::new(0x95, 0, 0, 0, 0);
        /// The offset of `ifindex` in `struct __sk_buff`.
        const IFINDEX: i16 = 40;
        let count = u8::try_from(interfaces.len()).map_err(|_| ErrorKind::InvalidInput)?;
        let set_result = |bytes_to_keep| Instruction::new(MOVE_32, 0, 0, 0, bytes_to_keep);
        let mut code = vec![set_result(0), Instruction::new(LOAD_WORD, 2, 1, IFINDEX, 0)];
        for (&index, to_exit) in interfaces.iter().zip((1..=i16::from(count)).rev()) {
            code.push(Instruction::new(
                JUMP_IF_EQUAL_32,
                2,
                0,
                to_exit,
                index as i32,
            ));
        }
        code.extend([set_result(-1), EXIT]);
        bpf::load(ProgramKind::SocketFilter, &code).map(Self)
    }

    /// Puts the filter on a TCP listener or a UDP socket.
    pub fn attach(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        check_has_no_connection(socket)?;
        raw::set(
            socket,
            libc::SOL_SOCKET,
            libc::SO_ATTACH_BPF,
            &self.0.as_raw_fd(),
        )
    }
}

/// Sets `SO_LOCK_FILTER`: no process that gets the socket can remove or replace its filter.
pub fn lock_filter(socket: BorrowedFd<'_>) -> io::Result<()> {
    raw::set(socket, libc::SOL_SOCKET, libc::SO_LOCK_FILTER, &1)
}
