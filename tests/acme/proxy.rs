//! The CA is reached through the proxy that the environment names.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use crate::pebble::Pebble;
use crate::{start_with, wait_for_certificate};

/// Starts a proxy that tunnels only to `target`. Returns its address and the heads of its requests.
fn tunnel_to(target: SocketAddr) -> (SocketAddr, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let heads = Arc::new(Mutex::new(Vec::new()));
    let seen = heads.clone();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            seen.lock().unwrap().push(lines.collect::<Vec<_>>().join("\n"));
            let Ok(server) = TcpStream::connect(target) else { continue };
            let _ = client.write_all(b"HTTP/1.1 200 OK\r\n\r\n");
            for (mut from, mut to) in [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)] {
                std::thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write)));
            }
        }
    });
    (address, heads)
}

#[test]
#[ignore = "needs pebble"]
fn https_proxy_is_used_unless_no_proxy_lists_the_ca() {
    let pebble = Pebble::started();
    let (proxy, heads) = tunnel_to(pebble.address());
    let proxy = format!("http://user:secret@{proxy}");
    let listener = |name| format!("address = '127.0.0.1:{}'\nacme = ['{name}']\nroot = '.'", pebble.tls_port);

    let direct = [("HTTPS_PROXY", &*proxy), ("NO_PROXY", "other.test, 127.0.0.0/8")];
    let server = start_with(&direct, &pebble.table(), &listener("a.test"));
    wait_for_certificate(&server, "a.test");
    assert!(heads.lock().unwrap().is_empty());
    drop(server);

    let server = start_with(&direct[..1], &pebble.table(), &listener("b.test"));
    wait_for_certificate(&server, "b.test");
    let heads = heads.lock().unwrap();
    assert!(heads.len() >= 6, "{heads:?}");
    assert!(heads[0].starts_with(&format!("CONNECT {} ", pebble.address())), "{heads:?}");
    assert!(heads[0].contains("Basic dXNlcjpzZWNyZXQ="), "{heads:?}");
}

#[test]
fn a_proxy_that_fails_is_named_without_its_password() {
    let closes_at_once = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = closes_at_once.local_addr().unwrap();
    std::thread::spawn(move || closes_at_once.incoming().for_each(drop));
    let table =
        format!("[acme]\naccept_terms = true\ndirectory = 'https://{address}/'\nca = 'site.pem'\nstorage = 's'");
    for (scheme, expected) in
        [("http", format!("through the proxy {address}")), ("socks5", "https_proxy names no HTTP proxy".into())]
    {
        let proxy = format!("{scheme}://user:secret@{address}");
        let server = start_with(&[("https_proxy", &proxy)], &table, "acme = ['a.test']\nroot = '.'");
        server.wait_for_log(&expected);
        assert!(!server.log().contains("secret"), "{}", server.log());
    }
}
