//! Rewrites a message for its next hop (RFC 9110, section 7.6).

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::fields::{Fields, Kind};
use super::request::{Request, Version};
use super::response::Response;

const FOR: &str = "X-Forwarded-For";
const PROTO: &str = "X-Forwarded-Proto";
const HOST: &str = "X-Forwarded-Host";
const CLIENT_NAME: &str = "X-Forwarded-Client-Name";
const IN_NAME: &AsciiSet = &CONTROLS.add(b'%').add(b',');

/// What we know of a request's client.
pub struct Origin<'a> {
    /// This is its IP address as text.
    pub address: &'a str,
    pub is_tls: bool,
    /// Whether it is a proxy whose own claims about its client are passed on.
    pub is_trusted: bool,
    /// The name in its verified certificate.
    pub certificate_name: Option<&'a str>,
}

/// Returns whether the backend is offered to switch protocols.
pub fn prepare_request(request: &mut Request, origin: &Origin<'_>, rules: &Fields) -> bool {
    let upgrade = upgrade_offer(request);
    let takes_trailers = request.fields.lists(Kind::Te, "trailers");
    let fields = &mut request.fields;
    fields.remove_hop_by_hop();
    // A trusted proxy may not have removed the spellings with underscores, so those never pass.
    fields.retain(|field| field.kind != Kind::Forwarded || (origin.is_trusted && !field.name.contains(&b'_')));

    let is = |field: &super::fields::Field<'_>, name: &str| field.name.eq_ignore_ascii_case(name.as_bytes());
    let has = |fields: &Fields, name| origin.is_trusted && fields.iter().any(|field| is(&field, name));
    if has(fields, FOR) {
        let chain: Vec<&[u8]> = fields
            .iter()
            .filter(|field| is(field, FOR))
            .map(|field| field.value)
            .chain([origin.address.as_bytes()])
            .collect();
        let chain = chain.join(&b", "[..]);
        fields.retain(|field| !is(&field, FOR));
        fields.push(FOR, chain);
    } else {
        fields.push(FOR, origin.address);
    }
    if !has(fields, PROTO) {
        fields.push(PROTO, if origin.is_tls { "https" } else { "http" });
    }
    if !has(fields, HOST) {
        fields.push(HOST, &request.authority);
    }
    if let Some(name) = origin.certificate_name.filter(|_| !has(fields, CLIENT_NAME)) {
        fields.push_display(CLIENT_NAME, utf8_percent_encode(name, IN_NAME));
    }
    fields.apply(rules);
    if let Some(protocols) = &upgrade {
        fields.push("Upgrade", protocols);
        fields.push("Connection", "Upgrade");
    } else if takes_trailers {
        fields.push("TE", "trailers");
        fields.push("Connection", "TE");
    }
    upgrade.is_some()
}

/// HTTP/2 and TLS are not offered on, since their requests would then pass unread.
fn upgrade_offer(request: &Request) -> Option<Vec<u8>> {
    if request.version != Version::Http11
        || !request.framing.is_empty()
        || !request.fields.lists(Kind::Connection, "upgrade")
    {
        return None;
    }
    let is_tunnel = |protocol: &&[u8]| {
        let name = protocol.split(|&byte| byte == b'/').next().unwrap_or_default();
        ["h2c", "h2", "http", "tls"].iter().any(|tunnel| name.eq_ignore_ascii_case(tunnel.as_bytes()))
    };
    let protocols: Vec<&[u8]> = request.fields.list(Kind::Upgrade).filter(|protocol| !is_tunnel(protocol)).collect();
    (!protocols.is_empty()).then(|| protocols.join(&b", "[..]))
}

pub fn prepare_response(response: &mut Response) {
    let protocol =
        (response.status == 101).then(|| response.fields.list(Kind::Upgrade).collect::<Vec<_>>().join(&b", "[..]));
    response.fields.remove_hop_by_hop();
    if let Some(protocol) = protocol {
        response.fields.push("Upgrade", protocol);
        response.fields.push("Connection", "Upgrade");
    }
}

/// Some servers merge trailers into the head, so none may be a field that we decide on (RFC 9110, section 6.5.1).
pub fn prepare_trailers(trailers: &mut Fields, rules: &Fields) {
    trailers.retain(|field| {
        field.kind == Kind::Other && !rules.iter().any(|rule| super::fields::is_same_variable(rule.name, field.name))
    });
}
