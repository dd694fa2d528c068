//! The TLS of one stream: joins the record layer, or the kernel's, to a socket.

use bytes::Buf;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::failure::{End, Failure, Received};
use super::ktls::{KernelInput, KernelOutput, OffloadTerms};
use crate::runtime::buffers;
use crate::runtime::ring::Socket;
use crate::sys::ktls;
use crate::telemetry::outcome::Fallback;
use crate::tls::TlsError;
use crate::tls::handshake::{Established, TicketStore};
use crate::tls::record::{Controls, Event, HEADER_LENGTH, Opener, Sealer};

#[derive(Serialize, Deserialize)]
pub struct Tls {
    pub output: Output,
    pub input: Input,
    pub controls: Controls,
    /// Whether the peer has asked for a KeyUpdate. One serves any number of requests, and is sent with our next data.
    pub owes_key_update: bool,
    /// The start of a record. It is unallocated between records.
    #[serde(with = "crate::util::base64_bytes")]
    pub unfinished: Vec<u8>,
    /// Whether reads should end where a record does, so that the kernel can take over.
    pub seeks_boundary: bool,
    /// This holds the first traffic secrets, so it is dropped when the peer changes its key.
    #[serde(skip)]
    pub ticket_store: Option<Box<TicketStore>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Output {
    User(Sealer),
    Kernel(KernelOutput),
    /// The kernel has refused the key. Whatever is written now would leave in the clear.
    Broken,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    User(Opener),
    Kernel(KernelInput),
    Broken,
}

/// The data that a read gave, and then how the input ended, if it did.
pub type Opened = (usize, Option<Result<End, Failure>>);

pub const BROKEN: Failure = Failure::Kernel(Errno::BADFD);

impl Tls {
    /// Also returns the bytes that came after the handshake, for [`Self::open`].
    pub fn new(Established { role, send, receive, received, ticket_store }: Established) -> (Self, Vec<u8>) {
        let tls = Self {
            controls: Controls::new(role, send.cipher().version),
            output: Output::User(Sealer::new(send)),
            input: Input::User(Opener::new(receive)),
            owes_key_update: false,
            unfinished: Vec::new(),
            seeks_boundary: false,
            ticket_store,
        };
        (tls, received)
    }

    /// Takes at most `limit` bytes from the socket. `buffer` must have room for that and for one more record.
    pub fn read(&mut self, socket: &Socket, buffer: &mut [u8], limit: usize) -> Opened {
        let received = match &mut self.input {
            Input::User(_) => return buffers::with_wire(|wire| self.read_records(socket, wire, buffer, limit)),
            // The kernel would cut a control record short if the buffer were smaller than it.
            Input::Kernel(kernel) => {
                kernel.read(socket, &mut buffer[..limit.max(64)], &mut self.controls, &mut self.owes_key_update)
            }
            Input::Broken => Err(BROKEN),
        };
        as_opened(received)
    }

    fn read_records(&mut self, socket: &Socket, wire: &mut [u8], buffer: &mut [u8], limit: usize) -> Opened {
        let start = self.unfinished.len();
        // In a bulk upload, a read does not end between records by luck.
        let limit = self.rest_of_record().filter(|_| self.seeks_boundary).map_or(limit, |rest| rest.min(limit));
        match Received::from_read(socket.read(&mut wire[start..start + limit]), End::Bare) {
            Ok(Received::Data(length)) => {
                wire[..start].copy_from_slice(&self.unfinished);
                self.open(&wire[..start + length], buffer)
            }
            Ok(Received::End(_)) if start > 0 || !self.controls.is_between_messages() => {
                (0, Some(Err(Failure::Truncated)))
            }
            other => as_opened(other),
        }
    }

    /// Decrypts the whole records in `wire`, and keeps the rest.
    pub fn open(&mut self, wire: &[u8], buffer: &mut [u8]) -> Opened {
        let Input::User(opener) = &mut self.input else { return (0, Some(Err(BROKEN))) };
        let progress = opener.open(wire, buffer, &mut self.controls, |event| match (event, &mut self.ticket_store) {
            (Event::KeyUpdate { is_request }, store) => {
                self.owes_key_update |= is_request;
                *store = None;
            }
            // A ticket that cannot be stored only costs a later resumption.
            (Event::Ticket(ticket), Some(store)) => drop(store.handle_new_session_ticket(ticket)),
            (Event::Ticket(_), None) => {}
        });
        buffers::release(&mut self.unfinished);
        let ending = progress.result.map(|is_closed| is_closed.then_some(End::Clean)).map_err(Failure::Tls).transpose();
        if ending.is_none() {
            buffers::append(&mut self.unfinished, &wire[progress.consumed..]);
        }
        (progress.data, ending)
    }

