//! Plaintext over a socket, be that plain, under TLS in user space, or under kernel TLS.

use std::fmt;
use std::fs::File;
use std::task::{Context, Poll, ready};

use metrics::Counter;
use rustix::io::Errno;

use super::ktls::socket::Kernel;
use crate::config::Cipher;
use crate::runtime::socket;
use crate::runtime::socket::Socket;
use crate::runtime::{buffers, pipe, ring};
use crate::sys;
use crate::sys::ktls;
use crate::telemetry::outcome::Fallback;
use crate::tls::TlsError;
use crate::tls::session::{Output, Session};

pub struct Stream {
    pub socket: Socket,
    layer: Layer,
    /// Plaintext that came with the handshake or the PROXY header.
    early: Vec<u8>,
    /// Reported once the data before it has been read.
    ending: Option<Result<End, Failure>>,
    /// Nothing more is encrypted after a fatal error or close_notify.
    is_sealed: bool,
    seeks_boundary: bool,
}

enum Layer {
    Plain,
    User(Box<Session>),
    Kernel(Box<Kernel>),
    /// A hand-over failed halfway. Whatever is written now would leave in the clear.
    Broken,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Received {
    Data(usize),
    Nothing,
    End(End),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// close_notify, or a FIN where there is no TLS.
    Clean,
    /// A FIN between records, without close_notify. Many clients end like this.
    Bare,
}

#[derive(Clone, Debug)]
pub enum Failure {
    Socket(Errno),
    Tls(TlsError),
    Truncated,
    Kernel(Errno),
    CannotRekey,
}

pub struct Handover {
    pub cipher: &'static Cipher,
    pub can_rekey: bool,
    pub records_per_key: u64,
    /// For keys that we receive with, and send with.
    pub rekeys: [Counter; 2],
}

impl Stream {
    pub fn new(socket: Socket, session: Option<Box<Session>>, early: Vec<u8>) -> Self {
        let ending = session.as_ref().is_some_and(|session| session.peer_closed()).then_some(Ok(End::Clean));
        Self {
            socket,
            layer: session.map_or(Layer::Plain, Layer::User),
            early,
            ending,
            is_sealed: false,
            seeks_boundary: false,
        }
    }

    pub fn session(&self) -> Option<&Session> {
        if let Layer::User(session) = &self.layer { Some(session) } else { None }
    }

    pub fn is_offloaded(&self) -> bool {
        matches!(self.layer, Layer::Kernel(_))
    }

    pub fn poll_readable(&self, context: &Context<'_>) -> Poll<()> {
        if self.early.is_empty() && self.ending.is_none() {
            self.socket.poll_readable(context)
        } else {
            Poll::Ready(())
        }
    }

    /// Takes at most `limit` bytes from the socket. `buffer` is the shard's plaintext scratch, which has room
    /// beyond any limit for a record that began earlier.
    pub fn read(&mut self, buffer: &mut [u8], limit: usize) -> Result<Received, Failure> {
        if !self.early.is_empty() {
            let count = self.early.len().min(limit);
            buffer[..count].copy_from_slice(&self.early[..count]);
            buffers::consume(&mut self.early, count);
            return Ok(Received::Data(count));
        }
        if let Some(ending) = &self.ending {
            return ending.clone().map(Received::End);
        }
        let received = match &mut self.layer {
            Layer::Plain => received(self.socket.read(&mut buffer[..limit]), End::Clean),
            Layer::User(_) => self.decrypt(buffer, limit),
            Layer::Kernel(kernel) => kernel.read(&self.socket, &mut buffer[..limit]),
            Layer::Broken => Err(Failure::Kernel(Errno::BADFD)),
        };
        match &received {
            Ok(Received::End(end)) => self.ending = Some(Ok(*end)),
            Err(failure) => self.fail(failure.clone()),
            Ok(_) => {}
        }
        received
    }

    fn decrypt(&mut self, buffer: &mut [u8], limit: usize) -> Result<Received, Failure> {
        let Layer::User(session) = &mut self.layer else { return Ok(Received::Nothing) };
        // In a bulk upload the boundary that a hand-over needs does not come by luck.
        let limit = session.rest_of_record().filter(|_| self.seeks_boundary).map_or(limit, |rest| rest.min(limit));
        let (start, mut count, mut reply) = (session.unfinished().len(), 0, Vec::new());
        let absorbed = buffers::with_wire(|wire| {
            let length = match received(self.socket.read(&mut wire[start..start + limit]), End::Bare)? {
                Received::Data(length) => length,
                Received::End(_) if start > 0 => return Err(Failure::Truncated),
                other => return Ok(other),
            };
            wire[..start].copy_from_slice(session.unfinished());
            let mut plaintext = |data: &[u8]| {
                buffer[count..count + data.len()].copy_from_slice(data);
                count += data.len();
            };
            session.read_records(
                &mut wire[..start + length],
                &mut Output { plaintext: &mut plaintext, reply: &mut reply },
            )?;
            Ok(if session.peer_closed() { Received::End(End::Clean) } else { Received::Nothing })
        });
        if !self.is_sealed {
            self.socket.write(&reply);
        }
        match absorbed {
            _ if count == 0 => return absorbed,
            Ok(Received::End(end)) => self.ending = Some(Ok(end)),
            Err(failure) => self.fail(failure),
            Ok(_) => {}
        }
        Ok(Received::Data(count))
    }

