//! Reads a ClientHello ahead of the handshake (RFC 8446, section 4.1.2).
//!
//! The route, the key exchange group and the protocol are chosen from it, and rustls then reads the same bytes again.
//! The route decides both the handshake's rules and what is served, so a hello that the two read differently cannot
//! pair one route's rules with another's backend.

use rustls::pki_types::DnsName;
use rustls::{CipherSuite, NamedGroup, ProtocolVersion, SignatureScheme};

pub const HANDSHAKE_RECORD: u8 = 22;
const CLIENT_HELLO: u8 = 1;
/// rustls refuses a longer handshake message too.
const MAX_MESSAGE: usize = 0xffff;
const MAX_RECORD: usize = 1 << 14;

/// Joins the records of the first handshake message.
#[derive(Default)]
pub struct HelloReader {
    /// How many bytes of the input were whole records, so that no byte is scanned twice.
    scanned: usize,
    message: Vec<u8>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

/// What the client offers. The lists are in wire format, and are empty where an extension is missing.
#[derive(Debug, Default, PartialEq)]
pub struct ClientHello<'a> {
    legacy_version: &'a [u8],
    name: &'a [u8],
    versions: &'a [u8],
    suites: &'a [u8],
    groups: &'a [u8],
    key_shares: &'a [u8],
    signature_schemes: &'a [u8],
    protocols: &'a [u8],
}

impl HelloReader {
    /// `received` is all that has come so far. Returns whether the message is whole.
    pub fn feed(&mut self, received: &[u8]) -> Result<bool, Malformed> {
        loop {
            if let Some(&[kind, high, middle, low]) = self.message.first_chunk() {
                let length = u32::from_be_bytes([0, high, middle, low]) as usize;
                if kind != CLIENT_HELLO || length > MAX_MESSAGE {
                    return Err(Malformed);
                }
                if self.message.len() >= 4 + length {
                    self.message.truncate(4 + length);
                    return Ok(true);
                }
            }
            let Some((&[kind, _, _, high, low], rest)) = received[self.scanned..].split_first_chunk() else {
                return Ok(false);
            };
            let length = usize::from(u16::from_be_bytes([high, low]));
            if kind != HANDSHAKE_RECORD || !(1..=MAX_RECORD).contains(&length) {
                return Err(Malformed);
            }
            let Some(fragment) = rest.get(..length) else { return Ok(false) };
            self.message.extend_from_slice(fragment);
            self.scanned += 5 + length;
        }
    }

    /// Call this once [`Self::feed`] has returned `true`.
    pub fn hello(&self) -> Result<ClientHello<'_>, Malformed> {
        self.message.get(4..).and_then(ClientHello::parse).ok_or(Malformed)
    }
}

impl<'a> ClientHello<'a> {
    pub(super) fn parse(mut body: &'a [u8]) -> Option<Self> {
        let mut hello = Self { legacy_version: body.split_off(..2)?, ..Self::default() };
        let _random = body.split_off(..32)?;
        let _session_id = vector(&mut body, 1)?;
        hello.suites = vector(&mut body, 2)?;
        let _compression = vector(&mut body, 1)?;
        let mut extensions = if body.is_empty() { body } else { vector(&mut body, 2)? };
        while !extensions.is_empty() {
            let kind = number(&mut extensions)?;
            let data = &mut vector(&mut extensions, 2)?;
            match kind {
                0 => hello.name = host_name(vector(data, 2)?).unwrap_or_default(),
                10 => hello.groups = vector(data, 2)?,
                13 => hello.signature_schemes = vector(data, 2)?,
                16 => hello.protocols = vector(data, 2)?,
                43 => hello.versions = vector(data, 1)?,
                51 => hello.key_shares = vector(data, 2)?,
                _ => {}
            }
        }
        Some(hello)
    }

    /// The server name in lower case. An address, or anything else that is no host name, counts as none.
    pub fn name(&self) -> Option<Box<str>> {
        DnsName::try_from(self.name).ok().map(|name| name.as_ref().to_ascii_lowercase().into())
    }

    pub fn protocols(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let mut list = self.protocols;
        std::iter::from_fn(move || vector(&mut list, 1))
    }

    pub fn supports_group(&self, group: NamedGroup) -> bool {
        numbers(self.groups).any(|id| id == u16::from(group))
    }

    pub fn has_key_share(&self, group: NamedGroup) -> bool {
        let mut list = self.key_shares;
        let mut shares = std::iter::from_fn(|| number(&mut list).zip(vector(&mut list, 2)));
        shares.any(|(id, _)| id == u16::from(group))
    }

    pub fn describe_versions(&self) -> String {
        let versions = if self.versions.is_empty() { self.legacy_version } else { self.versions };
        describe(versions, |id| ProtocolVersion::from(id).as_str()).replace('_', ".")
    }

