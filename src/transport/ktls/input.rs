//! The receiving direction of a socket under kernel TLS.
//!
//! It is read with `recvmsg` and never spliced. Before April 2026, Linux silently drops whatever part of a record does
//! not fit the pipe, and a record that a NIC has decrypted can have any number of fragments.

use rustix::io::Errno;
use rustls::AlertDescription;
use serde::{Deserialize, Serialize};

use super::keys;
use super::policy::OffloadTerms;
use crate::config::Version;
use crate::runtime::ring::Socket;
use crate::sys;
use crate::sys::ktls::{self, KeyDirection};
use crate::tls::TlsError;
use crate::tls::record::content_type::APPLICATION_DATA;
use crate::tls::record::{Control, Controls, TrafficKey};
use crate::transport::failure::{End, Failure, Received};

/// This is far more than any honest run of empty records.
const MAX_BYTES_WITHOUT_DATA: u64 = 64 << 10;

#[derive(Serialize, Deserialize)]
pub struct KernelInput {
    /// The kernel has a copy, and counts the records. Ours serves only to derive the next key.
    key: TrafficKey,
    pub terms: OffloadTerms,
    /// How many reads in a row have found nothing, and the socket's byte count early in that run.
    empty_reads: u32,
    bytes_before_empty_reads: u64,
}

impl KernelInput {
    /// The socket must be between records, with no receive in flight.
    pub fn start(socket: &Socket, key: TrafficKey, terms: OffloadTerms) -> Result<Self, Failure> {
        keys::install(socket, KeyDirection::Receive, &key)?;
        if key.cipher().version == Version::Tls13 {
            let _ = socket.with_descriptor(ktls::expect_no_padding);
        }
        Ok(Self { key, terms, empty_reads: 0, bytes_before_empty_reads: 0 })
    }

    /// Sets `owes_key_update` if the peer asks us to change our key too.
    pub fn read(
        &mut self,
        socket: &Socket,
        buffer: &mut [u8],
        controls: &mut Controls,
        owes_key_update: &mut bool,
    ) -> Result<Received, Failure> {
        let violation = |alert| Err(TlsError::Violation(alert).into());
        match socket.read_with(|socket| ktls::receive_record(socket, buffer)).and_then(Result::transpose) {
            None => ending(socket, controls),
            Some(Ok((APPLICATION_DATA, 0))) => Ok(controls.handle_data(0).map(|()| Received::Nothing)?),
            Some(Ok((APPLICATION_DATA, count))) => {
                self.note_progress();
                controls.handle_data(count)?;
                Ok(Received::Data(count))
            }
            Some(Ok((kind, count))) => {
                // `controls` limits these records, so they need not count as bytes without data.
                self.note_progress();
                match controls.handle(kind, &buffer[..count], |_| {})? {
                    Control::Ignore => Ok(Received::Nothing),
                    Control::Close => Ok(Received::End(End::Clean)),
                    Control::KeyUpdate { is_request } => {
                        *owes_key_update |= is_request;
                        self.update_key(socket).map(|()| Received::Nothing)
                    }
                }
            }
            Some(Err(Errno::AGAIN | Errno::INTR)) => self.count_empty_read(socket).map(|()| Received::Nothing),
            Some(Err(Errno::BADMSG)) => violation(AlertDescription::BadRecordMac),
            Some(Err(Errno::MSGSIZE)) => violation(AlertDescription::RecordOverflow),
            // The kernel stops at the first byte of a KeyUpdate, so one that is split over records cannot be read.
            Some(Err(Errno::INVAL | Errno::KEYEXPIRED)) => violation(AlertDescription::DecodeError),
            Some(Err(error)) => Err(Failure::Socket(error)),
        }
    }

    /// Starts the count of bytes without data afresh.
    pub fn note_progress(&mut self) {
        self.empty_reads = 0;
    }

    fn update_key(&mut self, socket: &Socket) -> Result<(), Failure> {
        if !self.terms.can_rekey {
            return Err(Failure::CannotRekey);
        }
        self.key.update()?;
        self.terms.rekeys.increment(1);
        keys::install(socket, KeyDirection::Receive, &self.key)
    }

    /// The kernel skips empty records silently, so a flood of them shows only in the socket's byte count.
    fn count_empty_read(&mut self, socket: &Socket) -> Result<(), Failure> {
        const CHECK_EVERY: u32 = 4;
        self.empty_reads = self.empty_reads.wrapping_add(1);
        if self.empty_reads.is_multiple_of(CHECK_EVERY) {
            let received = socket.with_descriptor(sys::socket::tcp_activity)?.bytes_received;
            if self.empty_reads == CHECK_EVERY {
                self.bytes_before_empty_reads = received;
            } else if received - self.bytes_before_empty_reads > MAX_BYTES_WITHOUT_DATA {
                return Err(TlsError::Flood.into());
            }
        }
        Ok(())
    }
}

/// Says how the input has ended, once the kernel has no more records.
fn ending(socket: &Socket, controls: &Controls) -> Result<Received, Failure> {
    let unread = socket.with_descriptor(|socket| rustix::io::ioctl_fionread(socket)).unwrap_or(0);
    match socket.error() {
        Some(error) => Err(Failure::Socket(error)),
        None if unread > 0 || !controls.is_between_messages() => Err(Failure::Truncated),
        None => Ok(Received::End(End::Bare)),
    }
}