    fn fail(&mut self, failure: Failure) {
        self.ending = Some(Err(failure));
        self.is_sealed = true;
    }

    /// Reads on until the handshake with a backend has ended.
    pub fn poll_handshake(&mut self, context: &Context<'_>) -> Poll<Result<(), Failure>> {
        while self.session().is_some_and(Session::is_handshaking) {
            ready!(self.socket.poll_readable(context));
            buffers::with_plaintext(|buffer| {
                match self.read(buffer, buffers::SMALL_BATCH)? {
                    Received::Data(count) => buffers::append(&mut self.early, &buffer[..count]),
                    Received::Nothing => {}
                    Received::End(_) => return Err(Failure::Truncated),
                }
                Ok(())
            })?;
        }
        Poll::Ready(Ok(()))
    }

    /// How many bytes [`Self::write`] should be given next.
    pub fn poll_space(&mut self, context: &Context<'_>, bulk: bool) -> Poll<Result<usize, Failure>> {
        if self.is_sealed {
            return Poll::Ready(Err(self.ending.clone().and_then(Result::err).unwrap_or(Errno::PIPE.into())));
        }
        if let Layer::Kernel(kernel) = &mut self.layer {
            ready!(kernel.poll_fresh_key(context, &self.socket))?;
        }
        self.socket.poll_space(context, bulk).map_err(Failure::Socket)
    }

    pub fn write(&mut self, plaintext: &[u8]) -> Result<(), Failure> {
        match &mut self.layer {
            Layer::Plain => self.socket.write(plaintext),
            Layer::User(session) => {
                let sealed = seal(session, Some(plaintext), &self.socket).map_err(Failure::Tls);
                sealed.inspect_err(|failure| self.fail(failure.clone()))?;
            }
            Layer::Kernel(kernel) => {
                kernel.count_sent(plaintext.len(), 0);
                self.socket.write(plaintext);
            }
            Layer::Broken => return Err(Failure::Kernel(Errno::BADFD)),
        }
        Ok(self.socket.output_state()?)
    }

    /// Returns the bytes moved. With none, [`Self::read`] is the way on.
    pub fn splice_to(&mut self, sink: &mut Self, limit: usize) -> usize {
        // Pieces of a page or less fill the pipe's slots, and the kernel ends a record after 17 of them.
        const SHORT_RECORDS: u64 = 4;
        if !self.early.is_empty() || self.ending.is_some() {
            return 0;
        }
        match (&mut self.layer, &mut sink.layer) {
            // A kernel TLS socket is never the source. Before April 2026 Linux silently drops whatever part of a record
            // does not fit the pipe, and a record from a NIC can have any number of fragments.
            (Layer::Plain, Layer::Kernel(kernel)) => {
                let moved = pipe::relay(&self.socket, &sink.socket, limit);
                kernel.count_sent(moved, if moved > 0 { SHORT_RECORDS } else { 0 });
                moved
            }
            _ => 0,
        }
    }

    /// Plain TCP would queue the file's own pages, which an overwrite could still change after our last check.
    pub fn can_send_files(&self) -> bool {
        self.is_offloaded()
    }

    /// Gives zero if the file ends at `offset`. What was written before shares a record with the file's first bytes.
    pub fn poll_send_file(
        &mut self,
        context: &Context<'_>,
        file: &File,
        mut offset: u64,
        count: usize,
    ) -> Poll<Result<usize, Failure>> {
        assert!(self.can_send_files(), "the file would leave in the clear");
        ready!(self.socket.poll_flush(context, true))?;
        let (result, sent) = self.socket.with(|slot| {
            let result = rustix::fs::sendfile(&slot.descriptor, file, Some(&mut offset), count);
            (result, socket::wrote(slot, result, count))
        });
        self.socket.output_state()?;
        if let Layer::Kernel(kernel) = &mut self.layer {
            kernel.count_sent(sent, 1);
        }
        if result.is_err() { self.socket.wait_for_room(context) } else { Poll::Ready(Ok(sent)) }
    }

    /// Ends our direction. `is_last` says that the socket is closed next, which saves the shutdown.
    pub fn poll_close(&mut self, context: &Context<'_>, end: End, is_last: bool) -> Poll<Result<(), Failure>> {
        if let Some(Err(failure)) = &self.ending {
            return Poll::Ready(Err(failure.clone()));
        }
        let was_sealed = std::mem::replace(&mut self.is_sealed, true);
        match &mut self.layer {
            Layer::User(session) if end == End::Clean && !was_sealed => seal(session, None, &self.socket)?,
            Layer::Kernel(kernel) => ready!(kernel.poll_finish(context, &self.socket, end))?,
            _ => {}
        }
        // The last bytes, close_notify and the FIN leave as one segment.
        ready!(self.socket.poll_flush(context, true))?;
        self.socket.set_reset_on_close(false);
        if !is_last {
            self.socket.shut_down();
        }
        Poll::Ready(Ok(()))
    }

