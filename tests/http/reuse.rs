//! Which requests may share a backend connection.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::thread;

use crate::support::Ringbolt;
use crate::wire::*;

/// The backend answers each head with the number of its connection, and never reads a body as one.
fn numbering_server() -> Ringbolt {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let setting = format!("mode = 'http'\nbackends = ['{}']", listener.local_addr().unwrap());
    let answer = |number: usize, mut socket: TcpStream| {
        let reply = format!("HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n{number}");
        while read_head(&mut socket).is_some() && socket.write_all(reply.as_bytes()).is_ok() {}
    };
    thread::spawn(move || {
        for (number, socket) in listener.incoming().take(10).enumerate() {
            thread::spawn(move || answer(number, socket.unwrap()));
        }
    });
    Ringbolt::start("shards = 1", &setting)
}

#[test]
fn a_connection_login_is_not_shared() {
    let server = numbering_server();
    for scheme in ["NTLM", "negotiate"] {
        let mut user = server.connect();
        let login = ask(&mut user, &format!("GET / HTTP/1.1\r\nHost: a\r\nAuthorization: {scheme} x\r\n\r\n")).body;
        assert_ne!(get(&mut server.connect(), "a", "/").body, login);
        assert_eq!(get(&mut user, "a", "/").body, login);
    }
}

#[test]
fn a_body_that_may_be_unread_ends_the_backend_connection() {
    let server = numbering_server();
    let mut client = server.connect();
    let with_body = ask(&mut client, "GET / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\nx").body;
    let next = get(&mut client, "a", "/").body;
    assert_ne!(next, with_body);
    assert_eq!(get(&mut client, "a", "/").body, next);

    let early = ask(&mut client, "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\n").body;
    client.write_all(b"x").unwrap();
    assert_ne!(get(&mut client, "a", "/").body, early);
}
