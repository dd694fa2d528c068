//! Follows one HTTP/1.1 reply to its end, without keeping its body.

const MAX_HEAD: usize = 64 << 10;
const MALFORMED: &str = "the reply is not well-formed HTTP/1.1";

#[derive(Default)]
pub struct Reply {
    stage: Stage,
    /// The part of a head or of a chunk's line that has arrived.
    partial: Vec<u8>,
    pub body_bytes: u64,
    /// The server will not take another request on this connection.
    pub is_last: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Head,
    Counted(u64),
    UntilClose,
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailer,
    Done,
}

impl Reply {
    pub fn has_head(&self) -> bool {
        self.stage != Stage::Head
    }

    pub fn is_done(&self) -> bool {
        self.stage == Stage::Done
    }

    /// Takes the next bytes. Any status but 2xx is an error.
    pub fn feed(&mut self, mut bytes: &[u8]) -> Result<(), String> {
        while !bytes.is_empty() {
            let taken = match self.stage {
                Stage::Counted(left) => self.take_body(bytes, left, Stage::Counted, Stage::Done),
                Stage::Chunk(left) => self.take_body(bytes, left, Stage::Chunk, Stage::ChunkEnd),
                Stage::UntilClose => self.take_body(bytes, u64::MAX, |_| Stage::UntilClose, Stage::Done),
                Stage::Done => return Err("bytes came after the end of the reply".into()),
                Stage::Head | Stage::ChunkSize | Stage::ChunkEnd | Stage::Trailer => self.take_line(bytes)?,
            };
            bytes = &bytes[taken..];
        }
        Ok(())
    }

    /// The server has closed the connection.
    pub fn end(&mut self) -> Result<(), String> {
        self.is_last = true;
        match self.stage {
            Stage::UntilClose | Stage::Done => self.stage = Stage::Done,
            Stage::Head if self.partial.is_empty() => return Err("closed without a reply".into()),
            _ => return Err("closed in the middle of the reply".into()),
        }
        Ok(())
    }

    fn take_body(&mut self, bytes: &[u8], left: u64, more: fn(u64) -> Stage, after: Stage) -> usize {
        let taken = left.min(bytes.len() as u64);
        self.body_bytes += taken;
        self.stage = if taken == left { after } else { more(left - taken) };
        taken as usize
    }

    fn take_line(&mut self, bytes: &[u8]) -> Result<usize, String> {
        let end = bytes.iter().position(|byte| *byte == b'\n');
        let taken = end.map_or(bytes.len(), |end| end + 1);
        self.partial.extend_from_slice(&bytes[..taken]);
        if self.partial.len() > MAX_HEAD {
            return Err("the head of the reply is over 64 KiB".into());
        }
        let head_is_whole = || self.partial.ends_with(b"\n\r\n") || self.partial.ends_with(b"\n\n");
        if end.is_none() || (self.stage == Stage::Head && !head_is_whole()) {
            return Ok(taken);
        }
        self.stage = match (self.stage, self.partial.trim_ascii().is_empty()) {
            (Stage::Head, _) => self.read_head()?,
            (Stage::ChunkSize, false) => match httparse::parse_chunk_size(&self.partial) {
                Ok(httparse::Status::Complete((_, 0))) => Stage::Trailer,
                Ok(httparse::Status::Complete((_, size))) => Stage::Chunk(size),
                _ => return Err(MALFORMED.into()),
            },
            (Stage::ChunkEnd, true) => Stage::ChunkSize,
            (Stage::Trailer, true) => Stage::Done,
            (Stage::Trailer, false) => Stage::Trailer,
            _ => return Err(MALFORMED.into()),
        };
        self.partial.clear();
        Ok(taken)
    }

    fn read_head(&mut self) -> Result<Stage, String> {
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut head = httparse::Response::new(&mut headers);
        if !head.parse(&self.partial).is_ok_and(|status| status.is_complete()) {
            return Err(MALFORMED.into());
        }
        let value = |name: &str| {
            let header = head.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?;
            Some(String::from_utf8_lossy(header.value).to_ascii_lowercase())
        };
        let stage = match head.code.unwrap_or(0) {
            100..200 => return Ok(Stage::Head),
            204 => Stage::Done,
            200..300 if value("transfer-encoding").is_some_and(|coding| coding.contains("chunked")) => Stage::ChunkSize,
            200..300 => match value("content-length").map(|length| length.trim().parse()) {
                None => Stage::UntilClose,
                Some(Ok(0)) => Stage::Done,
                Some(Ok(length)) => Stage::Counted(length),
                Some(Err(_)) => return Err(MALFORMED.into()),
            },
            status => return Err(format!("HTTP status {status}")),
        };
        let connection = value("connection").unwrap_or_default();
        self.is_last = connection.contains("close") || (head.version == Some(0) && !connection.contains("keep-alive"));
        Ok(stage)
    }
}

#[cfg(test)]
mod tests {
    use super::Reply;

    const WHOLE: [&[u8]; 3] = [
        b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello",
        b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.0 200 OK\ncontent-length: 5\n\nhello",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2;a\r\nhe\r\n3\r\nllo\r\n0\r\nA: b\r\n\r\n",
    ];

    #[test]
    fn a_reply_ends_at_its_last_byte_however_it_is_split() {
        for (bytes, piece) in WHOLE.into_iter().flat_map(|bytes| (1..40).map(move |piece| (bytes, piece))) {
            let mut reply = Reply::default();
            for part in bytes.chunks(piece) {
                assert!(!reply.is_done());
                reply.feed(part).unwrap();
            }
            assert!(reply.is_done() && reply.body_bytes == 5);
            assert!(reply.feed(b"x").is_err());
        }
    }

    #[test]
    fn only_a_reply_without_a_length_may_end_by_closing() {
        for (bytes, is_whole) in [(&b"HTTP/1.0 200 OK\r\n\r\nhi"[..], true), (&WHOLE[0][..40], false), (b"", false)] {
            let mut reply = Reply::default();
            reply.feed(bytes).unwrap();
            assert_eq!(reply.end().is_ok(), is_whole);
        }
    }

    #[test]
    fn damaged_replies_never_count_more_than_was_sent() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut bytes = random.choice(WHOLE).unwrap().to_vec();
            let place = random.usize(..bytes.len());
            bytes[place] = random.choice(*b"\r\n0f9 :\xff").unwrap();
            let mut reply = Reply::default();
            let _ = reply.feed(&bytes);
            assert!(reply.body_bytes < bytes.len() as u64);
        }
        assert!(Reply::default().feed(&[b'a'; 70_000]).is_err());
    }
}
