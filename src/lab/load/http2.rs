//! Speaks the client's side of HTTP/2 (RFC 9113).

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::failure::Failure;
use super::request::{BATCH, Ended, FILLER, Protocol, Request};
use crate::http::http2::{Core, ErrorCode, Event, Reset, StreamId};

/// The window is as large as Chromium's, so that flow control limits a download no more than it does in a browser.
const STREAM_WINDOW: u32 = 6 << 20;

pub struct Http2 {
    core: Core,
    started: Instant,
    /// These requests, by the time at which they were due, wait for the server to allow another stream.
    queued: VecDeque<Duration>,
    streams: Vec<Stream>,
    stalls: bool,
    /// The connection fails in this way, once the requests that ended before have been reported.
    failure: Option<Failure>,
}

struct Stream {
    id: StreamId,
    due: Duration,
    upload_left: usize,
    body_bytes: u64,
    has_reply: bool,
    failure: Option<Failure>,
}

impl Http2 {
    pub fn new() -> Self {
        let core = Core::client(STREAM_WINDOW);
        Self {
            core,
            started: Instant::now(),
            queued: VecDeque::new(),
            streams: Vec::new(),
            stalls: false,
            failure: None,
        }
    }

    fn on_event(&mut self, event: Event<'_>) {
        let id = match event {
            Event::Response { stream, .. } | Event::Data { stream, .. } => stream,
            Event::Trailers { stream, .. } | Event::Reset { stream, .. } => stream,
            Event::GoAway { last, code: ErrorCode::NO_ERROR } => {
                let unserved = self.streams.iter_mut().filter(|stream| stream.id > last);
                return unserved.for_each(|stream| stream.failure = Some(Failure::GoingAway));
            }
            Event::GoAway { code, .. } => {
                self.failure = Some(Failure::Http2(format!("the server ended the connection with {code}")));
                return;
            }
            _ => return,
        };
        // A stalled stream has been reported, and stays open.
        let Some(stream) = self.streams.iter_mut().find(|stream| stream.id == id) else { return };
        match event {
            Event::Response { response, .. } if response.status.as_u16() >= 300 => {
                stream.failure = Some(Failure::Http(format!("HTTP status {}", response.status.as_u16())));
            }
            Event::Response { response, is_last, .. } => {
                stream.has_reply = is_last || (self.stalls && response.status.is_success());
            }
            Event::Data { content, is_last, .. } if !self.stalls => {
                stream.body_bytes += content.len() as u64;
                stream.has_reply = is_last;
                self.core.consume(id, content.len(), |_, _| false);
            }
            Event::Trailers { .. } => stream.has_reply = true,
            Event::Reset { reset, .. } => {
                stream.failure.get_or_insert(match reset {
                    _ if stream.has_reply => Failure::UploadUnread,
                    Reset::ByPeer(code) => Failure::Http2(format!("the server reset the stream with {code}")),
                    Reset::Provoked(cause) => Failure::Http2(cause.into()),
                });
            }
            _ => {}
        }
    }
}

impl Protocol for Http2 {
    fn name(&self) -> &'static str {
        "HTTP/2"
    }

    fn start(&mut self, request: &Request, due: Duration) -> Result<(), Failure> {
        self.stalls = request.stalls;
        self.queued.push_back(due);
        Ok(())
    }

    fn receive(&mut self, mut bytes: &[u8]) -> Result<(), Failure> {
        self.core.set_time(self.started.elapsed());
        while self.failure.is_none() {
            match self.core.receive(&mut bytes) {
                Ok(Some(event)) => self.on_event(event),
                Ok(None) => break,
                Err(error) => self.failure = Some(Failure::Http2(error.cause.into())),
            }
        }
        Ok(())
    }

    fn receive_end(&mut self) -> Result<(), Failure> {
        self.failure.get_or_insert(Failure::Http("closed before the end of the reply".into()));
        Ok(())
    }

    fn poll(&mut self, request: &Request, out: &mut Vec<u8>, ended: &mut Ended) -> Result<(), Failure> {
        let core = &mut self.core;
        self.streams.retain_mut(|stream| {
            stream.upload(core, BATCH.saturating_sub(out.len()));
            // A server may reply before it has read the upload, whose bytes count only once they have been sent.
            let is_whole = stream.has_reply && stream.upload_left == 0;
            let Some(result) = stream.failure.take().map(Err).or(is_whole.then_some(Ok(stream.body_bytes))) else {
                return true;
            };
            if !request.stalls || result.is_err() {
                core.close(stream.id, ErrorCode::CANCEL);
            }
            ended.push((stream.due, result));
            false
        });
        if self.core.is_peer_leaving() {
            ended.extend(self.queued.drain(..).map(|due| (due, Err(Failure::GoingAway))));
        }
        while self.core.has_room_for_stream()
            && let Some(due) = self.queued.pop_front()
        {
            let id = self.core.send_request(&request.message, request.is_https);
            let mut stream =
                Stream { id, due, upload_left: request.upload, body_bytes: 0, has_reply: false, failure: None };
            stream.upload(&mut self.core, BATCH.saturating_sub(out.len()));
            self.streams.push(stream);
        }
        out.append(&mut self.core.output);
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn is_last(&self) -> bool {
        !self.core.takes_new_streams()
    }
}

impl Stream {
    /// Sends until the core's output has `room` bytes.
    fn upload(&mut self, core: &mut Core, room: usize) {
        while core.output.len() < room {
            let window = core.send_window(self.id).unwrap_or(0).min(core.connection_window());
            let count = self.upload_left.min(FILLER.len()).min(window);
            if count == 0 {
                return;
            }
            self.upload_left -= count;
            core.send_data(self.id, &FILLER[..count], self.upload_left == 0);
        }
    }
}
