//! Speaks HTTP/1.1 to a backend, for one request on one connection.

use std::task::{Context, Poll};

use super::protocol::{Backend, SendError, bad_reply, broken};
use crate::http::http1::{self, BodyDecoder, BodyEncoder, Framing, HeadReader, ResponseHead};
use crate::http::{Fields, Malformed, Method, Request, Response, StatusCode, Version};
use crate::runtime::buffers::{self, SMALL_BATCH};
use crate::service::http::client::{BodyPart, Client};
use crate::service::http::error::RequestError;
use crate::telemetry::outcome::{Outcome, Reason};
use crate::transport::{Received, Stream};
use crate::upstream::endpoint::Endpoint;

const CUT_SHORT: Malformed = Malformed("it closed in the middle of its reply");

/// What an exchange has left its connection fit for. A later variant is the stricter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reuse {
    InSync,
    /// A careless backend may have left a body unread, or may yet send one that it must not. Nothing would show that.
    MaybeOutOfSync,
    Never,
}

pub struct Http1Backend<'a> {
    stream: &'a mut Stream,
    /// This is `None` once the head has been read in another process.
    endpoint: Option<&'a Endpoint>,
    keep_alive: bool,
    method: Method,
    encoder: BodyEncoder,
    head: HeadReader,
    body: BodyDecoder,
    has_received: bool,
    has_head: bool,
    reuse: Reuse,
}

impl<'a> Http1Backend<'a> {
    /// Without `keep_alive`, the backend is asked to close the connection after its reply.
    pub fn new(stream: &'a mut Stream, endpoint: &'a Endpoint, keep_alive: bool) -> Self {
        Self::start(stream, Some(endpoint), keep_alive)
    }

    /// Carries on with a reply whose head has been read.
    pub fn resume(stream: &'a mut Stream, body: BodyDecoder) -> Self {
        Self { body, has_received: true, has_head: true, ..Self::start(stream, None, false) }
    }

    fn start(stream: &'a mut Stream, endpoint: Option<&'a Endpoint>, keep_alive: bool) -> Self {
        Self {
            stream,
            endpoint,
            keep_alive,
            method: Method::GET,
            encoder: BodyEncoder::new(Framing::None),
            head: HeadReader::default(),
            body: BodyDecoder::new(Framing::None),
            has_received: false,
            has_head: false,
            reuse: if keep_alive { Reuse::InSync } else { Reuse::Never },
        }
    }

    /// Whether the backend has sent any byte.
    pub fn has_received(&self) -> bool {
        self.has_received
    }

    /// Whether the backend has sent a well-formed head.
    pub fn has_head(&self) -> bool {
        self.has_head
    }

    /// This holds only once the request and the reply are whole.
    pub fn reuse(&self) -> Reuse {
        if self.body.is_tidy() { self.reuse } else { Reuse::Never }
    }

    /// Returns how far the reply has been read.
    pub fn into_body(self) -> BodyDecoder {
        self.body
    }

    fn limit_reuse(&mut self, reuse: Reuse) {
        self.reuse = self.reuse.max(reuse);
    }

    fn take_head(&mut self, head: ResponseHead) -> Result<Response, RequestError> {
        let ResponseHead { response, version, framing, keep_alive } = head;
        let has_body = response.has_body(&self.method);
        self.has_head = true;
        self.limit_reuse(match () {
            () if !keep_alive || (has_body && framing == Framing::UntilClose) => Reuse::Never,
            () if !has_body && !framing.is_empty() => Reuse::MaybeOutOfSync,
            () => Reuse::InSync,
        });
        if response.status.is_informational() {
            return Ok(response);
        }
        if let Some(endpoint) = self.endpoint {
            endpoint.note_reply(version, &response);
        }
        // Such a server may have taken the chunks for no body at all, so the client must not be told of a success.
        let may_ignore_chunks = version == Version::Http10 || self.endpoint.is_some_and(Endpoint::may_ignore_chunks);
        if may_ignore_chunks && !self.encoder.is_transparent() && response.status.as_u16() < 400 {
            return Err(RequestError::new(Reason::LengthRequired, StatusCode::LENGTH_REQUIRED));
        }
        self.body = BodyDecoder::for_response(if has_body { framing } else { Framing::None });
        Ok(response)
    }

    fn part(&mut self, count: usize) -> BodyPart {
        if self.body.is_done() { BodyPart::Last(count, self.body.take_trailers()) } else { BodyPart::More(count) }
    }
}

