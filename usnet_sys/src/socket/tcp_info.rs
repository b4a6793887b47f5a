//! `TCP_INFO`, and the lengths of a kernel TCP socket's queues.

use std::io;
use std::os::fd::BorrowedFd;

use super::raw::{self, Queue};

/// Some fields of Linux's `struct tcp_info`, by their names there. Times are in microseconds.
#[allow(missing_docs, reason = "they are the kernel's names")]
pub struct TcpInfo {
    pub state: u8,
    pub rto: u32,
    pub snd_mss: u32,
    pub rtt: u32,
    pub rttvar: u32,
    pub snd_cwnd: u32,
    pub total_retrans: u32,
    pub bytes_acked: u64,
    pub bytes_received: u64,
    pub snd_wnd: u32,
    /// `SIOCINQ`.
    pub recv_queue: usize,
    /// `SIOCOUTQ`.
    pub send_queue: usize,
}

/// Reads the figures of a TCP socket that is not a listener.
pub fn tcp_info(socket: BorrowedFd<'_>) -> io::Result<TcpInfo> {
    // The queues are read first, so that the byte counts include all that has left them.
    let recv_queue = raw::queue_len(socket, Queue::Receive)?;
    let send_queue = raw::queue_len(socket, Queue::Send)?;
    // libc's struct ends before the byte counts, so the fields are read at their offsets.
    let words: [u64; 29] = raw::get(socket, libc::IPPROTO_TCP, libc::TCP_INFO)?;
    let bytes = words.map(u64::to_ne_bytes);
    let (halves, _) = bytes.as_flattened().as_chunks();
    let u32_at = |offset: usize| u32::from_ne_bytes(halves[offset / 4]);
    Ok(TcpInfo {
        state: bytes[0][0],
        rto: u32_at(8),
        snd_mss: u32_at(16),
        rtt: u32_at(68),
        rttvar: u32_at(72),
        snd_cwnd: u32_at(80),
        total_retrans: u32_at(100),
        bytes_acked: words[120 / 8],
        bytes_received: words[128 / 8],
        snd_wnd: u32_at(228),
        recv_queue,
        send_queue,
    })
}
