//! Serves `/metrics`, `/healthz` and `/readyz` on the admin address. Each request has a thread, so none waits for
//! another. Clients are not authenticated, so their number and time are limited.

use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use socket2::{SockRef, Socket};

use super::accept;
use super::scrape::Status as State;
use crate::http::http1::{self, HeadReader, RequestHead};
use crate::http::{Request, StatusCode};
use crate::sys::timed::Timed;

const TIMEOUT: Duration = Duration::from_secs(10);

/// The admin server, which accepts connections until it is dropped.
pub struct Admin {
    pub socket: Arc<OwnedFd>,
    _running: PipeWriter,
}

impl Admin {
    pub fn start(socket: Arc<OwnedFd>, state: Arc<State>) -> io::Result<Self> {
        SockRef::from(&socket).set_nonblocking(true)?;
        let (stop, running) = io::pipe()?;
        let listener = socket.clone();
        let serve = move |socket: Arc<Socket>| {
            serve_client(Timed { socket: socket.try_clone()?, deadline: Instant::now() + TIMEOUT }, &state)
        };
        std::thread::Builder::new()
            .name("admin".into())
            .spawn(move || accept::run(&listener, &stop, "admin-request", serve))?;
        Ok(Self { socket, _running: running })
    }
}

fn serve_client(mut client: Timed, state: &State) -> io::Result<()> {
    let mut reader = HeadReader::default();
    let mut buffer = [0; 4096];
    let answer = loop {
        let count @ 1.. = client.read(&mut buffer)? else { return Ok(()) };
        match reader.feed(&buffer[..count]) {
            Ok(None) => {}
            Ok(Some((RequestHead { request, .. }, _))) => break respond(&request, state),
            Err(status) => break http1::last_response(&Request::default(), status, "text/plain", &status.to_string()),
        }
    };
    client.write_all(&answer)
}

fn respond(request: &Request, state: &State) -> Vec<u8> {
    let text = |status, kind, text: &str| http1::last_response(request, status, kind, text);
    match request.target.split('?').next() {
        _ if !request.is_read() => text(StatusCode::METHOD_NOT_ALLOWED, "text/plain", "use GET\n"),
        Some("/metrics") => text(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", &state.render()),
        Some("/healthz") => text(StatusCode::OK, "text/plain", "alive\n"),
        Some("/readyz") if state.is_ready.load(Ordering::Relaxed) => text(StatusCode::OK, "text/plain", "ready\n"),
        Some("/readyz") => text(StatusCode::SERVICE_UNAVAILABLE, "text/plain", "draining\n"),
        _ => text(StatusCode::NOT_FOUND, "text/plain", "try /metrics, /healthz or /readyz\n"),
    }
}
