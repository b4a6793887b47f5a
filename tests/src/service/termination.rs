//! `write-and-end ADDRESS BYTES HOW` writes the pattern. HOW says what it does next:
//!
//! - `read` waits for a byte and returns. So do `handler-first` and `handler-later`, which install
//!   a SIGTERM handler before or after the library starts, and `fork`, whose child raises SIGTERM.
//! - `exit` and `abort` call those functions, and `overflow` overflows a stack.
//! - `abort-locked` and `hang-locked` abort or hang inside `read_no_copy`, which holds the socket's
//!   lock.

use std::hint::black_box;
use std::io::{self, Read, Write};
use std::{process, thread};

use nix::sys::signal::{Signal, raise};
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use usnet_sockets::TcpStream;
use usnet_sys::lifecycle::in_forked_child;
use usnet_tests::pattern::pattern;

pub(super) fn run(address: &str, bytes: &str, how: &str) -> io::Result<()> {
    let _first = (how == "handler-first").then(handle_sigterm).transpose()?;
    let mut stream = TcpStream::connect(address)?;
    let _later = (how == "handler-later").then(handle_sigterm).transpose()?;
    stream.write_all(&pattern(bytes.parse().map_err(io::Error::other)?))?;
    println!("written");
    match how {
        "exit" => process::exit(0),
        "abort" => process::abort(),
        "overflow" => drop(thread::spawn(|| recurse(0)).join()),
        "abort-locked" => stream.read_no_copy(|_| process::abort())?,
        "hang-locked" => stream.read_no_copy(|_| {
            println!("locked");
            loop {
                thread::park();
            }
        })?,
        "fork" => {
            let status = in_forked_child(|| raise(Signal::SIGTERM).map_or(1, |()| 0))?;
            println!("{status:?}");
        }
        _ => {}
    }
    stream.read_exact(&mut [0])
}

fn handle_sigterm() -> io::Result<Runtime> {
    let runtime = Runtime::new()?;
    let mut signals = runtime.block_on(async { signal(SignalKind::terminate()) })?;
    runtime.spawn(async move {
        for count in 1..=2 {
            signals.recv().await;
            println!("handled {count}");
        }
    });
    Ok(runtime)
}

fn recurse(depth: u64) -> u64 {
    match black_box(depth) {
        u64::MAX => 0,
        _ => black_box(recurse(depth + 1)) + 1,
    }
}
