//! Just enough HTTP to ask a responder (RFC 6960, appendix A), within a deadline and a size.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};

const LARGEST_REPLY: usize = super::staple::LARGEST + (16 << 10);

#[derive(Clone, Debug, PartialEq)]
pub struct Url {
    /// The host, with the port if one was given.
    pub authority: String,
    path: String,
}

impl Url {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let is_plain = text.get(..7).is_some_and(|scheme| scheme.eq_ignore_ascii_case("http://"));
        ensure!(
            is_plain && text.bytes().all(|byte| byte.is_ascii_graphic()),
            "its responder {text:?} is not an http:// address: give the staple as a file"
        );
        let (authority, path) = text[7..].split_once('/').unwrap_or((&text[7..], ""));
        Ok(Self { authority: authority.to_ascii_lowercase(), path: format!("/{path}") })
    }

    /// Fails if the responder gives no HTTP reply at all.
    pub fn post(&self, body: &[u8], timeout: Duration) -> anyhow::Result<Reply> {
        let started = Instant::now();
        let late = || anyhow!("no answer within {}", humantime::format_duration(timeout));
        let time_left = || timeout.checked_sub(started.elapsed()).filter(|left| !left.is_zero()).ok_or_else(late);
        let mut stream = self.connect(time_left)?;
        // HTTP/1.0 rules out a chunked reply.
        let head = format!(
            "POST {} HTTP/1.0\r\nHost: {}\r\nContent-Type: application/ocsp-request\r\nContent-Length: {}\r\n\r\n",
            self.path,
            self.authority,
            body.len()
        );
        stream.set_write_timeout(Some(time_left()?))?;
        stream.write_all(&[head.as_bytes(), body].concat())?;

        let (mut received, mut buffer) = (Vec::new(), [0; 4096]);
        loop {
            stream.set_read_timeout(Some(time_left()?))?;
            let count = match stream.read(&mut buffer) {
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => continue,
                other => other?,
            };
            received.extend_from_slice(&buffer[..count]);
            if let Some(reply) = Reply::parse(&received, count == 0)? {
                return Ok(reply);
            }
        }
    }

    fn connect(&self, time_left: impl Fn() -> anyhow::Result<Duration>) -> anyhow::Result<TcpStream> {
        let has_port = self.authority.rsplit(']').next().is_some_and(|end| end.contains(':'));
        let target = format!("{}{}", self.authority, if has_port { "" } else { ":80" });
        let addresses: Vec<_> = target.to_socket_addrs()?.collect();
        let mut failure = anyhow!("the name has no address");
        for (tried, address) in addresses.iter().enumerate() {
            // An IPv6 address that swallows packets must leave time for the others.
            let share = if tried + 1 < addresses.len() { 2 } else { 1 };
            match TcpStream::connect_timeout(address, time_left()? / share) {
                Ok(stream) => return Ok(stream),
                Err(error) => failure = error.into(),
            }
        }
        Err(failure)
    }
}

#[derive(Debug, PartialEq)]
pub struct Reply {
    pub status: u16,
    pub body: Vec<u8>,
}

impl Reply {
    /// `None` until all of it has come.
    pub fn parse(bytes: &[u8], is_closed: bool) -> anyhow::Result<Option<Self>> {
        ensure!(bytes.len() <= LARGEST_REPLY, "the reply is too large");
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut head = httparse::Response::new(&mut headers);
        if let httparse::Status::Complete(start) = head.parse(bytes).context("the reply is not HTTP")? {
            let length = head.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
            let body = match length.and_then(|header| str::from_utf8(header.value).ok()?.trim().parse().ok()) {
                Some(length) => bytes[start..].get(..length),
                None => is_closed.then(|| &bytes[start..]),
            };
            if let Some(body) = body {
                return Ok(Some(Self { status: head.code.unwrap_or_default(), body: body.to_vec() }));
            }
        }
        if is_closed {
            bail!("the connection closed before the reply was complete");
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tls::certs::samples::damage;

    const REPLY: &[u8] = b"HTTP/1.0 200 OK\r\nContent-length: 3\r\n\r\nabc";

    #[test]
    fn only_plain_addresses_are_taken() {
        let url = Url::parse("HTTP://Ocsp.test:81").unwrap();
        assert_eq!((&*url.authority, &*url.path), ("ocsp.test:81", "/"));
        for bad in ["https://a.test/", "ldap://a.test/", "http://a.test/\r\nX: y", "http:/é"] {
            assert!(Url::parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_reply_counts_only_when_it_is_whole() {
        for length in 0..REPLY.len() {
            assert_eq!(Reply::parse(&REPLY[..length], false).unwrap(), None);
            assert!(Reply::parse(&REPLY[..length], true).is_err());
        }
        assert_eq!(Reply::parse(REPLY, false).unwrap().unwrap().body, b"abc");
        assert_eq!(Reply::parse(b"HTTP/1.1 200 OK\r\n\r\nabc", true).unwrap().unwrap().body, b"abc");
        assert!(Reply::parse(&[&b"HTTP/1.1 200 OK\r\n\r\n"[..], &[0; LARGEST_REPLY]].concat(), false).is_err());
    }

    #[test]
    fn a_closed_connection_always_ends_the_wait() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            assert!(!matches!(Reply::parse(&damage(REPLY, &mut random), true), Ok(None)));
        }
    }
}
