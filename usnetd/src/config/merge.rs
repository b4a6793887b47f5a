//! Merges the sources of settings: a flag overrides a variable, and a variable overrides the file.

use std::ffi::OsString;
use std::io;

use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches};

use super::file::ConfigFile;
use super::flags::Flags;
use super::location::{Location, Locations};
use super::prototype::{self, Variables};
use super::settings::Settings;
use super::{parse, toml_file};

pub(super) struct Merged {
    pub(super) settings: Settings,
    pub(super) locations: Locations,
    pub(super) warnings: Vec<String>,
}

/// `arguments` begins with the program's name. `environment` looks up the prototype's variables;
/// clap reads `USNETD_SOCKET` by itself.
pub(super) fn merge(
    arguments: impl IntoIterator<Item = OsString>,
    environment: impl Fn(&str) -> Option<String>,
    file: Option<&ConfigFile>,
) -> io::Result<Merged> {
    let mut warnings = Vec::new();
    let prototype_file = file.filter(|file| prototype::is_prototype_format(file));
    let mut variables = Variables::read(prototype_file, environment, &mut warnings)?;
    let (mut settings, mut locations) = match (file, prototype_file) {
        (Some(file), None) => toml_file::read(file)?,
        _ => (parse::defaults(), Locations::new()),
    };

    let command = Flags::command();
    let mut flags = (command.clone().try_get_matches_from(arguments)).map_err(io::Error::other)?;
    for option in command.get_arguments() {
        let field = option.get_id().as_str();
        let winner = match (flags.value_source(field), option.get_env()) {
            (Some(ValueSource::CommandLine), _) => {
                variables.discard(field)?;
                option.get_long().map(|name| Location::Flag(name.into()))
            }
            (Some(ValueSource::EnvVariable), Some(name)) => {
                Some(Location::Variable(name.display().to_string()))
            }
            _ => {
                // A flag's default must not override the file.
                flags.try_clear_id(field).map_err(io::Error::other)?;
                variables.location(field).cloned()
            }
        };
        if let Some(winner) = winner
            && let Some(key) = locations.insert(field.into(), winner.clone())
        {
            warnings.push(key.annotate(format!("ignored, since {winner} is given")));
        }
    }
    variables.apply(&mut settings)?;
    (settings.update_from_arg_matches(&flags)).map_err(io::Error::other)?;
    Ok(Merged {
        settings,
        locations,
        warnings,
    })
}
