//! The loop of the helper process, which stays root. It checks every request against the allowlist.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use signal_hook::consts::{SIGINT, SIGTERM};

use super::allowlist::Allowlist;
use super::ops::{self, PrivilegedOps};
use super::protocol::{RemoteError, Request, Response};
use crate::config::Source;
use crate::config::watch::Pipes;
use crate::sys::channel;
use crate::sys::disk::LocalDisk;

/// Returns once the serving process has gone.
pub fn run(socket: &UnixStream, mut ops: PrivilegedOps, source: &dyn Source, pipes: &Pipes) {
    let _ = rustix::thread::set_name(c"ringbolt-helper");
    // Ctrl-C reaches the whole process group. A handler, unlike SIG_IGN, is not inherited by a successor.
    for signal in [SIGINT, SIGTERM] {
        let _ = signal_hook::flag::register(signal, Arc::new(AtomicBool::new(false)));
    }
    let mut allowlist = Allowlist::default();
    allowlist.extend(source, &LocalDisk, pipes);
    while let Ok((request, _)) = channel::receive(socket) {
        if matches!(request, Request::RereadConfig) {
            allowlist.extend(source, &LocalDisk, pipes);
        }
        let (response, descriptor) = match respond(request, &allowlist, &mut ops) {
            Ok((response, descriptor)) => (Ok(response), descriptor),
            Err(error) => (Err(RemoteError::from(error)), None),
        };
        if channel::send(socket, &response, descriptor.as_ref().map(AsFd::as_fd).as_slice()).is_err() {
            break;
        }
    }
}

fn respond(
    request: Request,
    allowlist: &Allowlist,
    ops: &mut PrivilegedOps,
) -> io::Result<(Response, Option<OwnedFd>)> {
    let refusal = || io::Error::other("the configuration does not name it, so the privileged helper refuses");
    if allowlist.allows(&request) {
        return ops.perform(request);
    }
    let Request::Stat(paths) = request else { return Err(refusal()) };
    // One path that is refused must not hide changes to the others in its batch.
    let stamps = paths
        .iter()
        .map(|path| if allowlist.allows_stat(path.as_ref()) { ops::stat(path) } else { Err(refusal().into()) });
    Ok((Response::Stamps(stamps.collect()), None))
}
