//! The budget, and buffers that come and go.

use usnet_stack::memory::CONNECTION_COST;

use super::network::{Network, delay};
use super::*;

#[test]
fn buffers_shrink_back_within_seconds_of_the_last_byte() {
    let mut network = Network::new(V4, Setup::default(), delay(10), 0);
    network
        .connect([5_000_000; 2])
        .iter_mut()
        .for_each(|end| end.keeps_open = true);
    network.run_until(Duration::from_secs(10), |network| {
        network.connections[0][0].read == 5_000_000
    });
    assert!(network.hosts[0].memory() > 1 << 20);
    network.run(5);
    assert_eq!(
        network.hosts.each_ref().map(Host::memory),
        [CONNECTION_COST; 2]
    );
    assert_eq!(network.hosts[0].run_timers(), None);
}

#[test]
fn peers_that_never_read_stay_within_the_budget_and_a_new_connection_is_still_served() {
    let budget = 4 << 20;
    let mut network = Network::new(
        V4,
        limited(Limits {
            memory: budget,
            ..Limits::default()
        }),
        delay(1),
        0,
    );
    (0..100).for_each(|_| {
        network
            .connect([300_000; 2])
            .iter_mut()
            .for_each(|end| end.paused = true)
    });
    let mut most = 0;
    network.run_until(Duration::from_secs(5), |network| {
        most = network
            .hosts
            .iter()
            .map(Host::memory)
            .fold(most, usize::max);
        false
    });
    assert!((budget / 2..=budget).contains(&most), "{most}");

    network.connect([100_000; 2]);
    let is_served = |network: &Network| {
        network.connections[100]
            .iter()
            .all(|end| end.read == 100_000)
    };
    network.run_until(Duration::from_secs(10), is_served);
    assert!(is_served(&network));
    network
        .connections
        .iter_mut()
        .flatten()
        .for_each(|end| end.paused = false);
    network.complete();
}

/// Two hosts with 16 MB each, 2 ms apart.
fn short_of_memory() -> Network {
    let limits = Limits {
        memory: 16 << 20,
        ..Limits::default()
    };
    Network::new(V4, limited(limits), delay(1), 0)
}

#[test]
fn many_stalled_connections_leave_a_new_one_room_for_a_large_window() {
    for stuck_end in [0, 1] {
        let mut network = short_of_memory();
        // Only the server is short of memory.
        network.hosts[1].memory.set_budget(1 << 30);
        for _ in 0..400 {
            let ends = network.connect([0; 2]);
            (ends[stuck_end].paused, ends[1 - stuck_end].to_write) = (true, 400_000);
        }
        network.run(5);
        network.connect([1_000_000, 0]);
        let took = network.run_until(Duration::from_secs(10), |network| {
            network.connections[400][1].read == 1_000_000
        });
        // Buffers of 2 KB take 980 ms.
        assert!(took < Duration::from_millis(400), "{stuck_end}: {took}");
    }
}

#[test]
fn many_busy_connections_share_the_buffers() {
    let mut network = short_of_memory();
    network.hosts[1].memory.set_budget(1 << 30);
    (0..200).for_each(|_| _ = network.connect([usize::MAX, 0]));
    network.run_until(Duration::from_millis(40), |_| false);
    let slowest = network.connections.iter().map(|ends| ends[1].read).min();
    // Buffers of 2 KB carry 40 KB in those 20 round trips.
    assert!(slowest > Some(80_000), "{slowest:?}");
}

#[test]
fn a_connection_beyond_the_budget_waits_if_incoming_and_fails_if_outgoing() {
    let mut script = Script::with(
        V4,
        limited(Limits {
            memory: CONNECTION_COST,
            ..Limits::default()
        }),
    );
    let first = script.open();
    let reset = script.segment(RST);
    script.peer_port += 1;
    script.handshake();
    assert_eq!(script.host.counts(), [1, 1, 0]);
    let error = script
        .host
        .connect_to(script.host.peer, &[1])
        .err()
        .unwrap();
    assert_eq!(error, nix::errno::Errno::ENOBUFS);

    script.exchange(&reset);
    script.host.close(first);
    script.send(ACK, b"");
    assert!(script.host.accept().is_some());
}

#[test]
fn buffers_are_resized_in_every_state_in_which_data_can_wait() {
    // Whether we send a FIN first, whether that is acknowledged, and whether the peer sends a FIN.
    for (first, acknowledged, peer_finishes) in [
        (false, false, true),
        (true, false, false),
        (true, true, false),
        (true, false, true),
    ] {
        let (mut script, socket) = Script::established();
        if first {
            script.host.shutdown_write(&socket);
        }
        script.acknowledge(acknowledged.into());
        script.send(if peer_finishes { FIN } else { ACK }, pattern(0, 40_000));
        script.host.shutdown_write(&socket);
        script.host.read_into(&socket, &mut [0; 39_000]);
        script.host.wait(5);
        assert_eq!(script.host.memory(), CONNECTION_COST);
        script.acknowledge((!acknowledged).into());
        script.send(if peer_finishes { ACK } else { FIN }, b"");
        assert_eq!(
            script.host.read(&socket),
            Some(Ok(pattern(39_000, 1000).into()))
        );
        assert_eq!(script.host.counts(), [0, 0, first.into()]);
    }
}

#[test]
fn single_bytes_beyond_gaps_cannot_take_the_buffers_of_others() {
    let budget = 16 << 20;
    let mut script = Script::with(
        V4,
        limited(Limits {
            memory: budget,
            ..Limits::default()
        }),
    );
    for port in 1..=300 {
        script.peer_port = port;
        script.handshake();
        script.exchange(&script.data(ACK, 65_000..65_001));
    }
    let buffers = script.host.memory() - 300 * CONNECTION_COST;
    assert!((budget / 4..budget / 4 + 70_000).contains(&buffers));
    script.peer_port = 999;
    script.handshake();
    let ack = script.send(ACK, &[0; 60_000]).remove(0);
    assert_eq!(ack.acknowledgement, script.sequence);
    script.host.wait(5);
    assert!(script.host.memory() < 301 * CONNECTION_COST + budget / 4);
}

#[test]
fn a_peer_that_reads_by_the_byte_keeps_an_orphan_alive_only_while_memory_is_ample() {
    for (budget, open) in [(1 << 30, 4), (1 << 20, 0)] {
        let mut script = Script::with(
            V4,
            limited(Limits {
                memory: budget,
                ..Limits::default()
            }),
        );
        let mut acks = [1, 2, 3, 4].map(|port| {
            script.peer_port = port;
            let socket = script.open();
            script.host.write(&socket, pattern(0, CHUNK)).unwrap();
            script.host.close(socket);
            script.take_sent();
            script.segment(ACK)
        });
        for _ in 0..5 {
            script.after(50_000);
            for ack in &mut acks {
                ack.acknowledgement = ack.acknowledgement.wrapping_add(1);
                script.exchange(ack);
            }
        }
        assert_eq!(script.host.counts()[1], open);
    }
}