impl Backend for Http1Backend<'_> {
    fn begin(&mut self, request: &Request) -> Result<(), SendError> {
        self.method = request.method.clone();
        self.encoder = BodyEncoder::new(Framing::of(request.length, Version::Http11));
        if !request.length.is_empty() {
            // Few backends read the body of a GET.
            self.limit_reuse(if request.method.is_safe() { Reuse::Never } else { Reuse::MaybeOutOfSync });
        }
        let mut head = buffers::spare();
        http1::write_request(request, self.keep_alive, &mut head);
        let written = self.stream.write(&head);
        buffers::release(&mut head);
        written.map_err(|_| SendError::Closed)
    }

    fn poll_space(&mut self, context: &Context<'_>, is_bulk: bool) -> Poll<Result<usize, SendError>> {
        self.stream.poll_space(context, is_bulk).map_err(|_| SendError::Closed)
    }

    fn send(&mut self, content: &[u8], trailers: Option<&Fields>) -> Result<(), SendError> {
        let mut before = Vec::new();
        let mut after = self.encoder.begin_part(content.len(), &mut before).map_err(SendError::WrongLength)?.to_vec();
        if let Some(trailers) = trailers {
            self.encoder.finish(trailers, &mut after).map_err(SendError::WrongLength)?;
        }
        [&before, content, &after]
            .into_iter()
            .try_for_each(|part| self.stream.write(part))
            .map_err(|_| SendError::Closed)
    }

    fn poll_flush(&mut self, context: &Context<'_>) -> Poll<Result<(), SendError>> {
        self.stream.poll_flush(context).map_err(|_| SendError::Closed)
    }

    fn poll_readable(&mut self, context: &Context<'_>) -> Poll<()> {
        self.stream.poll_readable(context)
    }

    fn read_head(&mut self) -> Result<Option<Response>, RequestError> {
        let head = buffers::with_plaintext(|buffer| {
            let new = match self.stream.read(buffer, SMALL_BATCH).map_err(broken)? {
                Received::Data(count) => &buffer[..count],
                Received::Nothing => return Ok(None),
                Received::End(_) => return Err(broken("it closed before the head of its reply was whole")),
            };
            self.has_received = true;
            let Some((head, taken)) = self.head.feed(new).map_err(bad_reply)? else { return Ok(None) };
            self.stream.unread(&new[taken..]);
            Ok(Some(head))
        })?;
        head.map(|head| self.take_head(head)).transpose()
    }

    fn remaining(&self) -> u64 {
        Some(self.body.content_ahead()).filter(|&ahead| ahead < u64::MAX).unwrap_or(0)
    }

    fn read_body(&mut self, buffer: &mut [u8], limit: usize) -> Result<Option<BodyPart>, RequestError> {
        let count = match self.stream.read_at_most(buffer, limit).map_err(broken)? {
            Received::Data(count) => count,
            Received::Nothing => return Ok(None),
            // Many TLS servers end such a reply with a FIN between records, and send no close_notify.
            Received::End(_) if self.body.finish_at_close() => 0,
            Received::End(_) => return Err(bad_reply(CUT_SHORT)),
        };
        let (content, consumed) = self.body.decode(&mut buffer[..count]).map_err(bad_reply)?;
        self.stream.unread(&buffer[consumed..count]);
        Ok(Some(self.part(content)))
    }

    fn read_framing(&mut self) -> Result<Option<BodyPart>, RequestError> {
        if self.body.content_ahead() > 0 {
            return Ok(None);
        }
        buffers::with_plaintext(|buffer| {
            let mut rest = match self.stream.read_at_most(buffer, 1024).map_err(broken)? {
                Received::Data(count) => &buffer[..count],
                Received::Nothing => &[],
                Received::End(_) => return Err(bad_reply(CUT_SHORT)),
            };
            while !rest.is_empty() && self.body.content_ahead() == 0 && !self.body.is_done() {
                rest = &rest[self.body.read_line(rest).map_err(bad_reply)?..];
            }
            self.stream.unread(rest);
            Ok(Some(self.part(0)))
        })
    }

    fn splice_body(&mut self, client: &mut impl Client, limit: usize) -> Result<Option<BodyPart>, Outcome> {
        let limit = self.body.content_ahead().min(limit as u64) as usize;
        let moved = if limit > 0 { client.send_from_socket(self.stream, limit)? } else { 0 };
        self.body.skip(moved);
        Ok((moved > 0).then(|| self.part(moved)))
    }

    fn can_move(&self) -> bool {
        self.stream.can_detach()
    }
}
