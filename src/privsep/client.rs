//! The serving process's side of privilege separation. Calls block, so no shard makes them.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Context;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::helper;
use super::ops::PrivilegedOps;
use super::protocol::{RemoteError, Request, Response, WirePath};
use crate::config::watch::Pipes;
use crate::config::{Config, Source};
use crate::sys::daemon::Daemon;
use crate::sys::disk::{self, Contents, Disk, FileRole, Stamp};
use crate::sys::{channel, process};

/// This many paths of the greatest length still fit in one message.
const MAX_PATHS_PER_STAT: usize = 2048;

/// Performs privileged operations, through the helper if privileges are dropped. It is also the [`Disk`] of a reload.
pub struct PrivilegedClient(Mutex<Executor>);

/// The process that performs the operations.
enum Executor {
    ThisProcess(PrivilegedOps),
    Helper(UnixStream),
}

impl PrivilegedClient {
    pub fn direct(config: &Config, pipes: &Pipes) -> Self {
        Self(Mutex::new(Executor::ThisProcess(PrivilegedOps::new(config, pipes))))
    }

    /// Forks the helper. The caller must not have started a thread or loaded a key yet.
    pub fn with_helper(
        config: &Config,
        source: &dyn Source,
        pipes: &Pipes,
        daemon: Option<&Daemon>,
    ) -> anyhow::Result<Self> {
        let ops = PrivilegedOps::new(config, pipes);
        let (ours, theirs) = UnixStream::pair()?;
        if process::fork().context("cannot start the privileged helper")?.is_some() {
            return Ok(Self(Mutex::new(Executor::Helper(ours))));
        }
        if let Some(daemon) = daemon {
            let _ = daemon.redirect_stdio();
        }
        // A listener that stayed open here would go on queueing clients after the server had closed it.
        process::release_descriptors(theirs.as_fd());
        helper::run(&theirs, ops, source, pipes);
        std::process::exit(0)
    }

    /// Returns `None` if this process has no helper. It does not wait.
    pub fn is_helper_alive(&self) -> Option<bool> {
        let Executor::Helper(socket) = &*self.lock() else { return None };
        let mut events = [PollFd::new(socket, PollFlags::empty())];
        let _ = poll(&mut events, Some(&Timespec::default()));
        Some(!events[0].revents().contains(PollFlags::HUP))
    }

    /// Performs a request that returns nothing.
    pub fn perform(&self, request: Request) -> io::Result<()> {
        self.call(request).map(drop)
    }

    /// Performs a request that returns a descriptor.
    pub fn descriptor(&self, request: Request) -> io::Result<OwnedFd> {
        self.call(request)?.1.ok_or_else(unexpected)
    }

    fn call(&self, request: Request) -> io::Result<(Response, Option<OwnedFd>)> {
        let received = match &mut *self.lock() {
            Executor::ThisProcess(ops) => return ops.perform(request),
            Executor::Helper(socket) => {
                channel::send(socket, &request, &[]).and_then(|()| channel::receive::<Result<_, RemoteError>>(socket))
            }
        };
        match received {
            Ok((response, mut descriptors)) => Ok((response?, descriptors.pop())),
            // The helper did answer, but this process had no room for the descriptor.
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => Err(error),
            Err(error) => {
                Err(io::Error::other(format!("the privileged helper does not answer ({error}); restart Ringbolt")))
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Executor> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Disk for PrivilegedClient {
    fn read_as(&self, path: &Path, role: FileRole) -> io::Result<Contents> {
        disk::read_all(File::from(self.descriptor(Request::Open(path.into()))?), role)
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        let (Response::Paths(paths), _) = self.call(Request::List(folder.into()))? else { return Err(unexpected()) };
        Ok(paths.into_iter().map(PathBuf::from).collect())
    }

    fn stamp(&self, path: &Path) -> io::Result<Stamp> {
        self.stamps(&[path])?.pop().ok_or_else(unexpected)?
    }

    fn stamps(&self, paths: &[&Path]) -> io::Result<Vec<io::Result<Stamp>>> {
        let mut all = Vec::with_capacity(paths.len());
        for batch in paths.chunks(MAX_PATHS_PER_STAT) {
            let request = Request::Stat(batch.iter().map(WirePath::new).collect());
            let (Response::Stamps(stamps), _) = self.call(request)? else { return Err(unexpected()) };
            all.extend(stamps.into_iter().map(|stamp| Ok(stamp?)));
        }
        Ok(all)
    }
}

fn unexpected() -> io::Error {
    io::Error::other("the privileged helper gave another kind of answer")
}
