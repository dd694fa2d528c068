//! The client's side of one HTTP/3 stream.

use std::cell::{RefCell, RefMut};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use quinn_proto::{StreamId, WriteError};

use super::wire::{Received, Wire};
use crate::admission::MemoryCharge;
use crate::http::decoded_head::{BadHead, REQUEST_LIMITS};
use crate::http::http3::{self, ErrorCode, MessageReader, Part};
use crate::http::{BodyLength, Fields, Method, Request, Response, StatusCode, Version};
use crate::runtime::buffers::SMALL_BATCH;
use crate::runtime::deadline;
use crate::service::connection::{Connection, PerDirection};
use crate::service::http::client::{BodyPart, Client, Gone};
use crate::telemetry::outcome::{Outcome, Reason};
use crate::telemetry::shard::{Direction, TransferMethod};

/// A stream takes this much at a time. QUIC's windows may leave some of it waiting in the stream.
const BULK_BATCH: usize = 64 << 10;
/// With this much waiting in all its streams, a connection's streams take only a little at a time.
const MAX_UNSENT: usize = 256 << 10;
const MIN_BATCH: usize = 4 << 10;
/// A larger body gets a window of its own.
const SMALL_UPLOAD: u64 = 16 << 10;
/// A head of this size needs no charge, so that every client can make a request.
const UNCHARGED: usize = 4 << 10;

/// It needs no waker, since the connection polls a stream whenever QUIC has an event for it.
pub struct Http3Client<'a, 'w> {
    connection: &'a Connection,
    wire: &'a RefCell<Wire<'w>>,
    id: StreamId,
    reader: MessageReader,
    /// These bytes have been taken from QUIC, and not read yet.
    received: Bytes,
    has_received_all: bool,
    is_uploading: bool,
    head_size: usize,
    charge: MemoryCharge<'a>,
    /// These frames wait to share a write with what follows them.
    frames: Vec<u8>,
    unsent: Bytes,
    output: Output,
    bytes: PerDirection<u64>,
    last_progress: Instant,
}

#[derive(PartialEq)]
enum Output {
    Open,
    /// The stream ends once QUIC has taken all that waits.
    Ending,
    Ended,
}

impl<'a, 'w> Http3Client<'a, 'w> {
    pub fn new(connection: &'a Connection, wire: &'a RefCell<Wire<'w>>, id: StreamId) -> Self {
        Self {
            connection,
            wire,
            id,
            reader: MessageReader::new(REQUEST_LIMITS),
            received: Bytes::new(),
            has_received_all: false,
            is_uploading: false,
            head_size: 0,
            charge: connection.shard.stream_budget.charge(connection.client.get().ip()),
            frames: Vec::new(),
            unsent: Bytes::new(),
            output: Output::Open,
            bytes: PerDirection::default(),
            last_progress: deadline::now(),
        }
    }

    /// Fails once the connection has ended.
    fn wire(&self) -> Result<RefMut<'a, Wire<'w>>, Outcome> {
        let wire = self.wire.borrow_mut();
        wire.ended.map_or(Ok(wire), |reason| Err(reason.into()))
    }

    /// Gives the request, or the status with which it is to be refused.
    pub fn poll_head(&mut self) -> Poll<Result<Result<Request, StatusCode>, Outcome>> {
        if let Poll::Ready(Gone::Failed(outcome)) = self.check_stopped() {
            return Poll::Ready(Err(outcome));
        }
        let head = loop {
            if !ready!(self.poll_input())? {
                let error = self.reader.end().expect_err("a stream without a head is incomplete");
                return Poll::Ready(Err(self.broken(error)));
            }
            let mut input = &self.received[..];
            let head = self
                .reader
                .read(&mut input)
                .map(|part| if let Some(Part::Head(head)) = part { Some(head) } else { None });
            self.received.advance(self.received.len() - input.len());
            let head = head.map_err(|error| self.broken(error))?;
            self.head_size = head.as_ref().map_or(0, |head| head.size());
            self.charge_memory(ErrorCode::REQUEST_REJECTED)?;
            if let Some(head) = head {
                break head;
            }
        };
        let is_last = self.poll_input()? == Poll::Ready(false);
        Poll::Ready(match head.into_request(Version::Http3, is_last) {
            Ok(request) => {
                // The stream's end may come later, and nothing but that may follow an empty body.
                self.reader.begin_body(request.length);
                let is_small = if let BodyLength::Known(length) = request.length {
                    length <= SMALL_UPLOAD
                } else {
                    request.method == Method::GET
                };
                self.set_uploading(!is_last && !is_small);
                Ok(Ok(request))
            }
            Err(BadHead::Refused(status)) => Ok(Err(status)),
            Err(BadHead::Malformed(cause)) => Err(self.broken(ErrorCode::MESSAGE_ERROR.because(cause))),
        })
    }

