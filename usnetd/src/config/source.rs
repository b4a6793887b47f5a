//! What the settings are read from: the command line, and the text of the file that it names.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use usnet_sys::Context;

use super::Flags;

const MAX_FILE_LEN: u64 = 1 << 20;

/// A file's text, without a byte order mark and with Unix line endings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ConfigFile {
    pub(super) path: PathBuf,
    pub(super) text: String,
}

impl ConfigFile {
    /// Reads the file that the flags name, if they do.
    pub(crate) fn named_by(flags: &Flags) -> io::Result<Option<Self>> {
        flags.config.as_deref().map(Self::read).transpose()
    }

    pub(crate) fn is_named_by(&self, flags: &Flags) -> bool {
        flags.config.as_ref() == Some(&self.path)
    }

    /// The file as it is now.
    pub(crate) fn read_again(&self) -> io::Result<Self> {
        Self::read(&self.path)
    }

    fn read(path: &Path) -> io::Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes))
            .and_then(|_| Self::decode(path, &bytes))
            .context(path.display())
    }

    pub(super) fn decode(path: &Path, bytes: &[u8]) -> io::Result<Self> {
        // A comment in another encoding does no harm.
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

/// All that one configuration is made from.
pub(super) struct Source<'a> {
    /// The command line, without the program's name.
    pub(super) arguments: Vec<OsString>,
    pub(super) document: Option<ConfigFile>,
    pub(super) variable: &'a dyn Fn(&str) -> Option<String>,
}
