//! `ringbolt convert` prints another program's configuration as native TOML. Relative paths in it are taken from the
//! working directory.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::config::dialect::getopt::CommandLine;
use crate::config::dialect::hitch::Hitch;
use crate::config::dialect::stud::Stud;
use crate::config::dialect::stunnel::Stunnel;
use crate::config::dialect::writer;
use crate::config::{Loaded, Source, native};
use crate::pki::certs::claims;
use crate::supervisor;
use crate::sys::disk::LocalDisk;

#[derive(clap::Args)]
pub struct Args {
    /// The program that the file was written for
    program: Program,
    /// Its configuration file, or - for standard input
    file: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Program {
    Hitch,
    Stud,
    Stunnel,
}

pub fn run(args: Args) -> Result<()> {
    let line = CommandLine::with_config(args.file.clone());
    let Loaded { config, mut warnings, .. } = match args.program {
        Program::Hitch => Hitch(&line, claims).load(&LocalDisk),
        Program::Stud => Stud(&line, claims).load(&LocalDisk),
        Program::Stunnel => Stunnel(&args.file).load(&LocalDisk),
    }?;
    // hitch's user often comes from the flags in its unit file, and `serve` does not refuse root as hitch does.
    if matches!(args.program, Program::Hitch) && config.user.is_none() {
        warnings.push("the file names no user: set user at the top if Ringbolt is to be started as root".into());
    }
    let body = writer::write(&config)?;
    native::parse(&body, Path::new("the result")).with_context(|| format!("cannot convert {}", args.file.display()))?;
    let mut comments = comment(&format!("Converted from {}", args.file.display()));
    for warning in &warnings {
        eprintln!("ringbolt: warning: {warning}");
        comments += &comment(warning);
    }
    let Some(bypass) = supervisor::find_auth_bypass(&config) else {
        return super::output::print(&format!("{comments}\n{body}"));
    };
    // Only the operator can choose among the fixes, so the result is printed for editing.
    let refusal = format!("the result will not load until this is mended: {bypass}");
    super::output::print(&format!("{comments}{}\n{body}", comment(&refusal)))?;
    bail!(refusal)
}

/// Control characters are replaced, so that a line break in a path cannot end the comment.
fn comment(text: &str) -> String {
    format!("# {}\n", text.replace(char::is_control, " "))
}
