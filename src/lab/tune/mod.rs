//! Runs an experiment: measures every cell of its matrix several times, on servers that it starts on loopback. It
//! records how much CPU time other programs take meanwhile, since the figures assume an otherwise idle host.

pub(super) mod backend;
mod cpus;
mod experiment;
pub(super) mod fixtures;
pub(super) mod host;
mod host_load;
mod job;
mod journal;
mod measurement;
mod merge;
mod metric;
pub(super) mod process;
mod ratio;
mod results;
mod rounds;
mod sample;
mod servers;
pub(super) mod settings;
mod setup;
mod trial;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::Context;

pub use cpus::count_cores;
pub use experiment::{Experiment, Overrides};
use fixtures::Fixtures;
use host::HostInfo;
use job::list_jobs;
use journal::Journal;
pub use metric::{Metric, Statistic};
pub use ratio::Ratio;
pub use results::{Cell, Comparison, Results, Spread};
use rounds::Runner;
pub use sample::Status;
use servers::Program;
pub use servers::ServerKind;

use super::load::RunControl;

/// Measures what `out` does not hold yet. An interruption gives the results so far.
pub fn run(experiment: &Experiment, out: &Path, control: &RunControl) -> anyhow::Result<Results> {
    fs::create_dir_all(out).with_context(|| format!("cannot create the folder {}", out.display()))?;
    let host = HostInfo::describe()?;
    let load_average = host_load::load_average();
    let servers = experiment.comparisons.iter().flat_map(|comparison| &comparison.cells).map(|cell| cell.server);
    let mut programs = BTreeMap::new();
    for server in servers {
        programs.entry(server).or_insert_with(|| Program::find(server, &experiment.programs));
    }
    let journal = Journal::open(&out.join("samples.jsonl"), &host)?;
    let mut jobs = list_jobs(experiment, &programs, &journal);
    let fixtures = Fixtures::new()?;
    if let kept @ 1.. = jobs.iter().map(|job| job.samples.len()).sum::<usize>() {
        eprintln!("{kept} earlier samples are used again; to measure afresh, choose another --out");
    }

    Runner::new(&host, &programs, journal, fixtures, control, &jobs).run(&mut jobs)?;
    Ok(Results::gather(experiment, host, load_average, programs, &jobs))
}