    /// How many more bytes end the record that has begun, or its header.
    fn rest_of_record(&self) -> Option<usize> {
        let Input::User(opener) = &self.input else { return None };
        let length = opener.record_length(&self.unfinished).ok()?.unwrap_or(HEADER_LENGTH);
        (!self.unfinished.is_empty()).then(|| length - self.unfinished.len())
    }

    pub fn write(&mut self, socket: &Socket, plaintext: impl Buf) -> Result<(), Failure> {
        self.count_sent(plaintext.remaining());
        match &mut self.output {
            Output::User(sealer) => buffers::with_wire(|wire| {
                let length = sealer.seal_data(plaintext, std::mem::take(&mut self.owes_key_update), wire)?;
                socket.write(&wire[..length]);
                Ok(())
            }),
            Output::Kernel(_) => {
                write_unsealed(socket, plaintext);
                Ok(())
            }
            Output::Broken => Err(BROKEN),
        }
    }

    /// Takes note of plaintext that is sent by any means. In user space, the sealer counts its key's use itself.
    pub fn count_sent(&mut self, bytes: usize) {
        self.controls.count_sent(bytes);
        if let Output::Kernel(kernel) = &mut self.output {
            kernel.count_sent(bytes);
        }
        if let (Input::Kernel(kernel), 1..) = (&mut self.input, bytes) {
            kernel.note_progress();
        }
    }

    pub fn send_alert(&mut self, socket: &Socket, alert: [u8; 2]) -> Result<(), TlsError> {
        match &mut self.output {
            Output::User(sealer) => {
                let mut record = [0; 32];
                let length = sealer.seal_alert(alert, &mut record)?;
                socket.write(&record[..length]);
            }
            Output::Kernel(kernel) => kernel.send_alert(socket, alert),
            Output::Broken => {}
        }
        Ok(())
    }

    /// Gives the kernel the sending key once all that was sealed has been flushed. Returns whether it has it now.
    pub fn offload_output(&mut self, socket: &Socket, terms: impl FnOnce() -> OffloadTerms) -> Result<bool, Fallback> {
        socket.release_held_output();
        if !socket.flush_now(false) {
            return Ok(false);
        }
        self.attach(socket)?;
        if let Output::User(sealer) = std::mem::replace(&mut self.output, Output::Broken) {
            self.output =
                Output::Kernel(KernelOutput::start(socket, sealer.into_key(), terms()).map_err(|_| Fallback::Attach)?);
        }
        Ok(true)
    }

    /// Gives the kernel the receiving key between two records, and steers reads towards such a moment. Returns whether
    /// it has it now.
    pub fn offload_input(&mut self, socket: &Socket, terms: impl FnOnce() -> OffloadTerms) -> Result<bool, Fallback> {
        self.seeks_boundary =
            !socket.stop_receiving() || !self.unfinished.is_empty() || !self.controls.is_between_messages();
        if self.seeks_boundary {
            return Ok(false);
        }
        self.attach(socket)?;
        if let Input::User(opener) = std::mem::replace(&mut self.input, Input::Broken) {
            self.input =
                Input::Kernel(KernelInput::start(socket, opener.into_key(), terms()).map_err(|_| Fallback::Attach)?);
        }
        Ok(true)
    }

    /// This comes before a key is given away, because a refusal here leaves the stream working in user space.
    fn attach(&self, socket: &Socket) -> Result<(), Fallback> {
        if matches!(self.output, Output::Kernel(_)) || matches!(self.input, Input::Kernel(_)) {
            return Ok(());
        }
        socket.with_descriptor(ktls::attach).map_err(|error| match error {
            Errno::NOTCONN => Fallback::PeerClosed,
            _ => Fallback::Attach,
        })
    }
}

/// Parts are joined first, since each write may become a record and a packet of its own.
pub fn write_unsealed(socket: &Socket, mut plaintext: impl Buf) {
    let length = plaintext.remaining();
    if plaintext.chunk().len() == length {
        return socket.write(plaintext.chunk());
    }
    buffers::with_wire(|wire| {
        plaintext.copy_to_slice(&mut wire[..length]);
        socket.write(&wire[..length]);
    });
}

pub fn as_opened(received: Result<Received, Failure>) -> Opened {
    match received {
        Ok(Received::Data(count)) => (count, None),
        Ok(Received::Nothing) => (0, None),
        Ok(Received::End(end)) => (0, Some(Ok(end))),
        Err(failure) => (0, Some(Err(failure))),
    }
}
