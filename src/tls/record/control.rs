//! What the records that carry no application data mean, whether we or the kernel decrypted them.

use rustls::AlertDescription::{DecodeError, IllegalParameter, UnexpectedMessage};
use serde::{Deserialize, Serialize};

use super::header::content_type::{ALERT, HANDSHAKE};
use crate::config::Version;
use crate::tls::error::TlsError;

pub const CLOSE_NOTIFY: [u8; 2] = [WARNING, 0];
/// Ours never asks for an answer (`update_not_requested`).
pub const KEY_UPDATE: [u8; 5] = [KEY_UPDATE_TYPE, 0, 0, 1, 0];

const WARNING: u8 = 1;
const USER_CANCELED: u8 = 90;
const HELLO_REQUEST: u8 = 0;
const NEW_SESSION_TICKET: u8 = 4;
const KEY_UPDATE_TYPE: u8 = 24;
/// No honest peer sends this many records in a row that carry no data, while we send none either. rustls allows as many.
const MAX_WITHOUT_DATA: u8 = 32;
/// The peer may send one further such record for this many bytes of our data.
const BYTES_PER_CREDIT: usize = 1024;
/// rustls takes no longer ticket message.
const MAX_MESSAGE: usize = 0xffff;

/// Our side of the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Server,
    Client,
}

#[derive(Serialize, Deserialize)]
pub struct Controls {
    role: Role,
    is_tls13: bool,
    records_without_data: u8,
    /// How many further records without data our own data has allowed.
    #[serde(default, skip_serializing_if = "is_zero")]
    credit: u16,
    /// The start of a handshake message that goes on in the next record.
    partial: Vec<u8>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Control {
    Ignore,
    Close,
    /// The next record comes under the next key. With `is_request`, our own KeyUpdate is due before our next data.
    KeyUpdate {
        is_request: bool,
    },
}

impl Controls {
    pub fn new(role: Role, version: Version) -> Self {
        Self { role, is_tls13: version == Version::Tls13, records_without_data: 0, credit: 0, partial: Vec::new() }
    }

    pub fn is_between_messages(&self) -> bool {
        self.partial.is_empty()
    }

    /// Call this for application data, also if there are no bytes.
    pub fn handle_data(&mut self, length: usize) -> Result<(), TlsError> {
        // RFC 8446, section 5.1: no other record may come between the parts of a handshake message.
        if !self.is_between_messages() {
            return Err(TlsError::Violation(UnexpectedMessage));
        }
        if length == 0 {
            return self.count_without_data();
        }
        self.records_without_data = 0;
        Ok(())
    }

    /// Call this for the application data that we send. A peer may change its key any number of times in a download.
    ///
    /// The credit is kept, because the peer reads, and we see its key updates, long after the kernel has taken the data.
    pub fn count_sent(&mut self, length: usize) {
        if length > 0 {
            self.records_without_data = 0;
            self.credit = self.credit.saturating_add((length / BYTES_PER_CREDIT).try_into().unwrap_or(u16::MAX));
        }
    }

    /// Handles a record of any other type. `on_ticket` is given the body of each NewSessionTicket.
    pub fn handle(&mut self, kind: u8, content: &[u8], on_ticket: impl FnMut(&[u8])) -> Result<Control, TlsError> {
        self.count_without_data()?;
        match kind {
            // RFC 8446, section 5.4; RFC 5246, section 6.2.1: only application data may be empty.
            _ if content.is_empty() => Err(TlsError::Violation(UnexpectedMessage)),
            ALERT if self.is_between_messages() => self.handle_alert(content),
            HANDSHAKE => self.handle_messages(content, on_ticket),
            _ => Err(TlsError::Violation(UnexpectedMessage)),
        }
    }

    fn count_without_data(&mut self) -> Result<(), TlsError> {
        match self.credit.checked_sub(1) {
            Some(credit) => self.credit = credit,
            None => self.records_without_data = self.records_without_data.saturating_add(1),
        }
        if self.records_without_data > MAX_WITHOUT_DATA { Err(TlsError::Flood) } else { Ok(()) }
    }

    fn handle_alert(&self, content: &[u8]) -> Result<Control, TlsError> {
        match (content, self.is_tls13) {
            ([1 | 2, 0], _) => Ok(Control::Close),
            // RFC 8446, section 6: in TLS 1.3 every other alert is fatal, whatever its level says.
            ([WARNING, USER_CANCELED], _) | ([WARNING, _], false) => Ok(Control::Ignore),
            (&[_, description], _) => Err(rustls::Error::AlertReceived(description.into()).into()),
            _ => Err(TlsError::Violation(DecodeError)),
        }
    }

    /// A record may hold several messages, or a part of one (RFC 8446, section 5.1; RFC 5246, section 6.2.1).
    fn handle_messages(&mut self, content: &[u8], mut on_ticket: impl FnMut(&[u8])) -> Result<Control, TlsError> {
        let mut buffer = std::mem::take(&mut self.partial);
        buffer.extend_from_slice(content);
        let mut rest = buffer.as_slice();
        while let Some((&[kind, high, middle, low], after)) = rest.split_first_chunk() {
            let length = u32::from_be_bytes([0, high, middle, low]) as usize;
            let allowed_lengths = match (kind, self.role, self.is_tls13) {
                (KEY_UPDATE_TYPE, _, true) => 1..=1,
                (NEW_SESSION_TICKET, Role::Client, true) => 1..=MAX_MESSAGE,
                // RFC 5246, section 7.4.1.1: a client may ignore a request to renegotiate.
                (HELLO_REQUEST, Role::Client, false) => 0..=0,
                _ => return Err(TlsError::Violation(UnexpectedMessage)),
            };
            if !allowed_lengths.contains(&length) {
                return Err(TlsError::Violation(DecodeError));
            }
            let Some((body, after)) = after.split_at_checked(length) else { break };
            match (kind, body) {
                // RFC 8446, section 5.1: a message that changes the key must end its record.
                (KEY_UPDATE_TYPE, _) if !after.is_empty() => return Err(TlsError::Violation(UnexpectedMessage)),
                (KEY_UPDATE_TYPE, &[request @ (0 | 1)]) => return Ok(Control::KeyUpdate { is_request: request == 1 }),
                (KEY_UPDATE_TYPE, _) => return Err(TlsError::Violation(IllegalParameter)),
                (NEW_SESSION_TICKET, _) => on_ticket(body),
                _ => {}
            }
            rest = after;
        }
        self.partial = rest.to_vec();
        Ok(Control::Ignore)
    }
}

fn is_zero(count: &u16) -> bool {
    *count == 0
}
