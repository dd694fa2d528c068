//! Parses the header that a balancer sends ahead of the client's bytes. The input is untrusted and may be incomplete.
//! The caller decides who may send one.

use std::net::{IpAddr, SocketAddr};

use ppp::{PartialResult, v1, v2};

use super::Ends;

const V1_PREFIX: &[u8] = b"PROXY ";
const V1_MAX_LENGTH: usize = 107;
/// The fixed part is the prefix, a byte for version and command, one for the family, and two for the length.
const V2_FIXED: usize = 16;
const V2_LOCAL: u8 = 0x20;

#[derive(Debug, PartialEq, Eq)]
pub enum Header {
    Incomplete,
    /// With no `ends` (LOCAL, UNKNOWN or a Unix socket), the connection's own addresses stand.
    Whole {
        length: usize,
        ends: Option<Ends>,
    },
    Malformed(String),
}

pub fn parse(bytes: &[u8]) -> Header {
    if may_begin(bytes, v2::PROTOCOL_PREFIX) {
        binary(bytes)
    } else if may_begin(bytes, V1_PREFIX) {
        text(bytes)
    } else {
        Header::Malformed("the connection starts without one".into())
    }
}

pub fn looks_like_header(bytes: &[u8]) -> bool {
    bytes.starts_with(V1_PREFIX) || bytes.starts_with(v2::PROTOCOL_PREFIX)
}

fn may_begin(bytes: &[u8], prefix: &[u8]) -> bool {
    bytes.iter().zip(prefix).all(|(a, b)| a == b)
}

fn binary(bytes: &[u8]) -> Header {
    // With LOCAL the family must be ignored, but the crate would look for its addresses.
    if let Some(&[V2_LOCAL, _, high, low]) = bytes.get(V2_FIXED - 4..V2_FIXED) {
        let length = V2_FIXED + usize::from(u16::from_be_bytes([high, low]));
        return if bytes.len() < length { Header::Incomplete } else { Header::Whole { length, ends: None } };
    }
    match v2::Header::try_from(bytes) {
        Ok(header) => {
            let ends = match (header.command, header.addresses) {
                (v2::Command::Proxy, v2::Addresses::IPv4(pair)) => Some(four(pair)),
                (v2::Command::Proxy, v2::Addresses::IPv6(pair)) => Some(six(pair)),
                _ => None,
            };
            Header::Whole { length: header.len(), ends }
        }
        Err(error) if error.is_incomplete() => Header::Incomplete,
        Err(error) => Header::Malformed(error.to_string()),
    }
}

/// The crate is given only a whole line: it takes some partial ones for errors, and some bad ones for partial.
fn text(bytes: &[u8]) -> Header {
    let Some(end) = bytes.iter().take(V1_MAX_LENGTH).position(|&byte| byte == b'\n') else {
        return if bytes.len() < V1_MAX_LENGTH {
            Header::Incomplete
        } else {
            Header::Malformed("its line is too long".into())
        };
    };
    let line = &bytes[..=end];
    let length = end + 1;
    if !line.is_ascii() || line.iter().position(|&byte| byte == b'\r') != Some(end - 1) {
        return Header::Malformed("its line must be ASCII and end with CR LF".into());
    }
    if line.starts_with(b"PROXY UNKNOWN ") {
        return Header::Whole { length, ends: None };
    }
    match v1::Header::try_from(line).map(|header| header.addresses) {
        Ok(v1::Addresses::Tcp4(pair)) => Header::Whole { length, ends: Some(four(pair)) },
        Ok(v1::Addresses::Tcp6(pair)) => Header::Whole { length, ends: Some(six(pair)) },
        Ok(v1::Addresses::Unknown) => Header::Whole { length, ends: None },
        Err(error) => Header::Malformed(error.to_string()),
    }
}

fn four(pair: v2::IPv4) -> Ends {
    Ends {
        source: end(pair.source_address, pair.source_port),
        destination: end(pair.destination_address, pair.destination_port),
    }
}

fn six(pair: v2::IPv6) -> Ends {
    Ends {
        source: end(pair.source_address, pair.source_port),
        destination: end(pair.destination_address, pair.destination_port),
    }
}

fn end(ip: impl Into<IpAddr>, port: u16) -> SocketAddr {
    SocketAddr::new(ip.into().to_canonical(), port)
}
