//! An HTTP client that hides nothing.

use std::io::{BufReader, Read, Write};

use crate::support::http::{content_length, read_head};
use crate::support::{Client, Offer, Ringbolt};

pub struct Browser(pub BufReader<Client>);

pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: Vec<u8>,
}

impl Browser {
    pub fn of(server: &Ringbolt) -> Self {
        Self::with(server, &Offer::new())
    }

    pub fn with(server: &Ringbolt, offer: &Offer) -> Self {
        Self(BufReader::new(offer.connect(server.address()).unwrap()))
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
        self
    }

    #[track_caller]
    pub fn head(&mut self) -> Reply {
        let head = read_head(&mut self.0).expect("no reply came");
        let status = head.strip_prefix("HTTP/1.1 ").expect("this is no reply")[..3].parse().unwrap();
        Reply { status, head, body: Vec::new() }
    }

    #[track_caller]
    pub fn reply(&mut self) -> Reply {
        let mut reply = self.head();
        reply.body = vec![0; content_length(&reply.head)];
        self.0.read_exact(&mut reply.body).unwrap();
        reply
    }

    #[track_caller]
    pub fn get(&mut self, target: &str, headers: &[&str]) -> Reply {
        self.send(request("GET", target, headers)).reply()
    }

    /// All that is still to come, and whether close_notify ends it.
    pub fn rest(mut self) -> (Vec<u8>, bool) {
        let (rest, is_clean) = self.0.get_mut().read_rest();
        ([self.0.buffer(), &rest].concat(), is_clean)
    }

    #[track_caller]
    pub fn expect_end(self) {
        assert_eq!(self.rest(), (Vec::new(), true));
    }
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    pub fn text(&self) -> (u16, &str) {
        (self.status, str::from_utf8(&self.body).unwrap())
    }
}

pub fn request(method: &str, target: &str, headers: &[&str]) -> String {
    let headers: String = headers.iter().flat_map(|header| [header, "\r\n"]).collect();
    format!("{method} {target} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n")
}
