//! Tokio's sockets, on the current-thread and the multi-thread runtime.

mod datagrams;
mod halves;
mod streams;

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest, ReadBuf};
use tokio::runtime::Builder;
use tokio::time::timeout;
use usnet_tests::pattern::pattern;

use super::super::tokio_net::{self, TcpListener, TcpSocket, TcpStream, UdpSocket};
use super::PeerStream;
use crate::fixture::{Fixture, SHORT_TIMEOUT, reset};

macro_rules! run_scenarios {
    ($fixture:expr, $($scenario:path),+ $(,)?) => {$(
        println!("{}", stringify!($scenario));
        $scenario($fixture).await;
    )+};
}

use run_scenarios;

pub(super) fn all(s: &Fixture) {
    for mut builder in [Builder::new_current_thread(), Builder::new_multi_thread()] {
        let runtime = builder.worker_threads(2).enable_all().build().unwrap();
        runtime.block_on(async {
            streams::all(s).await;
            halves::all(s).await;
            datagrams::all(s).await;
        });
    }
}

/// Checks at compile time that the future can be spawned.
fn is_send<F: Future + Send>(future: F) -> F {
    future
}

/// Whether a task that repeats `call`, which never has to wait, lets another run within 1000 calls.
async fn yields(mut call: impl AsyncFnMut()) -> bool {
    let has_run = AtomicBool::new(false);
    let busy = async {
        for _ in 0..1000 {
            call().await;
        }
        has_run.load(Ordering::SeqCst)
    };
    tokio::join!(biased; busy, async { has_run.store(true, Ordering::SeqCst) }).0
}
