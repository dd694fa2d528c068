//! Speaks the client's side of HTTP/3 (RFC 9114).

use std::collections::VecDeque;
use std::time::Duration;

use quinn_proto::{Connection, Dir, ReadError, StreamId, WriteError};

use super::failure::Failure;
use super::request::{Ended, FILLER, Request};
use crate::http::decoded_head::RESPONSE_LIMITS;
use crate::http::http3::{self, ErrorCode, MessageReader, Part, PeerStreams, Reading};

pub struct Http3 {
    has_control_stream: bool,
    peer: PeerStreams,
    peer_streams: Vec<StreamId>,
    /// These requests, by the time at which they were due, wait for the server to allow another stream.
    queued: VecDeque<Duration>,
    streams: Vec<Stream>,
}

struct Stream {
    id: StreamId,
    due: Duration,
    unsent_head: Vec<u8>,
    upload_left: usize,
    reader: MessageReader,
    body_bytes: u64,
    has_reply: bool,
}

impl Http3 {
    pub fn new() -> Self {
        let (peer_streams, queued, streams) = Default::default();
        Self { has_control_stream: false, peer: PeerStreams::of_server(), peer_streams, queued, streams }
    }

    pub fn start(&mut self, due: Duration) {
        self.queued.push_back(due);
    }

    pub fn is_last(&self) -> bool {
        self.peer.goaway.is_some()
    }

    /// Reads and writes every stream, and appends the requests that have ended to `ended`.
    pub fn poll(&mut self, quinn: &mut Connection, request: &Request, ended: &mut Ended) -> Result<(), Failure> {
        self.poll_control_streams(quinn)?;
        if self.is_last() {
            ended.extend(self.queued.drain(..).map(|due| (due, Err(Failure::GoingAway))));
        }
        while let Some(&due) = self.queued.front()
            && let Some(id) = quinn.streams().open(Dir::Bi)
        {
            self.queued.pop_front();
            self.streams.push(Stream::new(id, due, request));
        }
        let first_refused = self.peer.goaway.unwrap_or(u64::MAX);
        self.streams.retain_mut(|stream| {
            let is_refused = u64::from(stream.id) >= first_refused;
            let result = if is_refused { Err(Failure::GoingAway) } else { stream.advance(quinn) };
            let Some(result) = result.transpose() else { return true };
            if result.is_err() {
                let _ = quinn.recv_stream(stream.id).stop(ErrorCode::REQUEST_CANCELLED.0.into());
                let _ = quinn.send_stream(stream.id).reset(ErrorCode::REQUEST_CANCELLED.0.into());
            }
            ended.push((stream.due, result));
            false
        });
        Ok(())
    }

    fn poll_control_streams(&mut self, quinn: &mut Connection) -> Result<(), Failure> {
        if !self.has_control_stream
            && let Some(id) = quinn.streams().open(Dir::Uni)
        {
            let mut preface = Vec::new();
            http3::write_preface(RESPONSE_LIMITS, &mut preface);
            quinn.send_stream(id).write(&preface).map_err(Failure::http3)?;
            self.has_control_stream = true;
        }
        self.peer_streams.extend(std::iter::from_fn(|| quinn.streams().accept(Dir::Uni)));
        for id in std::mem::take(&mut self.peer_streams) {
            let mut stream = quinn.recv_stream(id);
            let Ok(mut chunks) = stream.read(true) else { continue };
            loop {
                let reading = match chunks.next(usize::MAX) {
                    Ok(Some(chunk)) => self.peer.receive(id.into(), &chunk.bytes),
                    Err(ReadError::Blocked) => break self.peer_streams.push(id),
                    _ => self.peer.end(id.into()).map(|()| Reading::Stop),
                };
                if reading.map_err(|error| Failure::http3(error.cause))? == Reading::Stop {
                    break;
                }
            }
        }
        Ok(())
    }
}

impl Stream {
    fn new(id: StreamId, due: Duration, request: &Request) -> Self {
        let mut unsent_head = Vec::new();
        http3::write_request(&request.message, &mut unsent_head);
        if request.upload > 0 {
            http3::write_data_header(request.upload, &mut unsent_head);
        }
        let reader = MessageReader::new(RESPONSE_LIMITS);
        Self { id, due, unsent_head, upload_left: request.upload, reader, body_bytes: 0, has_reply: false }
    }

    /// Returns the size of the reply's body once the request has ended.
    fn advance(&mut self, quinn: &mut Connection) -> Result<Option<u64>, Failure> {
        let written = self.write(quinn);
        if !self.has_reply {
            self.read(quinn)?;
        }
        match written {
            _ if !self.has_reply => Ok(None),
            Ok(()) => Ok(Some(self.body_bytes)),
            Err(WriteError::Blocked) => Ok(None),
            Err(_) => Err(Failure::UploadUnread),
        }
    }

    fn write(&mut self, quinn: &mut Connection) -> Result<(), WriteError> {
        let mut stream = quinn.send_stream(self.id);
        while !self.unsent_head.is_empty() {
            let count = stream.write(&self.unsent_head)?;
            self.unsent_head.drain(..count);
        }
        while self.upload_left > 0 {
            self.upload_left -= stream.write(&FILLER[..self.upload_left.min(FILLER.len())])?;
        }
        let _ = stream.finish();
        Ok(())
    }

    fn read(&mut self, quinn: &mut Connection) -> Result<(), Failure> {
        let mut stream = quinn.recv_stream(self.id);
        let mut chunks = stream.read(true).map_err(Failure::http3)?;
        loop {
            match chunks.next(usize::MAX) {
                Ok(Some(chunk)) => self.receive(&chunk.bytes)?,
                Ok(None) => break,
                Err(ReadError::Blocked) => return Ok(()),
                Err(ReadError::Reset(code)) if code == ErrorCode::REQUEST_REJECTED.0.into() => {
                    return Err(Failure::GoingAway);
                }
                Err(error) => return Err(Failure::http3(error)),
            }
        }
        self.has_reply = true;
        self.reader.end().map(drop).map_err(|error| Failure::http3(error.cause))
    }

    fn receive(&mut self, mut bytes: &[u8]) -> Result<(), Failure> {
        while let Some(part) = self.reader.read(&mut bytes).map_err(|error| Failure::http3(error.cause))? {
            match part {
                Part::Content(content) => self.body_bytes += content.len() as u64,
                Part::Head(head) => {
                    let response = head.into_response(false, false).map_err(Failure::http3)?;
                    match response.status.as_u16() {
                        ..200 => {}
                        200..300 => self.reader.begin_body(response.length),
                        status => return Err(Failure::Http(format!("HTTP status {status}"))),
                    }
                }
            }
        }
        Ok(())
    }
}
