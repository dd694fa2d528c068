//! The header or trailer fields of a message, in their order and with the case of their names.

use std::collections::BTreeSet;
use std::io::Write as _;

/// The limit on a request's head, and on trailers.
pub const MAX_HEAD: usize = 32 << 10;
pub const MAX_FIELDS: usize = 128;

/// The fields that we act on. A field is classified once, when it is added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    AcceptEncoding,
    Authorization,
    Connection,
    ContentLength,
    Date,
    Expect,
    ForwardedFor,
    Host,
    IfMatch,
    IfModifiedSince,
    IfNoneMatch,
    IfRange,
    IfUnmodifiedSince,
    Range,
    Te,
    TransferEncoding,
    Upgrade,
    /// Another field that concerns only one connection (RFC 9110, section 7.6.1).
    HopByHop,
    Other,
}

impl Kind {
    pub fn of(name: &[u8]) -> Self {
        let is = |known: &str| name.eq_ignore_ascii_case(known.as_bytes());
        match name.len() {
            2 if is("te") => Self::Te,
            4 if is("host") => Self::Host,
            4 if is("date") => Self::Date,
            5 if is("range") => Self::Range,
            6 if is("expect") => Self::Expect,
            7 if is("upgrade") => Self::Upgrade,
            8 if is("if-match") => Self::IfMatch,
            8 if is("if-range") => Self::IfRange,
            10 if is("connection") => Self::Connection,
            10 if is("keep-alive") => Self::HopByHop,
            13 if is("authorization") => Self::Authorization,
            13 if is("if-none-match") => Self::IfNoneMatch,
            14 if is("content-length") => Self::ContentLength,
            14 if is("http2-settings") => Self::HopByHop,
            15 if is("x-forwarded-for") => Self::ForwardedFor,
            15 if is("accept-encoding") => Self::AcceptEncoding,
            16 if is("proxy-connection") => Self::HopByHop,
            17 if is("transfer-encoding") => Self::TransferEncoding,
            17 if is("if-modified-since") => Self::IfModifiedSince,
            19 if is("if-unmodified-since") => Self::IfUnmodifiedSince,
            _ => Self::Other,
        }
    }

    /// Whether the field is about one connection or its framing, and so is never passed on as it came.
    pub fn is_hop_by_hop(self) -> bool {
        matches!(
            self,
            Self::Connection | Self::ContentLength | Self::Te | Self::TransferEncoding | Self::Upgrade | Self::HopByHop
        )
    }
}

