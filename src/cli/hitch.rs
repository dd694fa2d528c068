//! Runs `ringbolt hitch`, or the binary under the name `hitch`. The arguments are hitch's, and clap does not see them.

use std::ffi::OsString;
use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};

use super::dialect;
use crate::config::dialect::hitch::{FLAGS, Hitch};
use crate::config::{Loaded, Source};
use crate::pki::certs::claims;
use crate::supervisor;
use crate::sys::disk::Disk;

pub fn run(program: &str, args: Vec<OsString>) -> ExitCode {
    dialect::exit_code(program, hitch(program, args))
}

fn hitch(program: &str, args: Vec<OsString>) -> Result<()> {
    if args.is_empty() {
        super::output::print(&dialect::usage(program, FLAGS))?;
        bail!("name a certificate, or a file with --config");
    }
    let Some(line) = dialect::parse(program, FLAGS, args)? else {
        return Ok(());
    };
    if line.has("test") {
        eprint!("{}", dialect::test(program, &Hitch(&line, claims))?);
        return Ok(());
    }
    let report = |bound: &[SocketAddr]| line.path("dbg-listen").map_or(Ok(()), |path| write_addresses(&path, bound));
    supervisor::serve(&NotAsRoot(Hitch(&line, claims)), &report)
}

/// Refuses to serve as root unless `--user=root` is given, as hitch does.
struct NotAsRoot<'a>(Hitch<'a>);

impl Source for NotAsRoot<'_> {
    fn load(&self, disk: &dyn Disk) -> Result<Loaded> {
        let loaded = self.0.load(disk)?;
        if loaded.config.user.is_none() && rustix::process::geteuid().is_root() {
            bail!("refusing to serve as root: name a user with --user, or say --user=root");
        }
        Ok(loaded)
    }
}

fn write_addresses(path: &Path, bound: &[SocketAddr]) -> Result<()> {
    let lines: String =
        bound.iter().filter(|address| address.is_ipv4()).map(|address| format!("{address}\n")).collect();
    fs::write(path, lines).with_context(|| format!("--dbg-listen: cannot write {}", path.display()))
}
