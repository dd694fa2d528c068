//! Sends one request to a control socket, and waits for the reply.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use serde::Deserialize;
use serde_json::Value;
use socket2::{Domain, SockAddr, Socket, Type};

use super::protocol::{self, Reply, Request};
use crate::sys::timed::Timed;

const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
/// A change may wait for an upgrade that is under way, and then take as long itself.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Deserialize)]
struct Envelope {
    #[serde(flatten)]
    reply: Reply,
}

pub fn ask(path: &Path, request: &Request) -> Result<Value> {
    let timeout = match request {
        Request::Status | Request::Connections(_) => QUERY_TIMEOUT,
        _ => CHANGE_TIMEOUT,
    };
    let deadline = Instant::now() + timeout;
    loop {
        let socket = connect(path).map_err(|error| explain(path, &error))?;
        let reply = exchange(Timed { socket, deadline }, request);
        match reply.with_context(|| format!("the server at {} did not answer; see its log", path.display()))? {
            Reply::Ok(value) => return Ok(value),
            Reply::Error(cause) => bail!(cause),
            Reply::Retry(_) => {}
        }
    }
}

fn connect(path: &Path) -> io::Result<Socket> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    // This also limits the wait for room in the server's queue.
    socket.set_write_timeout(Some(QUERY_TIMEOUT))?;
    socket.connect(&SockAddr::unix(path)?)?;
    Ok(socket)
}

fn exchange(mut server: Timed, request: &Request) -> Result<Reply> {
    server.write_all(&protocol::encode(request)?)?;
    let mut line = Vec::new();
    if BufReader::new(server).read_until(b'\n', &mut line)? == 0 {
        bail!("it closed the connection");
    }
    Ok(serde_json::from_slice::<Envelope>(&line)?.reply)
}

fn explain(path: &Path, error: &io::Error) -> anyhow::Error {
    let hint = match error.kind() {
        ErrorKind::NotFound => "; start the server with admin.socket set, and name it with --socket or --config",
        ErrorKind::ConnectionRefused => "; the server is not running",
        ErrorKind::PermissionDenied => "; run this as the user who started the server",
        _ => "",
    };
    anyhow!("cannot connect to the control socket {}: {error}{hint}", path.display())
}
