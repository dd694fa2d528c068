//! `ringbolt tune` runs an experiment, and writes its results and report. It assumes an otherwise idle host.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};

use super::bench::parse_duration;
use crate::lab::load::RunControl;
use crate::lab::tune::{self, Experiment, Overrides, ServerKind, Status};
use crate::lab::{process, report};

#[derive(clap::Args)]
pub struct Args {
    /// The experiment, a TOML file
    file: PathBuf,
    /// The folder for the results. What it already holds is not measured again
    #[arg(long, value_name = "DIR", overrides_with = "out")]
    out: PathBuf,
    /// Run only these comparisons
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<String>,
    /// Measure this build of a server, such as haproxy=/opt/haproxy/sbin/haproxy. It may be given for each server
    #[arg(long, value_name = "SERVER=PATH", value_parser = parse_program)]
    program: Vec<(ServerKind, PathBuf)>,
    /// Measure each cell this many times, whatever the file says
    #[arg(long, value_name = "COUNT")]
    repeats: Option<NonZeroUsize>,
    /// Make each measurement, or each step of a ramp, this long
    #[arg(long, value_parser = parse_duration)]
    duration: Option<Duration>,
    /// Only show that the experiment works: one short repeat, with a fiftieth of the connections
    #[arg(long, conflicts_with = "duration")]
    quick: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let Args { file, out, only, program: programs, repeats, duration, quick } = args;
    let descriptors = process::raise_descriptor_limit();
    let overrides = Overrides { only, programs, repeats, duration, quick, descriptors, cores: tune::count_cores()? };
    let experiment = Experiment::load(&file, &overrides)?;
    let results = tune::run(&experiment, &out, &RunControl::new(process::catch_interruptions()?))?;
    report::write(&results, &out)?;

    let table = report::text::results(&results).join("\n");
    writeln!(io::stdout(), "{table}\nReport: {}", out.join("report.html").display())
        .context("cannot print the table")?;
    ensure!(results.count(Status::Unfinished) == 0, "interrupted: the same command measures what is left");
    let failed = results.count(Status::Failed);
    ensure!(failed == 0, "{failed} of the cells failed, for the reasons given under the table");
    Ok(())
}

fn parse_program(text: &str) -> Result<(ServerKind, PathBuf), String> {
    use ServerKind::*;
    let known = text.split_once('=').and_then(|(name, path)| {
        Some((
            [Ringbolt, H2o, Haproxy, Hitch, Nginx, Stunnel].into_iter().find(|kind| kind.name() == name)?,
            PathBuf::from(path),
        ))
    });
    let (kind, path) =
        known.ok_or("write SERVER=PATH, where SERVER is ringbolt, h2o, haproxy, hitch, nginx or stunnel")?;
    if path.is_file() {
        Ok((kind, path))
    } else {
        Err(format!("{} is not a file: give the program itself", path.display()))
    }
}
