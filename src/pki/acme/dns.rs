//! Publishes and removes the TXT record of a DNS-01 challenge (RFC 8555, section 8.4), by the operator's command.
//!
//! A value is stored before it is published, so that the next process removes what a dead one has left.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};

use super::settings::Settings;
use super::state::{HOUR, MINUTE, now};
use super::storage;
use crate::sys::process;

/// The command may wait for the record to reach every name server.
const TIME_LIMIT: Duration = Duration::from_secs(600);
const LAST_WORDS: usize = 400;
/// If removal keeps failing, older values are forgotten.
const MAX_VALUES: usize = 8;

/// The values that may be published for one name.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Published {
    values: Vec<String>,
    /// A removal that has failed is tried again at this time.
    retry_at: u64,
}

/// The record of one name. Whoever changes it holds the name's lock.
pub struct Record<'a> {
    pub settings: &'a Settings,
    pub name: &'a str,
}

impl Record<'_> {
    /// A name and its wildcard share this domain's record.
    pub fn domain(&self) -> &str {
        self.name.strip_prefix("*.").unwrap_or(self.name)
    }

    /// Returns once the command has said that the record is published.
    pub fn present(&self, value: &str) -> Result<()> {
        self.clean_up()?;
        let mut published = self.load()?;
        published.values.retain(|other| other != value);
        published.values.insert(0, value.into());
        published.values.truncate(MAX_VALUES);
        storage::write_json(&self.settings.storage.record(self.name), &Published { retry_at: 0, ..published })?;
        self.run("present", value).inspect_err(|_| drop(self.clean_up()))
    }

    pub fn is_due_for_cleanup(&self) -> Result<bool> {
        let Published { values, retry_at } = self.load()?;
        Ok(!values.is_empty() && !(now() + 1..now() + HOUR).contains(&retry_at))
    }

    /// Fails only if the storage does.
    pub fn clean_up(&self) -> Result<()> {
        let (mut values, path) = (self.load()?.values, self.settings.storage.record(self.name));
        let warn =
            |error: &anyhow::Error| log::warn!("ACME: cannot remove the DNS record for {}: {error:#}", self.name);
        values.retain(|value| self.run("cleanup", value).inspect_err(warn).is_err());
        if values.is_empty() {
            let _ = std::fs::remove_file(path);
            return Ok(());
        }
        storage::write_json(&path, &Published { values, retry_at: now() + 15 * MINUTE })
    }

    fn load(&self) -> Result<Published> {
        let bytes = storage::read(&self.settings.storage.record(self.name))?;
        Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default())
    }

    fn run(&self, action: &str, value: &str) -> Result<()> {
        let (program, arguments) = self.settings.config.dns_command.split_first().context("dns_command is not set")?;
        let mut command = Command::new(program);
        command.args(arguments).args([action, &format!("_acme-challenge.{}.", self.domain()), value]);
        run(command, TIME_LIMIT).with_context(|| format!("dns_command ({} {action})", program.display()))
    }
}

/// The error ends with the last that the command has printed.
fn run(mut command: Command, time_limit: Duration) -> Result<()> {
    let (output, writer) = io::pipe()?;
    rustix::io::ioctl_fionbio(&output, true)?;
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).process_group(0);
    process::inherit_no_fd(&mut command);
    // A command that outlived us could publish its record after our successor has removed it.
    process::end_with_this_thread(&mut command);
    let mut child = command.spawn().context("it cannot be started")?;
    let (started, mut printed) = (Instant::now(), Vec::new());
    let failure = loop {
        let status = child.try_wait()?;
        // A process that the command has left behind may keep the pipe open, so its end is not waited for.
        let _ = (&output).take(1 << 20).read_to_end(&mut printed);
        printed.drain(..printed.len().saturating_sub(LAST_WORDS));
        match status {
            Some(status) if status.success() => return Ok(()),
            Some(status) => break format!("it ended with {status}"),
            None if started.elapsed() < time_limit => std::thread::sleep(Duration::from_millis(20)),
            None => {
                kill_process_group(Pid::from_child(&child), Signal::KILL)?;
                child.wait()?;
                break format!("it was ended after {}", humantime::format_duration(time_limit));
            }
        }
    };
    bail!("{failure}, having printed {:?}", String::from_utf8_lossy(&printed).trim())
}

#[cfg(test)]
mod tests {
    use std::os::fd::{AsFd, AsRawFd};

    use super::*;

    fn error_of(script: &str, time_limit: Duration) -> String {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        run(command, time_limit).unwrap_err().to_string()
    }

    #[test]
    fn a_failure_gives_the_last_words_as_one_line() {
        let error = error_of("seq 100000; echo refused >&2; exit 3", TIME_LIMIT);
        assert!(error.contains("status: 3") && error.ends_with("100000\\nrefused\"") && error.len() < 600, "{error}");
    }

    #[test]
    fn a_command_gets_no_descriptor_of_ours() {
        let file = tempfile::tempfile().unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", &format!("[ ! -e /proc/self/fd/{} ]", file.as_raw_fd())]);
        process::inherit_fd(&mut command, file.as_fd());
        run(command, TIME_LIMIT).unwrap();
    }

    #[test]
    fn a_command_that_never_ends_is_ended() {
        assert!(error_of("yes", Duration::from_millis(50)).starts_with("it was ended after 50ms"));
    }
}
