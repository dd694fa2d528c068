//! Reads and writes HTTP/1.1 on raw connections. It assumes that a body has a `Content-Length`.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

pub use crate::support::http::{content_length, read_head, values};
use crate::support::wait_limit;

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: String,
}

#[track_caller]
pub fn read_reply(client: &mut impl Read) -> Reply {
    let head = read_head(client).expect("no reply came");
    let mut body = vec![0; content_length(&head)];
    client.read_exact(&mut body).unwrap();
    Reply { status: head[9..12].parse().unwrap(), head, body: String::from_utf8(body).unwrap() }
}

#[track_caller]
pub fn ask(client: &mut (impl Read + Write), request: &str) -> Reply {
    client.write_all(request.as_bytes()).unwrap();
    read_reply(client)
}

pub fn request(host: &str, path: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n")
}

#[track_caller]
pub fn get(client: &mut (impl Read + Write), host: &str, path: &str) -> Reply {
    ask(client, &request(host, path))
}

/// Connects to a listener with `tls = false`.
pub fn connect_plain(address: SocketAddr) -> TcpStream {
    let socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(wait_limit())).unwrap();
    socket
}

pub fn route(keys: &str, target: &str) -> String {
    format!("[[listener.route]]\n{keys}\n{target}\n")
}
