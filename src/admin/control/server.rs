//! Serves the control socket. Each request has a thread, so questions are answered while the control thread is busy.

use std::io::{self, PipeWriter, Write};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use socket2::Socket;

use super::connections;
use super::protocol::{self, Reply, Request};
use crate::admin::accept::{self, MAX_CLIENTS};
use crate::admin::scrape::Status;
use crate::sys::timed::Timed;

const TIMEOUT: Duration = Duration::from_secs(10);

/// A change that only the control thread can make.
pub enum ControlRequest {
    Reload,
    Upgrade,
    SetDrained { backend: String, is_drained: bool },
}

/// Answers requests, and passes changes on together with the sender for their reply.
pub struct Handler {
    status: Arc<Status>,
    submit: Box<dyn Fn(ControlRequest, Sender<Reply>) + Send + Sync>,
    waiting: AtomicUsize,
}

/// Accepts clients until it is dropped.
pub struct ControlServer {
    running: Option<(PipeWriter, JoinHandle<()>)>,
}

impl ControlServer {
    pub fn start(listener: Arc<UnixListener>, handler: Handler) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let (stop, running) = io::pipe()?;
        let handler = Arc::new(handler);
        let serve = move |socket| handler.serve(socket);
        let thread = thread::Builder::new()
            .name("control".into())
            .spawn(move || accept::run(&listener, &stop, "control-request", serve))?;
        Ok(Self { running: Some((running, thread)) })
    }
}

impl Drop for ControlServer {
    /// Waits for the thread, so that after an upgrade every later client reaches the new process.
    fn drop(&mut self) {
        if let Some((running, thread)) = self.running.take() {
            drop(running);
            let _ = thread.join();
        }
    }
}

impl Handler {
    pub fn new(status: Arc<Status>, submit: impl Fn(ControlRequest, Sender<Reply>) + Send + Sync + 'static) -> Self {
        Self { status, submit: Box::new(submit), waiting: 0.into() }
    }

    /// The client may be closed to make room for another for as long as `evictable` is held.
    fn serve(&self, evictable: Arc<Socket>) -> io::Result<()> {
        let mut client = Timed { socket: evictable.try_clone()?, deadline: Instant::now() + TIMEOUT };
        let reply = match protocol::read_request(&mut client) {
            Err(error) => Reply::Error(format!("{error:#}")),
            Ok(Request::Status) => Reply::of(Ok(self.status.snapshot())),
            Ok(Request::Connections(query)) => Reply::of(connections::list(&self.status, query)),
            Ok(Request::Close(query)) => Reply::of(connections::close(&self.status, query)),
            Ok(Request::Reload) => self.wait_for(ControlRequest::Reload, evictable),
            Ok(Request::Upgrade) => self.wait_for(ControlRequest::Upgrade, evictable),
            Ok(Request::Drain { backend }) => {
                self.wait_for(ControlRequest::SetDrained { backend, is_drained: true }, evictable)
            }
            Ok(Request::Enable { backend }) => {
                self.wait_for(ControlRequest::SetDrained { backend, is_drained: false }, evictable)
            }
        };
        client.deadline = Instant::now() + TIMEOUT;
        client.write_all(&protocol::encode(&reply)?)
    }

    fn wait_for(&self, request: ControlRequest, evictable: Arc<Socket>) -> Reply {
        drop(evictable);
        let reply = if self.waiting.fetch_add(1, Relaxed) < MAX_CLIENTS {
            let (sender, replies) = mpsc::channel();
            (self.submit)(request, sender);
            replies.recv().unwrap_or_else(|_| Reply::Error("the server stopped first".into()))
        } else {
            Reply::Error(format!("{MAX_CLIENTS} commands are waiting already; try again when they have ended"))
        };
        self.waiting.fetch_sub(1, Relaxed);
        reply
    }
}
