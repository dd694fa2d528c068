//! Detaches the process from its terminal. It forks, so it must run before any thread starts.

use std::fs::File;
use std::io::{self, PipeWriter, Read, Write};

use rustix::process::WaitOptions;

use super::process;

/// A detached process whose parent still waits to hear that it has started.
pub struct Daemon {
    parent: PipeWriter,
    /// `/dev/null` is opened early, since a chroot hides it.
    null: File,
}

impl Daemon {
    /// Returns only in the child. The parent exits with 0 once that serves, or else with its status.
    pub fn detach() -> io::Result<Self> {
        let (mut from_child, parent) = io::pipe()?;
        let Some(child) = process::fork()? else {
            rustix::process::setsid()?;
            return Ok(Self { parent, null: File::options().read(true).write(true).open("/dev/null")? });
        };
        drop(parent);
        if from_child.read_exact(&mut [0]).is_ok() {
            std::process::exit(0);
        }
        let ended = rustix::process::waitpid(Some(child), WaitOptions::empty())?;
        std::process::exit(ended.and_then(|(_, status)| status.exit_status()).unwrap_or(1))
    }

    /// Points the standard streams at `/dev/null`, because a reader of the output waits until no process holds it.
    pub fn redirect_stdio(&self) -> io::Result<()> {
        rustix::stdio::dup2_stdin(&self.null)?;
        rustix::stdio::dup2_stdout(&self.null)?;
        Ok(rustix::stdio::dup2_stderr(&self.null)?)
    }

    /// Lets the parent exit. Until this call, errors still reach the terminal.
    pub fn report_ready(mut self) -> io::Result<()> {
        log::logger().flush();
        self.redirect_stdio()?;
        self.parent.write_all(&[0])
    }
}
