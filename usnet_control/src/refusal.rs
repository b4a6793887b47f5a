//! The error with which the daemon refuses a request.

use std::io::{self, ErrorKind};

use serde::{Deserialize, Serialize};

/// Why a request was refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    /// The kind of error, for programs to match on.
    pub code: Code,
    /// The explanation, for people to read.
    pub message: String,
}

impl Refusal {
    /// The message is cut to 400 characters, since it may quote a request of any length.
    pub fn new(code: Code, message: impl ToString) -> Self {
        Self {
            code,
            message: message.to_string().chars().take(400).collect(),
        }
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        let full = error.kind() == ErrorKind::QuotaExceeded;
        Self::new(if full { Code::Limit } else { Code::Failed }, error)
    }
}

/// The kinds of refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Code {
    /// The request is malformed, or not allowed in the connection's current state.
    Invalid,
    /// The daemon does not speak the client's version.
    Version,
    /// There is no such interface or claim.
    NotFound,
    /// Someone else has the port.
    InUse,
    /// The client lacks permission.
    Denied,
    /// A table is full.
    Limit,
    /// Anything else, including codes that a later daemon adds.
    #[serde(other)]
    Failed,
}

impl From<Code> for ErrorKind {
    fn from(code: Code) -> Self {
        match code {
            Code::Invalid => Self::InvalidInput,
            Code::Version => Self::Unsupported,
            Code::NotFound => Self::NotFound,
            Code::InUse => Self::AddrInUse,
            Code::Denied => Self::PermissionDenied,
            Code::Limit => Self::QuotaExceeded,
            Code::Failed => Self::Other,
        }
    }
}
