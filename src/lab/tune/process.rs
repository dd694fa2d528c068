//! Starts a server, and measures its CPU time and memory. All of its processes are assumed to stay in its process
//! group.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Pid, Signal, kill_process_group};

use super::cpus;
use super::host::{self, MemoryMeasure};

// These are positions in /proc/PID/stat, counted from the field after the name.
const STATE: usize = 0;
const GROUP: usize = 2;
const USER_TICKS: usize = 11;
const SYSTEM_TICKS: usize = 12;

/// A running server is killed when it is dropped.
pub struct Server {
    child: Child,
    log: PathBuf,
}

/// A server has used this much CPU time so far.
pub struct Usage {
    /// The total includes threads that have ended.
    pub seconds: f64,
    pub ticks_by_thread: HashMap<Pid, u64>,
}

impl Server {
    /// Starts the server in its own process group, so that exactly its workers can be found and killed.
    pub fn start(mut command: Command, log: &Path) -> anyhow::Result<Self> {
        let output = File::create(log).with_context(|| format!("cannot create {}", log.display()))?;
        command.process_group(0).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        crate::sys::process::end_with_this_thread(&mut command);
        let child = command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))?;
        Ok(Self { child, log: log.to_owned() })
    }

    /// Does not reap the process, whose id must stay ours until its group has been killed.
    pub fn has_ended(&self) -> bool {
        stat(&format!("/proc/{}", self.child.id())).is_none_or(|fields| fields[STATE] == "Z")
    }

    pub fn log_tail(&self) -> String {
        let log = String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned();
        let lines: Vec<&str> = log.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        match lines[lines.len().saturating_sub(3)..].join(" / ") {
            tail if tail.is_empty() => "it logged nothing".into(),
            tail => format!("{:.500}", tail.replace(char::is_control, " ")),
        }
    }

    pub fn confine(&self, cpus: &[usize]) {
        for (_, thread) in threads_of(&self.processes()) {
            cpus::restore_affinity(thread, cpus);
        }
    }

    pub fn usage(&self) -> Usage {
        let processes = self.processes();
        let seconds = |process: &Pid| {
            let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(process.as_raw_pid())).ok()?;
            Some(Duration::from(clock.now().ok()?).as_secs_f64())
        };
        let ticks = |(process, thread): (Pid, Pid)| {
            let fields = stat(&format!("/proc/{process}/task/{thread}"))?;
            Some((thread, fields[USER_TICKS].parse::<u64>().ok()? + fields[SYSTEM_TICKS].parse::<u64>().ok()?))
        };
        Usage {
            seconds: processes.iter().filter_map(seconds).sum(),
            ticks_by_thread: threads_of(&processes).filter_map(ticks).collect(),
        }
    }

    pub fn memory_bytes(&self, measure: MemoryMeasure) -> anyhow::Result<f64> {
        let (file, name) = if measure == MemoryMeasure::Pss { ("smaps_rollup", "Pss:") } else { ("status", "VmRSS:") };
        let bytes = |process: &Pid| {
            let path = format!("/proc/{process}/{file}");
            let kib = host::field(&path, name).and_then(|value| value.trim_end_matches(" kB").parse::<f64>().ok());
            Ok(1024.0 * kib.with_context(|| format!("cannot read {path}"))?)
        };
        self.processes().iter().map(bytes).sum()
    }

    fn processes(&self) -> Vec<Pid> {
        let group = self.child.id().to_string();
        let is_ours = |fields: Vec<String>| fields[GROUP] == group && fields[STATE] != "Z";
        ids_in("/proc".into()).filter(|process| stat(&format!("/proc/{process}")).is_some_and(is_ours)).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        // Closing thousands of sockets takes a while, and must not overlap the next measurement.
        for _ in 0..1000 {
            if self.processes().is_empty() {
                break;
            }
            thread::sleep(Duration::from_millis(5));
        }
        let _ = self.child.wait();
    }
}

fn threads_of(processes: &[Pid]) -> impl Iterator<Item = (Pid, Pid)> {
    processes.iter().flat_map(|&process| ids_in(format!("/proc/{process}/task")).map(move |thread| (process, thread)))
}

fn ids_in(folder: String) -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

fn stat(folder: &str) -> Option<Vec<String>> {
    let text = fs::read_to_string(format!("{folder}/stat")).ok()?;
    let fields: Vec<String> = text.rsplit_once(") ")?.1.split(' ').take(SYSTEM_TICKS + 1).map(Into::into).collect();
    (fields.len() > SYSTEM_TICKS).then_some(fields)
}