    pub fn describe_algorithms(&self) -> String {
        let suites = describe(self.suites, |id| CipherSuite::from(id).as_str());
        let groups = describe(self.groups, |id| NamedGroup::from(id).as_str());
        let schemes = describe(self.signature_schemes, |id| SignatureScheme::from(id).as_str());
        format!("{}; ciphers {suites}; groups {groups}; signatures {schemes}", self.describe_versions())
    }

    pub fn describe_protocols(&self) -> String {
        summarize(self.protocols().map(|name| format!("\"{}\"", name[..name.len().min(32)].escape_ascii())))
    }
}

/// Splits off a vector whose length takes `width` bytes (RFC 8446, section 3.4).
fn vector<'a>(bytes: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let length = bytes.split_off(..width)?.iter().fold(0, |length, &byte| length << 8 | usize::from(byte));
    bytes.split_off(..length)
}

fn number(bytes: &mut &[u8]) -> Option<u16> {
    Some(u16::from_be_bytes(bytes.split_off(..2)?.try_into().ok()?))
}

fn numbers(mut bytes: &[u8]) -> impl Iterator<Item = u16> {
    std::iter::from_fn(move || number(&mut bytes))
}

/// RFC 6066, section 3.
fn host_name(list: &[u8]) -> Option<&[u8]> {
    vector(&mut list.strip_prefix(&[0])?, 2)
}

fn describe(list: &[u8], name: impl Fn(u16) -> Option<&'static str>) -> String {
    // RFC 8701 reserves these values, and clients send them only to keep servers tolerant.
    let is_grease = |id: &u16| id & 0x0f0f == 0x0a0a;
    let ids = numbers(list).filter(|id| !is_grease(id));
    summarize(ids.map(|id| name(id).map_or_else(|| format!("{id:#06x}"), str::to_owned)))
}

/// The client chooses how long its lists are, so the log gets only their start.
fn summarize(mut names: impl Iterator<Item = String>) -> String {
    let shown: Vec<String> = names.by_ref().take(8).collect();
    match (shown.is_empty(), names.next()) {
        (true, _) => "none".into(),
        (false, None) => shown.join(", "),
        (false, Some(_)) => shown.join(", ") + " and more",
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::config::{Cipher, Group};
    use crate::sys::testing::seeded;
    use crate::tls::provider;

    /// The handshake message of a rustls client, without its record header.
    fn message() -> Vec<u8> {
        let provider = provider::build(&Cipher::ALL, &[Group::X25519, Group::P384]);
        let builder = rustls::ClientConfig::builder_with_provider(provider.into());
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        let mut config = builder.with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth();
        config.alpn_protocols = vec![b"h2".to_vec(), b"a\nb".to_vec()];
        let mut client = rustls::ClientConnection::new(config.into(), "Shop.Test".try_into().unwrap()).unwrap();
        let mut record = Vec::new();
        client.write_tls(&mut record).unwrap();
        record.split_off(5)
    }

    fn records(message: &[u8], size: usize) -> Vec<u8> {
        let record = |part: &[u8]| [&[22, 3, 1][..], &(part.len() as u16).to_be_bytes(), part].concat();
        message.chunks(size).flat_map(record).collect()
    }

    proptest! {
        #![proptest_config(seeded(64))]

        #[test]
        fn any_split_gives_the_same_hello(size in 1..400usize, step in 1..50usize) {
            let wire = records(&message(), size);
            let mut reader = HelloReader::default();
            for length in (0..wire.len()).step_by(step) {
                assert_eq!(reader.feed(&wire[..length]), Ok(false));
            }
            assert_eq!(reader.feed(&wire), Ok(true));
            let hello = reader.hello().unwrap();
            assert_eq!(hello.name().as_deref(), Some("shop.test"));
            assert_eq!(hello.describe_protocols(), r#""h2", "a\nb""#);
            assert_eq!(hello.describe_versions(), "TLSv1.3, TLSv1.2");
            assert!(hello.has_key_share(NamedGroup::X25519) && !hello.has_key_share(NamedGroup::secp384r1));
            assert!(hello.supports_group(NamedGroup::secp384r1) && !hello.supports_group(NamedGroup::secp256r1));
        }

        #[test]
        fn a_damaged_hello_gives_bounded_text(damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..6)) {
            let mut wire = records(&message(), 100);
            for (index, byte) in damage {
                *index.get_mut(&mut wire) = byte;
            }
            let mut reader = HelloReader::default();
            if reader.feed(&wire) == Ok(true) && let Ok(hello) = reader.hello() {
                let text = hello.describe_algorithms() + &hello.describe_protocols();
                assert!(text.len() < 2500 && !text.contains(char::is_control));
            }
        }
    }
}
