//! `ringbolt tune` runs an experiment, and writes its results and report. It assumes an otherwise idle host.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};

use super::bench::parse_duration;
use crate::lab::load::RunControl;
use crate::lab::tune::{self, Experiment, Overrides, Status};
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
    let Args { file, out, only, repeats, duration, quick } = args;
    let overrides = Overrides { only, repeats, duration, quick, descriptors: process::raise_descriptor_limit() };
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
