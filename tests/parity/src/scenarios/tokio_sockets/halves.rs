//! The halves of Tokio's stream.

use std::io::{IoSlice, IoSliceMut, Read, Write};

use super::super::read;
use super::streams::{pair, text};
use super::tokio_net::tcp::{OwnedReadHalf, OwnedWriteHalf, ReadHalf, ReuniteError, WriteHalf};
use super::*;

pub(super) async fn all(s: &Fixture) {
    run_scenarios!(s, borrowed_and_owned, owned);
}

/// Calls every method of a stream's two halves, borrowed or owned.
macro_rules! use_halves {
    ($s:ident, $reader:ident, $writer:ident, $theirs:ident) => {
        print_result!(
            $writer.writable().await,
            $writer.ready(Interest::WRITABLE).await,
            $writer.try_write(b"a")
        );
        print_result!(
            $writer.try_write_vectored(&[IoSlice::new(b"b")]),
            $writer.write_vectored(&[IoSlice::new(b"c")]).await
        );
        print_result!(
            $writer.write(b"d").await,
            $writer.flush().await,
            $writer.shutdown().await
        );
        print_result!(
            $s.on_peer(|| $theirs.read_to_end(&mut Vec::new())),
            $theirs.write(b"12345")
        );
        print_result!(
            $reader.readable().await,
            $reader.ready(Interest::READABLE).await,
            $reader.peek(&mut [0; 2]).await
        );
        print_result!(
            poll_fn(|cx| $reader.poll_peek(cx, &mut ReadBuf::new(&mut [0]))).await,
            $reader.try_read(&mut [0])
        );
        print_result!(
            $reader.try_read_vectored(&mut [IoSliceMut::new(&mut [0])]),
            $reader.try_read_buf(&mut &mut [0][..])
        );
        print_result!(
            text(&mut $reader).await,
            $reader.as_ref().nodelay(),
            $writer.as_ref().nodelay()
        );
        check!($reader.local_addr().unwrap() == $writer.local_addr().unwrap());
        check!($reader.peer_addr().unwrap() == $writer.peer_addr().unwrap());
        check!(format!("{:?}", $reader).contains(&$reader.peer_addr().unwrap().to_string()));
    };
}

async fn borrowed_and_owned(s: &Fixture) {
    let (mut ours, mut theirs) = pair(s).await;
    let (mut reader, mut writer): (ReadHalf<'_>, WriteHalf<'_>) = ours.split();
    use_halves!(s, reader, writer, theirs);
    let (ours, mut theirs) = pair(s).await;
    let (mut reader, mut writer) = ours.into_split();
    use_halves!(s, reader, writer, theirs);
}

async fn owned(s: &Fixture) {
    let ((first, mut theirs), (second, other_theirs)) = (pair(s).await, pair(s).await);
    let ((reader, writer), (other_reader, other_writer)) =
        (first.into_split(), second.into_split());
    let mismatch = reader.reunite(other_writer).unwrap_err();
    print_value!(mismatch.to_string());
    let ReuniteError(reader, other_writer) = mismatch;
    let (mut reader, mut writer): (OwnedReadHalf, OwnedWriteHalf) =
        writer.reunite(reader).unwrap().into_split();
    let echo = tokio::spawn(async move { tokio::io::copy(&mut reader, &mut writer).await });
    let feeder = theirs.try_clone().unwrap();
    std::thread::spawn(move || {
        (&feeder)
            .write_all(&pattern(5 << 20))
            .and_then(|()| feeder.shutdown(std::net::Shutdown::Write))
    });
    let checker = std::thread::spawn(move || {
        let mut all = Vec::new();
        theirs
            .read_to_end(&mut all)
            .map(|_| all == pattern(5 << 20))
    });
    print_result!(echo.await.unwrap(), s.on_peer(|| checker.join().unwrap()));

    other_writer.forget();
    print_result!(
        other_reader.as_ref().try_write(b"still open"),
        s.on_peer(|| read(&other_theirs))
    );
    let (ours, other_theirs) = pair(s).await;
    let (_reader, writer) = ours.into_split();
    drop(writer);
    print_result!(s.on_peer(|| read(&other_theirs)));
}
