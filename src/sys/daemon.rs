//! Detaching from the terminal.

use std::fs::File;
use std::io::{self, PipeWriter, Read, Write};

use rustix::process::WaitOptions;

use super::process;

pub struct Daemon {
    parent: PipeWriter,
    /// Opened early, since a chroot hides it.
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

    /// Whoever reads the command's output waits until no process holds it open.
    pub fn redirect_stdio(&self) -> io::Result<()> {
        rustix::stdio::dup2_stdin(&self.null)?;
        rustix::stdio::dup2_stdout(&self.null)?;
        Ok(rustix::stdio::dup2_stderr(&self.null)?)
    }

    /// Until here, errors still reach whoever started us.
    pub fn report_ready(mut self) -> io::Result<()> {
        log::logger().flush();
        self.redirect_stdio()?;
        self.parent.write_all(&[0])
    }
}