/// Whether `name` is a field's name as HTTP/2 writes it (RFC 9110, section 5.6.2).
pub fn is_lower_case_token(name: &[u8]) -> bool {
    let is_usual = name.iter().fold(true, |all, byte| all & matches!(byte, b'a'..=b'z' | b'-'));
    let is_allowed = |byte: &u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9') || b"!#$%&'*+-.^_`|~".contains(byte);
    !name.is_empty() && (is_usual || name.iter().all(is_allowed))
}

/// RFC 9110, section 5.5: other control bytes may be kept. Not stopping early lets the compiler use vectors.
pub fn is_value(value: &[u8]) -> bool {
    value.iter().fold(true, |all, byte| all & !matches!(byte, b'\0' | b'\r' | b'\n'))
}

/// Removes the spaces and tabs around a value.
pub fn trim(mut value: &[u8]) -> &[u8] {
    while let [b' ' | b'\t', rest @ ..] | [rest @ .., b' ' | b'\t'] = value {
        value = rest;
    }
    value
}

/// Gateways give `X_A`, `X.A` and `x-a` to an application as the same variable.
pub fn fold(byte: &u8) -> u8 {
    if byte.is_ascii_alphanumeric() { byte.to_ascii_lowercase() } else { b'-' }
}

pub fn is_same_variable(one: &[u8], other: &[u8]) -> bool {
    one.len() == other.len() && one.iter().map(fold).eq(other.iter().map(fold))
}

/// Names must be tokens, and values must hold no line break. The parsers and the configuration see to that.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fields {
    /// The lines as HTTP/1.1 writes them. Those that were removed are still here.
    text: Vec<u8>,
    entries: Vec<Entry>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Entry {
    kind: Kind,
    start: u32,
    colon: u32,
    end: u32,
}

#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub kind: Kind,
    pub name: &'a [u8],
    pub value: &'a [u8],
}

impl Fields {
    pub fn with_capacity(bytes: usize, count: usize) -> Self {
        Self { text: Vec::with_capacity(bytes), entries: Vec::with_capacity(count) }
    }

    pub fn from_parsed(headers: &[httparse::Header<'_>], bytes: usize) -> Self {
        // The spare room is for the fields that a proxy adds.
        let mut fields = Self::with_capacity(bytes + 160, headers.len() + 5);
        for header in headers {
            fields.push(header.name, header.value.trim_ascii());
        }
        fields
    }

    pub fn push(&mut self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        self.push_as(Kind::of(name.as_ref()), name.as_ref(), value.as_ref());
    }

    /// `kind` must be that of `name`.
    pub(super) fn push_as(&mut self, kind: Kind, name: &[u8], value: &[u8]) {
        self.push_with(kind, name, |text| text.extend_from_slice(value));
    }

    /// Frees the room that growing has left, but for the fields that a proxy adds.
    pub(super) fn shrunk(mut self) -> Self {
        if self.text.capacity() > 2048 {
            // The allocator would not shrink a block in place.
            let grown = std::mem::take(&mut self.text);
            self.text.reserve_exact(grown.len() + 256);
            self.text.extend_from_slice(&grown);
        }
        self
    }

    pub fn push_display(&mut self, name: &str, value: impl std::fmt::Display) {
        self.push_with(Kind::of(name.as_bytes()), name.as_bytes(), |text| drop(write!(text, "{value}")));
    }

    fn push_with(&mut self, kind: Kind, name: &[u8], write_value: impl FnOnce(&mut Vec<u8>)) {
        let start = self.text.len() as u32;
        self.text.extend_from_slice(name);
        self.text.extend_from_slice(b": ");
        write_value(&mut self.text);
        self.text.extend_from_slice(b"\r\n");
        self.entries.push(Entry { kind, start, colon: start + name.len() as u32, end: self.text.len() as u32 });
    }

    pub fn extend(&mut self, other: &Self) {
        let shift = self.text.len() as u32;
        self.text.extend_from_slice(&other.text);
        let shifted = |entry: &Entry| Entry {
            kind: entry.kind,
            start: entry.start + shift,
            colon: entry.colon + shift,
            end: entry.end + shift,
        };
        self.entries.extend(other.entries.iter().map(shifted));
    }

    pub fn iter(&self) -> impl Iterator<Item = Field<'_>> {
        self.entries.iter().map(|entry| entry.field(&self.text))
    }

    /// The bytes that the lines take.
    pub fn size(&self) -> usize {
        self.text.len()
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn values(&self, kind: Kind) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.entries.iter().filter(move |entry| entry.kind == kind).map(|entry| entry.field(&self.text).value)
    }

    /// The values of a field that has no [`Kind`] of its own.
    pub fn named<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        self.iter().filter(move |field| field.name.eq_ignore_ascii_case(name.as_bytes())).map(|field| field.value)
    }

    /// A value that is not text becomes one that matches nothing, which is the safe reading of every condition.
    pub fn texts(&self, kind: Kind) -> impl Iterator<Item = &str> {
        self.values(kind).map(|value| str::from_utf8(value).unwrap_or("?"))
    }

    /// The items of a list that may come in several lines (RFC 9110, section 5.6.1).
    pub fn list(&self, kind: Kind) -> impl DoubleEndedIterator<Item = &[u8]> {
        let items = self.values(kind).flat_map(|value| value.split(|&byte| byte == b','));
        items.map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
    }

    pub fn lists(&self, kind: Kind, item: &str) -> bool {
        self.list(kind).any(|listed| listed.eq_ignore_ascii_case(item.as_bytes()))
    }

    pub fn has(&self, kind: Kind) -> bool {
        self.entries.iter().any(|entry| entry.kind == kind)
    }

    pub fn retain(&mut self, mut keep: impl FnMut(Field<'_>) -> bool) {
        self.entries.retain(|entry| keep(entry.field(&self.text)));
    }

    /// Removes the fields of these names, in every spelling that a gateway takes for the same.
    pub fn remove(&mut self, names: &[impl AsRef<str>]) {
        self.retain(|field| !names.iter().any(|name| is_same_variable(name.as_ref().as_bytes(), field.name)));
    }

    /// Removes the fields that concern one connection, with those that `Connection` names (RFC 9110, section 7.6.1).
    pub fn remove_hop_by_hop(&mut self) {
        let is_usual = |item: &&[u8]| item.eq_ignore_ascii_case(b"keep-alive") || item.eq_ignore_ascii_case(b"close");
        let named: BTreeSet<Vec<u8>> =
            self.list(Kind::Connection).filter(|item| !is_usual(item)).map(<[u8]>::to_ascii_lowercase).collect();
        self.retain(|field| {
            !field.kind.is_hop_by_hop() && (named.is_empty() || !named.contains(&field.name.to_ascii_lowercase()))
        });
    }

    /// Replaces the fields that have the names of `rules`. A rule with an empty value only removes.
    pub fn apply(&mut self, rules: &Self) {
        if rules.is_empty() {
            return;
        }
        self.retain(|field| !rules.iter().any(|rule| is_same_variable(rule.name, field.name)));
        for rule in rules.iter().filter(|rule| !rule.value.is_empty()) {
            self.push(rule.name, rule.value);
        }
    }

    /// Writes the lines, without the empty one that ends them.
    pub fn write(&self, out: &mut Vec<u8>) {
        out.reserve(self.text.len() + 64);
        for entry in &self.entries {
            out.extend_from_slice(&self.text[entry.start as usize..entry.end as usize]);
        }
    }
}

impl<N: AsRef<[u8]>, V: AsRef<[u8]>> FromIterator<(N, V)> for Fields {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        let mut fields = Self::default();
        for (name, value) in pairs {
            fields.push(name, value);
        }
        fields
    }
}

impl Entry {
    fn field<'a>(&self, text: &'a [u8]) -> Field<'a> {
        Field {
            kind: self.kind,
            name: &text[self.start as usize..self.colon as usize],
            value: &text[self.colon as usize + 2..self.end as usize - 2],
        }
    }
}
