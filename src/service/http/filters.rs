//! The reply filters. Every head and every body passes here on its way from a handler to the client.
//!
//! Today they change only the head. A filter of bodies works in `send` and `finish`, and turns off the two ways of
//! sending that the kernel does, since handlers then copy instead.

use std::fs::File;
use std::task::{Context, Poll};
use std::time::Duration;

use super::client::{BodyPart, Client, Gone};
use crate::http::{Fields, Response, StatusCode};
use crate::routing::frontend::HttpRoute;
use crate::service::connection::PerDirection;
use crate::telemetry::outcome::Outcome;
use crate::transport::Stream;

/// A client behind the filters of a route.
pub struct Filtered<'a, C> {
    client: &'a mut C,
    /// This is `None` until a route has been chosen.
    pub route: Option<&'a HttpRoute>,
    /// This is `None` until the final reply has begun.
    pub status: Option<StatusCode>,
}

impl<'a, C> Filtered<'a, C> {
    pub fn new(client: &'a mut C) -> Self {
        Self { client, route: None, status: None }
    }
}

impl<C: Client> Client for Filtered<'_, C> {
    fn begin(&mut self, response: &mut Response, has_body: bool) -> Result<(), Outcome> {
        response.add_date();
        if let Some(route) = self.route {
            response.fields.apply(&route.response_headers);
        }
        self.status = Some(response.status);
        self.client.begin(response, has_body)
    }

    fn send(&mut self, content: &[u8], is_last: bool) -> Result<(), Outcome> {
        self.client.send(content, is_last)
    }

    fn takes_files(&self) -> bool {
        self.client.takes_files()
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
        self.client.send_from_socket(source, limit)
    }

    fn finish(&mut self, trailers: &Fields) -> Result<(), Outcome> {
        self.client.finish(trailers)
    }

    fn flush(&mut self) -> Result<(), Outcome> {
        self.client.flush()
    }

    fn send_interim(&mut self, response: &Response) -> Result<(), Outcome> {
        self.client.send_interim(response)
    }

    fn poll_space(&mut self, context: &mut Context<'_>, is_bulk: bool, remaining: u64) -> Poll<Result<usize, Outcome>> {
        self.client.poll_space(context, is_bulk, remaining)
    }

    fn poll_body(
        &mut self,
        context: &mut Context<'_>,
        buffer: &mut [u8],
        limit: usize,
    ) -> Poll<Result<BodyPart, Outcome>> {
        self.client.poll_body(context, buffer, limit)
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
        self.client.must_pause(context)
    }

    fn since_progress(&self) -> Duration {
        self.client.since_progress()
    }

    fn bytes(&self) -> PerDirection<u64> {
        self.client.bytes()
    }
}
