//! Builds the header that tells a backend the client's address and TLS session. The caller sends it before any other
//! byte.

use std::net::{IpAddr, SocketAddr};

use base64::Engine;
use ppp::v1;
use ppp::v2::{self, Type};

use super::Ends;
use crate::config::{Cipher, ProxyField, SendProxy};
use crate::tls::client_auth::{self, ClientCertificate};

/// This type is in the range for custom types, and hitch uses the same number.
const CLIENT_CERTIFICATE: u8 = 0xe0;
/// This limit on a value keeps the whole header under 64 KiB.
const MAX_VALUE: usize = 30_000;

pub struct Session<'a> {
    pub name: Option<&'a str>,
    pub protocol: Option<&'a [u8]>,
    pub cipher: &'static Cipher,
    pub resumed: bool,
    /// The client's certificate, if there is one, has been verified.
    pub certificate: Option<&'a ClientCertificate>,
}

/// `Forward` gets here only if no header came in, and then gives version 2 with no fields.
pub fn header(kind: SendProxy, fields: &[ProxyField], ends: Ends, session: Option<&Session<'_>>) -> Vec<u8> {
    match kind {
        SendProxy::V1 => v1::Addresses::from(in_one_family(ends)).to_string().into_bytes(),
        SendProxy::V2 | SendProxy::Forward => {
            let fields = session.map(|session| describe(session, fields)).unwrap_or_default();
            let command = v2::Version::Two | v2::Command::Proxy;
            built(v2::Builder::with_addresses(command, v2::Protocol::Stream, in_one_family(ends)), &fields)
        }
        SendProxy::Address => match ends.source.ip() {
            IpAddr::V4(ip) => [&[libc::AF_INET as u8], &ip.octets()[..]].concat(),
            IpAddr::V6(ip) => [&[libc::AF_INET6 as u8], &ip.octets()[..]].concat(),
        },
    }
}

/// Returns the header for a connection of our own, such as a health check.
pub fn local_header(kind: SendProxy) -> Vec<u8> {
    match kind {
        SendProxy::V1 => v1::Addresses::Unknown.to_string().into_bytes(),
        SendProxy::V2 | SendProxy::Forward => built(v2::Builder::new(v2::Version::Two | v2::Command::Local, 0), &[]),
        SendProxy::Address => vec![libc::AF_INET as u8, 127, 0, 0, 1],
    }
}

fn built(builder: v2::Builder, fields: &[u8]) -> Vec<u8> {
    builder.write_payload(fields).and_then(v2::Builder::build).expect("every field is bounded")
}

fn in_one_family(Ends { source, destination }: Ends) -> (SocketAddr, SocketAddr) {
    let widened = |end: SocketAddr| match end.ip() {
        IpAddr::V4(ip) if source.is_ipv4() != destination.is_ipv4() => (ip.to_ipv6_mapped(), end.port()).into(),
        _ => end,
    };
    (widened(source), widened(destination))
}

/// The fields are in the order that hitch uses.
fn describe(session: &Session<'_>, fields: &[ProxyField]) -> Vec<u8> {
    let wants = |field| fields.contains(&field);
    let mut bytes = Vec::new();
    if let Some(protocol) = session.protocol.filter(|_| wants(ProxyField::Alpn)) {
        append(&mut bytes, Type::ALPN, protocol);
    }
    if let Some(name) = session.name.filter(|_| wants(ProxyField::Sni)) {
        append(&mut bytes, Type::Authority, name.as_bytes());
    }
    if let Some(certificate) = session.certificate.filter(|_| wants(ProxyField::ClientCert)) {
        append(&mut bytes, CLIENT_CERTIFICATE, &pem(certificate));
    }
    if wants(ProxyField::Tls) || wants(ProxyField::ClientCn) {
        const OVER_TLS: u8 = 1;
        const CERTIFICATE_ON_CONNECTION: u8 = 2;
        const CERTIFICATE_IN_SESSION: u8 = 4;
        let (flags, unverified) = match session.certificate {
            None => (OVER_TLS, 1),
            Some(_) if session.resumed => (OVER_TLS | CERTIFICATE_IN_SESSION, 0),
            Some(_) => (OVER_TLS | CERTIFICATE_ON_CONNECTION | CERTIFICATE_IN_SESSION, 0),
        };
        let mut tls = vec![flags, 0, 0, 0, unverified];
        append(&mut tls, Type::SSLVersion, session.cipher.version.name().as_bytes());
        let name = session.certificate.filter(|_| wants(ProxyField::ClientCn)).and_then(client_auth::common_name);
        if let Some(name) = name.filter(|name| name.len() < 1024) {
            append(&mut tls, Type::SSLCommonName, name.as_bytes());
        }
        append(&mut tls, Type::SSLCipher, session.cipher.openssl_name.as_bytes());
        append(&mut bytes, Type::SSL, &tls);
    }
    bytes
}

fn append(bytes: &mut Vec<u8>, kind: impl Into<u8>, value: &[u8]) {
    if value.len() <= MAX_VALUE {
        bytes.push(kind.into());
        bytes.extend_from_slice(&(value.len() as u16).to_be_bytes());
        bytes.extend_from_slice(value);
    }
}

fn pem(certificate: &[u8]) -> Vec<u8> {
    let lines = certificate.chunks(48).map(|chunk| base64::engine::general_purpose::STANDARD.encode(chunk) + "\n");
    format!("-----BEGIN CERTIFICATE-----\n{}-----END CERTIFICATE-----\n", lines.collect::<String>()).into_bytes()
}
