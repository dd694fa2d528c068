//! What may need root: reading keys, binding, opening logs, the pidfile, and starting a successor.
//!
//! Once privileges are dropped, a helper process does these on request. It never sees a client's bytes, and it
//! does only what the configuration, which it reads itself, calls for.

pub mod allowlist;
mod bind;
pub mod identity;
mod notify;
pub mod ops;

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Context;
pub use bind::{Binding, tune};
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGINT, SIGTERM};

use self::allowlist::Allowlist;
use self::ops::PrivilegedOps;
use crate::config::watch::Pipes;
use crate::config::{Config, Source};
use crate::sys::daemon::Daemon;
use crate::sys::disk;
use crate::sys::disk::{Contents, Disk, LocalDisk, Stamp};
use crate::sys::{channel, process};

/// Paths are `OsString`s, since serde takes a `PathBuf` only if it is UTF-8.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The configuration has been edited.
    RereadConfig,
    Open(OsString),
    List(OsString),
    Stamp(OsString),
    OpenLog(OsString),
    Bind(SocketAddr, Binding),
    /// We serve: the pidfile and the service manager are to name us.
    WritePidfile,
    Notify(Notice),
    RemovePidfile,
    /// Gives the channel to the new process.
    StartSuccessor,
    SignalSuccessor(i32),
    DismissSuccessor,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Notice {
    Reloading,
    Ready,
    Stopping,
}

#[derive(Serialize, Deserialize)]
enum Answer {
    Done,
    Paths(Vec<OsString>),
    Stamp(Stamp),
}

/// The error number if there is one, and the text.
type Refusal = (Option<i32>, String);

pub struct PrivilegedClient(Mutex<Way>);

enum Way {
    Direct(PrivilegedOps),
    Helper(UnixStream),
}

impl PrivilegedClient {
    pub fn direct(config: &Config, pipes: &Pipes) -> Self {
        Self(Mutex::new(Way::Direct(PrivilegedOps::new(config, pipes))))
    }

    /// Must come before any thread is started or key is loaded.
    pub fn with_helper(
        config: &Config,
        source: &dyn Source,
        pipes: &Pipes,
        daemon: Option<&Daemon>,
    ) -> anyhow::Result<Self> {
        let (operator, (ours, theirs)) = (PrivilegedOps::new(config, pipes), UnixStream::pair()?);
        if process::fork().context("cannot start the privileged helper")?.is_some() {
            return Ok(Self(Mutex::new(Way::Helper(ours))));
        }
        let _ = daemon.map(Daemon::let_go_of_terminal);
        // A listener that stayed open here would go on queueing clients after the server had closed it.
        process::disarm_descriptors(theirs.as_fd());
        help(&theirs, operator, source, pipes);
        std::process::exit(0)
    }

    pub fn tell(&self, request: Request) -> io::Result<()> {
        self.call(request).map(drop)
    }

    pub fn descriptor(&self, request: Request) -> io::Result<OwnedFd> {
        self.call(request)?.1.ok_or_else(unexpected)
    }

    fn call(&self, request: Request) -> io::Result<(Answer, Option<OwnedFd>)> {
        let answered = match &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner) {
            Way::Direct(operator) => return operator.perform(request),
            Way::Helper(socket) => {
                channel::send(socket, &request, &[]).and_then(|()| channel::receive::<Result<_, Refusal>>(socket))
            }
        };
        match answered.map_err(|error| {
            io::Error::other(format!("the privileged helper does not answer ({error}); restart Ringbolt"))
        })? {
            (Ok(answer), mut descriptors) => Ok((answer, descriptors.pop())),
            (Err((number, text)), _) => {
                Err(number.map_or_else(|| io::Error::other(text), io::Error::from_raw_os_error))
            }
        }
    }
}

impl Disk for PrivilegedClient {
    fn read(&self, path: &Path) -> io::Result<Contents> {
        disk::read_all(File::from(self.descriptor(Request::Open(path.into()))?))
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        if let Answer::Paths(paths) = self.call(Request::List(folder.into()))?.0 {
            Ok(paths.into_iter().map(PathBuf::from).collect())
        } else {
            Err(unexpected())
        }
    }

    fn stamp(&self, path: &Path) -> io::Result<Stamp> {
        if let Answer::Stamp(stamp) = self.call(Request::Stamp(path.into()))?.0 { Ok(stamp) } else { Err(unexpected()) }
    }
}

fn unexpected() -> io::Error {
    io::Error::other("the privileged helper gave another kind of answer")
}

/// Lasts until the serving process has gone.
fn help(socket: &UnixStream, mut operator: PrivilegedOps, source: &dyn Source, pipes: &Pipes) {
    let _ = rustix::thread::set_name(c"ringbolt-helper");
    // Ctrl-C reaches the whole process group. A handler, unlike ignoring, is not inherited by a successor.
    for signal in [SIGINT, SIGTERM] {
        let _ = signal_hook::flag::register(signal, Arc::new(AtomicBool::new(false)));
    }
    let mut scope = Allowlist::default();
    scope.extend(source, &LocalDisk, pipes);
    while let Ok((request, _)) = channel::receive(socket) {
        if matches!(request, Request::RereadConfig) {
            scope.extend(source, &LocalDisk, pipes);
        }
        let performed = match scope.allows(&request) {
            true => operator.perform(request),
            false => Err(io::Error::other("the configuration does not name it, so the privileged helper refuses")),
        };
        let sent = match performed {
            Ok((answer, descriptor)) => {
                channel::send(socket, &Ok::<_, Refusal>(answer), descriptor.as_ref().map(AsFd::as_fd).as_slice())
            }
            Err(error) => channel::send(socket, &Err::<Answer, _>((error.raw_os_error(), error.to_string())), &[]),
        };
        if sent.is_err() {
            break;
        }
    }
}
