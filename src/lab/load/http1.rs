//! Speaks the client's side of HTTP/1.1. The caller starts a request only after the previous one has ended.

use std::mem;
use std::time::Duration;

use super::failure::Failure;
use super::reply::Reply;
use super::request::{BATCH, Ended, FILLER, Protocol, Request};

#[derive(Default)]
pub struct Http1 {
    /// The request in flight was due at this time.
    due: Option<Duration>,
    head_is_unsent: bool,
    upload_left: usize,
    reply: Reply,
}

impl Protocol for Http1 {
    fn name(&self) -> &'static str {
        "HTTP/1.1"
    }

    fn start(&mut self, request: &Request, due: Duration) -> Result<(), Failure> {
        *self = Self { due: Some(due), head_is_unsent: true, upload_left: request.upload, reply: Reply::default() };
        Ok(())
    }

    fn receive(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        self.reply.feed(bytes).map_err(Failure::Http)
    }

    fn receive_end(&mut self) -> Result<(), Failure> {
        self.reply.end().map_err(Failure::Http)?;
        if self.upload_left > 0 { Err(Failure::UploadUnread) } else { Ok(()) }
    }

    fn poll(&mut self, request: &Request, out: &mut Vec<u8>, ended: &mut Ended) -> Result<(), Failure> {
        if mem::take(&mut self.head_is_unsent) {
            out.extend_from_slice(&request.http1_head);
        }
        while self.upload_left > 0 && out.len() < BATCH {
            let count = self.upload_left.min(FILLER.len()).min(BATCH - out.len());
            out.extend_from_slice(&FILLER[..count]);
            self.upload_left -= count;
        }
        // A server may reply before it has read the upload, whose bytes count only once they have been sent.
        if self.upload_left == 0 && (self.reply.is_done() || (request.stalls && self.reply.has_head())) {
            ended.extend(self.due.take().map(|due| (due, Ok(self.reply.body_bytes))));
        }
        Ok(())
    }

    fn is_last(&self) -> bool {
        self.reply.is_last
    }
}
