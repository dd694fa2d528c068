//! The filters. Every head and every body passes here on its way between a handler and the client.

mod compress;
mod spool;

use std::fs::File;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use self::compress::{Compressor, Offer};
pub use self::spool::Spool;
use super::client::{BodyPart, Client, Gone};
use crate::admission::MemoryCharge;
use crate::http::coding::{self, Accepted};
use crate::http::{Fields, Response, StatusCode};
use crate::routing::frontend::HttpRoute;
use crate::service::connection::PerDirection;
use crate::telemetry::outcome::{Outcome, Reason};
use crate::transport::Stream;

/// A client behind the filters of a route.
pub struct Filtered<'a, C> {
    client: &'a mut C,
    /// This is `None` until a route has been chosen.
    pub route: Option<&'a HttpRoute>,
    /// This is `None` until the final reply has begun.
    pub status: Option<StatusCode>,
    /// The reply announces HTTP/3 on this port.
    pub http3_port: Option<u16>,
    optional: Option<Box<Optional<'a>>>,
}

/// The filters that most requests do without.
#[derive(Default)]
struct Optional<'a> {
    /// These are the route's `response_headers`, with their placeholders filled in.
    response_headers: Option<Fields>,
    added: Fields,
    /// How much more of the request's body may come.
    body_left: Option<u64>,
    spool: Option<Spool<'a>>,
    offer: Option<Offer<'a>>,
    compressor: Option<Compressor<'a>>,
}

impl<'a, C> Filtered<'a, C> {
    pub fn new(client: &'a mut C) -> Self {
        Self { client, route: None, status: None, http3_port: None, optional: None }
    }

    fn optional(&mut self) -> &mut Optional<'a> {
        self.optional.get_or_insert_default()
    }

    pub fn set_response_headers(&mut self, rules: Fields) {
        self.optional().response_headers = Some(rules);
    }

    /// Adds a field to the reply, whoever makes that.
    pub fn add_field(&mut self, name: &str, value: &[u8]) {
        self.optional().added.push(name, value);
    }

    /// Reading fails once the request's body is longer than `limit`.
    pub fn limit_body(&mut self, limit: u64) {
        let left = &mut self.optional().body_left;
        *left = Some(left.unwrap_or(limit).min(limit));
    }

    pub fn read_body_from(&mut self, spool: Spool<'a>) {
        self.optional().spool = Some(spool);
    }

    pub fn offer_compression(&mut self, accepted: Accepted, charge: MemoryCharge<'a>) {
        self.optional().offer = Some(Offer { accepted, charge });
    }

    /// Such a reply is copied, cannot pause, and is whole only after [`Client::poll_flush`].
    pub fn is_compressing(&self) -> bool {
        self.optional.as_ref().is_some_and(|optional| optional.compressor.is_some())
    }
}

fn compressor<'b, 'a>(optional: &'b mut Option<Box<Optional<'a>>>) -> Option<&'b mut Compressor<'a>> {
    optional.as_mut()?.compressor.as_mut()
}

impl<C: Client> Client for Filtered<'_, C> {
    fn begin(&mut self, response: &mut Response, has_body: bool) -> Result<(), Outcome> {
        response.add_date();
        if let Some(port) = self.http3_port {
            response.fields.remove(&["alt-svc"]);
            response.fields.push_display("Alt-Svc", format_args!("h3=\":{port}\"; ma=86400"));
        }
        let filled = self.optional.as_ref().and_then(|optional| optional.response_headers.as_ref());
        if let Some(rules) = filled.or(self.route.map(|route| &route.response_headers)) {
            response.fields.apply(rules);
            // A rule for `Vary` must not let a cache give a precompressed file to every client.
            if !rules.is_empty() && self.route.is_some_and(HttpRoute::is_precompressed) {
                coding::add_vary(&mut response.fields);
            }
        }
        if let Some(optional) = &mut self.optional {
            response.fields.extend(&optional.added);
            optional.compressor = optional.offer.take().and_then(|offer| offer.begin(response, has_body));
        }
        self.status = Some(response.status);
        self.client.begin(response, has_body)
    }

    fn poll_space(&mut self, context: &mut Context<'_>, is_bulk: bool, remaining: u64) -> Poll<Result<usize, Outcome>> {
        match compressor(&mut self.optional) {
            Some(compressor) => compressor.poll_space(context, self.client),
            None => self.client.poll_space(context, is_bulk, remaining),
        }
    }

    fn send(&mut self, content: &[u8], is_last: bool) -> Result<(), Outcome> {
        let Some(compressor) = compressor(&mut self.optional) else { return self.client.send(content, is_last) };
        compressor.write(content)?;
        if is_last { compressor.finish(&Fields::default()) } else { Ok(()) }
    }

    fn finish(&mut self, trailers: &Fields) -> Result<(), Outcome> {
        match compressor(&mut self.optional) {
            Some(compressor) => compressor.finish(trailers),
            None => self.client.finish(trailers),
        }
    }

    fn poll_flush(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Outcome>> {
        match compressor(&mut self.optional) {
            Some(compressor) => compressor.poll_flush(context, self.client),
            None => self.client.poll_flush(context),
        }
    }

    fn takes_files(&self) -> bool {
        !self.is_compressing() && self.client.takes_files()
    }

    fn poll_send_file(
        &mut self,
        context: &Context<'_>,
        file: &File,
        offset: u64,
        count: usize,
    ) -> Poll<Result<usize, Outcome>> {
        self.client.poll_send_file(context, file, offset, count)
    }

    fn send_from_socket(&mut self, source: &mut Stream, limit: usize) -> Result<usize, Outcome> {
        if self.is_compressing() { Ok(0) } else { self.client.send_from_socket(source, limit) }
    }

    fn release_head(&mut self, bytes: usize) {
        self.client.release_head(bytes);
    }

    fn flush(&mut self) -> Result<(), Outcome> {
        self.client.flush()
    }

    fn send_interim(&mut self, response: &Response) -> Result<(), Outcome> {
        self.client.send_interim(response)
    }

    fn poll_body(
        &mut self,
        context: &mut Context<'_>,
        buffer: &mut [u8],
        limit: usize,
    ) -> Poll<Result<BodyPart, Outcome>> {
        let Some(optional) = &mut self.optional else { return self.client.poll_body(context, buffer, limit) };
        if let Some(spool) = &mut optional.spool {
            let part = ready!(spool.poll_read(context, &mut buffer[..limit]))?;
            optional.spool.take_if(|_| matches!(part, BodyPart::Last(..)));
            return Poll::Ready(Ok(part));
        }
        let part = ready!(self.client.poll_body(context, buffer, limit))?;
        if let Some(left) = &mut optional.body_left {
            let (BodyPart::More(count) | BodyPart::Last(count, _)) = part;
            *left = left.checked_sub(count as u64).ok_or(Reason::BodyTooLarge)?;
        }
        Poll::Ready(Ok(part))
    }

    fn abandon_body(&mut self) {
        self.client.abandon_body();
    }

    fn end_connection(&mut self) {
        self.client.end_connection();
    }

    fn poll_gone(&mut self, context: &mut Context<'_>) -> Poll<Gone> {
        self.client.poll_gone(context)
    }

    fn must_pause(&self, context: &Context<'_>) -> bool {
        !self.is_compressing() && self.client.must_pause(context)
    }

    fn since_progress(&self) -> Duration {
        self.client.since_progress()
    }

    fn bytes(&self) -> PerDirection<u64> {
        self.client.bytes()
    }
}
