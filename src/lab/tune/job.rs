//! Turns an experiment's cells into measurements to make. It assumes that each server's program has been looked for.

use std::collections::BTreeMap;

use super::experiment::{self, Experiment};
use super::journal::Journal;
use super::sample::{Sample, Status};
use super::servers::{Program, ServerKind};
use super::settings::Settings;

/// A job is one server with one set of settings. Cells that are alike share a job, and are measured once.
pub struct Job<'a> {
    pub name: String,
    pub server: ServerKind,
    pub settings: &'a Settings,
    pub repeats: usize,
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
            jobs.push(Job { name, server, settings, repeats, samples, stop_reason });
        }
    }
    jobs
}

impl Job<'_> {
    pub fn measures(&self, cell: &experiment::Cell) -> bool {
        self.server == cell.server && *self.settings == cell.settings
    }

    pub fn needs(&self, round: usize) -> bool {
        self.stop_reason.is_none() && (self.samples.len()..self.repeats).contains(&round)
    }
}
