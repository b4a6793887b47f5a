//! The figures of a kernel TCP socket, in the form that our own connections have.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use usnet_stack::tcp::{TcpInfo, TcpState};

pub(super) fn tcp_info(socket: BorrowedFd<'_>) -> io::Result<TcpInfo> {
    let (kernel, mut info) = (usnet_sys::socket::tcp_info(socket)?, TcpInfo::default());
    let micros = |value: u32| Duration::from_micros(value.into());
    // The numbers are those of Linux's `tcp_states.h`.
    info.state = match kernel.state {
        1 => TcpState::Established,
        2 => TcpState::SynSent,
        3 => TcpState::SynReceived,
        4 => TcpState::FinWait1,
        5 => TcpState::FinWait2,
        6 => TcpState::TimeWait,
        8 => TcpState::CloseWait,
        9 => TcpState::LastAck,
        11 => TcpState::Closing,
        _ => TcpState::Closed,
    };
    info.recv_queue = kernel.recv_queue as u64;
    info.send_queue = kernel.send_queue as u64;
    info.rtt = (kernel.rtt > 0).then(|| micros(kernel.rtt));
    info.rtt_variance = micros(kernel.rttvar);
    info.rto = micros(kernel.rto);
    info.mss = kernel.snd_mss;
    info.congestion_window = kernel.snd_cwnd;
    info.peer_window = kernel.snd_wnd;
    info.retransmissions = kernel.total_retrans.into();
    info.bytes_acked = kernel.bytes_acked;
    info.bytes_received = kernel.bytes_received;
    Ok(info)
}
