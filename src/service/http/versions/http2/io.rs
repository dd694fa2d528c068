//! Gives the `h2` crate a stream through tokio's I/O traits, which need no runtime.
//!
//! Frames are gathered into whole records. The connection's task must call [`Wire::begin_turn`] before it polls the
//! crate, and [`Wire::send_gathered`] before it returns.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::runtime::buffers::{self, MAX_BATCH, SMALL_BATCH};
use crate::runtime::ring;
use crate::service::connection::TcpConnection;
use crate::telemetry::shard::{Direction, TransferMethod};
use crate::transport::{Failure, Received, Stream};

thread_local! {
    /// All connections share this, since it is empty whenever a task returns.
    static GATHERED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub struct Wire<'a> {
    connection: &'a TcpConnection,
    pub stream: &'a mut Stream,
    /// The first failure, which the crate would report only as an I/O error.
    pub failure: Option<Failure>,
    /// How much may be gathered in this turn, and whether the socket has been asked for that.
    room: usize,
    has_asked: bool,
    received: usize,
}

impl<'a> Wire<'a> {
    pub fn new(connection: &'a TcpConnection, stream: &'a mut Stream) -> Self {
        Self { connection, stream, failure: None, room: 0, has_asked: false, received: 0 }
    }

    pub fn begin_turn(&mut self) {
        // A panic in another connection may have left its bytes here.
        GATHERED.with_borrow_mut(Vec::clear);
        self.room = 0;
        self.has_asked = false;
        self.received = 0;
    }

    pub fn send_gathered(&mut self) {
        GATHERED.with_borrow_mut(|gathered| {
            if !gathered.is_empty() {
                self.connection.count(Direction::Out, TransferMethod::UserSpace, gathered.len());
                let written = self.stream.write(gathered);
                self.failure = self.failure.take().or(written.err());
                gathered.clear();
            }
        });
    }

    fn fail(&mut self, failure: Failure) -> io::Error {
        self.failure.get_or_insert(failure);
        io::ErrorKind::ConnectionReset.into()
    }

    /// Returns how many more bytes may be gathered. The socket is asked for its room only once a small batch is full.
    fn poll_room(&mut self, context: &Context<'_>) -> Poll<io::Result<usize>> {
        let gathered = GATHERED.with_borrow(Vec::len);
        if gathered >= self.room && !self.has_asked {
            // In `auto` this never hands over: the frames are in user space anyway, so the kernel would save no copy.
            if self.connection.settings.ktls.mode == crate::config::KtlsMode::Always && gathered == 0 {
                self.connection.offload_if_due(self.stream, Direction::Out, 0);
            }
            let is_bulk = gathered > 0;
            self.room = ready!(self.stream.poll_space(context, is_bulk)).map_err(|failure| self.fail(failure))?;
            self.has_asked = is_bulk;
        }
        if gathered < self.room {
            return Poll::Ready(Ok(self.room - gathered));
        }
        ring::defer(context.waker().clone());
        Poll::Pending
    }
}

pub struct Io<'a, 'b>(pub &'a RefCell<Wire<'b>>);

impl AsyncRead for Io<'_, '_> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let wire = &mut *self.0.borrow_mut();
        if wire.received >= MAX_BATCH {
            return wire.stream.read_again(context);
        }
        if wire.connection.settings.ktls.mode == crate::config::KtlsMode::Always {
            wire.connection.offload_if_due(wire.stream, Direction::In, 0);
        }
        ready!(wire.stream.poll_readable(context));
        let limit = if wire.stream.buffered().is_empty() { 4 * SMALL_BATCH } else { out.remaining() };
        buffers::with_plaintext(|buffer| {
            match wire.stream.read(buffer, limit).map_err(|failure| wire.fail(failure))? {
                Received::Data(count) => {
                    let (taken, rest) = buffer[..count].split_at(count.min(out.remaining()));
                    out.put_slice(taken);
                    wire.stream.unread(rest);
                    wire.received += taken.len();
                    wire.connection.count(Direction::In, TransferMethod::UserSpace, taken.len());
                    Poll::Ready(Ok(()))
                }
                Received::Nothing => wire.stream.read_again(context),
                Received::End(_) => Poll::Ready(Ok(())),
            }
        })
    }
}

impl AsyncWrite for Io<'_, '_> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let room = ready!(self.0.borrow_mut().poll_room(context))?;
        GATHERED.with_borrow_mut(|gathered| {
            let mut taken = 0;
            for part in parts {
                let count = part.len().min(room - taken);
                gathered.extend_from_slice(&part[..count]);
                taken += count;
            }
            Poll::Ready(Ok(taken))
        })
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
