//! Two stacks from `StackBuilder`, joined by queues in memory. These tests need no privileges.

#![cfg(target_os = "linux")]

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe};
use std::thread;
use std::time::Duration;

use usnet_sockets::devices::queue::{Capabilities, Queues, loopback};
use usnet_sockets::{Events, PollEntry, Stack, TcpListener, TcpStream, poll};

const BRIEF: Duration = Duration::from_millis(20);

/// The first has a background thread if `thread`, and the second always.
fn stacks(thread: bool) -> [Stack; 2] {
    let [(to_b, from_a), (to_a, from_b)] =
        [(); 2].map(|()| loopback(Capabilities::plain(1500), 64).unwrap());
    [(from_b, to_b, 1, thread), (from_a, to_a, 2, true)].map(|(receive, transmit, host, thread)| {
        let queues = Queues {
            receive: vec![receive],
            transmit: vec![transmit],
        };
        let options = format!("address=203.0.113.{host}/24");
        Stack::builder()
            .queues(queues, &options)
            .background_thread(thread)
            .build()
            .unwrap()
    })
}

fn pair(thread: bool) -> [TcpStream; 2] {
    let [a, b] = stacks(thread);
    let listener = b.listen("203.0.113.2:0").unwrap();
    [
        a.connect(listener.local_addr().unwrap()).unwrap(),
        listener.accept().unwrap().0,
    ]
}

/// Three connected pairs: ours with a background thread, ours without, and the kernel's.
fn each_kind() -> [[TcpStream; 2]; 3] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let kernels = [
        TcpStream::connect(listener.local_addr().unwrap()).unwrap(),
        listener.accept().unwrap().0,
    ];
    [pair(true), pair(false), kernels]
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

#[test]
fn a_stream_is_echoed_through_the_sockets_own_buffers() {
    for [ours, theirs] in each_kind() {
        thread::spawn(move || io::copy(&mut &theirs, &mut &theirs));
        let (sent, mut received) = (pattern(2_000_000), Vec::<u8>::new());
        thread::scope(|scope| {
            scope.spawn(|| {
                let mut rest = &sent[..];
                while !rest.is_empty() {
                    ours.write_no_copy(|room| (rest.read(room).unwrap(), ()))
                        .unwrap();
                }
                ours.shutdown(Shutdown::Write).unwrap();
            });
            let mut take_some = |bytes: &[u8]| {
                let len = bytes.len().min(5000);
                received.extend(&bytes[..len]);
                (len, len > 0)
            };
            while ours.read_no_copy(&mut take_some).unwrap() {}
        });
        assert!(received == sent);
    }
}

#[test]
fn a_no_copy_closure_is_not_called_on_an_error_and_its_panic_leaves_the_stream_intact() {
    for [mut ours, mut theirs] in each_kind() {
        ours.set_nonblocking(true).unwrap();
        let unread = ours.read_no_copy::<()>(|_| panic!("there is nothing"));
        assert_eq!(unread.unwrap_err().kind(), ErrorKind::WouldBlock);
        ours.set_nonblocking(false).unwrap();
        theirs.write_all(b"whole").unwrap();
        assert_eq!(ours.read_no_copy(|bytes| (0, bytes.len())).unwrap(), 5);
        assert!(panic::catch_unwind(|| ours.read_no_copy(|_| (6, ()))).is_err());
        assert!(
            panic::catch_unwind(AssertUnwindSafe(|| ours.write_no_copy::<()>(|_| panic!())))
                .is_err()
        );
        assert_eq!(ours.read(&mut [0; 9]).unwrap(), 5);

        ours.shutdown(Shutdown::Write).unwrap();
        let refused = ours.write_no_copy::<()>(|_| panic!("it is shut"));
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::BrokenPipe);
        assert_eq!(theirs.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn a_socket_call_within_a_closure_fails_instead_of_hanging() {
    let [ours, _theirs] = pair(true);
    let inner = ours.write_no_copy(|_| (0, (&ours).write(b"x"))).unwrap();
    assert_eq!(inner.unwrap_err().kind(), ErrorKind::Deadlock);
}

#[test]
fn poll_waits_for_a_socket_and_a_descriptor_together() {
    for [mut ours, mut theirs] in each_kind() {
        let (near, mut far) = UnixStream::pair().unwrap();
        let clone = ours.try_clone().unwrap();
        let mut entries = [
            PollEntry::new(&clone, Events::READABLE),
            PollEntry::new(near.as_fd(), Events::READABLE),
        ];
        let mut found = |timeout| {
            let count = poll(&mut entries, timeout).unwrap();
            (
                count,
                entries
                    .each_ref()
                    .map(|entry| entry.events() == Events::READABLE),
            )
        };
        assert_eq!(found(Some(BRIEF)), (0, [false, false]));
        thread::scope(|scope| {
            scope.spawn(|| theirs.write_all(b"x"));
            assert_eq!(found(None), (1, [true, false]));
        });
        far.write_all(b"x").unwrap();
        assert_eq!(found(None), (2, [true, true]));
        ours.read_exact(&mut [0]).unwrap();
        assert_eq!(found(None), (1, [false, true]));
    }
}

#[test]
fn without_a_thread_nothing_is_answered_until_the_stack_is_driven() {
    let [a, b] = stacks(false);
    let address = Box::leak(Box::new(a.listen("203.0.113.1:0").unwrap()))
        .local_addr()
        .unwrap();
    assert_eq!(
        b.connect_timeout(&address, BRIEF).unwrap_err().kind(),
        ErrorKind::TimedOut
    );
    let connecting = thread::spawn(move || {
        b.connect(address)
            .and_then(|stream| stream.set_zero_linger())
    });
    while !connecting.is_finished() {
        a.drive(BRIEF).unwrap();
    }
    connecting.join().unwrap().unwrap();
}

#[test]
fn dropping_the_last_socket_delivers_what_was_written() {
    for thread in [true, false] {
        let [mut ours, mut theirs] = pair(thread);
        let reader = thread::spawn(move || {
            let mut all = Vec::new();
            theirs.read_to_end(&mut all).map(|_| all)
        });
        ours.write_all(&pattern(1_000_000)).unwrap();
        drop(ours);
        assert!(reader.join().unwrap().unwrap() == pattern(1_000_000));
    }
}

#[test]
fn a_bad_description_is_an_error_that_says_why() {
    let fault = |builder: usnet_sockets::StackBuilder| builder.build().unwrap_err().to_string();
    let on_nothing = |options| Stack::builder().queues(Queues::default(), options);
    assert_eq!(
        fault(on_nothing("")),
        "StackBuilder: queues have no addresses to copy; give an address"
    );
    assert_eq!(
        fault(on_nothing("address=203.0.113.1/24")),
        "StackBuilder: the device has no transmit queue"
    );
    assert!(fault(Stack::builder().devices("tap:")).contains("a name is missing"));
}

#[test]
fn a_listener_can_be_dropped_within_a_closure() {
    let [a, b] = stacks(true);
    let listener = b.listen("203.0.113.2:0").unwrap();
    let mut theirs = a.connect(listener.local_addr().unwrap()).unwrap();
    let ours = listener.accept().unwrap().0;
    ours.write_no_copy(|_| (1, drop(listener))).unwrap();
    assert_eq!(theirs.read(&mut [0; 9]).unwrap(), 1);
}
