//! Serves `/metrics`, `/healthz` and `/readyz` on the admin address. Each request has a thread, so none waits for
//! another. Clients are not authenticated, so their number and time are limited.

use std::collections::VecDeque;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use socket2::{SockRef, Socket};

use super::scrape::Status as State;
use crate::http::{Request, Response, Status};
use crate::sys::timed::Timed;

const MAX_CLIENTS: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(10);

/// Each request holds a clone, so the count of references tells how many are under way.
static REQUESTS_IN_FLIGHT: LazyLock<Arc<()>> = LazyLock::new(Arc::default);

/// The process waits briefly for the result to be dropped before it exits.
pub(super) fn request_in_flight() -> Arc<()> {
    REQUESTS_IN_FLIGHT.clone()
}

/// Waits briefly before the process exits, so that a probe accepted just before an upgrade still gets its answer.
pub fn let_requests_finish() {
    let deadline = Instant::now() + Duration::from_millis(500);
    while Arc::strong_count(&REQUESTS_IN_FLIGHT) > 1 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(2));
    }
}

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
        std::thread::Builder::new().name("admin".into()).spawn(move || accept(&listener, &stop, &state))?;
        Ok(Self { socket, _running: running })
    }
}

fn accept(listener: &OwnedFd, stop: &PipeReader, state: &Arc<State>) {
    let in_flight = REQUESTS_IN_FLIGHT.clone();
    let mut clients: VecDeque<Weak<Socket>> = VecDeque::new();
    loop {
        let mut events = [PollFd::new(listener, PollFlags::IN), PollFd::new(stop, PollFlags::IN)];
        if poll(&mut events, None).is_ok() && !events[1].revents().is_empty() {
            return;
        }
        let socket = match SockRef::from(listener).accept() {
            Ok((socket, _)) => Arc::new(socket),
            Err(error) => {
                if Errno::from_io_error(&error) != Some(Errno::AGAIN) {
                    std::thread::sleep(Duration::from_millis(100));
                }
                continue;
            }
        };
        clients.retain(|client| client.strong_count() > 0);
        if clients.len() == MAX_CLIENTS
            && let Some(oldest) = clients.pop_front().and_then(|oldest| oldest.upgrade())
        {
            let _ = oldest.shutdown(Shutdown::Both);
        }
        clients.push_back(Arc::downgrade(&socket));
        let state = state.clone();
        let in_flight = in_flight.clone();
        let _ = std::thread::Builder::new().name("admin-request".into()).spawn(move || {
            let _in_flight = in_flight;
            serve_client(Timed { socket: socket.try_clone()?, deadline: Instant::now() + TIMEOUT }, &state)
        });
    }
}

fn serve_client(mut client: Timed, state: &State) -> io::Result<()> {
    let mut received = Vec::new();
    let mut answer = Vec::new();
    let mut buffer = [0; 4096];
    while answer.is_empty() {
        match client.read(&mut buffer)? {
            0 => return Ok(()),
            count => received.extend_from_slice(&buffer[..count]),
        }
        match Request::parse(&received) {
            Ok(None) => {}
            Ok(Some((request, _))) => answer = respond(&request, state),
            Err(status) => answer = Response::last_with_text(&Request::default(), status, "text/plain", status.text),
        }
    }
    client.write_all(&answer)
}

fn respond(request: &Request, state: &State) -> Vec<u8> {
    let text = |status, kind, text: &str| Response::last_with_text(request, status, kind, text);
    match request.target.split('?').next() {
        _ if !request.is_read() => text(Status::METHOD_NOT_ALLOWED, "text/plain", "use GET\n"),
        Some("/metrics") => text(Status::OK, "text/plain; version=0.0.4; charset=utf-8", &state.render()),
        Some("/healthz") => text(Status::OK, "text/plain", "alive\n"),
        Some("/readyz") if state.is_ready.load(Ordering::Relaxed) => text(Status::OK, "text/plain", "ready\n"),
        Some("/readyz") => text(Status::UNAVAILABLE, "text/plain", "draining\n"),
        _ => text(Status::NOT_FOUND, "text/plain", "try /metrics, /healthz or /readyz\n"),
    }
}
