//! Assigns CPUs and scheduling policies. They are set for the calling thread, whose threads and child processes inherit
//! them.

use std::process::Command;

use anyhow::{Context, ensure};
use rustix::thread::{CpuSet, Pid, gettid, sched_getaffinity, sched_setaffinity};

use super::settings::{Placement, Settings};

pub struct Layout {
    pub server: Vec<usize>,
    /// The clients and the backend run on these CPUs.
    pub load: Vec<usize>,
}

impl Layout {
    pub fn new(settings: &Settings, allowed: &[usize]) -> Self {
        let wanted = settings.cpus.unwrap_or(settings.shards).get();
        // The first CPU tends to take the interrupts, so the server gets the last ones.
        let (rest, server) = allowed.split_at(allowed.len().saturating_sub(wanted));
        let cores: Vec<String> = server.iter().filter_map(|&cpu| core_of(cpu)).collect();
        let apart: Vec<usize> =
            rest.iter().copied().filter(|&cpu| core_of(cpu).is_none_or(|core| !cores.contains(&core))).collect();
        let rest = if apart.is_empty() { rest } else { &apart };
        let load = if settings.placement == Placement::Shared || rest.is_empty() { server } else { rest };
        Self { server: server.to_vec(), load: load.to_vec() }
    }
}

/// Returns an identifier that is equal for the hardware threads of one core, which slow each other down.
fn core_of(cpu: usize) -> Option<String> {
    std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok()
}

pub fn allowed() -> anyhow::Result<Vec<usize>> {
    let set = sched_getaffinity(None).context("cannot list the CPUs")?;
    Ok((0..CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu)).collect())
}

/// Counts the cores that this process may use. The hardware threads of one core count once.
pub fn count_cores() -> anyhow::Result<usize> {
    let mut cores: Vec<String> = allowed()?.into_iter().map(|cpu| core_of(cpu).unwrap_or(cpu.to_string())).collect();
    cores.sort();
    cores.dedup();
    Ok(cores.len())
}

pub fn move_to(cpus: &[usize]) -> anyhow::Result<()> {
    sched_setaffinity(None, &set_of(cpus)).with_context(|| format!("cannot move to CPUs {cpus:?}"))
}

/// Some servers, hitch among them, pin themselves outside the CPUs that they inherit.
pub fn restore_affinity(thread: Pid, cpus: &[usize]) {
    let is_outside = |set: CpuSet| (0..CpuSet::MAX_CPU).any(|cpu| set.is_set(cpu) && !cpus.contains(&cpu));
    if sched_getaffinity(Some(thread)).is_ok_and(is_outside) {
        // The call fails harmlessly if the thread has ended or is a kernel worker.
        let _ = sched_setaffinity(Some(thread), &set_of(cpus));
    }
}

/// These are scheduling policies of sched(7).
pub enum Policy {
    Batch,
    Idle,
}

pub fn set_policy(policy: Policy) -> anyhow::Result<()> {
    let flag = match policy {
        Policy::Batch => "--batch",
        Policy::Idle => "--idle",
    };
    let thread = gettid().as_raw_nonzero().to_string();
    let chrt = Command::new("chrt").args([flag, "--pid", "0", &thread]).output();
    let chrt = chrt.context("this experiment needs the program chrt: install util-linux")?;
    ensure!(chrt.status.success(), "{}", String::from_utf8_lossy(&chrt.stderr).trim());
    Ok(())
}

fn set_of(cpus: &[usize]) -> CpuSet {
    let mut set = CpuSet::new();
    for &cpu in cpus {
        set.set(cpu);
    }
    set
}
