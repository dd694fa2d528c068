//! The steps that `ringbolt hitch` and `ringbolt stud` share. Init scripts rely on their output and exit codes.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, anyhow};

use super::output::print;
use crate::config::Source;
use crate::config::dialect::getopt::{self, CommandLine, Flag};
use crate::config::pkcs11::without_pins;
use crate::supervisor;
use crate::telemetry::log::LogFileError;

/// Returns `None` after it has answered `--help` or `--version`.
pub fn parse(program: &str, flags: &[&[Flag]], args: Vec<OsString>) -> Result<Option<CommandLine>> {
    let line = CommandLine::parse(flags, args).map_err(|error| anyhow!("{error}: see {program} --help"))?;
    if line.has("help") {
        print(&usage(program, flags))?;
    } else if line.has("version") {
        print(&format!("{program} (Ringbolt) {}\n", env!("CARGO_PKG_VERSION")))?;
    } else {
        return Ok(Some(line));
    }
    Ok(None)
}

pub fn usage(program: &str, flags: &[&[Flag]]) -> String {
    format!(
        "Usage: {program} [OPTIONS] [PEM]...\n\n\
         Ringbolt, a TLS terminator, under another program's flags. Each PEM holds a\n\
         certificate, its chain and its key; the last is the default.\n\n\
         Options, with their defaults:\n{}",
        getopt::help(flags)
    )
}

/// Loads everything, and gives the line that says so. Init scripts run this before a start, so it fails only if the
/// start would.
pub fn test(program: &str, source: &dyn Source) -> Result<String> {
    let checked = supervisor::check(source)?;
    for warning in checked.warnings.iter().chain(&checked.faults) {
        eprintln!("{program}: warning: {warning}");
    }
    Ok(format!("{program} configuration looks ok.\n"))
}

/// Both programs exit with 1 also for wrong usage, and hitch keeps 2 for its log file.
pub fn exit_code(program: &str, outcome: Result<()>) -> ExitCode {
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    eprintln!("{program}: {}", without_pins(&format!("{error:#}")));
    ExitCode::from(if error.is::<LogFileError>() { 2 } else { 1 })
}
