//! An HTTP/2 peer that sends single frames, so that it can break rules which libraries keep. It decodes no fields.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::client::{Client, Offer};
use super::server::Ringbolt;

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const PING: u8 = 6;
pub const GOAWAY: u8 = 7;
pub const WINDOW_UPDATE: u8 = 8;

pub const END_STREAM: u8 = 1;
pub const ACK: u8 = 1;
pub const END_HEADERS: u8 = 4;

pub type Bodies = std::collections::BTreeMap<u32, Vec<u8>>;

#[derive(Debug)]
pub struct Frame {
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
    pub payload: Vec<u8>,
}

impl Frame {
    /// Returns the error code of `RST_STREAM` or `GOAWAY`.
    pub fn error_code(&self) -> u32 {
        let start = if self.kind == GOAWAY { 4 } else { 0 };
        u32::from_be_bytes(self.payload[start..start + 4].try_into().unwrap())
    }
}

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

pub struct Frames<S = Client> {
    pub socket: S,
    /// This is the payload of the server's `SETTINGS`.
    pub settings: Vec<u8>,
    pub authority: &'static str,
    next_stream: u32,
}

impl Frames {
    pub fn connect(server: &Ringbolt) -> Self {
        Self::over(Offer::new().alpn(&["h2"]).connect(server.address()).unwrap())
    }

    pub fn over(mut client: Client) -> Self {
        client.write_all(PREFACE).unwrap();
        let mut frames = Self { socket: client, settings: Vec::new(), authority: "localhost", next_stream: 1 };
        frames.send(SETTINGS, 0, 0, &[]);
        frames.settings = frames.wait_for(SETTINGS).payload;
        frames.send(SETTINGS, ACK, 0, &[]);
        frames
    }
}

impl Frames<TcpStream> {
    /// Plays a backend that allows `max_streams`.
    pub fn accept(mut socket: TcpStream, max_streams: u8) -> Self {
        let mut preface = [0; PREFACE.len()];
        socket.read_exact(&mut preface).unwrap();
        assert_eq!(preface, PREFACE);
        let mut frames = Self { socket, settings: Vec::new(), authority: "", next_stream: 0 };
        frames.send(SETTINGS, 0, 0, &[0, 3, 0, 0, 0, max_streams]);
        frames
    }

    /// Sends a 200, and ends the stream with `body`.
    pub fn reply(&mut self, stream: u32, body: &str) {
        self.send(HEADERS, END_HEADERS, stream, &[0x88]);
        self.send(DATA, END_STREAM, stream, body.as_bytes());
    }
}

impl<S: Read + Write> Frames<S> {
    /// Opens the windows of the connection and of every stream as wide as a browser does.
    pub fn widen_windows(&mut self) {
        self.send(SETTINGS, 0, 0, &[0, 4, 0x40, 0, 0, 0]);
        self.send(WINDOW_UPDATE, 0, 0, &(1u32 << 30).to_be_bytes());
    }

    /// Reads one frame, and adds its content to its stream's body. Returns the stream if that has ended whole.
    #[track_caller]
    pub fn read_into(&mut self, bodies: &mut Bodies) -> Option<u32> {
        let frame = self.read();
        assert!(!matches!(frame.kind, RST_STREAM | GOAWAY), "{frame:?}");
        if frame.kind == DATA {
            bodies.entry(frame.stream).or_default().extend(frame.payload);
        }
        (matches!(frame.kind, DATA | HEADERS) && frame.flags & END_STREAM != 0).then_some(frame.stream)
    }

    pub fn send(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        let length = (payload.len() as u32).to_be_bytes();
        self.socket.write_all(&[&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()).unwrap();
    }

    /// Opens a stream, and returns its id. No name or value may be longer than 126 bytes.
    pub fn open(&mut self, method: &str, path: &str, fields: &[(&str, &str)], flags: u8) -> u32 {
        let own = [(":method", method), (":scheme", "https"), (":authority", self.authority), (":path", path)];
        let mut block = Vec::new();
        for (name, value) in own.iter().chain(fields) {
            block.extend([&[0, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat());
        }
        let stream = self.next_stream;
        self.next_stream += 2;
        self.send(HEADERS, END_HEADERS | flags, stream, &block);
        stream
    }

    pub fn get(&mut self, path: &str) -> u32 {
        self.open("GET", path, &[], END_STREAM)
    }

    #[track_caller]
    pub fn read(&mut self) -> Frame {
        self.read_or_end().expect("the connection was closed")
    }

    /// Returns `None` after close_notify. Any other ending fails the test.
    #[track_caller]
    pub fn read_or_end(&mut self) -> Option<Frame> {
        let mut head = [0; 9];
        if self.socket.read(&mut head[..1]).expect("no frame came") == 0 {
            return None;
        }
        self.socket.read_exact(&mut head[1..]).unwrap();
        let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
        self.socket.read_exact(&mut payload).unwrap();
        Some(Frame {
            kind: head[3],
            flags: head[4],
            stream: u32::from_be_bytes(head[5..].try_into().unwrap()),
            payload,
        })
    }

    /// Skips other frames, but fails on a `GOAWAY` that is not waited for.
    #[track_caller]
    pub fn wait_for(&mut self, kind: u8) -> Frame {
        loop {
            let frame = self.read();
            if frame.kind == kind {
                return frame;
            }
            assert_ne!(frame.kind, GOAWAY, "{frame:?}");
        }
    }

    /// Returns once the server has read all that was sent.
    #[track_caller]
    pub fn ping(&mut self) {
        self.send(PING, 0, 0, &[0; 8]);
        self.wait_for(PING);
    }

    /// Returns the body of the stream's reply, or the code with which it was reset.
    #[track_caller]
    pub fn body(&mut self, stream: u32) -> Result<String, u32> {
        let mut body = Vec::new();
        loop {
            let frame = self.read();
            match frame.kind {
                _ if frame.stream != stream => continue,
                RST_STREAM => return Err(frame.error_code()),
                DATA => body.extend(&frame.payload),
                _ => {}
            }
            if frame.flags & END_STREAM != 0 {
                return Ok(String::from_utf8(body).unwrap());
            }
        }
    }

    #[track_caller]
    pub fn fetch(&mut self, path: &str) -> String {
        let stream = self.get(path);
        self.body(stream).unwrap()
    }
}
