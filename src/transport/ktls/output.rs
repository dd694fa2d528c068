//! The sending direction of a socket under kernel TLS. What is written to the socket is plaintext.

use std::task::{Context, Poll, ready};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::keys;
use super::policy::OffloadTerms;
use crate::config::Version;
use crate::runtime::buffers::MAX_BATCH;

use crate::runtime::ring::Socket;
use crate::sys::ktls::{self, KeyDirection};
use crate::tls::TlsError;
use crate::tls::record::content_type::{ALERT, HANDSHAKE};
use crate::tls::record::{CLOSE_NOTIFY, KEY_UPDATE, MAX_PLAINTEXT, TrafficKey};
use crate::transport::failure::{End, Failure};

#[derive(Serialize, Deserialize)]
pub struct KernelOutput {
    /// The kernel has a copy, and counts the records. Ours counts the blocks, and derives the next key.
    key: TrafficKey,
    pub terms: OffloadTerms,
    /// Whether the last record has been given to the kernel.
    is_finished: bool,
    /// Whether the key has been changed, and has encrypted no data since.
    #[serde(skip)]
    is_key_unused: bool,
}

impl KernelOutput {
    /// Every record that was sealed in user space must have been given to the kernel.
    pub fn start(socket: &Socket, key: TrafficKey, terms: OffloadTerms) -> Result<Self, Failure> {
        keys::install(socket, KeyDirection::Send, &key)?;
        Ok(Self { key, terms, is_finished: false, is_key_unused: false })
    }

    /// The kernel does not say how it cuts records, and a splice can end them early. So this counts on the high side.
    pub fn count_sent(&mut self, bytes: usize) {
        self.is_key_unused &= bytes == 0;
        self.key.count_sent(bytes, 4 * bytes.div_ceil(MAX_PLAINTEXT) as u64);
    }

    /// Changes the key if the peer has asked for that, or if it is near its limit. This must be ready before each write.
    pub fn poll_fresh_key(
        &mut self,
        context: &Context<'_>,
        socket: &Socket,
        owes_update: &mut bool,
    ) -> Poll<Result<(), Failure>> {
        // This runs before it is known that data follows, and peers take many updates in a row for a flood.
        if (!*owes_update || self.is_key_unused) && !self.key.would_exceed(self.terms.blocks_per_key, MAX_BATCH) {
            return Poll::Ready(Ok(()));
        }
        if self.key.cipher().version != Version::Tls13 || !self.terms.can_rekey {
            return Poll::Ready(Err(if *owes_update { Failure::CannotRekey } else { TlsError::KeyExhausted.into() }));
        }
        // The message leaves under the old key, and nothing is written between that and the change.
        ready!(poll_control(context, socket, HANDSHAKE, &KEY_UPDATE))?;
        *owes_update = false;
        self.is_key_unused = true;
        self.key.update()?;
        self.terms.rekeys.increment(1);
        Poll::Ready(keys::install(socket, KeyDirection::Send, &self.key))
    }

    /// Sends a fatal alert, if that needs no wait.
    pub fn send_alert(&self, socket: &Socket, alert: [u8; 2]) {
        if socket.flush_now(false) {
            let _ = socket.with_descriptor(|socket| ktls::send_record(socket, ALERT, &alert));
        }
    }

    /// Gives the kernel the last record, once.
    pub fn poll_finish(&mut self, context: &Context<'_>, socket: &Socket, end: End) -> Poll<Result<(), Failure>> {
        if !self.is_finished {
            match end {
                End::Clean => ready!(poll_control(context, socket, ALERT, &CLOSE_NOTIFY))?,
                End::Bare => ready!(socket.poll_flush(context, false))?,
            }
            self.is_finished = true;
        }
        Poll::Ready(Ok(()))
    }
}

fn poll_control(context: &Context<'_>, socket: &Socket, kind: u8, record: &[u8]) -> Poll<Result<(), Failure>> {
    ready!(socket.poll_flush(context, false))?;
    let sent = socket.write_with(record.len(), |socket| ktls::send_record(socket, kind, record));
    socket.output_state()?;
    match sent {
        0 => socket.wait_until_writable(context),
        _ if sent == record.len() => Poll::Ready(Ok(())),
        _ => Poll::Ready(Err(Failure::Kernel(Errno::MSGSIZE))),
    }
}
