//! Two stacks echo data over a simulated link.

use std::net::Shutdown;

use super::*;

/// Echoes `len` bytes, closes from both sides, and returns the virtual time that it took.
fn echo([server, client]: [&str; 2], medium: Medium, len: usize) -> Duration {
    let mut hosts = [
        Host::new([server, client], [HOST_MAC, PEER_MAC], medium),
        Host::new(
            [client, server],
            [PEER_MAC, HOST_MAC],
            Medium {
                seed: !medium.seed,
                ..medium
            },
        ),
    ];
    let start = hosts[0].now;
    let listener = hosts[0].stack.listen(&[hosts[0].address], PORT);
    let dialled = hosts[1].dial(&[40_000]).unwrap();
    let data: Vec<u8> = (0..len).map(|index| (index % 251) as u8).collect();
    let (mut unsent, mut echoed, mut in_server) = (&data[..], Vec::new(), Vec::new());
    let (mut accepted, mut finished) = (None, false);

    while !finished {
        let [server, client] = &mut hosts;
        let before = (unsent.len(), echoed.len(), in_server.len());
        if !unsent.is_empty()
            && client
                .stack
                .poll_connected(&dialled, Waker::noop())
                .is_ready()
        {
            unsent = &unsent[client.write(&dialled, unsent).unwrap()..];
            if unsent.is_empty() {
                client
                    .stack
                    .shutdown(client.now, &dialled, Shutdown::Write)
                    .unwrap();
            }
        }
        accepted = accepted.or_else(|| accept(&listener));
        if let Some(socket) = &accepted {
            if in_server.is_empty() {
                match server.read(socket).map(Result::unwrap) {
                    Some(bytes) if bytes.is_empty() => {
                        server.stack.close(server.now, &accepted.take().unwrap())
                    }
                    bytes => in_server = bytes.unwrap_or_default(),
                }
            } else {
                in_server.drain(..server.write(socket, &in_server).unwrap());
            }
        }
        if let Some(bytes) = client.read(&dialled).map(Result::unwrap) {
            finished = bytes.is_empty();
            echoed.extend(bytes);
        }

        let (down, up) = (server.take_sent(), client.take_sent());
        let idle = down.is_empty()
            && up.is_empty()
            && before == (unsent.len(), echoed.len(), in_server.len());
        client.deliver(down);
        server.deliver(up);
        let mut now = server.now + Duration::from_micros(100);
        let deadline = hosts
            .iter()
            .filter_map(|host| host.stack.handle_timers(host.now))
            .min();
        if idle && !finished && hosts.iter_mut().all(|host| host.sent.prepare_to_sleep()) {
            now = now.max(deadline.expect("stalled with no timer"));
        }
        hosts.iter_mut().for_each(|host| host.now = now);
        assert!(
            now - start < Duration::from_secs(600),
            "seed {} stalled after {} bytes",
            medium.seed,
            echoed.len()
        );
    }
    assert!(echoed == data, "the echo differs");
    hosts[0].now - start
}

#[test]
fn megabytes_are_echoed_with_and_without_offloads_and_never_wait_for_a_timeout() {
    for addresses in [V4, V6] {
        for capabilities in [Capabilities::plain(1500), Capabilities::offloading(1500)] {
            let took = echo(
                addresses,
                Medium {
                    capabilities,
                    ..Medium::default()
                },
                3_000_000,
            );
            assert!(took < Duration::from_secs(1), "{took}");
        }
    }
}

#[test]
fn a_full_queue_delays_frames_and_loses_none() {
    let took = echo(
        V4,
        Medium {
            capacity: 8,
            ..Medium::default()
        },
        500_000,
    );
    assert!(took < Duration::from_secs(1), "{took}");
}

#[test]
fn data_survives_loss_duplication_and_reordering() {
    let faults = Faults {
        loss: 0.02,
        duplication: 0.02,
        reordering: 0.05,
    };
    for seed in 0..40 {
        echo(
            [V4, V6][seed as usize % 2],
            Medium {
                faults,
                seed,
                ..Medium::default()
            },
            200_000,
        );
    }
}

#[test]
fn any_buffer_size_and_a_reduced_mtu_work() {
    for buffer_len in [1024, 65_535, 65_536, 500_000] {
        let limits = Limits {
            buffer_len,
            backlog: 1,
            mtu_reduction: 100,
        };
        echo(
            V4,
            Medium {
                limits,
                capabilities: Capabilities::plain(1400),
                ..Medium::default()
            },
            300_000,
        );
    }
}
