//! `ringbolt speed` measures keys, ciphers and kernel TLS on this machine. It reads no configuration.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::config::KeySource;
use crate::lab::speed::Plan;
use crate::pki::certs::Key;
use crate::sys::disk::LocalDisk;

#[derive(clap::Args)]
pub struct Args {
    /// Also measure this key, beside software: a pkcs11: URI or a file. May be repeated
    #[arg(long, value_name = "SPEC")]
    key: Vec<String>,

    /// A file whose first line is the key's passphrase or the token's PIN
    #[arg(long, value_name = "FILE", requires = "key")]
    passphrase_file: Option<PathBuf>,

    /// How long to measure each figure
    #[arg(long, value_name = "TIME", default_value = "300ms", value_parser = humantime::parse_duration)]
    duration: Duration,

    /// Work on this many threads at once and add them up. Most accelerators need several to be kept busy
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: u16,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let load =
        |spec: &String| Key::load(&KeySource::parse(spec, Path::new("")), args.passphrase_file.as_deref(), &LocalDisk);
    let keys = args.key.iter().map(load).collect::<anyhow::Result<Vec<_>>>()?;
    let report = Plan { duration: args.duration, threads: args.threads.into() }.run(&keys)?;
    let text = if args.json { serde_json::to_string(&report)? } else { report.to_string() };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}
