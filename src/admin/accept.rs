//! Accepts the clients of the admin address and of the control socket. Each has a thread, so none waits for another.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, PipeReader};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::sync::{Arc, LazyLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use socket2::{SockRef, Socket};

/// One more client than this disconnects the oldest whose socket is still held.
pub(super) const MAX_CLIENTS: usize = 16;

/// Each request holds a clone, so the count of references tells how many are under way.
static REQUESTS_IN_FLIGHT: LazyLock<Arc<()>> = LazyLock::new(Arc::default);

/// Waits briefly before the process exits, so that a probe accepted just before an upgrade still gets its answer.
pub fn let_requests_finish() {
    let deadline = Instant::now() + Duration::from_millis(500);
    while Arc::strong_count(&REQUESTS_IN_FLIGHT) > 1 && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(2));
    }
}

/// Runs until the other end of `stop` is closed. `listener` must not block.
pub(super) fn run(
    listener: &impl AsFd,
    stop: &PipeReader,
    thread_name: &str,
    serve: impl FnOnce(Arc<Socket>) -> io::Result<()> + Clone + Send + 'static,
) {
    let mut clients: VecDeque<Weak<Socket>> = VecDeque::new();
    loop {
        let mut events = [PollFd::new(listener, PollFlags::IN), PollFd::new(stop, PollFlags::IN)];
        if poll(&mut events, None).is_ok() && !events[1].revents().is_empty() {
            return;
        }
        let socket = match SockRef::from(listener).accept() {
            Ok((socket, _)) => Arc::new(socket),
            Err(error) => {
                if error.kind() != ErrorKind::WouldBlock {
                    thread::sleep(Duration::from_millis(100));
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
        let serve = serve.clone();
        let in_flight = REQUESTS_IN_FLIGHT.clone();
        let _ = thread::Builder::new().name(thread_name.into()).spawn(move || {
            let _in_flight = in_flight;
            serve(socket)
        });
    }
}
