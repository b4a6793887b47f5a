//! Logging to standard error. Each event is exactly one line, even if it quotes untrusted text.

use std::fmt::{self, Display};
use std::io;
use std::sync::{LazyLock, OnceLock};

use tracing::{Event, Level};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Registry, reload};

/// systemd puts the device and inode of the journal's stream in this variable.
pub(crate) const JOURNAL_VARIABLE: &str = "JOURNAL_STREAM";

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();
/// Whether standard error is connected to the journal.
static IS_JOURNAL: LazyLock<bool> = LazyLock::new(|| {
    let stderr = nix::sys::stat::fstat(io::stderr());
    let stderr = stderr.map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    stderr.is_ok_and(|stderr| std::env::var(JOURNAL_VARIABLE) == Ok(stderr))
});

/// Escapes control characters, line breaks and bidirectional overrides.
pub fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '"' | '\'' | '\\' => escaped.push(c),
            _ => escaped.extend(c.escape_debug()),
        }
    }
    escaped
}

/// Starts logging, at the level `info`.
pub fn init() {
    LazyLock::force(&IS_JOURNAL);
    let (filter, handle) = reload::Layer::new(Targets::new().with_default(Level::INFO));
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr);
    // tracing would report a failed write with `eprintln!`, which panics if standard error is closed.
    let lines = lines.log_internal_errors(false).event_format(LineFormat);
    Registry::default().with(filter).with(lines).init();
    FILTER.get_or_init(|| handle);
}

/// Validates and normalises a filter, such as `debug` or `info,usnetd::supervisor=debug`.
pub(crate) fn parse_filter(text: &str) -> Result<String, String> {
    // `Targets` takes an unknown word as a module name, so a misspelt level would silence the log.
    let is_level = |word: &str| word.parse::<tracing::level_filters::LevelFilter>().is_ok();
    let is_known = |part: &str| part.contains('=') || part.starts_with("usnet") || is_level(part);
    let parts = Vec::from_iter(text.split(',').map(str::trim));
    if let Some(word) = parts.iter().find(|part| !is_known(part)) {
        let levels = "off, error, warn, info, debug and trace";
        return Err(format!("{word:?} is none of {levels}"));
    }
    let filter = parts.join(",");
    let parsed = filter.parse::<Targets>();
    parsed.map(|_| filter).map_err(|error| error.to_string())
}

/// Applies a filter that [`parse_filter`] has returned.
pub(crate) fn set_filter(filter: &str) {
    if let (Some(handle), Ok(targets)) = (FILTER.get(), filter.parse::<Targets>()) {
        let _ = handle.reload(targets);
    }
}

/// Formats the error with which a process exits. The caller prints it, bypassing the filter.
pub fn fatal_line(error: &impl Display) -> String {
    let start = if *IS_JOURNAL { "<3>" } else { "usnetd: " };
    format!("{start}{}\n", printable(&error.to_string()))
}

struct LineFormat;

impl<S, N> FormatEvent<S, N> for LineFormat
where
    S: tracing::Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let level = *event.metadata().level();
        if *IS_JOURNAL {
            // The journal adds the time, and reads the syslog priority from a prefix (sd-daemon(3)).
            let priority = match level {
                Level::ERROR => 3,
                Level::WARN => 4,
                Level::INFO => 6,
                _ => 7,
            };
            write!(line, "<{priority}>")?;
        } else {
            SystemTime.format_time(&mut line)?;
            write!(line, " {level:>5} ")?;
        }
        let mut text = String::new();
        context.format_fields(Writer::new(&mut text), event)?;
        writeln!(line, "{}", printable(&text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_control_a_terminal_or_forge_a_line() {
        assert_eq!(
            printable("a\n<3>\x1b[2J\u{9b}\u{202e} \"gr\u{fc}n\""),
            "a\\n<3>\\u{1b}[2J\\u{9b}\\u{202e} \"gr\u{fc}n\""
        );
    }
}
