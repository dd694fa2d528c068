//! The request fields that a backend takes for a proxy's word, and the client that a forwarder names in them.

use std::net::{IpAddr, SocketAddr};

use super::fields::{Fields, Kind, fold};

/// Whether `name` has only letters, digits and hyphens.
///
/// Gateways turn other characters into underscores, so `X.Real.IP` reaches PHP as `X-Real-IP`. gunicorn even obeys
/// `SCRIPT_NAME`.
pub fn is_plain_name(name: &[u8]) -> bool {
    name.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'-')
}

/// Whether applications believe the field about who the client is, or what it first asked for.
pub fn is_claim(name: &[u8]) -> bool {
    const FAMILIES: [&[u8]; 9] = [
        b"forwarded",
        b"x-forwarded",
        b"x-original-forwarded",
        b"client-cert",
        b"x-client-cert",
        b"ssl-client-",
        b"x-ssl-",
        b"x-tls-client-",
        b"x-amzn-mtls-",
    ];
    let mut folded = [0; 32];
    let folded = &mut folded[..name.len().min(32)];
    for (to, from) in folded.iter_mut().zip(name) {
        *to = fold(from);
    }
    // These are the client's address, its certificate or user, its URL, and `HTTP_PROXY` for a CGI program.
    let is_known = matches!(
        &*folded,
        b"x-real-ip"
            | b"true-client-ip"
            | b"client-ip"
            | b"x-client-ip"
            | b"x-true-client-ip"
            | b"x-cluster-client-ip"
            | b"x-originating-ip"
            | b"x-remote-ip"
            | b"x-remote-addr"
            | b"remote-addr"
            | b"x-proxyuser-ip"
            | b"cf-connecting-ip"
            | b"cf-connecting-ipv6"
            | b"fastly-client-ip"
            | b"fly-client-ip"
            | b"x-azure-clientip"
            | b"x-appengine-user-ip"
            | b"x-envoy-external-address"
            | b"cloudfront-viewer-address"
            | b"x-original-for"
            | b"x-client-dn"
            | b"x-client-verify"
            | b"x-arr-clientcert"
            | b"x-arr-ssl"
            | b"remote-user"
            | b"x-remote-user"
            | b"x-original-url"
            | b"x-original-uri"
            | b"x-original-host"
            | b"x-original-method"
            | b"x-original-proto"
            | b"x-rewrite-url"
            | b"x-envoy-original-path"
            | b"x-host"
            | b"x-http-host-override"
            | b"x-script-name"
            | b"script-name"
            | b"x-scheme"
            | b"x-url-scheme"
            | b"front-end-https"
            | b"proxy"
    );
    is_known || FAMILIES.iter().any(|family| folded.starts_with(family))
}

/// Returns the last address in `X-Forwarded-For` that is not a forwarder's. `peer` is the forwarder that sent it.
///
/// Whatever stands further left came from the client itself. The port is zero if none is given.
pub fn forwarded_client(fields: &Fields, peer: SocketAddr, is_forwarder: impl Fn(IpAddr) -> bool) -> SocketAddr {
    let mut client = peer;
    for hop in fields.list(Kind::ForwardedFor).rev().map_while(parse_hop) {
        client = SocketAddr::new(hop.ip().to_canonical(), hop.port());
        if !is_forwarder(client.ip()) {
            break;
        }
    }
    client
}

/// Some balancers add the port, or put an IPv6 address in brackets.
fn parse_hop(hop: &[u8]) -> Option<SocketAddr> {
    let hop = str::from_utf8(hop).ok()?;
    hop.trim_matches(['[', ']']).parse().map(|ip| SocketAddr::new(ip, 0)).or_else(|_| hop.parse()).ok()
}
