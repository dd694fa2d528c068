//! Decides whether a reply is compressed, and changes its head to match (RFC 9110, sections 8.4, 8.8.3 and 12.5).

use ::http::StatusCode;

use super::fields::{Fields, Kind};
use super::message::BodyLength;
use super::request::{Request, Version};
use super::response::Response;

/// A shorter reply would gain less than its headers grow.
const MIN_LENGTH: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coding {
    Zstd,
    Gzip,
}

/// What a request says about compressing its reply.
pub struct Accepted {
    pub coding: Option<Coding>,
    /// Whether the client revalidates a copy that we may have compressed.
    has_weak_tag: bool,
}

impl Coding {
    fn name(self) -> &'static str {
        if self == Self::Zstd { "zstd" } else { "gzip" }
    }
}

/// The quality, in thousandths, that Accept-Encoding gives to `coding`.
pub fn quality(request: &Request, coding: &str) -> u16 {
    listed_quality(request, coding).or_else(|| listed_quality(request, "*")).unwrap_or(0)
}

fn listed_quality(request: &Request, wanted: &str) -> Option<u16> {
    request.fields.texts(Kind::AcceptEncoding).flat_map(|line| line.split(',')).find_map(|item| {
        let (name, parameter) = item.split_once(';').unwrap_or((item, "q=1"));
        let quality = parameter.split_once('=').and_then(|(_, value)| value.trim().parse::<f32>().ok());
        name.trim().eq_ignore_ascii_case(wanted).then(|| (quality.unwrap_or(0.0) * 1000.0) as u16)
    })
}

fn lists(fields: &Fields, name: &str, item: &str) -> bool {
    let mut items = fields.named(name).flat_map(|value| value.split(|&byte| byte == b','));
    items.any(|listed| listed.trim_ascii().eq_ignore_ascii_case(item.as_bytes()))
}

impl Accepted {
    pub fn by(request: &Request) -> Self {
        // Few clients that send `*` know zstd.
        let (zstd, gzip) = (listed_quality(request, "zstd").unwrap_or(0), quality(request, "gzip"));
        let is_wanted = zstd.max(gzip) >= quality(request, "identity").max(1);
        // HTTP/1.0 could show the end of such a reply only by closing.
        let is_possible =
            request.version != Version::Http10 && !lists(&request.fields, "cache-control", "no-transform");
        Self {
            coding: (is_wanted && is_possible).then_some(if zstd >= gzip { Coding::Zstd } else { Coding::Gzip }),
            has_weak_tag: request.fields.list(Kind::IfNoneMatch).any(|tag| tag.starts_with(b"W/")),
        }
    }

    /// Returns whether the reply is of a kind that is compressed. If so, it then says that it varies.
    pub fn prepare(&self, response: &mut Response) -> bool {
        if response.status == StatusCode::NOT_MODIFIED && self.coding.is_some() && self.has_weak_tag {
            weaken_tag(&mut response.fields);
            add_vary(&mut response.fields);
        }
        let is_suitable = is_suitable(response);
        // RFC 9110, section 15.3.7: a part has the `Vary` that the whole would have.
        if is_suitable || (response.status == StatusCode::PARTIAL_CONTENT && is_compressible(&response.fields)) {
            add_vary(&mut response.fields);
        }
        is_suitable
    }
}

fn is_suitable(response: &Response) -> bool {
    let fields = &response.fields;
    let is_long = response.length == BodyLength::Unknown || matches!(response.length, BodyLength::Known(MIN_LENGTH..));
    is_long
        && !matches!(response.status.as_u16(), ..200 | 204..=206 | 304)
        && fields.named("content-range").next().is_none()
        && is_compressible(fields)
}

fn is_compressible(fields: &Fields) -> bool {
    fields.named("content-type").next().is_some_and(is_text)
        && fields.named("content-encoding").next().is_none()
        && !lists(fields, "cache-control", "no-transform")
}

fn is_text(content_type: &[u8]) -> bool {
    let name = content_type.split(|&byte| byte == b';').next().unwrap_or_default().trim_ascii().to_ascii_lowercase();
    match name.strip_prefix(b"application/") {
        Some(b"json" | b"x-ndjson" | b"javascript" | b"x-javascript" | b"xml" | b"vnd.apple.mpegurl") => true,
        Some(rest) if rest.starts_with(b"grpc") || rest.starts_with(b"connect+") => false,
        _ if name.starts_with(b"text/") => name != b"text/event-stream",
        _ => name.ends_with(b"+json") || name.ends_with(b"+xml"),
    }
}

pub fn add_vary(fields: &mut Fields) {
    if !lists(fields, "vary", "accept-encoding") && !lists(fields, "vary", "*") {
        fields.push("Vary", "Accept-Encoding");
    }
}

/// A strong tag promises the same bytes, and ranges rely on that.
fn weaken_tag(fields: &mut Fields) {
    let strong = fields.named("etag").next().filter(|tag| !tag.starts_with(b"W/"));
    if let Some(weak) = strong.map(|tag| [b"W/", tag].concat()) {
        fields.remove(&["etag"]);
        fields.push("ETag", weak);
    }
}

/// Makes the head that of the compressed reply.
pub fn apply(response: &mut Response, coding: Coding) {
    response.length = BodyLength::Unknown;
    weaken_tag(&mut response.fields);
    response.fields.remove(&["accept-ranges", "content-md5", "digest", "content-digest", "repr-digest"]);
    response.fields.push("Content-Encoding", coding.name());
}
