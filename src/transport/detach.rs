//! Turns a stream into plain data and a descriptor, and back.
//!
//! Detaching consumes the stream, so its sending key is never in a stream and in a state at once.

use std::os::fd::OwnedFd;

use serde::{Deserialize, Serialize};

use super::failure::End;
use super::stream::{CloseProgress, Stream};
use super::tls::{Input, Output, Tls};
use crate::runtime::ring::{Socket, SocketState};
use crate::telemetry::shard::{Direction, ShardMetrics};
use crate::tls::record;

/// This is part of a moved connection's state. A socket under kernel TLS carries its own sequence numbers.
#[derive(Serialize, Deserialize)]
pub struct StreamState {
    socket: SocketState,
    tls: Option<Box<Tls>>,
    #[serde(with = "crate::util::base64_bytes")]
    buffered: Vec<u8>,
    end: Option<End>,
    is_output_closed: bool,
}

impl Stream {
    /// A stream that has failed cannot be detached. It ends once the data before the failure has been read.
    pub fn can_detach(&self) -> bool {
        !matches!(self.ending, Some(Err(_)))
    }

    pub async fn detach(self) -> (StreamState, OwnedFd) {
        let end = self.ending.map(|ending| ending.expect("the caller has asked `can_detach`"));
        let (socket, descriptor) = self.socket.detach().await;
        record::forget_expanded_keys();
        let Self { tls, buffered, is_output_closed, .. } = self;
        (StreamState { socket, tls, buffered, end, is_output_closed }, descriptor)
    }

    pub fn attach(state: StreamState, descriptor: OwnedFd, metrics: &ShardMetrics) -> Self {
        let StreamState { socket, mut tls, buffered, end, is_output_closed } = state;
        if let Some(Tls { input: Input::Kernel(kernel), .. }) = tls.as_deref_mut() {
            kernel.terms.rekeys = metrics.rekeys(Direction::In);
        }
        if let Some(Tls { output: Output::Kernel(kernel), .. }) = tls.as_deref_mut() {
            kernel.terms.rekeys = metrics.rekeys(Direction::Out);
        }
        Self {
            socket: Socket::attach(socket, descriptor),
            tls,
            buffered,
            ending: end.map(Ok),
            is_output_closed,
            linger: None,
            close_progress: CloseProgress::NotBegun,
        }
    }
}
