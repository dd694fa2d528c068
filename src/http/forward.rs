//! Rewrites a message for its next hop (RFC 9110, section 7.6).

use std::sync::Arc;

use ::http::{Method, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::claims::{is_claim, is_plain_name};
use super::fields::{Fields, Kind, is_same_variable};
use super::message::BodyLength;
use super::request::{Request, Version};
use super::response::Response;

const FOR: &str = "X-Forwarded-For";
const PROTO: &str = "X-Forwarded-Proto";
const HOST: &str = "X-Forwarded-Host";
const CLIENT_NAME: &str = "X-Forwarded-Client-Name";
const IN_NAME: &AsciiSet = &CONTROLS.add(b'%').add(b',');

/// The other end of the connection on which a request has come.
pub struct Sender<'a> {
    /// This is its IP address as text.
    pub address: &'a str,
    pub is_tls: bool,
    /// Whether it is a trusted forwarder, whose claims about its own client are passed on.
    pub is_forwarder: bool,
    /// The name in its verified certificate.
    pub certificate_name: Option<&'a str>,
}

/// What a route does to the fields of its requests.
#[derive(Default)]
pub struct RequestRules {
    /// These replace the fields of their names.
    pub set: Fields,
    /// Fields with these names pass from any client.
    pub pass: Vec<String>,
    /// A service that decides who gets in sets these. A backend believes them on its open paths too.
    pub reserved: Arc<[String]>,
}

impl RequestRules {
    fn passes(&self, name: &[u8], is_forwarder: bool) -> bool {
        // A forwarder may have overlooked the other spellings, and only our own handshake can verify a certificate.
        let may_claim = || is_forwarder && !name.eq_ignore_ascii_case(CLIENT_NAME.as_bytes());
        let is_reserved = || self.reserved.iter().any(|reserved| is_same_variable(reserved.as_bytes(), name));
        (is_plain_name(name) && (!is_claim(name) || may_claim()) && !is_reserved())
            || self.pass.iter().any(|listed| listed.as_bytes().eq_ignore_ascii_case(name))
    }
}

/// Afterwards the request has an `Upgrade` field only if the backend may switch protocols.
///
/// `own` replaces fields of its names, as `rules.set` does. It comes last, so that it can fill in that one's placeholders.
pub fn prepare_request(request: &mut Request, sender: &Sender<'_>, rules: &RequestRules, own: &Fields) {
    let upgrade = upgrade_offer(request);
    let takes_trailers = request.fields.lists(Kind::Te, "trailers");
    if request.length.is_empty() && expects_body(&request.method) {
        request.length = BodyLength::Known(0);
    }
    let fields = &mut request.fields;
    fields.remove_hop_by_hop();
    fields.retain(|field| rules.passes(field.name, sender.is_forwarder));

    if sender.is_forwarder {
        let chain = fields.values(Kind::ForwardedFor).chain([sender.address.as_bytes()]).collect::<Vec<_>>();
        let chain = chain.join(&b", "[..]);
        fields.retain(|field| field.kind != Kind::ForwardedFor);
        fields.push(FOR, chain);
    } else {
        fields.push(FOR, sender.address);
    }
    let has = |fields: &Fields, name: &str| {
        sender.is_forwarder && fields.iter().any(|field| field.name.eq_ignore_ascii_case(name.as_bytes()))
    };
    if !has(fields, PROTO) {
        fields.push(PROTO, if sender.is_tls { "https" } else { "http" });
    }
    if !has(fields, HOST) {
        fields.push(HOST, &request.authority);
    }
    if let Some(name) = sender.certificate_name {
        fields.push_display(CLIENT_NAME, utf8_percent_encode(name, IN_NAME));
    }
    fields.apply(&rules.set);
    fields.apply(own);
    if let Some(protocols) = upgrade {
        fields.push("Upgrade", protocols);
        fields.push("Connection", "Upgrade");
    } else if takes_trailers {
        fields.push("TE", "trailers");
        fields.push("Connection", "TE");
    }
}

/// RFC 9110, section 8.6: such a request states its length even if that is zero, and some servers insist on it.
pub fn expects_body(method: &Method) -> bool {
    matches!(*method, Method::POST | Method::PUT | Method::PATCH)
}

/// HTTP/2 and TLS are not offered on, since their requests would then pass unread.
fn upgrade_offer(request: &Request) -> Option<Vec<u8>> {
    if request.version != Version::Http11 || !request.fields.lists(Kind::Connection, "upgrade") {
        return None;
    }
    let is_tunnel = |protocol: &&[u8]| {
        let name = protocol.split(|&byte| byte == b'/').next().unwrap_or_default();
        ["h2c", "h2", "http", "tls"].iter().any(|tunnel| name.eq_ignore_ascii_case(tunnel.as_bytes()))
    };
    let protocols: Vec<&[u8]> = request.fields.list(Kind::Upgrade).filter(|protocol| !is_tunnel(protocol)).collect();
    (!protocols.is_empty()).then(|| protocols.join(&b", "[..]))
}

/// RFC 9110, section 7.8: a 101 and a 426 keep their `Upgrade`.
pub fn prepare_response(response: &mut Response) {
    let keeps_upgrade = matches!(response.status, StatusCode::SWITCHING_PROTOCOLS | StatusCode::UPGRADE_REQUIRED);
    let protocols = keeps_upgrade.then(|| response.fields.list(Kind::Upgrade).collect::<Vec<_>>().join(&b", "[..]));
    response.fields.remove_hop_by_hop();
    if let Some(protocols) = protocols.filter(|protocols| !protocols.is_empty()) {
        response.fields.push("Upgrade", protocols);
        response.fields.push("Connection", "Upgrade");
    }
}

/// Some servers merge trailers into the head, so none may be a field that we decide on (RFC 9110, section 6.5.1).
pub fn prepare_request_trailers(trailers: &mut Fields, rules: &RequestRules) {
    trailers.retain(|field| {
        field.kind == Kind::Other
            && rules.passes(field.name, false)
            && !rules.set.iter().any(|rule| is_same_variable(rule.name, field.name))
    });
}

pub fn prepare_response_trailers(trailers: &mut Fields) {
    trailers.retain(|field| field.kind == Kind::Other);
}