    pub fn poll_flush(&self, context: &Context<'_>) -> Poll<Result<(), Errno>> {
        self.socket.poll_flush(context, false)
    }

    /// Whether the peer is known to have all that was flushed. Under kernel TLS one look cannot tell.
    pub fn is_delivered(&self) -> bool {
        !self.is_offloaded()
            && !self.socket.with_descriptor(sys::socket::send_buffer).is_ok_and(|buffer| buffer.unacknowledged)
    }

    /// Reads and drops input, a little in each turn. Ready when there is no more.
    pub fn poll_discard(&mut self, context: &Context<'_>) -> Poll<()> {
        ready!(self.socket.poll_readable(context));
        let has_ended = buffers::with_plaintext(|buffer| match self.layer {
            Layer::Kernel(_) => {
                !matches!(self.read(buffer, buffers::MAX_BATCH), Ok(Received::Data(_) | Received::Nothing))
            }
            _ => !matches!(self.socket.read(&mut buffer[..buffers::MAX_BATCH]), Ok(1..) | Err(Errno::AGAIN)),
        });
        if has_ended { Poll::Ready(()) } else { self.read_again(context) }
    }

    /// For after a read: has the task woken when there is more, but not before the others have had their turn.
    pub fn read_again<T>(&self, context: &Context<'_>) -> Poll<T> {
        if self.poll_readable(context).is_ready() {
            ring::defer(context.waker().clone());
        }
        Poll::Pending
    }

    /// Hands the keys to the kernel, if the stream is between records and nothing is in flight. Otherwise it steers
    /// reads towards such a moment and gives `Ok(false)`: try again after the next read or write.
    pub fn try_hand_over(&mut self, terms: impl FnOnce() -> Handover) -> Result<bool, Fallback> {
        let Layer::User(session) = &mut self.layer else { return Ok(false) };
        if self.ending.is_some() || self.is_sealed {
            return Err(Fallback::PeerClosed);
        }
        if self.socket.has_held_output() {
            return Ok(false);
        }
        self.seeks_boundary = true;
        // Flushing comes first, or a client that asks for key updates and never reads would pile our answers up.
        if !self.socket.stop_receiving() || !session.unfinished().is_empty() || !self.socket.flush_now(false) {
            return Ok(false);
        }
        let mut reply = Vec::new();
        session.release_key_update(&mut reply);
        self.socket.write(&reply);
        if !self.socket.flush_now(false) {
            return Ok(false);
        }
        self.seeks_boundary = false;
        // There is no way back from taking the keys out, so whatever can be refused comes first.
        self.socket.with_descriptor(ktls::attach).map_err(|error| match error {
            Errno::NOTCONN => Fallback::PeerClosed,
            _ => Fallback::Attach,
        })?;
        if let Layer::User(session) = std::mem::replace(&mut self.layer, Layer::Broken) {
            match session
                .into_kernel()
                .map_err(Failure::Tls)
                .and_then(|keys| Kernel::start(&self.socket, keys, terms()))
            {
                Ok(kernel) => self.layer = Layer::Kernel(Box::new(kernel)),
                Err(failure) => self.fail(failure),
            }
        }
        self.is_offloaded().then_some(true).ok_or(Fallback::Attach)
    }
}

fn received(result: Result<usize, Errno>, end: End) -> Result<Received, Failure> {
    match result {
        Ok(0) => Ok(Received::End(end)),
        Ok(count) => Ok(Received::Data(count)),
        Err(Errno::AGAIN) => Ok(Received::Nothing),
        Err(error) => Err(Failure::Socket(error)),
    }
}

fn seal(session: &mut Session, plaintext: Option<&[u8]>, socket: &Socket) -> Result<(), TlsError> {
    buffers::with_wire(|wire| session.seal(plaintext, wire).map(|length| socket.write(&wire[..length])))
}

impl From<Errno> for Failure {
    fn from(error: Errno) -> Self {
        Self::Socket(error)
    }
}

impl From<TlsError> for Failure {
    fn from(error: TlsError) -> Self {
        Self::Tls(error)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Socket(error) | Self::Kernel(error) => error.fmt(f),
            Self::Tls(error) => error.fmt(f),
            Self::Truncated => f.write_str("it ended in the middle of a record or handshake"),
            Self::CannotRekey => f.write_str(
                "the client changed its key, which kernel TLS can follow only from Linux 6.14; \
                 use ktls = \"auto\" without ktls_without_rekey",
            ),
        }
    }
}
