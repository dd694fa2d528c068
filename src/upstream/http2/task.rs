//! Reads and writes the socket of one HTTP/2 connection to a backend.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use super::link::{CallFailure, Link, LinkState};
use crate::http::http2::{Core, ErrorCode, Event};
use crate::runtime::buffers::{self, MAX_BATCH, SMALL_BATCH};
use crate::runtime::deadline::{self, Deadline};
use crate::runtime::ring;
use crate::transport::{Received, Stream};
use crate::upstream::idle::{BackendConnection, MAX_IDLE};

/// A stalled client holds this much of each reply, or what the window has grown to while it was still reading.
const STREAM_WINDOW: u32 = 16 << 10;
/// With this much waiting for the socket, a backend is not read, since it could ask for more.
const MAX_UNSENT: usize = 8 << 20;

/// How a backend has answered our preface.
pub enum PrefaceResult {
    Ready(Box<Core>),
    Unusable(&'static str),
    Closed,
}

/// Sends the preface, and waits for the backend's SETTINGS. The caller bounds the time.
pub async fn greet(stream: &mut Stream) -> PrefaceResult {
    let mut core = Box::new(Core::client(STREAM_WINDOW));
    if stream.write(&std::mem::take(&mut core.output)).is_err() {
        return PrefaceResult::Closed;
    }
    let started = deadline::now();
    let failure = poll_fn(|context| {
        ready!(stream.poll_readable(context));
        core.set_time(deadline::now() - started);
        buffers::with_plaintext(|buffer| {
            let mut input = match stream.read(buffer, SMALL_BATCH) {
                Ok(Received::Data(count)) => &buffer[..count],
                Ok(Received::Nothing) => return stream.read_again(context),
                Ok(Received::End(_)) | Err(_) => return Poll::Ready(Some(PrefaceResult::Closed)),
            };
            match core.receive(&mut input) {
                Ok(Some(_)) => stream.unread(input),
                Ok(None) => return stream.read_again(context),
                Err(_) => {
                    return Poll::Ready(Some(PrefaceResult::Unusable(
                        "it does not speak HTTP/2; check backend_protocol",
                    )));
                }
            }
            Poll::Ready((!core.has_room_for_stream()).then_some(PrefaceResult::Unusable("it allows no HTTP/2 stream")))
        })
    });
    failure.await.unwrap_or(PrefaceResult::Ready(core))
}

/// Fails the requests that are left when a connection's task ends, even by a panic.
struct Ending<'a>(&'a Link, String);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        let mut link = self.0.0.borrow_mut();
        link.is_retired = true;
        let failure = CallFailure::Broken(self.1.as_str().into());
        link.calls.iter_mut().for_each(|call| call.fail(failure.clone()));
    }
}

pub async fn run(link: &Link, mut backend: Box<BackendConnection>) {
    let mut ending = Ending(link, "its connection has ended".into());
    let started = deadline::before_now(link.0.borrow().core.time());
    let mut task = Task { started, idle: Deadline::after(MAX_IDLE), is_idle: false, goaway: None };
    match poll_fn(|context| task.poll(context, &mut link.0.borrow_mut(), &mut backend.stream)).await {
        Ok(()) => backend.close(),
        Err(cause) => ending.1 = task.goaway.map_or(cause, |code| format!("it ended the connection with {code}")),
    }
}

struct Task {
    started: Instant,
    idle: Deadline,
    is_idle: bool,
    /// The error that the backend has given as its reason to leave.
    goaway: Option<ErrorCode>,
}

impl Task {
    fn poll(&mut self, context: &Context<'_>, link: &mut LinkState, stream: &mut Stream) -> Poll<Result<(), String>> {
        link.core.set_time(deadline::now().saturating_duration_since(self.started));
        let read = if link.core.output.len() < MAX_UNSENT { self.read(context, link, stream) } else { Ok(()) };
        if !std::mem::replace(&mut self.is_idle, link.calls.is_empty()) || !link.core.output.is_empty() && !self.is_idle
        {
            self.idle.set(MAX_IDLE);
        }
        let has_expired = self.idle.poll(context).is_ready();
        let is_done = self.is_idle && (has_expired || link.is_retired || !link.core.takes_new_streams());
        if is_done {
            link.core.go_away(ErrorCode::NO_ERROR);
            link.is_retired = true;
        }
        // A backend that has closed may have replied first, so a failed write ends nothing before the read does.
        let is_written = write(context, link, stream).unwrap_or_else(|()| {
            link.is_retired = true;
            link.core.output.clear();
            true
        });
        read?;
        if is_done && (is_written || has_expired) {
            return Poll::Ready(Ok(()));
        }
        if link.core.output.len() < MAX_BATCH && link.core.connection_window() > 0 {
            for call in link.calls.iter_mut().filter(|call| call.awaits_room) {
                call.woken().awaits_room = false;
            }
        }
        link.task = Some(context.waker().clone());
        if link.core.output.len() < MAX_UNSENT { stream.read_again(context) } else { Poll::Pending }
    }

    fn read(&mut self, context: &Context<'_>, link: &mut LinkState, stream: &mut Stream) -> Result<(), String> {
        if stream.poll_readable(context).is_pending() {
            return Ok(());
        }
        buffers::with_plaintext(|buffer| {
            let mut input = match stream.read(buffer, MAX_BATCH).map_err(|failure| failure.to_string())? {
                Received::Data(count) => &buffer[..count],
                Received::Nothing => return Ok(()),
                Received::End(_) => return Err("it closed the connection".into()),
            };
            link.reads += 1;
            while let Some(event) = link.core.receive(&mut input).map_err(|error| error.cause)? {
                if let Event::GoAway { code, .. } = event {
                    self.goaway = Some(code).filter(|&code| code != ErrorCode::NO_ERROR);
                }
                link.on_event(event);
            }
            Ok(())
        })
    }
}

/// Returns whether the socket has taken all the frames.
fn write(context: &Context<'_>, link: &mut LinkState, stream: &mut Stream) -> Result<bool, ()> {
    let output = &mut link.core.output;
    if output.is_empty() {
        return Ok(true);
    }
    let Poll::Ready(room) = stream.poll_space(context, output.len() > SMALL_BATCH).map_err(drop)? else {
        return Ok(false);
    };
    let count = room.min(output.len());
    stream.write(&output[..count]).map_err(drop)?;
    output.drain(..count);
    if !output.is_empty() {
        ring::defer(context.waker().clone());
    } else if link.calls.is_empty() {
        output.shrink_to(SMALL_BATCH / 4);
    }
    Ok(output.is_empty())
}
