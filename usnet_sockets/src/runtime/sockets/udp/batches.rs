//! Converts between quinn's batches of datagrams and those of our stack and the shadow socket.

use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::num::NonZeroUsize;

use quinn::udp::{BATCH_SIZE, EcnCodepoint, RecvMeta, Transmit, UdpSocketState};
use usnet_stack::udp::{Datagram, Message};
use usnet_stack::{QueueHandle, SocketQueue};

use crate::runtime::addresses::for_program;
use crate::runtime::process::must_not_lock;
use crate::runtime::sockets::binding::UdpBinding;
use crate::runtime::stack::Arrival;

pub(super) fn may_send(socket: &UdpBinding) -> bool {
    // Where no lock may be taken, the send must be made so that it fails.
    must_not_lock()
        || (socket.inbox.check_claim().is_ok() && !socket.inbox.inspect(|queue| queue.is_blocked))
}

pub(super) fn message<'a>(transmit: &Transmit<'a>) -> Message<'a> {
    Message {
        payload: transmit.contents,
        segment_size: transmit.segment_size.and_then(NonZeroUsize::new),
        ecn: Some(transmit.ecn.map_or(0, |ecn| ecn as u8)),
        dont_fragment: true,
    }
}

pub(super) fn send_via_shadow(
    socket: &UdpBinding,
    shadow: &UdpSocketState,
    transmit: &Transmit<'_>,
    to: Option<SocketAddr>,
) -> io::Result<usize> {
    let mut transmit = transmit.clone();
    transmit.destination = to.unwrap_or(transmit.destination);
    shadow.try_send((&*socket.socket).into(), &transmit)?;
    Ok(transmit.contents.len())
}

pub(super) fn receive(
    socket: &UdpBinding,
    shadow: &UdpSocketState,
    buffers: &mut [IoSliceMut<'_>],
    metas: &mut [RecvMeta],
) -> io::Result<usize> {
    socket.runtime.enter()?;
    // Only pointers move under the lock, so the event loop does not wait for the copying.
    let mut batch = [const { None }; BATCH_SIZE];
    let limit = buffers.len().min(metas.len());
    let from_queue = |queue: &mut SocketQueue<Datagram>| {
        queue.peek()?;
        (batch.iter_mut().take(limit)).for_each(|slot| *slot = queue.pop());
        Some(())
    };
    let from_shadow = || socket.take_from_shadow(|it| shadow.recv(it.into(), buffers, metas));
    match socket.inbox.take_with(false, from_queue, from_shadow) {
        Ok(Arrival::Stack(())) => {
            let datagrams = batch.iter().flatten();
            Ok(fill(datagrams, socket.address.is_ipv6(), buffers, metas))
        }
        Ok(Arrival::Shadow(count)) => Ok(count),
        // An ICMP error on a connected socket. Anyone can forge one, and it would end the endpoint.
        Err(error)
            if error.raw_os_error().is_some() && error.kind() != io::ErrorKind::WouldBlock =>
        {
            Ok(0)
        }
        Err(error) => Err(error),
    }
}

/// Copies the datagrams out, and returns the number of buffers used. There must be one for each.
/// As with `UDP_GRO`, a run of like datagrams shares a buffer, for which quinn allocates only once.
fn fill<'a>(
    datagrams: impl Iterator<Item = &'a Datagram>,
    ipv6: bool,
    buffers: &mut [IoSliceMut<'_>],
    metas: &mut [RecvMeta],
) -> usize {
    let mut used = 0_usize;
    for datagram in datagrams {
        let show = |address, port| for_program(ipv6, datagram.interface, address, port);
        let mut meta = RecvMeta {
            addr: show(datagram.source.ip(), datagram.source.port()),
            len: datagram.payload.len(),
            stride: datagram.payload.len(),
            ecn: EcnCodepoint::from_bits(datagram.ecn),
            dst_ip: Some(show(datagram.destination, 0).ip()),
        };
        if let Some(last) = used.checked_sub(1)
            && continues(&metas[last], &meta)
            && let Some(room) = buffers[last][metas[last].len..].get_mut(..meta.len)
        {
            room.copy_from_slice(&datagram.payload);
            metas[last].len += meta.len;
        } else {
            meta.len = meta.len.min(buffers[used].len());
            buffers[used][..meta.len].copy_from_slice(&datagram.payload[..meta.len]);
            metas[used] = meta;
            used += 1;
        }
    }
    used
}

/// Whether the datagram `next` may be appended to `run`. Only a run's last datagram may be shorter.
fn continues(run: &RecvMeta, next: &RecvMeta) -> bool {
    (run.addr, run.dst_ip, run.ecn) == (next.addr, next.dst_ip, next.ecn)
        && (1..=run.stride).contains(&next.len)
        && run.len.is_multiple_of(run.stride)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The length and stride of each buffer of 250 bytes, for datagrams given as length, port and ECN.
    fn runs(datagrams: &[(usize, u16, u8)]) -> Vec<(usize, usize)> {
        let datagrams = Vec::from_iter(datagrams.iter().map(|&(len, port, ecn)| Datagram {
            payload: vec![0; len].into(),
            source: ([198, 51, 100, 2], port).into(),
            destination: [198, 51, 100, 1].into(),
            interface: 1,
            ecn,
        }));
        let (mut space, mut metas) = ([[0; 250]; 8], [RecvMeta::default(); 8]);
        let mut buffers = space.each_mut().map(|it| IoSliceMut::new(it));
        let used = fill(datagrams.iter(), false, &mut buffers, &mut metas);
        Vec::from_iter(metas[..used].iter().map(|it| (it.len, it.stride)))
    }

    #[test]
    fn a_run_ends_after_a_shorter_datagram_and_before_a_longer_or_empty_one() {
        let lengths = [50, 50, 20, 20, 30, 0, 0, 10].map(|len| (len, 1, 0));
        let expected = [(120, 50), (20, 20), (30, 30), (0, 0), (0, 0), (10, 10)];
        assert_eq!(runs(&lengths), expected);
    }

    #[test]
    fn a_run_has_one_sender_and_one_ecn_codepoint() {
        assert_eq!(runs(&[(50, 1, 2), (50, 2, 2), (50, 2, 3)]), [(50, 50); 3]);
    }

    #[test]
    fn only_a_datagram_that_is_larger_than_a_buffer_is_cut() {
        let lengths = [100, 100, 100, 300, 1].map(|len| (len, 1, 0));
        assert_eq!(runs(&lengths), [(200, 100), (100, 100), (250, 300), (1, 1)]);
    }
}