    /// Returns whether there is input, or else that the stream has ended.
    fn poll_input(&mut self) -> Poll<Result<bool, Outcome>> {
        while self.received.is_empty() && !self.has_received_all {
            let received = self.wire()?.read(self.id);
            match received {
                Received::Bytes(bytes) => {
                    self.connection.count(Direction::In, TransferMethod::UserSpace, bytes.len());
                    self.received = bytes;
                }
                Received::Nothing => return Poll::Pending,
                Received::End => self.has_received_all = true,
                Received::Reset => return Poll::Ready(Err(self.cancelled())),
            }
        }
        Poll::Ready(Ok(!self.received.is_empty()))
    }

    fn set_uploading(&mut self, is_uploading: bool) {
        let was_uploading = std::mem::replace(&mut self.is_uploading, is_uploading);
        let uploads = &mut self.wire.borrow_mut().uploads;
        *uploads = *uploads + u32::from(is_uploading) - u32::from(was_uploading);
    }

    fn charge_memory(&mut self, code: ErrorCode) -> Result<(), Outcome> {
        if self.charge.set((self.head_size + self.reader.memory()).saturating_sub(UNCHARGED)) {
            return Ok(());
        }
        self.reset_for_client(code);
        Err(Reason::StreamLimit.into())
    }

    fn broken(&mut self, error: http3::Error) -> Outcome {
        self.reset_for_client(error.code);
        if !error.ends_only_its_stream() {
            self.wire.borrow_mut().error.get_or_insert(error);
        }
        Outcome::because(Reason::BadRequest, error.cause)
    }

    fn cancelled(&mut self) -> Outcome {
        self.reset_for_client(ErrorCode::REQUEST_CANCELLED);
        Outcome::because(Reason::ClientReset, "it cancelled its request")
    }

    /// Ends both directions, unless they have ended, because of what the client has done.
    fn reset_for_client(&mut self, code: ErrorCode) {
        let mut wire = self.wire.borrow_mut();
        wire.stop_reading(self.id, code);
        if std::mem::replace(&mut self.output, Output::Ended) != Output::Ended {
            if !wire.resets.count_reset(self.connection.age()) {
                wire.error.get_or_insert(ErrorCode::EXCESSIVE_LOAD.because("it cancels its HTTP/3 streams"));
            }
            let _ = wire.quic.quinn.send_stream(self.id).reset(code.0.into());
        }
    }

    fn check_stopped(&mut self) -> Poll<Gone> {
        let stopped = self.wire().map(|mut wire| wire.quic.quinn.send_stream(self.id).stopped());
        match stopped {
            Err(outcome) => Poll::Ready(Gone::Failed(outcome)),
            Ok(Ok(Some(_))) => Poll::Ready(Gone::Failed(self.cancelled())),
            Ok(_) => Poll::Pending,
        }
    }

    /// Is ready once QUIC has taken all that waits.
    fn poll_write(&mut self) -> Poll<Result<(), Outcome>> {
        let mut wire = self.wire()?;
        while !self.unsent.is_empty() || !self.frames.is_empty() {
            if self.unsent.is_empty() {
                self.unsent = std::mem::take(&mut self.frames).into();
                wire.unsent += self.unsent.len();
            }
            let mut stream = wire.quic.quinn.send_stream(self.id);
            let count = match stream.write_chunks(std::slice::from_mut(&mut self.unsent)) {
                Ok(written) => written.bytes,
                // While the connection has no room, quinn says so even of a stream that has been stopped.
                Err(WriteError::Blocked) if stream.stopped() == Ok(None) => return Poll::Pending,
                Err(_) => {
                    drop(wire);
                    return Poll::Ready(Err(self.cancelled()));
                }
            };
            wire.unsent -= count;
            self.connection.count(Direction::Out, TransferMethod::UserSpace, count);
            self.last_progress = deadline::now();
        }
        if self.output == Output::Ending {
            self.output = Output::Ended;
            wire.resets.count_reply();
            let mut stream = wire.quic.quinn.send_stream(self.id);
            if stream.finish().is_err() {
                let _ = stream.reset(ErrorCode::REQUEST_CANCELLED.0.into());
            }
        }
        Poll::Ready(Ok(()))
    }

    /// What QUIC had no room for must not wait for the next write, since the client may be waiting for it.
    fn resume_writing(&mut self) -> Result<(), Outcome> {
        if self.unsent.is_empty() { Ok(()) } else { self.flush() }
    }

    fn end(&mut self) -> Result<(), Outcome> {
        if self.output == Output::Open {
            self.output = Output::Ending;
        }
        self.flush()
    }
}

