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
mod merge;
mod metric;
pub(super) mod process;
mod results;
mod sample;
mod servers;
pub(super) mod settings;
mod trial;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use indicatif::{ProgressBar, ProgressStyle};

pub use cpus::count_cores;
pub use experiment::{Experiment, Overrides};
use fixtures::Fixtures;
use host::HostInfo;
use job::{Job, list_jobs};
use journal::Journal;
pub use metric::{Metric, Statistic};
pub use results::{Cell, Comparison, Results, Spread};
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
    let mut journal = Journal::open(&out.join("samples.jsonl"), &host)?;
    let mut jobs = list_jobs(experiment, &programs, &journal);
    let mut fixtures = Fixtures::new()?;
    if let kept @ 1.. = jobs.iter().map(|job| job.samples.len()).sum::<usize>() {
        eprintln!("{kept} earlier samples are used again; to measure afresh, choose another --out");
    }

    // The repeats are interleaved, so that a slow period of the machine affects every server alike.
    let rounds = jobs.iter().map(|job| job.repeats).max().unwrap_or(0);
    let turns: Vec<usize> = (0..rounds)
        .flat_map(|round| jobs.iter().enumerate().filter(move |(_, job)| job.needs(round)).map(|(index, _)| index))
        .collect();
    let progress = progress_bar(turns.len());
    for index in turns {
        let job = &mut jobs[index];
        if let (None, Ok(program)) = (&job.stop_reason, &programs[&job.server]) {
            report_progress(&progress, job);
            match trial::run(job.server, program, job.settings, &host, &mut fixtures, control) {
                _ if control.is_stopped() => break,
                Ok(sample) => {
                    journal.append(job.server, program, job.settings, &sample)?;
                    job.samples.push(sample);
                }
                Err(error) => job.stop_reason = Some((Status::Failed, format!("{error:#}"))),
            }
        }
        progress.inc(1);
    }
    progress.finish_and_clear();
    Ok(Results::gather(experiment, host, load_average, programs, &jobs))
}

fn progress_bar(turns: usize) -> ProgressBar {
    let template = "{bar:24} {pos}/{len}, {eta} left: {wide_msg}";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let progress = ProgressBar::new(turns as u64).with_style(style);
    progress.enable_steady_tick(Duration::from_secs(1));
    progress
}

/// Without a terminal, each measurement gets a line.
fn report_progress(progress: &ProgressBar, job: &Job) {
    let what = format!("{} ({} of {})", job.name, job.samples.len() + 1, job.repeats);
    let done = progress.position();
    let all = progress.length().unwrap_or(0);
    if progress.is_hidden() {
        let left = (progress.elapsed().as_secs() * (all - done)).checked_div(done);
        eprintln!("[{}/{all}{}] {what}", done + 1, left.map_or(String::new(), |left| format!(", {left}s left")));
    }
    progress.set_message(what);
}
