//! Tells the service manager of our state, as sd_notify(3) does. The `sd-notify` crate lacks abstract addresses.

use std::ffi::OsStr;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use sd_notify::NotifyState;

/// A failure is only logged, since the server works without the manager.
pub fn send(states: &[NotifyState<'_>]) {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else { return };
    if let Err(error) = send_to(&name, states) {
        log::warn!("cannot notify the service manager at NOTIFY_SOCKET={}: {error}", name.display());
    }
}

fn send_to(name: &OsStr, states: &[NotifyState<'_>]) -> io::Result<()> {
    let address = match name.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(name)?,
    };
    let message: String = states.iter().map(|state| format!("{state}\n")).collect();
    let socket = UnixDatagram::unbound()?;
    socket.set_write_timeout(Some(Duration::from_secs(5)))?;
    socket.send_to_addr(message.as_bytes(), &address).map(drop)
}