/// RFC 9114, section 4.1: a client that is stopped without an error keeps the reply that it has been sent.
impl Drop for Http3Client<'_, '_> {
    fn drop(&mut self) {
        let Ok(mut wire) = self.wire.try_borrow_mut() else { return };
        wire.unsent -= self.unsent.len();
        wire.uploads -= u32::from(self.is_uploading);
        if std::thread::panicking() {
            return;
        }
        if !self.has_received_all {
            wire.stop_reading(self.id, ErrorCode::NO_ERROR);
        }
        // A reply that was cut off must not look whole.
        if self.output != Output::Ended {
            let _ = wire.quic.quinn.send_stream(self.id).reset(ErrorCode::INTERNAL_ERROR.0.into());
        }
    }
}

impl Client for Http3Client<'_, '_> {
    fn poll_body(&mut self, _: &mut Context<'_>, buffer: &mut [u8], limit: usize) -> Poll<Result<BodyPart, Outcome>> {
        self.resume_writing()?;
        let mut count = 0;
        let has_ended = loop {
            match self.poll_input()? {
                Poll::Ready(true) if count < limit => {}
                Poll::Pending if count == 0 => return Poll::Pending,
                polled => break polled == Poll::Ready(false),
            }
            let offered = self.received.len().min(limit - count);
            let mut input = &self.received[..offered];
            let copied = self.reader.read(&mut input).map(|part| {
                let Some(Part::Content(content)) = part else { return 0 };
                buffer[count..][..content.len()].copy_from_slice(content);
                content.len()
            });
            self.received.advance(offered - input.len());
            count += copied.map_err(|error| self.broken(error))?;
            self.charge_memory(ErrorCode::EXCESSIVE_LOAD)?;
        };
        self.bytes.inbound += count as u64;
        self.last_progress = deadline::now();
        if !has_ended {
            self.set_uploading(self.is_uploading || self.bytes.inbound > SMALL_UPLOAD);
            return Poll::Ready(Ok(BodyPart::More(count)));
        }
        self.set_uploading(false);
        Poll::Ready(
            self.reader.end().map(|trailers| BodyPart::Last(count, trailers)).map_err(|error| self.broken(error)),
        )
    }

    /// The client is asked to stop once the reply is whole.
    fn abandon_body(&mut self) {}

    fn end_connection(&mut self) {
        self.wire.borrow_mut().should_send_goaway = true;
    }

    fn poll_gone(&mut self, _: &mut Context<'_>) -> Poll<Gone> {
        match self.resume_writing() {
            Ok(()) => self.check_stopped(),
            Err(outcome) => Poll::Ready(Gone::Failed(outcome)),
        }
    }

    fn poll_space(&mut self, _: &mut Context<'_>, is_bulk: bool, _: u64) -> Poll<Result<usize, Outcome>> {
        // A head alone waits for the first content.
        if !self.unsent.is_empty() || self.frames.len() > SMALL_BATCH {
            ready!(self.poll_write())?;
        }
        Poll::Ready(Ok(match self.wire()?.unsent {
            MAX_UNSENT.. => MIN_BATCH,
            _ if is_bulk => BULK_BATCH,
            _ => SMALL_BATCH,
        }))
    }

    fn send_interim(&mut self, response: &Response) -> Result<(), Outcome> {
        http3::write_response(response, &mut self.frames);
        self.flush()
    }

    fn begin(&mut self, response: &mut Response, has_body: bool) -> Result<(), Outcome> {
        let content = if let BodyLength::Known(length @ ..=4096) = response.length { length as usize } else { 0 };
        self.frames.reserve(response.fields.size() + content + 32);
        http3::write_response(response, &mut self.frames);
        self.last_progress = deadline::now();
        if has_body { Ok(()) } else { self.end() }
    }

    fn send(&mut self, content: &[u8], is_last: bool) -> Result<(), Outcome> {
        if !content.is_empty() {
            self.frames.reserve_exact(content.len() + 9);
            http3::write_data_header(content.len(), &mut self.frames);
            self.frames.extend_from_slice(content);
            self.bytes.outbound += content.len() as u64;
        }
        if is_last { self.end() } else { self.flush() }
    }

    fn finish(&mut self, trailers: &Fields) -> Result<(), Outcome> {
        if !trailers.is_empty() {
            http3::write_trailers(trailers, &mut self.frames);
        }
        self.end()
    }

    fn flush(&mut self) -> Result<(), Outcome> {
        if let Poll::Ready(written) = self.poll_write() { written } else { Ok(()) }
    }

    fn poll_flush(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Outcome>> {
        self.poll_write()
    }

    fn release_head(&mut self, bytes: usize) {
        self.head_size = self.head_size.saturating_sub(bytes);
        self.charge.set((self.head_size + self.reader.memory()).saturating_sub(UNCHARGED));
    }

    fn since_progress(&self) -> Duration {
        deadline::now().saturating_duration_since(self.last_progress)
    }

    fn bytes(&self) -> PerDirection<u64> {
        self.bytes
    }
}
