//! Deserialises a TOML file into [`RawSettings`].
//!
//! A key can be spelt in several ways, and a value written in several forms. Both are normalised
//! first, keeping their spans, so that serde sees only field names, booleans, strings and arrays of
//! strings.

use std::io;

use clap::{Arg, ArgAction, Args, Command};
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer, Error};

use super::file::ConfigFile;
use super::location::{Location, Locations, excerpt};
use super::settings::{PROTOTYPE_SOCKET, RawSettings};

/// The Jaro similarity above which a known key is suggested for an unknown one.
const MIN_SIMILARITY: f64 = 0.8;

type Value<'a> = Spanned<DeValue<'a>>;

pub(super) fn read(file: &ConfigFile) -> io::Result<(RawSettings, Locations)> {
    let table = DeTable::parse(&file.text).map_err(|error| syntax_error(file, &error))?;
    let mut entries = Vec::from_iter(table.get_ref());
    entries.sort_by_key(|(key, _)| key.span().start);
    // An error at a byte offset belongs to the last entry that starts before it. The span of a
    // `[table]` starts at its bracket, before its key.
    let locate = |offset| {
        let entry = (entries.iter())
            .rfind(|(key, value)| key.span().start.min(value.span().start) <= offset);
        let key = entry.map_or("", |(key, _)| key.get_ref());
        Location::key(&file.path, line_at(file, offset), key)
    };

    let options = RawSettings::augment_args(Command::new("usnetd"));
    let (mut general, mut capture) = (DeTable::new(), DeTable::new());
    let mut locations = Locations::new();
    for (key, value) in &entries {
        let here = locate(key.span().start);
        let option = find_option(&options, key.get_ref()).map_err(|why| here.error(why))?;
        let field = option.get_id().as_str();
        if let Some(earlier) = locations.insert(field.into(), here.clone()) {
            return Err(here.error(format!("it is set already, at {earlier}")));
        }
        let value = normalise(option, value).map_err(|why| locate(why.span().start).error(why))?;
        let table = match key_name(option).starts_with("pcap_") {
            true => &mut capture,
            false => &mut general,
        };
        table.extend(value.map(|value| (Spanned::new(key.span(), field.into()), value)));
    }
    let input = |table| Deserializer::from(Spanned::new(0..0, table));
    let located =
        |error: Error| locate(error.span().unwrap_or_default().start).error(error.message());
    let capture = Deserialize::deserialize(input(capture)).map_err(located)?;
    let general = RawSettings::deserialize(input(general)).map_err(located)?;
    let settings = RawSettings { capture, ..general };
    Ok((settings, locations))
}

fn line_at(file: &ConfigFile, offset: usize) -> usize {
    let before = file.text.bytes().take(offset);
    before.filter(|&byte| byte == b'\n').count() + 1
}

/// Locates a syntax error. The parser names no key, so the last one up to the error is used.
fn syntax_error(file: &ConfigFile, error: &Error) -> io::Error {
    let line = line_at(file, error.span().unwrap_or_default().start);
    let lines = file.text.lines().take(line);
    let lines = lines.filter(|line| !line.trim().starts_with('#'));
    let assignment = lines.filter_map(|line| line.split_once('=')).last();
    let key = assignment.map_or("expected key = value", |(key, _)| key.trim());
    Location::key(&file.path, line, key).error(error.message())
}

fn key_name(option: &Arg) -> String {
    option.get_long().unwrap_or_default().replace('-', "_")
}

/// A key is a flag's name in any case, with dashes or underscores, in the singular or the plural.
fn find_option<'a>(options: &'a Command, key: &str) -> Result<&'a Arg, String> {
    let key = excerpt(key).to_lowercase().replace('-', "_");
    let matches =
        |option: &&Arg| matches!(key.strip_prefix(&key_name(option)), Some("" | "s" | "es"));
    options.get_arguments().find(matches).ok_or_else(|| {
        let names = options.get_arguments().map(key_name);
        let scored = names.map(|name| (strsim::jaro(&name, &key), name));
        let similar = scored.filter(|(score, _)| *score > MIN_SIMILARITY);
        match similar.max_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((_, name)) => format!("unknown key; did you mean {name}?"),
            None => "unknown key; the keys are the options of `usnetd --help`".into(),
        }
    })
}

/// Gives a value the shape of its field. One value or a comma-separated string will do for a list,
/// and an array of one for a single value. `None` leaves the field at its default.
fn normalise<'a>(option: &Arg, value: &Value<'_>) -> Result<Option<Value<'a>>, Spanned<String>> {
    let is_list = matches!(option.get_action(), ArgAction::Append);
    let elements = match value.get_ref() {
        DeValue::Array(elements) if is_list || elements.len() < 2 => &elements[..],
        DeValue::Array(_) => {
            let why = "expected one value, not a list";
            return Err(Spanned::new(value.span(), why.into()));
        }
        _ => std::slice::from_ref(value),
    };
    let mut values = Vec::new();
    for element in elements {
        let scalars = scalars(option, element.get_ref());
        let scalars = scalars.map_err(|why| Spanned::new(element.span(), why))?;
        values.extend((scalars.into_iter()).map(|scalar| Spanned::new(element.span(), scalar)));
    }
    if !is_list {
        return Ok(values.pop());
    }
    let array = DeValue::Array(values.into_iter().collect());
    Ok(Some(Spanned::new(value.span(), array)))
}

/// Converts one TOML value to a boolean for a flag without a value, and otherwise to strings.
fn scalars<'a>(option: &Arg, value: &DeValue<'_>) -> Result<Vec<DeValue<'a>>, String> {
    let is_list = matches!(option.get_action(), ArgAction::Append);
    let is_boolean = !option.get_action().takes_values();
    let text = match value {
        DeValue::Boolean(on) if is_boolean => return Ok(vec![DeValue::Boolean(*on)]),
        _ if is_boolean => return Err("expected true or false, without quotes".into()),
        DeValue::Boolean(on) if option.get_id() == "prototype_socket" => match on {
            true => PROTOTYPE_SOCKET,
            false => return Ok(Vec::new()),
        },
        DeValue::String(text) if is_list => text.trim().trim_end_matches(','),
        DeValue::String(text) => text.trim(),
        DeValue::Integer(number) if option.get_id() == "allow_kernel" => {
            return Err(format!(
                "{number} would be an IP protocol; write \"tcp:{number}\" for a port, or \"proto:{number}\""
            ));
        }
        DeValue::Integer(number) => &i64::from_str_radix(number.as_str(), number.radix())
            .map_err(|error| error.to_string())?
            .to_string(),
        other => return Err(format!("expected text, and found {}", other.type_str())),
    };
    if text.is_empty() {
        return Err("it is empty; leave the key out instead".into());
    }
    let parts = text.split(|c| Some(c) == option.get_value_delimiter());
    let strings = parts.map(|part| DeValue::String(part.trim().to_owned().into()));
    Ok(strings.collect())
}
