//! Writes frames to a pcap file, on a thread of its own so that a slow disk holds no traffic up.

use std::fs::File;
use std::io::{self, BufWriter};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use usnet_devices::MAX_FRAME_LEN;

/// The most frames on their way to the file.
const BACKLOG: usize = 1024;

/// A handle on the capture file.
#[derive(Clone)]
pub(super) struct Capture {
    frames: mpsc::SyncSender<(Duration, Vec<u8>)>,
    /// Written, and lost.
    counts: Arc<[AtomicU64; 2]>,
}

impl Capture {
    pub(super) fn start(file: File) -> io::Result<Self> {
        let header = PcapHeader {
            snaplen: MAX_FRAME_LEN as u32,
            ..PcapHeader::default()
        };
        let mut writer =
            PcapWriter::with_header(BufWriter::new(file), header).map_err(io::Error::other)?;
        writer.flush().map_err(io::Error::other)?;
        let (frames, backlog) = mpsc::sync_channel::<(Duration, Vec<u8>)>(BACKLOG);
        let capture = Self {
            frames,
            counts: Arc::default(),
        };
        let counts = Arc::clone(&capture.counts);
        let mut write = move || -> Result<(), Box<dyn std::error::Error>> {
            for first in &backlog {
                let mut written = 0;
                for (time, frame) in [first].into_iter().chain(backlog.try_iter().take(BACKLOG)) {
                    writer.write_packet(&PcapPacket::new(time, frame.len() as u32, &frame)?)?;
                    written += 1;
                }
                writer.flush()?;
                counts[0].fetch_add(written, Ordering::Relaxed);
            }
            Ok(())
        };
        std::thread::Builder::new()
            .name("usnetd-capture".into())
            .spawn(move || {
                if let Err(error) = write() {
                    tracing::error!("the capture has stopped: {error}");
                }
            })?;
        Ok(capture)
    }

    pub(super) fn record(&self, frame: &[u8]) {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        if self.frames.try_send((time, frame.into())).is_err() {
            self.counts[1].fetch_add(1, Ordering::Relaxed);
        }
    }

    pub(super) fn counts(&self) -> impl Iterator<Item = (String, u64)> {
        ["written", "lost"]
            .into_iter()
            .zip(&*self.counts)
            .map(|(name, count)| (name.into(), count.load(Ordering::Relaxed)))
    }
}
