//! Where a body ends, and the chunked coding (RFC 9112, sections 6 and 7).

use std::io::Write as _;

use serde::{Deserialize, Serialize};

use super::head::{mask, unmask};
use crate::http::fields::{Fields, MAX_FIELDS, MAX_HEAD};
use crate::http::message::{BodyLength, Malformed};
use crate::http::request::Version;

/// This bounds a chunk's size line with its extensions, which are dropped.
const MAX_CHUNK_LINE: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Framing {
    None,
    Length(u64),
    Chunked,
    UntilClose,
}

impl Framing {
    /// The framing in which a peer of that `version` sends or gets a body.
    pub fn of(length: BodyLength, version: Version) -> Self {
        match length {
            BodyLength::None => Self::None,
            BodyLength::Known(length) => Self::Length(length),
            BodyLength::Unknown if version == Version::Http10 => Self::UntilClose,
            BodyLength::Unknown => Self::Chunked,
        }
    }

    pub fn is_empty(self) -> bool {
        matches!(self, Self::None | Self::Length(0))
    }

    pub(super) fn write_field(self, out: &mut Vec<u8>) {
        match self {
            Self::Length(length) => {
                for part in ["Content-Length: ", itoa::Buffer::new().format(length), "\r\n"] {
                    out.extend_from_slice(part.as_bytes());
                }
            }
            Self::Chunked => out.extend_from_slice(b"Transfer-Encoding: chunked\r\n"),
            Self::None | Self::UntilClose => {}
        }
    }
}

/// Follows one body to its end, however its bytes are split. Before that end, it can be part of a moved connection's state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BodyDecoder {
    state: State,
    /// The part of a line, or of the trailers, that has come.
    #[serde(with = "crate::util::base64_bytes")]
    partial: Vec<u8>,
    #[serde(skip)]
    trailers: Fields,
    takes_bare_line_feeds: bool,
    has_had_bare_line_feed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Counted(u64),
    UntilClose,
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailers,
    Done,
}

impl BodyDecoder {
    pub fn new(framing: Framing) -> Self {
        let state = match framing {
            Framing::None | Framing::Length(0) => State::Done,
            Framing::Length(length) => State::Counted(length),
            Framing::Chunked => State::ChunkSize,
            Framing::UntilClose => State::UntilClose,
        };
        Self {
            state,
            partial: Vec::new(),
            trailers: Fields::default(),
            takes_bare_line_feeds: false,
            has_had_bare_line_feed: false,
        }
    }

    /// The lines of a response may also end with a bare LF. In a request, that is how another one gets smuggled.
    pub fn for_response(framing: Framing) -> Self {
        Self { takes_bare_line_feeds: true, ..Self::new(framing) }
    }

    /// Whether every line so far has ended with CR LF.
    pub fn is_tidy(&self) -> bool {
        !self.has_had_bare_line_feed
    }

    pub fn is_done(&self) -> bool {
        self.state == State::Done
    }

    /// Tells it that the peer has closed. Returns whether the body is whole.
    pub fn finish_at_close(&mut self) -> bool {
        if self.state == State::UntilClose {
            self.state = State::Done;
        }
        self.is_done()
    }

    pub fn take_trailers(&mut self) -> Fields {
        std::mem::take(&mut self.trailers)
    }

    /// How many of the next bytes are known to be content. They may bypass [`Self::decode`] through [`Self::skip`].
    pub fn content_ahead(&self) -> u64 {
        match self.state {
            State::Counted(left) | State::Chunk(left) => left,
            State::UntilClose => u64::MAX,
            _ => 0,
        }
    }

    pub fn skip(&mut self, count: usize) {
        self.state = match (self.state, self.content_ahead() - count as u64) {
            (State::Counted(_), 0) => State::Done,
            (State::Counted(_), left) => State::Counted(left),
            (State::Chunk(_), 0) => State::ChunkEnd,
            (State::Chunk(_), left) => State::Chunk(left),
            (state, _) => state,
        };
    }

    /// Moves the content in `bytes` to its front. Returns the content's length, and how many bytes belonged to the body.
    pub fn decode(&mut self, bytes: &mut [u8]) -> Result<(usize, usize), Malformed> {
        let mut content = 0;
        let mut consumed = 0;
        while consumed < bytes.len() && !self.is_done() {
            let count = self.content_ahead().min((bytes.len() - consumed) as u64) as usize;
            if count == 0 {
                consumed += self.read_line(&bytes[consumed..])?;
                continue;
            }
            if content < consumed {
                bytes.copy_within(consumed..consumed + count, content);
            }
            self.skip(count);
            content += count;
            consumed += count;
        }
        Ok((content, consumed))
    }

