//! Reads the `PACELINE_*` variables as templates and Python's users write them.

use std::env;

use clap::{Arg, Command};
use tracing::level_filters::LevelFilter;

/// A template leaves a variable empty where its value was not given, so that means unset.
pub fn without_empty_variables(command: Command) -> Command {
    let is_empty = |argument: &Arg| {
        let value = argument.get_env().and_then(env::var_os);
        value.is_some_and(|value| value.as_encoded_bytes().trim_ascii().is_empty())
    };
    command
        .mut_args(|argument| if is_empty(&argument) { argument.env(None) } else { argument })
        .mut_subcommands(without_empty_variables)
}

/// Also takes the names of Python's `logging`.
pub fn log_level(text: &str) -> Result<LevelFilter, &'static str> {
    match text.trim().to_ascii_lowercase().as_str() {
        "warning" => Ok(LevelFilter::WARN),
        "critical" | "fatal" => Ok(LevelFilter::ERROR),
        other => other.parse().map_err(|_| "expected error, warn, info or debug"),
    }
}
