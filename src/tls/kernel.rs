//! The part of TLS that stays with us after the hand-over: keys, and the meaning of control records.

use ktls::CryptoInfo;
use rustls::kernel::KernelConnection;
use rustls::server::ServerConnectionData;
use rustls::{AlertDescription, ConnectionTrafficSecrets, ExtractedSecrets, SupportedCipherSuite};

use super::TlsError;
use crate::sys::ktls::Direction;

pub const ALERT: u8 = 21;
pub const HANDSHAKE: u8 = 22;
pub const CLOSE_NOTIFY: [u8; 2] = [1, 0];
/// With `update_not_requested`.
pub const KEY_UPDATE: [u8; 5] = [24, 0, 0, 1, 0];

type Secrets = (u64, ConnectionTrafficSecrets);

pub struct KernelKeys {
    connection: KernelConnection<ServerConnectionData>,
    first_send: Option<Secrets>,
    first_receive: Option<Secrets>,
}

impl KernelKeys {
    pub(super) fn new((secrets, connection): (ExtractedSecrets, KernelConnection<ServerConnectionData>)) -> Self {
        Self { connection, first_send: Some(secrets.tx), first_receive: Some(secrets.rx) }
    }

    /// The key in use at the hand-over, then each time the next one; with the number of records it has carried.
    pub fn next(&mut self, direction: Direction) -> Result<(CryptoInfo, u64), TlsError> {
        let secrets = match direction {
            Direction::Send => self.first_send.take().map_or_else(|| self.connection.update_tx_secret(), Ok),
            Direction::Receive => self.first_receive.take().map_or_else(|| self.connection.update_rx_secret(), Ok),
        }?;
        let (suite, sequence) = (self.connection.negotiated_cipher_suite(), secrets.0);
        let mut info =
            CryptoInfo::from_rustls(suite, secrets).map_err(|error| rustls::Error::General(error.to_string()))?;
        if direction == Direction::Send && matches!(suite, SupportedCipherSuite::Tls12(_)) {
            match &mut info {
                CryptoInfo::AesGcm128(info) => info.iv = first_unused_nonce(info.iv, sequence),
                CryptoInfo::AesGcm256(info) => info.iv = first_unused_nonce(info.iv, sequence),
                _ => {}
            }
        }
        Ok((info, sequence))
    }
}

/// In TLS 1.2, rustls sent record `i` under the explicit nonce `base ^ i`, while the kernel counts up from what it
/// is given. `base ^ i` is never above `base + i`, so counting from `base + sent` repeats none of them.
fn first_unused_nonce(base: [u8; 8], sent: u64) -> [u8; 8] {
    u64::from_be_bytes(base).wrapping_add(sent).to_be_bytes()
}

/// The kernel validates no control record and limits no flood of them.
pub struct Controls {
    is_tls13: bool,
    since_data: u8,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Control {
    Ignore,
    Close,
    KeyUpdate {
        wants_ours: bool,
    },
    /// We must answer with this fatal alert, and end.
    Violation(AlertDescription),
}

impl Controls {
    /// The same allowance as rustls gives in user space.
    const MAX_WITHOUT_DATA: u8 = 32;

    pub fn new(is_tls13: bool) -> Self {
        Self { is_tls13, since_data: 0 }
    }

    pub fn saw_data(&mut self) {
        self.since_data = 0;
    }

    pub fn judge(&mut self, kind: u8, record: &[u8]) -> Result<Control, TlsError> {
        const WARNING: u8 = 1;
        const USER_CANCELED: u8 = 90;
        self.since_data = self.since_data.saturating_add(1);
        if self.since_data > Self::MAX_WITHOUT_DATA {
            return Err(TlsError::Flood);
        }
        Ok(match (kind, record, self.is_tls13) {
            (ALERT, [1 | 2, 0], _) => Control::Close,
            // RFC 8446, section 6: in TLS 1.3 every other alert is fatal, whatever its level says.
            (ALERT, [WARNING, USER_CANCELED], _) | (ALERT, [WARNING, _], false) => Control::Ignore,
            (ALERT, &[_, description], _) => return Err(rustls::Error::AlertReceived(description.into()).into()),
            (ALERT, ..) => Control::Violation(AlertDescription::DecodeError),
            // RFC 8446, section 5.1: nothing may share a record with a KeyUpdate and follow it. One that is split
            // over records cannot be read: the kernel stops at its first byte until it has the new key.
            (HANDSHAKE, &[24, 0, 0, 1, request @ (0 | 1)], true) => Control::KeyUpdate { wants_ours: request == 1 },
            (HANDSHAKE, [24, 0, 0, 1, _], true) => Control::Violation(AlertDescription::IllegalParameter),
            _ => Control::Violation(AlertDescription::UnexpectedMessage),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_nonce_repeats_across_the_hand_over() {
        let mut random = fastrand::Rng::with_seed(4);
        for base in (0..200).map(|_| random.u64(..)).chain([0, u64::MAX, u64::MAX - 9]) {
            for sent in 1..40 {
                let first = u64::from_be_bytes(first_unused_nonce(base.to_be_bytes(), sent));
                let nonces: HashSet<u64> =
                    (0..sent).map(|i| base ^ i).chain((0..99).map(|i| first.wrapping_add(i))).collect();
                assert_eq!(nonces.len() as u64, sent + 99, "base {base:x}, {sent} sent");
            }
        }
    }

    #[test]
    fn control_records_mean_what_the_rfcs_say() {
        let judge = |is_tls13, kind, record: &[u8]| Controls::new(is_tls13).judge(kind, record).ok();
        assert_eq!(judge(true, ALERT, &CLOSE_NOTIFY), Some(Control::Close));
        assert_eq!(judge(false, ALERT, &[1, 100]), Some(Control::Ignore));
        assert_eq!(judge(true, ALERT, &[1, 100]), None);
        assert_eq!(judge(true, HANDSHAKE, &[24, 0, 0, 1, 1]), Some(Control::KeyUpdate { wants_ours: true }));
        assert!(matches!(judge(false, HANDSHAKE, &KEY_UPDATE), Some(Control::Violation(_))));
        assert!(matches!(judge(true, HANDSHAKE, &[KEY_UPDATE, KEY_UPDATE].concat()), Some(Control::Violation(_))));
    }

    #[test]
    fn no_run_of_control_records_is_endless() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..500 {
            let mut controls = Controls::new(random.bool());
            let mut next = || {
                let noise = [random.u8(..), random.u8(..), random.u8(..)];
                let records: [(u8, &[u8]); 3] = [(ALERT, &[1, 90]), (HANDSHAKE, &KEY_UPDATE), (noise[0], &noise[1..])];
                let (kind, record) = records[random.usize(..3)];
                controls.judge(kind, record)
            };
            assert!((0..33).any(|_| next().is_err()));
        }
    }
}
