//! Runs `ringbolt stud`, or the binary under the name `stud`. The arguments are stud's, and clap does not see them.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;

use super::dialect;
use crate::config::dialect::stud::{DEFAULT_CONFIG, FLAGS, Stud};
use crate::pki::certs::claims;
use crate::supervisor;

pub fn run(program: &str, args: Vec<OsString>) -> ExitCode {
    dialect::exit_code(program, stud(program, args))
}

fn stud(program: &str, args: Vec<OsString>) -> Result<()> {
    match dialect::parse(program, FLAGS, args)? {
        None => Ok(()),
        Some(line) if line.has("default-config") => super::output::print(DEFAULT_CONFIG),
        Some(line) if line.has("test") => super::output::print(&dialect::test(program, &Stud(&line, claims))?),
        Some(line) => supervisor::serve(&Stud(&line, claims), &|_| Ok(())),
    }
}
