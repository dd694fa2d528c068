//! Runs an experiment: every cell of its matrix, several times, on servers that it starts itself.

mod backend;
mod cpus;
mod experiment;
mod fixtures;
mod host;
mod journal;
mod metric;
mod process;
mod results;
mod servers;
mod settings;
mod trial;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use indicatif::{ProgressBar, ProgressStyle};

pub use experiment::{Experiment, Overrides};
use fixtures::Fixtures;
use host::Host;
use journal::Journal;
pub use metric::{Metric, Statistic};
pub use results::{Cell, Comparison, Results, Spread, Status};
use servers::{Kind, Program};
use settings::Settings;

use super::load::Watch;

/// One server with one set of settings. Cells that are alike share a job, and are measured once.
struct Job<'a> {
    name: String,
    server: Kind,
    settings: &'a Settings,
    repeats: usize,
    samples: Vec<results::Sample>,
    /// Why it is not measured any further.
    obstacle: Option<(Status, String)>,
}

/// Measures what `out` does not hold yet. An interruption gives the results so far.
pub fn run(experiment: &Experiment, out: &Path, watch: &Watch) -> anyhow::Result<Results> {
    fs::create_dir_all(out).with_context(|| format!("cannot create the folder {}", out.display()))?;
    let host = Host::describe()?;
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

    // Round by round, so that a slow spell of the machine falls on every server alike.
    let rounds = jobs.iter().map(|job| job.repeats).max().unwrap_or(0);
    let turns: Vec<usize> = (0..rounds)
        .flat_map(|round| jobs.iter().enumerate().filter(move |(_, job)| job.needs(round)).map(|(index, _)| index))
        .collect();
    let progress = progress_bar(turns.len());
    for index in turns {
        let job = &mut jobs[index];
        if let (None, Ok(program)) = (&job.obstacle, &programs[&job.server]) {
            announce(&progress, job);
            match trial::run(job.server, program, job.settings, &host, &mut fixtures, watch) {
                _ if watch.is_stopped() => break,
                Ok(sample) => {
                    journal.append(job.server, program, job.settings, &sample)?;
                    job.samples.push(sample);
                }
                Err(error) => job.obstacle = Some((Status::Failed, format!("{error:#}"))),
            }
        }
        progress.inc(1);
    }
    progress.finish_and_clear();
    Ok(Results::gather(experiment, host, programs, &jobs))
}

fn list_jobs<'a>(
    experiment: &'a Experiment,
    programs: &BTreeMap<Kind, Result<Program, String>>,
    journal: &Journal,
) -> Vec<Job<'a>> {
    let mut jobs: Vec<Job> = Vec::new();
    for comparison in &experiment.comparisons {
        for cell in &comparison.cells {
            if let Some(twin) = jobs.iter_mut().find(|job| job.measures(cell)) {
                twin.repeats = twin.repeats.max(comparison.repeats);
                continue;
            }
            let (samples, obstacle) = match (&programs[&cell.server], cell.server.lacks(&cell.settings)) {
                (Err(why), _) => (Vec::new(), Some((Status::Missing, why.clone()))),
                (_, Some(why)) => (Vec::new(), Some((Status::Unsupported, why.to_owned()))),
                (Ok(program), None) => (journal.samples(cell.server, program, &cell.settings), None),
            };
            let name = format!("{}: {}", comparison.name, results::cell_name(&cell.row, &cell.column));
            let (server, settings, repeats) = (cell.server, &cell.settings, comparison.repeats);
            jobs.push(Job { name, server, settings, repeats, samples, obstacle });
        }
    }
    jobs
}

impl Job<'_> {
    fn measures(&self, cell: &experiment::Cell) -> bool {
        self.server == cell.server && *self.settings == cell.settings
    }

    fn needs(&self, round: usize) -> bool {
        self.obstacle.is_none() && (self.samples.len()..self.repeats).contains(&round)
    }
}

fn progress_bar(turns: usize) -> ProgressBar {
    let template = "{bar:24} {pos}/{len}, {eta} left: {wide_msg}";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let progress = ProgressBar::new(turns as u64).with_style(style);
    progress.enable_steady_tick(Duration::from_secs(1));
    progress
}

/// Without a terminal, each measurement gets a line.
fn announce(progress: &ProgressBar, job: &Job) {
    let what = format!("{} ({} of {})", job.name, job.samples.len() + 1, job.repeats);
    let (done, all) = (progress.position(), progress.length().unwrap_or(0));
    if progress.is_hidden() {
        let left = (progress.elapsed().as_secs() * (all - done)).checked_div(done);
        eprintln!("[{}/{all}{}] {what}", done + 1, left.map_or(String::new(), |left| format!(", {left}s left")));
    }
    progress.set_message(what);
}
