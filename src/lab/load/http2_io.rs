//! Gives the `h2` crate buffers in memory through tokio's I/O traits, which need no runtime.
//!
//! No waker is kept, so the caller must poll the crate again after it has filled or emptied a buffer.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::request::BATCH;

/// The buffers are behind a lock only because a connection can move to another thread between runs.
#[derive(Clone, Default)]
pub struct MemoryIo(Arc<Mutex<Buffers>>);

#[derive(Default)]
pub struct Buffers {
    pub incoming: VecDeque<u8>,
    pub outgoing: Vec<u8>,
    pub is_closed: bool,
}

impl MemoryIo {
    pub fn buffers(&self) -> MutexGuard<'_, Buffers> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl AsyncRead for MemoryIo {
    fn poll_read(self: Pin<&mut Self>, _: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let mut buffers = self.buffers();
        let (bytes, _) = buffers.incoming.as_slices();
        if bytes.is_empty() && !buffers.is_closed {
            return Poll::Pending;
        }
        let count = bytes.len().min(out.remaining());
        out.put_slice(&bytes[..count]);
        buffers.incoming.drain(..count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for MemoryIo {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let outgoing = &mut self.buffers().outgoing;
        if outgoing.len() >= BATCH {
            return Poll::Pending;
        }
        let count = bytes.len().min(BATCH - outgoing.len());
        outgoing.extend_from_slice(&bytes[..count]);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
