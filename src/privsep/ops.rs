//! Performs privileged requests, in the serving process or in its helper. The caller has decided that they are allowed.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;
use sd_notify::NotifyState;

use super::protocol::{Notice, RemoteError, Request, Response};
use super::{bind, control_socket, greeting, notify};
use crate::config::Config;
use crate::config::watch::{Pipes, folder_of};
use crate::sys::disk::{Disk, LocalDisk, Stamp};
use crate::sys::process;

/// Performs requests without checking them. In the helper, the allowlist is consulted first.
pub struct PrivilegedOps {
    server: u32,
    pidfile: Option<PathBuf>,
    /// The program's path as it was started. Links are not resolved, because an upgrade may swap one.
    program: PathBuf,
    /// The pipes that the configuration itself was read from.
    pipes: Pipes,
    /// A pidfd of the successor, while there is one.
    successor: Option<OwnedFd>,
}

impl PrivilegedOps {
    pub fn new(config: &Config, pipes: &Pipes) -> Self {
        let program = Path::new(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()));
        let program = std::path::absolute(program).unwrap_or_else(|_| program.into());
        Self {
            server: std::process::id(),
            pidfile: config.pidfile.clone(),
            program,
            pipes: pipes.clone(),
            successor: None,
        }
    }

    pub(super) fn perform(&mut self, request: Request) -> io::Result<(Response, Option<OwnedFd>)> {
        let mut descriptor = None;
        match request {
            Request::RereadConfig => {}
            Request::List(folder) => {
                let paths = LocalDisk.list(folder.as_ref())?;
                return Ok((Response::Paths(paths.into_iter().map(Into::into).collect()), None));
            }
            Request::Stat(paths) => return Ok((Response::Stamps(paths.iter().map(stat).collect()), None)),
            Request::Open(path) => descriptor = Some(open(path.as_ref())?.into()),
            Request::OpenLog(path) => descriptor = Some(open_log(path.as_ref())?.into()),
            Request::Bind(address, binding) => descriptor = Some(bind::listen(address, binding)?.into()),
            Request::BindControl(path) => descriptor = Some(control_socket::listen(path.as_ref())?.into()),
            Request::RemoveControl(path) => control_socket::remove(path.as_ref())?,
            Request::WritePidfile => {
                self.pidfile.as_deref().map_or(Ok(()), |path| write_pidfile(path, self.server))?;
                notify::send(&[NotifyState::MainPid(self.server), NotifyState::Ready]);
            }
            Request::Notify(Notice::Ready) => notify::send(&[NotifyState::Ready]),
            Request::Notify(Notice::Stopping) => notify::send(&[NotifyState::Stopping]),
            Request::Notify(Notice::Reloading) => {
                notify::send(&[NotifyState::Reloading, NotifyState::monotonic_usec_now()?])
            }
            Request::RemovePidfile => {
                let is_ours =
                    |path: &&PathBuf| fs::read_to_string(path).is_ok_and(|text| text.trim().parse() == Ok(self.server));
                if let Some(path) = self.pidfile.as_ref().filter(is_ours) {
                    fs::remove_file(path)?;
                }
            }
            Request::StartSuccessor => descriptor = Some(self.start_successor()?.into()),
            Request::SignalSuccessor(number) => {
                if let Some((successor, signal)) = self.successor.as_ref().zip(Signal::from_named_raw(number)) {
                    rustix::process::pidfd_send_signal(successor, signal)?;
                }
            }
            Request::KillSuccessor => {
                if let Some(successor) = self.successor.take() {
                    rustix::process::pidfd_send_signal(&successor, Signal::KILL)?;
                    // Once it has gone it can no longer write the pidfile.
                    poll(&mut [PollFd::new(&successor, PollFlags::IN)], Some(&Timespec { tv_sec: 5, tv_nsec: 0 }))?;
                }
            }
        }
        Ok((Response::Done, descriptor))
    }

    fn start_successor(&mut self) -> io::Result<UnixStream> {
        if self.successor.is_some() {
            return Err(io::Error::other("one is running already"));
        }
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(&self.program);
        let mut arguments = std::env::args_os();
        command
            .arg0(arguments.next().unwrap_or_default())
            .args(arguments)
            .env(greeting::CHANNEL_VARIABLE, theirs.as_raw_fd().to_string());
        process::inherit_fd(&mut command, theirs.as_fd());
        // systemd notices a crash only in a process that is its own child.
        let started = process::spawn_orphan(command);
        self.successor =
            Some(started.map_err(|error| io::Error::other(format!("{}: {error}", self.program.display())))?);
        drop(theirs);
        // If the successor has exited already, sending the state to it reports that.
        let _ = greeting::send(&ours, &self.pipes);
        Ok(ours)
    }
}

pub fn stat(path: impl AsRef<Path>) -> Result<Stamp, RemoteError> {
    Ok(LocalDisk.stamp(path.as_ref())?)
}

/// Refuses a folder, whose descriptor would lead out of a chroot.
fn open(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
}

/// A link is followed only if it is root's or ours: the folder may be writable by the user that we drop to.
fn open_log(path: &Path) -> io::Result<File> {
    let is_trusted =
        |link: fs::Metadata| link.is_symlink() && [0, rustix::process::geteuid().as_raw()].contains(&link.uid());
    let follow = if fs::symlink_metadata(path).is_ok_and(is_trusted) { 0 } else { libc::O_NOFOLLOW };
    File::options()
        .append(true)
        .create(true)
        .mode(0o640)
        .custom_flags(follow | libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)
}

/// Renames a new file into place, so that no reader finds it empty. If the folder is not writable, overwrites it.
fn write_pidfile(path: &Path, pid: u32) -> io::Result<()> {
    let folder = folder_of(path);
    let is_special = fs::metadata(path).is_ok_and(|found| !found.is_file());
    let written = match tempfile::NamedTempFile::new_in(folder) {
        Ok(mut file) if !is_special => {
            file.as_file().set_permissions(fs::Permissions::from_mode(0o644))?;
            writeln!(file, "{pid}").and_then(|()| Ok(file.persist(path).map(drop)?))
        }
        _ => File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .custom_flags(libc::O_NOFOLLOW)
            .open(path)
            .and_then(|mut file| writeln!(file, "{pid}")),
    };
    written.map_err(|error| {
        io::Error::other(format!(
            "cannot write the pidfile {}: {error}; its folder must exist and be writable",
            path.display()
        ))
    })
}
