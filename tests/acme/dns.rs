//! A DNS server that leads every name to 127.0.0.1.
//!
//! Pebble sends each query once, over UDP, and fails the validation after two seconds. So the socket is bound before
//! pebble starts, and the answer needs no other process.

use std::net::{SocketAddr, UdpSocket};

const HEADER_BYTES: usize = 12;
const TYPE_A: [u8; 2] = [0, 1];
/// A pointer to the question's name, type A, class IN, no time to live, and four bytes of address.
const RECORD: [u8; 16] = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 127, 0, 0, 1];

pub fn start() -> SocketAddr {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = socket.local_addr().unwrap();
    std::thread::spawn(move || {
        let mut query = [0; 512];
        loop {
            let Ok((length, client)) = socket.recv_from(&mut query) else { continue };
            if let Some(answer) = answer(&query[..length]) {
                let _ = socket.send_to(&answer, client);
            }
        }
    });
    address
}

fn answer(query: &[u8]) -> Option<Vec<u8>> {
    let name_bytes = query.get(HEADER_BYTES..)?.iter().position(|&byte| byte == 0)? + 1;
    let question = query.get(HEADER_BYTES..HEADER_BYTES + name_bytes + 4)?;
    let has_record = question[name_bytes..].starts_with(&TYPE_A);
    // The flags say that this is an authoritative answer. The counts follow them.
    let header = [query[0], query[1], 0x85, 0x80, 0, 1, 0, has_record.into(), 0, 0, 0, 0];
    Some([&header[..], question, if has_record { &RECORD[..] } else { &[] }].concat())
}
