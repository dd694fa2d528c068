//! Creates and removes the file of the control socket. It belongs to the user who started the server.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::time::Duration;

use rustix::fs::Mode;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::config::watch::folder_of;

pub fn listen(path: &Path) -> io::Result<Socket> {
    let address = SockAddr::unix(path)?;
    let _lock = lock_folder(path);
    remove_stale(path)?;
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    // Linux gives the file the socket's own mode, so there is no moment at which others could connect.
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    socket.bind(&address)?;
    socket.listen(128)?;
    Ok(socket)
}

/// Fails, and leaves the file, if a process still listens there.
pub fn remove(path: &Path) -> io::Result<()> {
    let _lock = lock_folder(path);
    remove_stale(path)
}

fn remove_stale(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        Err(error) => return Err(error),
        Ok(found) if found.file_type().is_socket() => {}
        Ok(_) => return Err(io::Error::other("a file that is not a socket is there; remove it, or name another path")),
    }
    let probe = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    match probe.connect(&SockAddr::unix(path)?) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path),
        Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
        _ => Err(io::Error::other("a running server has it; stop that one, or name another path")),
    }
}

/// Keeps two servers that start together from taking each other's new socket for a stale one.
///
/// Anyone who can read the folder can hold its lock, so the wait is short.
fn lock_folder(path: &Path) -> Option<File> {
    let folder = File::open(folder_of(path).join(".")).ok()?;
    for _ in 0..100 {
        if folder.try_lock().is_ok() {
            return Some(folder);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    None
}
