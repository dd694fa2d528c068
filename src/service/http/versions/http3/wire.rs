//! What a connection and its streams share.

use bytes::Bytes;
use quinn_proto::{ReadError, StreamId};

use crate::http::http3;
use crate::http::resets::ResetBudget;
use crate::telemetry::outcome::Reason;
use crate::transport::quic::QuicConnection;

pub struct Wire<'a> {
    pub quic: &'a mut QuicConnection,
    /// A stream has found this, and the connection must end with it.
    pub error: Option<http3::Error>,
    /// Once the connection has ended, its streams fail for this reason.
    pub ended: Option<Reason>,
    pub should_send_goaway: bool,
    /// How many streams have a body that is still coming.
    pub uploads: u32,
    /// The bytes that streams hold because QUIC has not taken them yet.
    pub unsent: usize,
    pub resets: ResetBudget,
}

/// What a read of a stream has given.
pub enum Received {
    Bytes(Bytes),
    Nothing,
    End,
    Reset,
}

impl<'a> Wire<'a> {
    pub fn new(quic: &'a mut QuicConnection) -> Self {
        Self {
            quic,
            error: None,
            ended: None,
            should_send_goaway: false,
            uploads: 0,
            unsent: 0,
            resets: ResetBudget::default(),
        }
    }

    /// Asks the client to send no more. quinn would credit a reset stream's bytes a second time, and so widen the window.
    pub fn stop_reading(&mut self, id: StreamId, code: http3::ErrorCode) {
        let mut stream = self.quic.quinn.recv_stream(id);
        if stream.received_reset() == Ok(None) {
            let _ = stream.stop(code.0.into());
        }
    }

    pub fn read(&mut self, id: StreamId) -> Received {
        let mut stream = self.quic.quinn.recv_stream(id);
        let Ok(mut chunks) = stream.read(true) else { return Received::Reset };
        match chunks.next(usize::MAX) {
            Ok(Some(chunk)) => Received::Bytes(chunk.bytes),
            Ok(None) => Received::End,
            Err(ReadError::Blocked) => Received::Nothing,
            Err(ReadError::Reset(_)) => Received::Reset,
        }
    }
}
