//! Keeps the control socket open through reloads and upgrades, and carries out the requests about backends.

use std::net::SocketAddr;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow};

use crate::admin::control::protocol::Done;
use crate::admin::control::server::{ControlServer, Handler};
use crate::config::Config;
use crate::privsep::{PrivilegedClient, Request};
use crate::upstream::registry::BackendRegistry;

#[derive(Clone)]
pub struct ControlSocket {
    pub path: PathBuf,
    pub listener: Arc<UnixListener>,
}

impl ControlSocket {
    /// Keeps `held` if it still listens at `path`. Binding is tried first, which brings back a file that was deleted.
    pub fn open(path: &Path, held: Option<&Self>, privileged: &PrivilegedClient) -> Result<Self> {
        match privileged.descriptor(Request::BindControl(path.into())) {
            Ok(socket) => Ok(Self { path: path.into(), listener: Arc::new(socket.into()) }),
            Err(error) => held.filter(|held| held.path == path).cloned().ok_or_else(|| {
                let hint = if error.raw_os_error().is_some() { "; its folder must exist and be writable" } else { "" };
                anyhow!("admin.socket: cannot listen on {}: {error}{hint}", path.display())
            }),
        }
    }
}

/// The control socket that is being served, if there is one.
#[derive(Default)]
pub struct ServedControlSocket(Option<(ControlSocket, ControlServer)>);

impl ServedControlSocket {
    pub fn serve(&mut self, socket: Option<&ControlSocket>, privileged: &PrivilegedClient, handler: Handler) {
        let identity = |socket: &ControlSocket| Arc::as_ptr(&socket.listener);
        if socket.map(identity) == self.0.as_ref().map(|(served, _)| identity(served)) {
            return;
        }
        self.close(privileged);
        let Some(socket) = socket else { return };
        match ControlServer::start(socket.listener.clone(), handler) {
            Ok(server) => self.0 = Some((socket.clone(), server)),
            Err(error) => log::error!("cannot serve the control socket: {error}"),
        }
    }

    /// Stops serving. The file is removed unless a process still holds the socket, as a successor does.
    pub fn close(&mut self, privileged: &PrivilegedClient) {
        if let Some(path) = self.0.take().map(|(socket, _)| socket.path) {
            let _ = privileged.perform(Request::RemoveControl(path.into()));
        }
    }
}

pub fn set_drained(registry: &BackendRegistry, config: &Config, backend: &str, is_drained: bool) -> Result<Done> {
    let backend = match (backend.parse::<SocketAddr>(), backend.strip_prefix("unix:")) {
        (Ok(address), _) => address.to_string(),
        (_, Some(path)) => format!("unix:{}", config.inside_chroot(Path::new(path)).display()),
        _ => backend.to_owned(),
    };
    let open = registry.set_drained(&backend, is_drained)?;
    let message =
        format!("backend {backend} is {}; open connections: {open}", if is_drained { "drained" } else { "enabled" });
    log::info!("{message}");
    Ok(Done { message, warnings: Vec::new() })
}
