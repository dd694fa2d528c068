//! A socket under kernel TLS: control records, key changes and the record limit are still ours.

use std::os::fd::AsFd;
use std::task::{Context, Poll, ready};

use metrics::Counter;
use rustix::io::Errno;

use super::probe;
use crate::config::Version;
use crate::runtime::buffers::SMALL_BATCH;
use crate::runtime::linger::Linger;
use crate::runtime::socket;
use crate::runtime::socket::Socket;
use crate::sys;
use crate::sys::ktls;
use crate::sys::ktls::{APPLICATION_DATA, Aead, Direction};
use crate::tls::TlsError;
use crate::tls::kernel::{ALERT, CLOSE_NOTIFY, Control, Controls, HANDSHAKE, KEY_UPDATE, KernelKeys};
use crate::tls::session::MAX_BYTES_WITHOUT_DATA;
use crate::transport::stream::{End, Failure, Handover, Received};

pub struct Kernel {
    keys: KernelKeys,
    controls: Controls,
    can_rekey: bool,
    rekeys: [Counter; 2],
    /// Under the present key. The kernel does not say, so this is reckoned from what we write, on the high side.
    records_sent: u64,
    records_per_key: u64,
    owes_key_update: bool,
    /// Reads in a row that found nothing, and the socket's byte count early in that run.
    dry_reads: (u32, u64),
    linger: Option<Linger>,
}

impl Kernel {
    pub fn start(socket: &Socket, keys: KernelKeys, terms: Handover) -> Result<Self, Failure> {
        let is_tls13 = terms.cipher.version == Version::Tls13;
        let has_limit = probe::aead_of(terms.cipher) != Aead::ChaCha20Poly1305;
        let mut kernel = Self {
            keys,
            controls: Controls::new(is_tls13),
            can_rekey: is_tls13 && terms.can_rekey,
            rekeys: terms.rekeys,
            records_sent: 0,
            records_per_key: if has_limit { terms.records_per_key } else { u64::MAX },
            owes_key_update: false,
            dry_reads: (0, 0),
            linger: None,
        };
        kernel.records_sent = kernel.set_next_key(socket, Direction::Send)?;
        kernel.set_next_key(socket, Direction::Receive)?;
        Ok(kernel)
    }

    fn set_next_key(&mut self, socket: &Socket, direction: Direction) -> Result<u64, Failure> {
        let (mut key, records) = self.keys.next(direction)?;
        socket.with_descriptor(|socket| ktls::set_key(socket, direction, &mut key)).map_err(Failure::Kernel)?;
        Ok(records)
    }

    pub fn read(&mut self, socket: &Socket, buffer: &mut [u8]) -> Result<Received, Failure> {
        let received = socket.with(|slot| {
            if slot.input_ended {
                return slot.error.map_or(Ok((APPLICATION_DATA, 0)), Err);
            }
            let received = ktls::receive_record(slot.descriptor.as_fd(), buffer);
            slot.readable = received != Err(Errno::AGAIN);
            received
        });
        match received {
            Ok((APPLICATION_DATA, 0)) => socket.with(|slot| match slot.error {
                Some(error) => Err(Failure::Socket(error)),
                None if rustix::io::ioctl_fionread(&slot.descriptor).is_ok_and(|left| left > 0) => {
                    Err(Failure::Truncated)
                }
                None => Ok(Received::End(End::Bare)),
            }),
            Ok((APPLICATION_DATA, count)) => {
                self.saw_data();
                Ok(Received::Data(count))
            }
            Ok((kind, count)) => self.handle_control_record(socket, kind, &buffer[..count]),
            Err(Errno::AGAIN | Errno::INTR) => self.note_dry_read(socket).map(|()| Received::Nothing),
            Err(Errno::BADMSG) => Err(self.refuse(socket, rustls::AlertDescription::BadRecordMac)),
            Err(Errno::MSGSIZE) => Err(self.refuse(socket, rustls::AlertDescription::RecordOverflow)),
            Err(Errno::INVAL | Errno::KEYEXPIRED) => Err(self.refuse(socket, rustls::AlertDescription::DecodeError)),
            Err(error) => Err(Failure::Socket(error)),
        }
    }

