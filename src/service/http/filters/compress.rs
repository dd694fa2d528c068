//! Compresses a reply's content on its way to the client.
//!
//! The content is taken in small batches, and no more is taken until all output has left. The stream gets its end only
//! when the content has ended, so a reply that is cut off fails to decompress too.

use std::cell::Cell;
use std::io::{self, Write};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use flate2::write::GzEncoder;
use zstd::stream::raw::CParameter;

use crate::admission::MemoryCharge;
use crate::http::coding::{self, Accepted, Coding};
use crate::http::{BodyLength, Fields, Response};
use crate::runtime::{deadline, ring};
use crate::service::http::client::Client;
use crate::telemetry::outcome::{Outcome, Reason};

const BATCH: usize = 32 << 10;
/// A shard compresses about this much in a turn, which takes a few milliseconds, and then serves its other connections.
const BYTES_PER_TURN: usize = 256 << 10;
/// An encoder of either kind takes at most this, with its output.
const ENCODER_MEMORY: usize = 1 << 20;

thread_local! {
    /// The start of a turn, and how much has been compressed in it.
    static SPENT: Cell<Option<(Instant, usize)>> = const { Cell::new(None) };
}

fn spent_in_turn() -> usize {
    SPENT.get().filter(|&(turn, _)| turn == deadline::now()).map_or(0, |(_, bytes)| bytes)
}

/// A request whose reply may be compressed.
pub struct Offer<'a> {
    pub accepted: Accepted,
    pub charge: MemoryCharge<'a>,
}

pub struct Compressor<'a> {
    encoder: Encoder,
    state: State,
    _charge: MemoryCharge<'a>,
}

enum Encoder {
    Gzip(GzEncoder<Vec<u8>>),
    Zstd(zstd::Encoder<'static, Vec<u8>>),
}

enum State {
    Flushed,
    /// The encoder holds content that is not in its output yet.
    Unflushed,
    /// These trailers follow the output.
    Ending(Fields),
    Ended,
}

impl<'a> Offer<'a> {
    /// Changes the head, and returns a compressor if content follows. Without the memory for one, the reply goes as it is.
    pub fn begin(mut self, response: &mut Response, has_body: bool) -> Option<Compressor<'a>> {
        let is_suitable = self.accepted.prepare(response);
        let coding = self.accepted.coding.filter(|_| is_suitable && self.charge.set(ENCODER_MEMORY))?;
        let encoder = has_body.then(|| Encoder::new(coding, response.length)).transpose().ok()?;
        coding::apply(response, coding);
        Some(Compressor { encoder: encoder?, state: State::Flushed, _charge: self.charge })
    }
}

impl Encoder {
    fn new(coding: Coding, length: BodyLength) -> io::Result<Self> {
        if coding == Coding::Gzip {
            return Ok(Self::Gzip(GzEncoder::new(Vec::new(), flate2::Compression::new(3))));
        }
        let mut encoder = zstd::Encoder::new(Vec::new(), 3)?;
        let window = if matches!(length, BodyLength::Known(..=16_384)) { 14 } else { 16 };
        for size in [CParameter::WindowLog(window), CParameter::HashLog(window - 2), CParameter::ChainLog(window - 3)] {
            encoder.set_parameter(size)?;
        }
        Ok(Self::Zstd(encoder))
    }

    fn input(&mut self) -> &mut dyn Write {
        match self {
            Self::Gzip(encoder) => encoder,
            Self::Zstd(encoder) => encoder,
        }
    }

    fn output(&mut self) -> &mut Vec<u8> {
        match self {
            Self::Gzip(encoder) => encoder.get_mut(),
            Self::Zstd(encoder) => encoder.get_mut(),
        }
    }

    fn finish(&mut self) -> io::Result<()> {
        match self {
            Self::Gzip(encoder) => encoder.try_finish(),
            Self::Zstd(encoder) => encoder.do_finish(),
        }
    }
}

fn failed(error: io::Error) -> Outcome {
    Outcome::because(Reason::Panic, format_args!("compressing failed: {error}"))
}

impl Compressor<'_> {
    pub fn poll_space(&mut self, context: &mut Context<'_>, client: &mut impl Client) -> Poll<Result<usize, Outcome>> {
        ready!(self.poll_output(context, client))?;
        if spent_in_turn() >= BYTES_PER_TURN {
            ring::defer(context.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(Ok(BATCH))
    }

    pub fn write(&mut self, content: &[u8]) -> Result<(), Outcome> {
        SPENT.set(Some((deadline::now(), spent_in_turn() + content.len())));
        self.state = State::Unflushed;
        self.encoder.input().write_all(content).map_err(failed)
    }

    pub fn finish(&mut self, trailers: &Fields) -> Result<(), Outcome> {
        self.state = State::Ending(trailers.clone());
        self.encoder.finish().map_err(failed)
    }

    /// Is ready once the client can decompress all that has been written.
    pub fn poll_flush(&mut self, context: &mut Context<'_>, client: &mut impl Client) -> Poll<Result<(), Outcome>> {
        if matches!(self.state, State::Unflushed) {
            self.state = State::Flushed;
            self.encoder.input().flush().map_err(failed)?;
        }
        ready!(self.poll_output(context, client))?;
        client.poll_flush(context)
    }

    fn poll_output(&mut self, context: &mut Context<'_>, client: &mut impl Client) -> Poll<Result<(), Outcome>> {
        let output = self.encoder.output();
        while !output.is_empty() {
            let count =
                ready!(client.poll_space(context, output.len() > 4 << 10, output.len() as u64))?.min(output.len());
            let is_last =
                count == output.len() && matches!(&self.state, State::Ending(trailers) if trailers.is_empty());
            client.send(&output[..count], is_last)?;
            output.drain(..count);
            if is_last {
                self.state = State::Ended;
            }
        }
        if let State::Ending(trailers) = &self.state {
            client.finish(trailers)?;
            self.state = State::Ended;
        }
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zstd_stays_within_its_charge() {
        let mut context = zstd::zstd_safe::CCtx::create();
        for size in [
            CParameter::CompressionLevel(3),
            CParameter::WindowLog(16),
            CParameter::HashLog(14),
            CParameter::ChainLog(13),
        ] {
            context.set_parameter(size).unwrap();
        }
        let mut output = Vec::with_capacity(1024);
        let mut input = zstd::zstd_safe::InBuffer::around(b"text");
        context.compress_stream(&mut zstd::zstd_safe::OutBuffer::around(&mut output), &mut input).unwrap();
        assert!(context.sizeof() < ENCODER_MEMORY, "{}", context.sizeof());
    }
}
