//! Decides the order in which samples are taken, so that a slow period of the machine affects every server alike.
//!
//! A job that is not paired gets a fresh server for each repeat. The servers of a paired row stay up together, and each
//! round gives each of them one burst, in a shuffled order.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use anyhow::anyhow;
use indicatif::{ProgressBar, ProgressStyle};
use rand::seq::SliceRandom;

use super::fixtures::Fixtures;
use super::host::HostInfo;
use super::job::Job;
use super::journal::Journal;
use super::sample::{Sample, Status};
use super::servers::{Program, ServerKind};
use super::trial::Trial;
use crate::lab::load::RunControl;

/// A process's layout in memory moves its cost by a few percent, so paired servers start anew after this many rounds.
const ROUNDS_PER_START: usize = 8;

type Programs = BTreeMap<ServerKind, Result<Program, String>>;

pub struct Runner<'a> {
    host: &'a HostInfo,
    programs: &'a Programs,
    journal: Journal,
    fixtures: Fixtures,
    control: &'a RunControl,
    progress: ProgressBar,
}

impl<'a> Runner<'a> {
    pub fn new(
        host: &'a HostInfo,
        programs: &'a Programs,
        journal: Journal,
        fixtures: Fixtures,
        control: &'a RunControl,
        jobs: &[Job],
    ) -> Self {
        let style = ProgressStyle::with_template("{bar:24} {pos}/{len}, {eta} left: {wide_msg}");
        let progress = ProgressBar::new(jobs.iter().map(Job::samples_left).sum::<usize>() as u64)
            .with_style(style.expect("the template is valid"));
        progress.enable_steady_tick(Duration::from_secs(1));
        Self { host, programs, journal, fixtures, control, progress }
    }

    pub fn run(mut self, jobs: &mut [Job]) -> anyhow::Result<()> {
        while jobs.iter().any(|job| job.samples_left() > 0) && !self.control.is_stopped() {
            for together in jobs.chunk_by_mut(Job::is_paired_with) {
                // Trials run on a thread of their own, so that their CPU affinity and scheduling policy end with it.
                let ended = thread::scope(|scope| scope.spawn(|| self.run_together(together)).join());
                ended.map_err(|_| anyhow!("the measurement panicked"))??;
            }
        }
        self.progress.finish_and_clear();
        Ok(())
    }

    fn run_together(&mut self, jobs: &mut [Job]) -> anyhow::Result<()> {
        let is_paired = jobs[0].settings.paired;
        let mut trials = Vec::new();
        for job in jobs.iter_mut().filter(|job| job.samples_left() > 0 && !self.control.is_stopped()) {
            let Ok(program) = &self.programs[&job.server] else { continue };
            self.report_progress(job);
            match Trial::start(job.server, program, job.settings, self.host, &mut self.fixtures, self.control) {
                Ok(trial) => trials.push((job, program, trial)),
                Err(error) => self.fail(job, &error),
            }
        }
        for _ in 0..if is_paired { ROUNDS_PER_START } else { 1 } {
            trials.retain(|(job, ..)| job.samples_left() > 0);
            trials.shuffle(&mut rand::rng());
            let round = is_paired.then(rand::random);
            for (job, program, trial) in &mut trials {
                match trial.measure() {
                    _ if self.control.is_stopped() => return Ok(()),
                    Ok(sample) => {
                        let sample = Sample { round, ..sample };
                        self.journal.append(job.server, program, job.settings, &sample)?;
                        job.samples.push(sample);
                        self.progress.inc(1);
                    }
                    Err(error) => self.fail(job, &error),
                }
            }
        }
        Ok(())
    }

    fn fail(&self, job: &mut Job, error: &anyhow::Error) {
        if !self.control.is_stopped() {
            self.progress.inc(job.samples_left() as u64);
            job.stop_reason = Some((Status::Failed, format!("{error:#}")));
        }
    }

    /// Without a terminal, each start of a server gets a line.
    fn report_progress(&self, job: &Job) {
        let what = format!("{} ({} of {})", job.name, job.samples.len() + 1, job.repeats);
        let (done, all) = (self.progress.position(), self.progress.length().unwrap_or(0));
        if self.progress.is_hidden() {
            let left = (self.progress.elapsed().as_secs() * (all - done)).checked_div(done);
            eprintln!("[{}/{all}{}] {what}", done + 1, left.map_or(String::new(), |left| format!(", {left}s left")));
        }
        self.progress.set_message(what);
    }
}
