//! Reads the configuration file's text.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use usnet_sys::Context;

use super::location::excerpt;

const MAX_FILE_LEN: u64 = 1 << 20;

/// A configuration file's path and text. The state file stores one, so the field names must stay.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ConfigFile {
    pub(crate) path: PathBuf,
    /// Without a byte order mark, and with Unix line endings.
    pub(super) text: String,
}

impl ConfigFile {
    pub(crate) fn read(path: &Path) -> io::Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes))
            .and_then(|_| Self::decode(path, &bytes))
            .context(excerpt(&path.to_string_lossy()))
    }

    pub(super) fn decode(path: &Path, bytes: &[u8]) -> io::Result<Self> {
        // Lossy, so that a comment in another encoding does not make the file invalid.
        let text = String::from_utf8_lossy(bytes);
        let text = text.trim_start_matches('\u{feff}');
        if bytes.len() as u64 > MAX_FILE_LEN || text.contains('\0') {
            return Err(io::Error::other("expected at most 1 MiB of UTF-8 text"));
        }
        Ok(Self {
            path: path.into(),
            text: text.replace("\r\n", "\n").replace('\r', "\n"),
        })
    }
}
