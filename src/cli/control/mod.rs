//! The commands that talk to a running server: `status`, `connections`, `close`, `reload`, `upgrade` and `backend`.

mod text;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use super::output::print;
use crate::admin::control::client;
use crate::admin::control::connections::{DEFAULT_LIMIT, Query};
use crate::admin::control::protocol::{Done, Request};
use crate::config::native;
use crate::sys::disk::LocalDisk;

const PACKAGED_SOCKET: &str = "/run/ringbolt/control.sock";

#[derive(clap::Args)]
pub struct Server {
    /// The server's control socket [default: /run/ringbolt/control.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Use the admin.socket of this configuration
    #[arg(long, short, value_name = "FILE", conflicts_with = "socket")]
    config: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct StatusArgs {
    #[command(flatten)]
    server: Server,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct ConnectionsArgs {
    #[command(flatten)]
    server: Server,
    /// Only from this IP address or network
    #[arg(long, value_name = "ADDRESS")]
    client: Option<String>,
    /// Only for this server name
    #[arg(long)]
    name: Option<String>,
    /// Only on this route, as status names it
    #[arg(long)]
    route: Option<String>,
    /// Only to this backend, as status names it
    #[arg(long, value_name = "ADDRESS")]
    backend: Option<String>,
    /// Only those that have been open this long, such as 5m
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    older_than: Option<Duration>,
    /// List this many of the oldest, up to 10000, and count the rest
    #[arg(long, value_name = "N", default_value_t = DEFAULT_LIMIT)]
    limit: usize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct BackendArgs {
    #[command(flatten)]
    server: Server,
    action: Action,
    /// The backend: IP:PORT, HOST:PORT or unix:PATH
    address: String,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    /// Give it no new work
    Drain,
    /// Give it work again
    Enable,
}

pub fn status(args: &StatusArgs) -> Result<()> {
    args.server.show(&Request::Status, args.json, text::status)
}

pub fn connections(args: &ConnectionsArgs) -> Result<()> {
    args.server.show(&Request::Connections(args.query()), args.json, text::connections)
}

pub fn close(args: &ConnectionsArgs) -> Result<()> {
    args.server.show(&Request::Close(args.query()), args.json, text::closed)
}

impl ConnectionsArgs {
    fn query(&self) -> Query {
        Query {
            client: self.client.clone(),
            name: self.name.clone(),
            route: self.route.clone(),
            backend: self.backend.clone(),
            min_age_seconds: self.older_than.map(|age| age.as_secs_f64()),
            limit: Some(self.limit),
        }
    }
}

pub fn reload(server: &Server) -> Result<()> {
    server.change(&Request::Reload)
}

pub fn upgrade(server: &Server) -> Result<()> {
    server.change(&Request::Upgrade)
}

pub fn backend(args: BackendArgs) -> Result<()> {
    args.server.change(&match args.action {
        Action::Drain => Request::Drain { backend: args.address },
        Action::Enable => Request::Enable { backend: args.address },
    })
}

impl Server {
    fn path(&self) -> Result<PathBuf> {
        match &self.config {
            Some(file) => socket_of(file),
            None => Ok(self.socket.clone().unwrap_or_else(|| PACKAGED_SOCKET.into())),
        }
    }

    fn show<T: DeserializeOwned>(&self, request: &Request, json: bool, describe: fn(&T) -> String) -> Result<()> {
        let answer = client::ask(&self.path()?, request)?;
        if json {
            return print(&format!("{answer:#}\n"));
        }
        print(&describe(&serde_json::from_value(answer).context("the server is another release: use --json")?))
    }

    fn change(&self, request: &Request) -> Result<()> {
        let done: Done = serde_json::from_value(client::ask(&self.path()?, request)?)?;
        for warning in &done.warnings {
            let _ = writeln!(io::stderr(), "warning: {warning}");
        }
        print(&format!("{}\n", done.message))
    }
}

fn socket_of(file: &Path) -> Result<PathBuf> {
    native::control_socket(file, &LocalDisk)?
        .with_context(|| format!("{} sets no admin.socket: add it, and send the server HUP", file.display()))
}
