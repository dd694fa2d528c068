//! The client's side of one HTTP/1.x request.

use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use crate::http::{BodyDecoder, BodyEncoder, Fields, Framing, Malformed, Request, Response, Version};
use crate::runtime::buffers::{self, SMALL_BATCH};
use crate::runtime::deadline;
use crate::service::connection::{Connection, client_failed};
use crate::service::http::client::{BodyPart, Client, Gone};
use crate::telemetry::outcome::{Outcome, Reason};
use crate::telemetry::shard::{Direction, TransferMethod};
use crate::transport::{Failure, Received, Stream};

pub struct Http1Client<'a> {
    connection: &'a Connection,
    stream: &'a mut Stream,
    version: Version,
    keep_alive: bool,
    body: BodyDecoder,
    encoder: BodyEncoder,
    /// The head, while it waits to share a record with the first content.
    unsent: Vec<u8>,
    /// The connection's counts at the start of the request.
    bytes_before: [u64; 2],
    last_read: Instant,
}

impl<'a> Http1Client<'a> {
    pub fn new(connection: &'a Connection, stream: &'a mut Stream, request: &Request) -> Self {
        Self {
            connection,
            stream,
            version: request.version,
            keep_alive: request.keep_alive,
            body: BodyDecoder::new(request.framing),
            encoder: BodyEncoder::new(Framing::None),
            unsent: Vec::new(),
            bytes_before: [Direction::In, Direction::Out].map(|direction| connection.bytes(direction)),
            last_read: deadline::now(),
        }
    }

    /// Carries on with a reply that has `left` bytes to go. `bytes` are those that have passed.
    pub fn resume(&mut self, left: u64, bytes: [u64; 2], started: Instant) {
        self.last_read = started;
        self.encoder = BodyEncoder::new(Framing::Length(left));
        self.bytes_before = [0, 1].map(|index| self.bytes_before[index].saturating_sub(bytes[index]));
    }

    /// Whether the connection can carry another request.
    pub fn can_go_on(&self) -> bool {
        self.keep_alive && self.body.is_done()
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), Outcome> {
        self.connection.count(Direction::Out, TransferMethod::UserSpace, bytes.len());
        self.stream.write(bytes).map_err(client_failed)
    }
}

/// Our own callers send exactly the length that they have declared.
fn wrong_length(Malformed(cause): Malformed) -> Outcome {
    Outcome::because(Reason::Panic, cause)
}

impl Client for Http1Client<'_> {
    fn poll_body(
        &mut self,
        context: &mut Context<'_>,
        buffer: &mut [u8],
        limit: usize,
    ) -> Poll<Result<BodyPart, Outcome>> {
        self.connection.offload_if_due(self.stream, Direction::In, 0);
        ready!(self.stream.poll_readable(context));
        let count = match self.stream.read(buffer, limit).map_err(client_failed)? {
            Received::Data(count) => count,
            Received::Nothing => return self.stream.read_again(context),
            Received::End(_) => {
                return Poll::Ready(Err(Outcome::because(Reason::ClientReset, "it left in the middle of its request")));
            }
        };
        let decoded = self.body.decode(&mut buffer[..count]);
        let (content, consumed) = decoded.map_err(|Malformed(cause)| Outcome::because(Reason::BadRequest, cause))?;
        self.stream.unread(&buffer[consumed..count]);
        self.connection.count(Direction::In, TransferMethod::UserSpace, consumed);
        self.last_read = deadline::now();
        Poll::Ready(Ok(if self.body.is_done() {
            BodyPart::Last(content, self.body.take_trailers())
        } else {
            BodyPart::More(content)
        }))
    }

    fn poll_gone(&mut self, context: &mut Context<'_>, is_body_read: bool) -> Poll<Gone> {
        if !is_body_read {
            return Poll::Pending;
        }
        match ready!(self.stream.poll_peek(context)) {
            // The next request waits its turn. Nothing more is read until then.
            None => Poll::Pending,
            Some(Ok(_)) => Poll::Ready(Gone::Closed),
            Some(Err(failure)) => Poll::Ready(Gone::Failed(client_failed(failure))),
        }
    }

    fn poll_space(&mut self, context: &mut Context<'_>, is_bulk: bool, coming: u64) -> Poll<Result<usize, Outcome>> {
        self.connection.offload_if_due(self.stream, Direction::Out, coming);
        self.stream.poll_space(context, is_bulk).map_err(|failure| match failure {
            // `sendfile` reports a file that cannot be read through the socket.
            Failure::Socket(error @ (Errno::IO | Errno::INVAL)) => Outcome::because(Reason::FileFailed, error),
            failure => client_failed(failure),
        })
    }

    fn send_interim(&mut self, response: &Response) -> Result<(), Outcome> {
        // RFC 9110, section 15.2.
        if self.version == Version::Http10 {
            return Ok(());
        }
        response.write_head(self.version, &mut self.unsent);
        self.flush()
    }

    fn begin(&mut self, response: &mut Response, has_body: bool) -> Result<(), Outcome> {
        if matches!(response.framing, Framing::Chunked | Framing::UntilClose) {
            response.framing = if self.version == Version::Http10 { Framing::UntilClose } else { Framing::Chunked };
        }
        let framing = if has_body { response.framing } else { Framing::None };
        self.keep_alive &= response.keep_alive && framing != Framing::UntilClose && !self.connection.must_close();
        response.keep_alive = self.keep_alive;
        self.encoder = BodyEncoder::new(framing);
        self.unsent = buffers::spare();
        response.write_head(self.version, &mut self.unsent);
        if has_body { Ok(()) } else { self.flush() }
    }

    fn send(&mut self, content: &[u8], is_last: bool) -> Result<(), Outcome> {
        let after = self.encoder.begin_part(content.len(), &mut self.unsent).map_err(wrong_length)?;
        // Small content shares one record with what frames it. Large content is not worth the copy.
        if content.len() > SMALL_BATCH || (self.unsent.is_empty() && after.is_empty()) {
            self.flush()?;
            self.write(content)?;
        } else {
            self.unsent.extend_from_slice(content);
        }
        buffers::append(&mut self.unsent, after);
        if is_last { self.finish(&Fields::default()) } else { self.flush() }
    }

    fn finish(&mut self, trailers: &Fields) -> Result<(), Outcome> {
        self.encoder.finish(trailers, &mut self.unsent).map_err(wrong_length)?;
        self.flush()
    }

    fn flush(&mut self) -> Result<(), Outcome> {
        let mut unsent = std::mem::take(&mut self.unsent);
        let written = if unsent.is_empty() { Ok(()) } else { self.write(&unsent) };
        buffers::release(&mut unsent);
        written
    }

    fn direct(&mut self) -> Option<&mut Stream> {
        (self.encoder.is_transparent() && self.stream.takes_plaintext()).then_some(self.stream)
    }

    fn sent_directly(&mut self, method: TransferMethod, count: usize) -> Result<(), Outcome> {
        self.connection.count(Direction::Out, method, count);
        self.encoder.begin_part(count, &mut self.unsent).map(drop).map_err(wrong_length)
    }

    fn must_pause(&self, context: &Context<'_>) -> bool {
        self.connection.must_pause(context, self.stream)
    }

    fn since_progress(&self) -> Duration {
        self.stream.socket.since_peer_took_data().min(deadline::now().saturating_duration_since(self.last_read))
    }

    fn bytes(&self) -> [u64; 2] {
        [Direction::In, Direction::Out]
            .map(|direction| self.connection.bytes(direction) - self.bytes_before[direction as usize])
    }
}