    pub fn saw_data(&mut self) {
        self.controls.saw_data();
        self.dry_reads.0 = 0;
    }

    fn handle_control_record(&mut self, socket: &Socket, kind: u8, record: &[u8]) -> Result<Received, Failure> {
        match self.controls.judge(kind, record)? {
            Control::Ignore => {}
            Control::Close => return Ok(Received::End(End::Clean)),
            Control::KeyUpdate { .. } if !self.can_rekey => return Err(Failure::CannotRekey),
            Control::KeyUpdate { wants_ours } => {
                self.set_next_key(socket, Direction::Receive)?;
                self.rekeys[0].increment(1);
                // RFC 8446, section 4.6.3: the answer is due before our next data, and one may serve several.
                self.owes_key_update |= wants_ours;
            }
            Control::Violation(alert) => return Err(self.refuse(socket, alert)),
        }
        Ok(Received::Nothing)
    }

    fn refuse(&self, socket: &Socket, alert: rustls::AlertDescription) -> Failure {
        if socket.flush_now(false) {
            let _ = socket.with_descriptor(|socket| ktls::send_record(socket, ALERT, &[2, alert.into()]));
        }
        TlsError::Violation(alert).into()
    }

    /// The kernel skips empty records without a word, so a flood of them shows only in the socket's byte count.
    fn note_dry_read(&mut self, socket: &Socket) -> Result<(), Failure> {
        const LOOK_EVERY: u32 = 4;
        self.dry_reads.0 = self.dry_reads.0.wrapping_add(1);
        if self.dry_reads.0.is_multiple_of(LOOK_EVERY) {
            let received = socket.with_descriptor(sys::socket::tcp_activity).map_err(Failure::Socket)?.bytes_received;
            if self.dry_reads.0 == LOOK_EVERY {
                self.dry_reads.1 = received;
            } else if received - self.dry_reads.1 > MAX_BYTES_WITHOUT_DATA as u64 {
                return Err(TlsError::Flood.into());
            }
        }
        Ok(())
    }

    /// `extra` is for records that the kernel may cut short.
    pub fn count_sent(&mut self, bytes: usize, extra: u64) {
        self.records_sent += bytes.div_ceil(SMALL_BATCH) as u64 + extra;
    }

    /// Must be ready before each write.
    pub fn poll_fresh_key(&mut self, context: &Context<'_>, socket: &Socket) -> Poll<Result<(), Failure>> {
        // More than the largest batch can take.
        const RESERVE: u64 = 64;
        if self.owes_key_update || self.records_sent.saturating_add(RESERVE) >= self.records_per_key {
            if !self.can_rekey {
                return Poll::Ready(Err(TlsError::KeyExhausted.into()));
            }
            // It leaves under the old key, and nothing is written between that and the change.
            ready!(poll_control(context, socket, HANDSHAKE, &KEY_UPDATE))?;
            (self.records_sent, self.owes_key_update) = (self.set_next_key(socket, Direction::Send)?, false);
            self.rekeys[1].increment(1);
        }
        Poll::Ready(Ok(()))
    }

    /// A shutdown or close would drop records that the TLS layer still holds, so this waits for them.
    pub fn poll_finish(&mut self, context: &Context<'_>, socket: &Socket, end: End) -> Poll<Result<(), Failure>> {
        if self.linger.is_none() {
            match end {
                End::Clean => ready!(poll_control(context, socket, ALERT, &CLOSE_NOTIFY))?,
                End::Bare => ready!(socket.poll_flush(context, false))?,
            }
        }
        self.linger.get_or_insert_with(Linger::new).poll(context, socket).map(Ok)
    }
}

fn poll_control(context: &Context<'_>, socket: &Socket, kind: u8, record: &[u8]) -> Poll<Result<(), Failure>> {
    ready!(socket.poll_flush(context, false))?;
    let sent = socket.with(|slot| {
        let sent = ktls::send_record(slot.descriptor.as_fd(), kind, record);
        socket::wrote(slot, sent, record.len())
    });
    socket.output_state()?;
    match sent {
        0 => socket.wait_for_room(context),
        _ if sent == record.len() => Poll::Ready(Ok(())),
        _ => Poll::Ready(Err(Failure::Kernel(Errno::MSGSIZE))),
    }
}
