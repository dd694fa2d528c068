//! Turns an experiment's cells into measurements to make. It assumes that each server's program has been looked for.

use std::collections::{BTreeMap, BTreeSet};

use super::experiment::{self, Experiment};
use super::journal::Journal;
use super::sample::{Sample, Status};
use super::servers::{Program, ServerKind};
use super::settings::Settings;

/// A job is one server with one set of settings. Cells that are alike share a job, and are measured once,
/// unless they are paired.
pub struct Job<'a> {
    pub name: String,
    pub server: ServerKind,
    pub settings: &'a Settings,
    pub repeats: usize,
    /// These are the comparison and the row whose jobs are measured together.
    paired_row: Option<(&'a str, &'a str)>,
    pub samples: Vec<Sample>,
    /// The status and reason are set once the job cannot be measured any further.
    pub stop_reason: Option<(Status, String)>,
}

pub fn list_jobs<'a>(
    experiment: &'a Experiment,
    programs: &BTreeMap<ServerKind, Result<Program, String>>,
    journal: &Journal,
) -> Vec<Job<'a>> {
    let mut jobs: Vec<Job> = Vec::new();
    for comparison in &experiment.comparisons {
        for cell in &comparison.cells {
            if let Some(existing) = jobs.iter_mut().find(|job| job.measures(cell)) {
                existing.repeats = existing.repeats.max(comparison.repeats);
                continue;
            }
            let (samples, stop_reason) = match &programs[&cell.server] {
                Err(why) => (Vec::new(), Some((Status::Missing, why.clone()))),
                Ok(program) => match cell.server.unsupported_reason(program, &cell.settings) {
                    Some(why) => (Vec::new(), Some((Status::Unsupported, why.to_owned()))),
                    None => (journal.samples(cell.server, program, &cell.settings), None),
                },
            };
            let name = format!("{}: {}", comparison.name, experiment::cell_name(&cell.row, &cell.column));
            let server = cell.server;
            let settings = &cell.settings;
            let repeats = comparison.repeats;
            let paired_row = settings.paired.then_some((&*comparison.name, &*cell.row));
            jobs.push(Job { name, server, settings, repeats, paired_row, samples, stop_reason });
        }
    }
    jobs.chunk_by_mut(Job::is_paired_with).for_each(keep_whole_rounds);
    jobs
}

/// A paired sample is of use only with its round's sample of every other job in the row.
fn keep_whole_rounds(row: &mut [Job]) {
    let rounds = |job: &Job| job.samples.iter().map(|sample| sample.round).collect::<BTreeSet<_>>();
    let whole = row.iter().filter(|job| job.stop_reason.is_none()).map(rounds).reduce(|all, own| &all & &own);
    for job in row {
        job.samples.retain(|sample| whole.as_ref().is_some_and(|whole| whole.contains(&sample.round)));
    }
}

impl Job<'_> {
    pub fn measures(&self, cell: &experiment::Cell) -> bool {
        match self.paired_row {
            Some(_) => std::ptr::eq(self.settings, &cell.settings),
            None => self.server == cell.server && *self.settings == cell.settings,
        }
    }

    pub fn is_paired_with(&self, other: &Self) -> bool {
        self.paired_row.is_some() && self.paired_row == other.paired_row
    }

    pub fn samples_left(&self) -> usize {
        if self.stop_reason.is_some() { 0 } else { self.repeats.saturating_sub(self.samples.len()) }
    }
}
