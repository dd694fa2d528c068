//! Speaks the client's side of HTTP/2 (RFC 9113). It polls the `h2` crate directly, without an executor.

use std::mem;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::time::Duration;

use ::http::Method;
use ::http::header::CONTENT_LENGTH;
use bytes::Buf;
use h2::client::{Builder, Connection, ResponseFuture, SendRequest};
use h2::{Reason, RecvStream, SendStream};

use super::failure::Failure;
use super::http2_io::MemoryIo;
use super::request::{Ended, FILLER, Protocol, Request};

/// The windows are as large as Chromium's, so that flow control limits a download no more than it does in a browser.
const STREAM_WINDOW: u32 = 6 << 20;
const CONNECTION_WINDOW: u32 = 15 << 20;
/// RFC 9113, section 6.5.2, advises servers to allow this many streams, so it is assumed until their settings arrive.
const INITIAL_MAX_STREAMS: usize = 100;

pub struct Http2 {
    io: MemoryIo,
    frames: Connection<MemoryIo, Upload>,
    sender: SendRequest<Upload>,
    streams: Vec<Stream>,
    woken: Arc<Woken>,
    is_last: bool,
}

struct Stream {
    due: Duration,
    sink: SendStream<Upload>,
    /// The crate has been given this part of the upload.
    upload: Upload,
    /// The last frame waits for the others, because the crate can miss a reset once the end of a stream is queued.
    last_frame: usize,
    head: ResponseFuture,
    body: Option<RecvStream>,
    body_bytes: u64,
}

impl Http2 {
    pub fn new() -> Result<Self, Failure> {
        let io = MemoryIo::default();
        let mut builder = Builder::new();
        builder
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .initial_max_send_streams(INITIAL_MAX_STREAMS)
            .enable_push(false);
        // The handshake only writes the preface, which always fits the empty buffer.
        let Poll::Ready(Ok((sender, frames))) =
            pin!(builder.handshake(io.clone())).poll(&mut Context::from_waker(Waker::noop()))
        else {
            return Err(Failure::Http2("the preface could not be written".into()));
        };
        Ok(Self { io, frames, sender, streams: Vec::new(), woken: Arc::default(), is_last: false })
    }

    /// Polls until the crate has nothing more to do with the bytes that it has.
    fn poll_frames(&mut self, stalls: bool, ended: &mut Ended) -> Result<(), Failure> {
        let waker = Waker::from(self.woken.clone());
        // Every stream is polled in each pass, so streams need no waker.
        let context = &mut Context::from_waker(Waker::noop());
        loop {
            let ending = Pin::new(&mut self.frames).poll(&mut Context::from_waker(&waker));
            self.streams.retain_mut(|stream| {
                let Poll::Ready(result) = stream.poll(context, stalls) else { return true };
                ended.push((stream.due, result));
                // Dropping a stalled stream would cancel it.
                stalls
            });
            self.is_last = matches!(self.sender.poll_ready(context), Poll::Ready(Err(_)));
            match ending {
                Poll::Ready(Ok(())) => return Err(Failure::closed()),
                Poll::Ready(Err(error)) => return Err(error.into()),
                Poll::Pending if self.woken.0.swap(false, Relaxed) => {}
                Poll::Pending => return Ok(()),
            }
        }
    }
}

impl Protocol for Http2 {
    fn name(&self) -> &'static str {
        "HTTP/2"
    }

    fn start(&mut self, request: &Request, due: Duration) -> Result<(), Failure> {
        let mut message = ::http::Request::new(());
        *message.uri_mut() = request.uri.clone();
        if request.upload > 0 {
            *message.method_mut() = Method::POST;
            message.headers_mut().insert(CONTENT_LENGTH, request.upload.into());
        }
        // Each sender can queue one request beyond the server's limit of streams, so each request gets its own.
        let (head, mut sink) = self.sender.clone().send_request(message, request.upload == 0)?;
        let last_frame = request.upload.min(FILLER.len());
        let upload = Upload::new(request.upload - last_frame);
        if upload.has_remaining() {
            sink.send_data(upload.clone(), false)?;
        }
        self.streams.push(Stream { due, sink, upload, last_frame, head, body: None, body_bytes: 0 });
        Ok(())
    }

    fn receive(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        self.io.buffers().incoming.extend(bytes);
        Ok(())
    }

    fn receive_end(&mut self) -> Result<(), Failure> {
        self.io.buffers().is_closed = true;
        Ok(())
    }

    fn poll(&mut self, request: &Request, out: &mut Vec<u8>, ended: &mut Ended) -> Result<(), Failure> {
        // The crate writes straight into `out`, behind the preface if that is still in the buffer.
        let mut buffers = self.io.buffers();
        out.append(&mut buffers.outgoing);
        mem::swap(out, &mut buffers.outgoing);
        drop(buffers);
        let result = self.poll_frames(request.stalls, ended);
        mem::swap(out, &mut self.io.buffers().outgoing);
        result
    }

    fn is_last(&self) -> bool {
        self.is_last
    }
}

impl Stream {
    fn poll(&mut self, context: &mut Context<'_>, stalls: bool) -> Poll<Result<u64, Failure>> {
        if self.last_frame > 0 && !self.upload.has_remaining() {
            self.upload = Upload::new(mem::take(&mut self.last_frame));
            // This fails only for a stream that was reset, which is reported below.
            let _ = self.sink.send_data(self.upload.clone(), true);
        }
        let body = match &mut self.body {
            Some(body) => body,
            None => {
                let response = ready!(Pin::new(&mut self.head).poll(context))?;
                if !response.status().is_success() {
                    return Poll::Ready(Err(Failure::Http(format!("HTTP status {}", response.status().as_u16()))));
                }
                self.body.insert(response.into_body())
            }
        };
        while !stalls && let Some(data) = ready!(body.poll_data(context)) {
            let count = data?.len();
            self.body_bytes += count as u64;
            body.flow_control().release_capacity(count)?;
        }
        // A server may reply before it has read the upload, whose bytes count only once they have been sent.
        if self.upload.has_remaining() {
            return self.sink.poll_reset(context).map(|_| Err(Failure::UploadUnread));
        }
        Poll::Ready(Ok(self.body_bytes))
    }
}

impl From<h2::Error> for Failure {
    fn from(error: h2::Error) -> Self {
        if error.is_go_away() && error.is_remote() && error.reason() == Some(Reason::NO_ERROR) {
            Self::GoingAway
        } else if error.is_io() {
            Self::Http("closed before the end of the reply".into())
        } else {
            Self::Http2(error.to_string())
        }
    }
}

/// An upload is a count of the bytes that are left, which the crate lowers as it sends them.
#[derive(Clone)]
struct Upload(Arc<AtomicUsize>);

impl Upload {
    fn new(size: usize) -> Self {
        Self(Arc::new(size.into()))
    }
}

impl Buf for Upload {
    fn remaining(&self) -> usize {
        self.0.load(Relaxed)
    }

    fn chunk(&self) -> &[u8] {
        &FILLER[..self.remaining().min(FILLER.len())]
    }

    fn advance(&mut self, count: usize) {
        self.0.fetch_sub(count, Relaxed);
    }
}

/// The flag is set when the crate asks to be polled again.
#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}
