//! Follows one HTTP/1.1 reply to its end, without keeping its body.

use crate::http::Malformed;
use crate::http::http1::{BodyDecoder, Framing, HeadReader, ResponseHead};

#[derive(Default)]
pub struct Reply {
    head: HeadReader,
    body: Option<BodyDecoder>,
    pub body_bytes: u64,
    /// The server will not take another request on this connection.
    pub is_last: bool,
}

impl Reply {
    pub fn has_head(&self) -> bool {
        self.body.is_some()
    }

    pub fn is_done(&self) -> bool {
        self.body.as_ref().is_some_and(BodyDecoder::is_done)
    }

    /// Takes the next bytes. Any status but 2xx is an error.
    pub fn feed(&mut self, mut bytes: &[u8]) -> Result<(), String> {
        while !bytes.is_empty() {
            let taken = match &mut self.body {
                None => self.read_head(bytes)?,
                Some(body) if body.is_done() => return Err("bytes came after the end of the reply".into()),
                Some(body) => {
                    let mut count = body.content_ahead().min(bytes.len() as u64) as usize;
                    body.skip(count);
                    self.body_bytes += count as u64;
                    if count == 0 {
                        count = body.read_line(bytes).map_err(|Malformed(cause)| cause)?;
                    }
                    count
                }
            };
            bytes = &bytes[taken..];
        }
        Ok(())
    }

    /// The server has closed the connection.
    pub fn end(&mut self) -> Result<(), String> {
        self.is_last = true;
        match self.body.as_mut().map(BodyDecoder::finish_at_close) {
            Some(true) => Ok(()),
            None if !self.head.has_begun() => Err("closed without a reply".into()),
            _ => Err("closed in the middle of the reply".into()),
        }
    }

    fn read_head(&mut self, bytes: &[u8]) -> Result<usize, String> {
        let Some((head, taken)) = self.head.feed::<ResponseHead>(bytes).map_err(|Malformed(cause)| cause)? else {
            return Ok(bytes.len());
        };
        let status = head.response.status;
        if status.as_u16() >= 300 {
            return Err(format!("HTTP status {}", status.as_u16()));
        }
        if !status.is_informational() {
            self.is_last = !head.keep_alive || head.framing == Framing::UntilClose;
            self.body =
                Some(BodyDecoder::new(if head.response.length.is_empty() { Framing::None } else { head.framing }));
        }
        Ok(taken)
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
