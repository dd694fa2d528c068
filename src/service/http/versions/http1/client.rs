//! The client's side of one HTTP/1.x request.

use std::fs::File;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use crate::http::http1::{self, BodyDecoder, BodyEncoder, Framing, RequestHead};
use crate::http::{Fields, Malformed, Response, Version};
use crate::runtime::buffers::{self, SMALL_BATCH};
use crate::runtime::deadline;
use crate::service::connection::{PerDirection, TcpConnection, client_failed};
use crate::service::http::client::{BodyPart, Client, Gone};
use crate::service::http::paused::Http1Framing;
use crate::service::http::session::Session;
use crate::service::pause::state::ReplyState;
use crate::telemetry::outcome::{Outcome, Reason};
use crate::telemetry::shard::{Direction, TransferMethod};
use crate::transport::{Failure, Received, Stream};

pub struct Http1Client<'a> {
    connection: &'a TcpConnection,
    stream: &'a mut Stream,
    version: Version,
    keep_alive: bool,
    body: BodyDecoder,
    encoder: BodyEncoder,
    /// The head, while it waits to share a record with the first content.
    unsent: Vec<u8>,
    /// The connection's counts at the start of the request.
    bytes_before: PerDirection<u64>,
    last_read: Instant,
    /// Whether TCP holds back the short segment that ends each `sendfile`, until the next one fills it.
    is_corked: bool,
}

impl<'a> Http1Client<'a> {
    pub fn new(connection: &'a TcpConnection, stream: &'a mut Stream, head: &RequestHead) -> Self {
        Self {
            connection,
            stream,
            version: head.request.version,
            keep_alive: head.keep_alive,
            body: BodyDecoder::new(Framing::of(head.request.length, Version::Http11)),
            encoder: BodyEncoder::new(Framing::None),
            unsent: Vec::new(),
            bytes_before: PerDirection::from_fn(|direction| connection.bytes(direction)),
            last_read: deadline::now(),
            is_corked: false,
        }
    }

    /// Carries on with a reply whose head has been sent.
    pub fn resume(connection: &'a TcpConnection, stream: &'a mut Stream, state: &ReplyState) -> Self {
        let (request, keep_alive, framing) = match state {
            ReplyState::Download(it) => (&it.request, it.keep_alive, Framing::Length(it.left.end - it.left.start)),
            ReplyState::Proxied(it) => (&it.request, it.keep_alive, it.framing),
        };
        Self {
            version: request.version,
            keep_alive,
            encoder: BodyEncoder::new(framing),
            bytes_before: PerDirection::from_fn(|direction| {
                connection.bytes(direction).saturating_sub(request.bytes[direction])
            }),
            last_read: deadline::before_now(request.age),
            ..Self::new(connection, stream, &RequestHead::default())
        }
    }

    /// A login belongs to a backend connection that cannot follow, so such a client must start afresh after this reply.
    pub fn save(&self, session: &Session) -> Http1Framing {
        Http1Framing {
            keep_alive: self.can_go_on() && !session.has_connection_login(),
            framing: self.encoder.framing(),
        }
    }

    /// Whether the connection can carry another request.
    pub fn can_go_on(&self) -> bool {
        self.keep_alive && self.body.is_done()
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), Outcome> {
        self.connection.count(Direction::Out, TransferMethod::UserSpace, bytes.len());
        self.stream.write(bytes).map_err(client_failed)
    }

    fn write_unsent(&mut self) -> Result<(), Outcome> {
        let mut unsent = std::mem::take(&mut self.unsent);
        let written = if unsent.is_empty() { Ok(()) } else { self.write(&unsent) };
        buffers::release(&mut unsent);
        written
    }

    fn set_cork(&mut self, is_corked: bool) {
        if std::mem::replace(&mut self.is_corked, is_corked) != is_corked {
            self.stream.socket.set_cork(is_corked);
        }
    }

