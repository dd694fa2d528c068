//! Drops the PADDING frames of a decrypted QUIC packet (RFC 9000, section 19).
//!
//! quinn handles each byte of padding as a frame of its own, which takes a fifth of a handshake's time.

use bytes::{Buf, BytesMut};
use quinn_proto::VarInt;
use quinn_proto::coding::Codec;
use quinn_proto::crypto::{CryptoError, Keys, PacketKey};

/// Less padding than this is not worth a copy.
const MIN_PADDING: usize = 64;

pub fn dropped_by(mut keys: Keys) -> Keys {
    keys.packet.remote = Box::new(Unpadding(keys.packet.remote));
    keys
}

struct Unpadding(Box<dyn PacketKey>);

impl PacketKey for Unpadding {
    fn decrypt(&self, packet: u64, header: &[u8], payload: &mut BytesMut) -> Result<(), CryptoError> {
        self.0.decrypt(packet, header, payload)?;
        let length: usize = frames(payload).map(<[u8]>::len).sum();
        if length + MIN_PADDING <= payload.len() {
            // quinn takes a payload's length for the size of its allocation, so the datagram must not be kept.
            let mut kept = BytesMut::with_capacity(length.max(1));
            frames(payload).for_each(|frame| kept.extend_from_slice(frame));
            // A packet without any frame is an error.
            kept.resize(length.max(1), 0);
            *payload = kept;
        }
        Ok(())
    }

    fn encrypt(&self, packet: u64, buffer: &mut [u8], header_length: usize) {
        self.0.encrypt(packet, buffer, header_length);
    }

    fn tag_len(&self) -> usize {
        self.0.tag_len()
    }

    fn confidentiality_limit(&self) -> u64 {
        self.0.confidentiality_limit()
    }

    fn integrity_limit(&self) -> u64 {
        self.0.integrity_limit()
    }
}

/// Gives each frame but padding. From one that is malformed or not of a handshake, it gives all the rest unchanged.
fn frames(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        while let Some(after) = rest.strip_prefix(&[0; 16]) {
            rest = after;
        }
        rest = &rest[rest.iter().position(|&byte| byte != 0)?..];
        rest.split_off(..frame_length(rest).unwrap_or(rest.len()))
    })
}

fn frame_length(frame: &[u8]) -> Option<usize> {
    let (&kind, mut rest) = frame.split_first()?;
    let mut last_of = |count: u64| (0..count).try_fold(0, |_, _| VarInt::decode(&mut rest).ok().map(u64::from));
    let content = match kind {
        // PING and IMMEDIATE_ACK, which begin a probe for the path's MTU.
        0x01 | 0x1f => 0,
        // ACK has a count of further ranges, and its second type three counts of ECN.
        0x02 | 0x03 => last_of(3).and_then(|ranges| last_of(1 + 2 * ranges + 3 * u64::from(kind & 1))).and(Some(0))?,
        // CRYPTO, and STREAM with a length. The last two types have an offset.
        0x06 | 0x0a | 0x0b => last_of(2)?,
        0x0e | 0x0f => last_of(3)?,
        // NEW_CONNECTION_ID ends with a token.
        0x18 => last_of(2).and_then(|_| rest.try_get_u8().ok()).map(u64::from)? + 16,
        _ => return None,
    };
    Some(frame.len() - rest.get(usize::try_from(content).ok()?..)?.len())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Each but the first two ends in a zero that is no padding.
    const FRAMES: &[&[u8]] = &[
        b"\x01",
        b"\x1f",
        b"\x02\x09\x00\x01\x00\x00\x00",
        b"\x03\x09\x00\x00\x00\x01\x00\x00",
        b"\x06\x40\x05\x02\x00\x00",
        b"\x0b\x00\x01\x00",
        b"\x0e\x04\x00\x40\x02\x01\x00",
        b"\x18\x01\x00\x01\x00\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0",
    ];
    /// These are a STREAM without a length, a MAX_DATA and a CRYPTO that is cut short.
    const ENDINGS: &[&[u8]] = &[b"\x08\x00\x00\x00", b"\x10\x00\x00\x00", b"\x06\x00\x09\x00\x00"];

    proptest! {
        #![proptest_config(crate::sys::testing::seeded(512))]

        #[test]
        fn only_padding_is_dropped(
            parts in prop::collection::vec((prop::sample::select(FRAMES), 0..80usize), 0..6),
            ending in prop::sample::select(ENDINGS),
        ) {
            let padded = parts.iter().flat_map(|(frame, padding)| [*frame, &vec![0; *padding]].concat());
            let payload: Vec<u8> = padded.chain(ending.iter().copied()).collect();
            prop_assert!(frames(&payload).eq(parts.iter().map(|(frame, _)| *frame).chain([ending])));
        }

        #[test]
        fn any_payload_loses_only_zeroes(payload in prop::collection::vec(prop_oneof![0..0x20u8, any::<u8>()], 0..200)) {
            let is_kept = |byte: &&u8| **byte != 0;
            prop_assert!(frames(&payload).flatten().filter(is_kept).eq(payload.iter().filter(is_kept)));
        }
    }
}
