//! The TOML file. Each key stands for an option, and its values are read as that option's are.

use std::error::Error;
use std::path::Path;

use clap::{Arg, ArgAction, Command, CommandFactory};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::Flags;

/// The arguments that are no settings.
const NOT_KEYS: [&str; 5] = ["config", "check", "release", "shield", "role"];

/// One key of the file.
pub(super) struct Entry {
    /// The id of its option.
    pub(super) option: String,
    /// The file, the line and the key, for messages.
    pub(super) place: String,
    /// What says the same on a command line.
    pub(super) arguments: Vec<String>,
}

pub(super) fn read(path: &Path, text: &str) -> Result<Vec<Entry>, String> {
    let line_at = |offset: usize| text.bytes().take(offset).filter(|&b| b == b'\n').count() + 1;
    let place = |offset, key: &str| format!("{}:{}: {key}", path.display(), line_at(offset));
    let table = DeTable::parse(text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let lines = Vec::from_iter(text.lines().take(line_at(offset)));
        let keys = lines.iter().filter(|line| !line.trim().starts_with('#'));
        let key = keys.rev().find_map(|line| line.split_once('='));
        let key = key.map_or("expected key = value", |(key, _)| key.trim());
        format!("{}: {}", place(offset, key), error.message())
    })?;
    let mut keys = Vec::from_iter(table.get_ref());
    keys.sort_by_key(|(key, _)| key.span().start);

    let (command, mut entries) = (Flags::command(), Vec::<Entry>::new());
    let mut parser = command.clone();
    for (key, value) in keys {
        let (here, key) = (place(key.span().start, key.get_ref()), key.get_ref());
        let option = option_for(&command, key).map_err(|fault| format!("{here}: {fault}"))?;
        let id = option.get_id().as_str();
        if let Some(earlier) = entries.iter().find(|entry| entry.option == id) {
            return Err(format!("{here}: it is set already, at {}", earlier.place));
        }
        let at = |value: &Spanned<_>, fault| format!("{}: {fault}", place(value.span().start, key));
        let items = match value.get_ref() {
            DeValue::Array(items) if items.len() < 2 || is_list(option) => &items[..],
            DeValue::Array(_) => return Err(at(value, "expected one value, not a list".into())),
            _ => std::slice::from_ref(value),
        };
        let mut arguments = Vec::new();
        for item in items {
            let argument = argument(option, item.get_ref()).map_err(|fault| at(item, fault))?;
            arguments.extend(argument.map(|argument| (item, argument)));
        }
        // Each run of the parser is slow, so a long list is searched only where it has a fault.
        for part in arguments.chunks(256) {
            if check(&mut parser, part.iter().map(|it| &it.1)).is_err() {
                for (item, argument) in part {
                    check(&mut parser, [argument]).map_err(|fault| at(item, fault))?;
                }
            }
        }
        let arguments = arguments.into_iter().map(|it| it.1).collect();
        entries.push(Entry {
            option: id.into(),
            place: here,
            arguments,
        });
    }
    Ok(entries)
}

fn is_list(option: &Arg) -> bool {
    matches!(option.get_action(), ArgAction::Append)
}

/// A key is its option's name with underscores, in the singular or the plural.
fn option_for<'a>(command: &'a Command, key: &str) -> Result<&'a Arg, String> {
    let options = || {
        let all = command.get_arguments();
        let all = all.filter(|option| !NOT_KEYS.contains(&option.get_id().as_str()));
        all.filter_map(|option| Some((option.get_long()?.replace('-', "_"), option)))
    };
    let key = key.to_lowercase().replace('-', "_");
    let is_it = |name: &str| matches!(key.strip_prefix(name), Some("" | "s" | "es"));
    if let Some((_, option)) = options().find(|(name, _)| is_it(name)) {
        return Ok(option);
    }
    let scored = options().map(|(name, _)| (strsim::jaro(&name, &key), name));
    let nearest = scored.max_by(|one, other| one.0.total_cmp(&other.0));
    Err(match nearest.filter(|&(likeness, _)| likeness > 0.8) {
        Some((_, name)) => format!("unknown key; did you mean {name}?"),
        None => "unknown key; the keys are the options of `usnetd --help`".into(),
    })
}

/// `None` leaves the option out.
fn argument(option: &Arg, value: &DeValue<'_>) -> Result<Option<String>, String> {
    let flag = format!("--{}", option.get_long().unwrap_or_default());
    let is_switch = !option.get_action().takes_values();
    let may_be_bare = option.get_num_args().is_some_and(|n| n.min_values() == 0);
    let text = match value {
        DeValue::Boolean(on) if is_switch || may_be_bare => return Ok(on.then_some(flag)),
        _ if is_switch => return Err("expected true or false, without quotes".into()),
        DeValue::String(text) if is_list(option) => text.trim().trim_end_matches(',').into(),
        DeValue::String(text) => text.trim().to_owned(),
        DeValue::Integer(number) if option.get_id() == "allow_kernel" => {
            return Err(format!(
                "{number} would be an IP protocol; write \"tcp:{number}\" for a port, or \"proto:{number}\""
            ));
        }
        DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())
            .map_err(|error| error.to_string())?
            .to_string(),
        other => return Err(format!("expected text, and found {}", other.type_str())),
    };
    match text.is_empty() {
        true => Err("it is empty; leave the key out instead".into()),
        false => Ok(Some(format!("{flag}={text}"))),
    }
}

fn check<'a>(
    parser: &mut Command,
    arguments: impl IntoIterator<Item = &'a String>,
) -> Result<(), String> {
    use clap::error::ContextKind::{InvalidValue, ValidValue};
    let arguments = arguments.into_iter().map(String::as_str);
    let Err(error) = parser.try_get_matches_from_mut(["usnetd"].into_iter().chain(arguments))
    else {
        return Ok(());
    };
    Err(
        match (
            error.source(),
            error.get(InvalidValue),
            error.get(ValidValue),
        ) {
            (Some(cause), ..) => cause.to_string(),
            (_, Some(given), Some(valid)) => format!("\"{given}\" is none of {valid}"),
            _ => error.kind().to_string(),
        },
    )
}