    fn sent_by_kernel(&mut self, method: TransferMethod, count: usize) -> Result<usize, Outcome> {
        self.connection.count(Direction::Out, method, count);
        self.encoder.begin_part(count, &mut self.unsent).map(|_| count).map_err(wrong_length)
    }
}

fn output_failed(failure: Failure) -> Outcome {
    match failure {
        // `sendfile` reports a file that cannot be read through the socket.
        Failure::Socket(error @ (Errno::IO | Errno::INVAL)) => Outcome::because(Reason::FileFailed, error),
        failure => client_failed(failure),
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
        let count = match self.stream.read_at_most(buffer, limit).map_err(client_failed)? {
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

    /// Nothing after an unread body can be read.
    fn abandon_body(&mut self) {
        self.keep_alive &= self.body.is_done();
    }

    fn end_connection(&mut self) {
        self.keep_alive = false;
    }

    fn poll_gone(&mut self, context: &mut Context<'_>) -> Poll<Gone> {
        if !self.body.is_done() {
            return Poll::Pending;
        }
        match ready!(self.stream.poll_peek(context)) {
            // The next request waits its turn. Nothing more is read until then.
            None => Poll::Pending,
            Some(Ok(_)) => Poll::Ready(Gone::Closed),
            Some(Err(failure)) => Poll::Ready(Gone::Failed(client_failed(failure))),
        }
    }

    fn poll_space(&mut self, context: &mut Context<'_>, is_bulk: bool, remaining: u64) -> Poll<Result<usize, Outcome>> {
        self.connection.offload_if_due(self.stream, Direction::Out, remaining);
        self.stream.poll_space(context, is_bulk).map_err(output_failed)
    }

    fn send_interim(&mut self, response: &Response) -> Result<(), Outcome> {
        // RFC 9110, section 15.2.
        if self.version == Version::Http10 {
            return Ok(());
        }
        http1::write_response(response, self.version, true, &mut self.unsent);
        self.flush()
    }

    fn begin(&mut self, response: &mut Response, has_body: bool) -> Result<(), Outcome> {
        let framing = if has_body { Framing::of(response.length, self.version) } else { Framing::None };
        self.keep_alive &= framing != Framing::UntilClose && !self.connection.must_close();
        self.encoder = BodyEncoder::new(framing);
        self.unsent = buffers::spare();
        http1::write_response(response, self.version, self.keep_alive, &mut self.unsent);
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
        self.set_cork(false);
        self.write_unsent()
    }

    fn takes_files(&self) -> bool {
        self.encoder.is_transparent() && self.stream.takes_plaintext() && self.stream.is_output_offloaded()
    }

    fn poll_send_file(
        &mut self,
        context: &Context<'_>,
        file: &File,
        offset: u64,
        count: usize,
    ) -> Poll<Result<usize, Outcome>> {
        self.set_cork(true);
        self.write_unsent()?;
        let sent = ready!(self.stream.poll_send_file(context, file, offset, count)).map_err(output_failed)?;
        Poll::Ready(self.sent_by_kernel(TransferMethod::Sendfile, sent))
    }

    fn send_from_socket(&mut self, source: &mut Stream, limit: usize) -> Result<usize, Outcome> {
        if !self.encoder.is_transparent() || !self.stream.takes_plaintext() {
            return Ok(0);
        }
        self.flush()?;
        let moved = source.splice_to(self.stream, limit);
        self.sent_by_kernel(TransferMethod::Splice, moved)
    }

    fn must_pause(&self, context: &Context<'_>) -> bool {
        self.connection.must_pause(context, self.stream)
    }

    fn since_progress(&self) -> Duration {
        self.stream.socket.since_peer_took_data().min(deadline::now().saturating_duration_since(self.last_read))
    }

    fn bytes(&self) -> PerDirection<u64> {
        PerDirection::from_fn(|direction| self.connection.bytes(direction) - self.bytes_before[direction])
    }
}
