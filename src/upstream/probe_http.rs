//! What a health check says in HTTP, and what it makes of the answer. It does no I/O.

use std::io;

use super::endpoint::Endpoint;
use crate::config::BackendProtocol;
use crate::http::http1::{self, Head, ResponseHead};
use crate::http::http2::{Core, ErrorCode, Event};
use crate::http::{Request, StatusCode};

/// Interim replies and the final status line must fit in this.
const MAX_HEAD: usize = 8 << 10;
/// This is more than a probe reads, so it never has to open the window.
const WINDOW: u32 = 1 << 20;

pub struct Dialogue {
    version: Version,
    pub status: Option<StatusCode>,
    /// Whether nothing more needs to be read. An HTTP/1.1 reply is read until the backend closes.
    pub is_done: bool,
}

enum Version {
    Http1 { output: Vec<u8>, head: Vec<u8> },
    Http2(Box<Core>),
}

impl Dialogue {
    pub fn new(protocol: BackendProtocol, request: Option<&Request>, is_tls: bool) -> Self {
        let version = match protocol {
            BackendProtocol::Http1 => {
                let mut output = Vec::new();
                request.inspect(|request| http1::write_request(request, false, &mut output));
                Version::Http1 { output, head: Vec::new() }
            }
            BackendProtocol::Http2 => {
                let mut core = Box::new(Core::client(WINDOW));
                if let Some(request) = request {
                    core.send_request(request, is_tls);
                }
                Version::Http2(core)
            }
        };
        Self { version, status: None, is_done: request.is_none() && protocol == BackendProtocol::Http1 }
    }

    pub fn take_output(&mut self) -> Vec<u8> {
        match &mut self.version {
            Version::Http1 { output, .. } => std::mem::take(output),
            Version::Http2(core) => std::mem::take(&mut core.output),
        }
    }

    pub fn receive(&mut self, mut bytes: &[u8], endpoint: &Endpoint) -> io::Result<()> {
        let core = match &mut self.version {
            Version::Http1 { .. } if self.status.is_some() || self.is_done => return Ok(()),
            Version::Http1 { head, .. } => {
                head.extend_from_slice(bytes);
                if let Some(head) = final_status_line(head)? {
                    endpoint.note_reply(head.version, &head.response);
                    self.status = Some(head.response.status);
                }
                return Ok(());
            }
            Version::Http2(core) => core,
        };
        while !self.is_done
            && let Some(event) = core.receive(&mut bytes).map_err(|error| io::Error::other(error.cause))?
        {
            self.is_done = match event {
                Event::Response { response, is_last, .. } => {
                    self.status = Some(response.status).filter(|status| !status.is_informational());
                    is_last
                }
                Event::Data { is_last, .. } => is_last,
                Event::Trailers { .. } => true,
                Event::Settings => core.stream_count() == 0,
                Event::Reset { reset, .. } => return Err(io::Error::other(reset.to_string())),
                _ => false,
            };
            if self.is_done {
                core.go_away(ErrorCode::NO_ERROR);
            }
        }
        Ok(())
    }
}

/// Returns the status line that follows any interim replies, or `None` if more bytes are needed.
///
/// Nothing after the final status code matters, so a script that prints only that much passes.
fn final_status_line(received: &[u8]) -> io::Result<Option<ResponseHead>> {
    let mut rest = received;
    loop {
        let not_http = || {
            io::Error::other(format!("its reply is not HTTP/1.1: \"{}\"", rest[..rest.len().min(16)].escape_ascii()))
        };
        let parse = |bytes: &[u8]| ResponseHead::parse(bytes).map_err(|_| not_http());
        if let Some(start) =
            rest.get(.."HTTP/1.1 200 ".len()).filter(|start| start.last().is_some_and(u8::is_ascii_whitespace))
            && let Ok(Some((head, _))) = parse(&[start.trim_ascii_end(), b"\r\n\r\n"].concat())
            && !matches!(head.response.status.as_u16(), 100 | 102..200)
        {
            return Ok(Some(head));
        }
        match parse(rest)? {
            Some((head, _)) if !matches!(head.response.status.as_u16(), 100 | 102..200) => return Ok(Some(head)),
            Some((_, length)) => rest = &rest[length..],
            None if received.len() < MAX_HEAD => return Ok(None),
            None => return Err(not_http()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::sys::testing::seeded;

    fn final_status(received: &[u8]) -> io::Result<Option<u16>> {
        Ok(final_status_line(received)?.map(|head| head.response.status.as_u16()))
    }

    #[test]
    fn the_status_is_that_of_the_final_reply() {
        let status = |reply: &str| final_status(reply.as_bytes()).ok();
        assert_eq!(status("HTTP/1.1 20"), Some(None));
        assert_eq!(status("HTTP/1.0 204\r\n"), Some(Some(204)));
        assert_eq!(status("HTTP/1.1 103 Early Hints\r\nLink: a\r\n\r\nHTTP/1.1 503 Busy\n"), Some(Some(503)));
        assert_eq!(status(&format!("HTTP/1.1 200 OK\r\n{}", "A: b\r\n".repeat(99))), Some(Some(200)));
        for bad in ["HTTP/1.1 2000 OK\r\n", "HTTP/1.1 2xx", "SSH-2.0", &"\r\n".repeat(MAX_HEAD)] {
            assert_eq!(status(bad), None, "{bad}");
        }
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn a_reply_cut_anywhere_gives_its_status_or_asks_for_more(status in 200..600u16, cut in 0..80usize, tail: Vec<u8>) {
            let reply = [format!("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 {status} OK\r\n").as_bytes(), &tail].concat();
            let found = final_status(&reply[..cut.min(reply.len())]).unwrap();
            prop_assert_eq!(found, (cut >= 38).then_some(status));
        }
    }
}
