//! Parses and writes HAProxy's PROXY protocol, versions 1 and 2. Nothing here does I/O.

pub mod incoming;
pub mod outgoing;

use std::net::SocketAddr;

/// The two ends of the client's own connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ends {
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::incoming::{Header, parse};
    use super::outgoing::{Session, header, local_header};
    use super::*;
    use crate::config::{Cipher, ProxyField, SendProxy};

    fn ends(source: &str, destination: &str) -> Ends {
        Ends { source: source.parse().unwrap(), destination: destination.parse().unwrap() }
    }

    fn samples() -> Vec<(Vec<u8>, Option<Ends>)> {
        let session = Session {
            name: Some("a.test"),
            protocol: Some(b"h2"),
            cipher: &Cipher::ALL[0],
            resumed: false,
            certificate: None,
        };
        let fields = [ProxyField::Alpn, ProxyField::Sni, ProxyField::Tls];
        let mut samples = vec![(b"PROXY UNKNOWN anything at all\r\n".to_vec(), None)];
        samples.push(([ppp::v2::PROTOCOL_PREFIX, b"\x20\x11\0\0"].concat(), None));
        for version in [SendProxy::V1, SendProxy::V2] {
            samples.push((local_header(version), None));
            for ends in [
                ends("192.0.2.1:1", "192.0.2.2:443"),
                ends("[2001:db8::1]:1", "[::1]:2"),
                ends("192.0.2.1:1", "[::1]:2"),
            ] {
                samples.push((header(version, &fields, ends, Some(&session)), Some(ends)));
            }
        }
        samples
    }

    #[test]
    fn what_we_write_we_read_whole_and_in_pieces() {
        for (bytes, ends) in samples() {
            assert!((0..bytes.len()).all(|length| parse(&bytes[..length]) == Header::Incomplete), "{bytes:?}");
            let joined = [&bytes[..], b"\x16\x03\x01\xff\r\n"].concat();
            assert_eq!(parse(&joined), Header::Whole { length: bytes.len(), ends });
        }
    }

    #[test]
    fn anything_else_is_refused_early() {
        let endless = [b"PROXY ".as_slice(), &[b'x'; 102]].concat();
        for bytes in [
            b"\x16".as_slice(),
            b"GET",
            b"PROXY TCP4 1.2.3.4 ::1 1 2\r\n",
            b"PROXY TCP4 1.2.3.4 1.2.3.4 1 2\n",
            &endless,
        ] {
            assert!(matches!(parse(bytes), Header::Malformed(_)), "{bytes:?}");
        }
    }

    #[test]
    fn damaged_headers_never_panic_or_overrun() {
        let byte = prop_oneof![any::<u8>(), prop::sample::select(&b"\r\n \0"[..])];
        let edits = prop::collection::vec((any::<Index>(), byte), 1..4);
        let samples = samples();
        proptest!(crate::sys::testing::seeded(5000), |(sample in any::<Index>(), edits in edits)| {
            let mut bytes = sample.get(&samples).0.clone();
            for (at, byte) in edits {
                *at.get_mut(&mut bytes) = byte;
            }
            if let Header::Whole { length, .. } = parse(&bytes) {
                assert!(length <= bytes.len());
            }
        });
    }
}