    /// Takes bytes of the framing, while no content is ahead, and returns how many.
    pub fn read_line(&mut self, bytes: &[u8]) -> Result<usize, Malformed> {
        const BAD_CHUNK: Malformed = Malformed("its chunked coding is malformed");
        let end = bytes.iter().position(|&byte| byte == b'\n');
        let taken = end.map_or(bytes.len(), |end| end + 1);
        if self.partial.len() + taken > if self.state == State::Trailers { MAX_HEAD } else { MAX_CHUNK_LINE } {
            return Err(BAD_CHUNK);
        }
        self.partial.extend_from_slice(&bytes[..taken]);
        if end.is_none() {
            return Ok(taken);
        }
        if self.takes_bare_line_feeds && !self.partial.ends_with(b"\r\n") {
            self.partial.insert(self.partial.len() - 1, b'\r');
            self.has_had_bare_line_feed = true;
        }
        let line = self.partial.strip_suffix(b"\r\n").ok_or(BAD_CHUNK)?;
        self.state = match self.state {
            State::ChunkSize => match chunk_size(line).ok_or(BAD_CHUNK)? {
                0 => State::Trailers,
                size => State::Chunk(size),
            },
            State::ChunkEnd if line.is_empty() => State::ChunkSize,
            State::Trailers if line.is_empty() => State::Done,
            State::Trailers if line.ends_with(b"\r\n") => {
                self.trailers = trailers(&self.partial).ok_or(Malformed("its trailers are malformed"))?;
                State::Done
            }
            State::Trailers => return Ok(taken),
            _ => return Err(BAD_CHUNK),
        };
        self.partial.clear();
        Ok(taken)
    }
}

fn chunk_size(line: &[u8]) -> Option<u64> {
    let (digits, rest) = line.split_at(line.iter().take_while(|byte| byte.is_ascii_hexdigit()).count());
    let has_control = rest.iter().any(|&byte| byte.is_ascii_control() && byte != b'\t');
    let is_sound = !has_control && matches!(rest.trim_ascii_start(), [] | [b';', ..]);
    u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok().filter(|_| is_sound)
}

fn trailers(section: &[u8]) -> Option<Fields> {
    let masked = mask(section);
    let mut headers = [httparse::EMPTY_HEADER; MAX_FIELDS];
    let httparse::Status::Complete((length, headers)) = httparse::parse_headers(&masked, &mut headers).ok()? else {
        return None;
    };
    let fields = headers.iter().map(|header| (header.name, unmask(header.value, &masked, section).trim_ascii()));
    (length == section.len()).then(|| fields.collect())
}

/// Frames content for HTTP/1.x, and refuses any that does not fit the declared length.
pub struct BodyEncoder {
    framing: Framing,
}

impl BodyEncoder {
    pub fn new(framing: Framing) -> Self {
        Self { framing }
    }

    /// The framing of what is left.
    pub fn framing(&self) -> Framing {
        self.framing
    }

    /// Whether content goes on the wire as it is.
    pub fn is_transparent(&self) -> bool {
        self.framing != Framing::Chunked
    }

    /// Appends to `out` what comes before `count` bytes of content. Returns what comes after them.
    pub fn begin_part(&mut self, count: usize, out: &mut Vec<u8>) -> Result<&'static [u8], Malformed> {
        match &mut self.framing {
            _ if count == 0 => {}
            Framing::Length(left) if *left >= count as u64 => *left -= count as u64,
            Framing::None | Framing::Length(_) => return Err(Malformed("its body is longer than its Content-Length")),
            Framing::Chunked => {
                let _ = write!(out, "{count:x}\r\n");
                return Ok(b"\r\n");
            }
            Framing::UntilClose => {}
        }
        Ok(b"")
    }

    /// Appends the end of the body. Only the chunked coding can carry trailers.
    pub fn finish(&self, trailers: &Fields, out: &mut Vec<u8>) -> Result<(), Malformed> {
        match self.framing {
            Framing::Length(1..) => return Err(Malformed("its body is shorter than its Content-Length")),
            Framing::Chunked => {
                out.extend_from_slice(b"0\r\n");
                trailers.write(out);
                out.extend_from_slice(b"\r\n");
            }
            _ => {}
        }
        Ok(())
    }
}
