//! The first messages of PostgreSQL's protocol. Each is a length and a code, of four bytes each.

use super::step::{Answer, Step};

/// A client that begins with TLS needs the server to agree on this.
pub const ALPN: &str = "postgresql";
const CANCEL_REQUEST: u32 = 80_877_102;
const SSL_REQUEST: u32 = 80_877_103;
const GSS_REQUEST: u32 = 80_877_104;
/// A request to cancel holds a process id, and a key of 4 to 256 bytes.
const CANCEL_LENGTHS: std::ops::RangeInclusive<usize> = 16..=268;
const TLS_REQUIRED: &[u8] = b"SFATAL\0VFATAL\0C28000\0Mthis server needs TLS: connect with sslmode=require\0\0";

/// Returns `None` until the first message can be judged.
pub(super) fn answer(input: &[u8]) -> Option<Answer> {
    let (length, rest) = input.split_first_chunk()?;
    let (length, code) = (u32::from_be_bytes(*length) as usize, u32::from_be_bytes(*rest.first_chunk()?));
    Some(match (code, length) {
        (SSL_REQUEST, 8) => Answer { taken: 8, reply: b"S".into(), step: Step::StartTls },
        (GSS_REQUEST, 8) => Answer { taken: 8, reply: b"N".into(), step: Step::Continue },
        (CANCEL_REQUEST, _) if CANCEL_LENGTHS.contains(&length) => {
            Answer { taken: length, reply: Vec::new(), step: Step::Cancel(input.get(..length)?.into()) }
        }
        _ => {
            let reply = [b"E", &(TLS_REQUIRED.len() as u32 + 4).to_be_bytes()[..], TLS_REQUIRED].concat();
            Answer { taken: 8, reply, step: Step::Refuse("it did not ask for TLS; it needs sslmode=require") }
        }
    })
}
