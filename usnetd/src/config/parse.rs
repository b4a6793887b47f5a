//! Adapters that let clap and serde share one parser for each value, and one set of defaults.

use std::fmt::Display;
use std::str::FromStr;

use clap::{Args, Command, ValueEnum};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

/// The settings that an empty command line gives, ignoring the environment.
pub(super) fn defaults<T: Args>() -> T {
    let command = T::augment_args(Command::new("usnetd")).mut_args(|option| option.env(None));
    T::from_arg_matches(&command.get_matches_from(["usnetd"])).expect("no setting is required")
}

/// Parses a value that may have spaces around it, as in a comma-separated list.
pub(super) fn trimmed<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    let value = text.trim().parse();
    value.map_err(|error: T::Err| error.to_string())
}

/// Deserialises a string with [`FromStr`].
pub(super) fn one<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    input: D,
) -> Result<T, D::Error> {
    trimmed(&String::deserialize(input)?).map_err(Error::custom)
}

/// Deserialises an array of strings with [`FromStr`].
pub(super) fn list<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    // Parsing inside the element's own `Deserialize` gives an error that element's line.
    #[derive(Deserialize)]
    struct Element<T: FromStr<Err: Display>>(#[serde(deserialize_with = "one")] T);

    let elements = Vec::<Element<T>>::deserialize(input)?;
    Ok(elements.into_iter().map(|element| element.0).collect())
}

/// Deserialises the name of an enum's variant, ignoring case.
pub(super) fn choice<'de, D: Deserializer<'de>, T: ValueEnum>(input: D) -> Result<T, D::Error> {
    let text = String::deserialize(input)?;
    T::from_str(&text, true).map_err(|_| {
        let choices = T::value_variants().iter().filter_map(T::to_possible_value);
        let names = Vec::from_iter(choices.map(|choice| choice.get_name().to_owned()));
        Error::custom(format!("{text:?} is none of {}", names.join(", ")))
    })
}
