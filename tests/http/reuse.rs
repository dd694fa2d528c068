//! Which requests may share a backend connection.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::support::{Ringbolt, eventually};
use crate::wire::*;

const POST: &str = "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\nx";

/// A backend that answers each head with its own port and the number of the connection. It never reads a body as one.
struct Numbering {
    address: String,
    closed: Arc<Mutex<BTreeSet<String>>>,
}

impl Numbering {
    fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let backend = Self { address: listener.local_addr().unwrap().to_string(), closed: Arc::default() };
        let (address, closed) = (backend.address.clone(), backend.closed.clone());
        thread::spawn(move || {
            for (number, socket) in listener.incoming().take(200).enumerate() {
                let (name, closed) = (format!("{address}#{number}"), closed.clone());
                thread::spawn(move || {
                    answer(&name, socket.unwrap());
                    closed.lock().unwrap().insert(name);
                });
            }
        });
        backend
    }

    fn behind(&self, more: &str) -> Ringbolt {
        Ringbolt::start("shards = 1", &format!("mode = 'http'\nbackends = ['{}']\n{more}", self.address))
    }

    fn has_closed(&self, name: &str) -> bool {
        self.closed.lock().unwrap().contains(name)
    }
}

fn answer(name: &str, mut socket: TcpStream) {
    while let Some(head) = read_head(&mut socket) {
        let status = if head.contains("/unchanged") { 304 } else { 200 };
        let body = if head.contains("HEAD ") || status == 304 { "" } else { name };
        let reply =
            format!("HTTP/1.1 {status} OK\r\nConnection-Name: {name}\r\nContent-Length: {}\r\n\r\n{body}", name.len());
        let _ = socket.write_all(reply.as_bytes());
    }
}

/// Returns the name of the backend connection that carries the request.
fn carrier(client: &mut (impl Read + Write), request: &str) -> String {
    client.write_all(request.as_bytes()).unwrap();
    let has_body = !request.starts_with("HEAD") && !request.contains("/unchanged");
    let head = if has_body { read_reply(client).head } else { read_head(client).unwrap() };
    values(&head, "connection-name")[0].to_owned()
}

fn with_field(field: &str) -> String {
    format!("GET / HTTP/1.1\r\nHost: a\r\n{field}\r\n\r\n")
}

#[test]
fn a_connection_that_may_be_out_of_step_stays_with_its_client_and_ends_with_it() {
    let backend = Numbering::new();
    let server = backend.behind("");
    for risky in [POST, "HEAD / HTTP/1.1\r\nHost: a\r\n\r\n", &request("a", "/unchanged")] {
        let shared = get(&mut server.connect(), "a", "/").body;
        assert_eq!(get(&mut server.connect(), "a", "/").body, shared);
        let mut client = server.connect();
        let own = carrier(&mut client, risky);
        assert_eq!(get(&mut client, "a", "/").body, own, "{risky}");
        assert_ne!(get(&mut server.connect(), "a", "/").body, own, "{risky}");
        assert_ne!(carrier(&mut server.connect(), POST), own, "{risky}");
        drop(client);
        assert!(eventually(|| backend.has_closed(&own)), "{risky}");
    }
}

#[test]
fn a_forwarder_keeps_no_connection_that_may_be_out_of_step() {
    let backend = Numbering::new();
    let server = backend.behind("trusted_forwarders = ['127.0.0.1']");
    let mut forwarder = server.connect();
    let used = carrier(&mut forwarder, POST);
    assert_ne!(get(&mut forwarder, "a", "/").body, used);
    assert!(eventually(|| backend.has_closed(&used)));

    let login = carrier(&mut forwarder, &with_field("X-Forwarded-For: 192.0.2.1\r\nAuthorization: NTLM x"));
    assert_ne!(carrier(&mut forwarder, &with_field("X-Forwarded-For: 192.0.2.2")), login);
    assert_eq!(carrier(&mut forwarder, &with_field("X-Forwarded-For: 192.0.2.1")), login);
}

#[test]
fn always_and_never_do_what_they_say_and_do_not_reach_other_routes() {
    let backend = Numbering::new();
    let route = |reuse| format!("[[listener.route]]\nnames = ['{reuse}']\nbackend_reuse = '{reuse}'\n");
    let server = backend.behind(&(route("always") + &route("never")));
    let used = carrier(&mut server.connect(), &POST.replace("Host: a", "Host: always"));
    assert_ne!(get(&mut server.connect(), "a", "/").body, used);
    assert_eq!(get(&mut server.connect(), "always", "/").body, used);
    let mut client = server.connect();
    assert_ne!(get(&mut client, "never", "/").body, get(&mut client, "never", "/").body);
}

#[test]
fn a_login_keeps_its_connection_among_several_backends_while_other_idle_ones_expire() {
    let backends = [Numbering::new(), Numbering::new()];
    let setting = format!("mode = 'http'\nbackends = ['{}', '{}']", backends[0].address, backends[1].address);
    let server = Ringbolt::start("shards = 1", &setting);
    let mut users = ["NTLM", "negotiate"].map(|scheme| {
        let mut user = server.connect();
        let login = carrier(&mut user, &with_field(&format!("Authorization: {scheme} one")));
        assert_eq!(carrier(&mut user, &with_field(&format!("Authorization: {scheme} two"))), login);
        assert!((0..2).all(|_| get(&mut server.connect(), "a", "/").body != login));
        (user, login)
    });
    let mut other = server.connect();
    let own = carrier(&mut other, POST);
    assert!(eventually(|| backends.iter().any(|backend| backend.has_closed(&own))), "an idle connection never expires");
    for (user, login) in &mut users {
        assert_eq!([&carrier(user, POST), &get(user, "a", "/").body], [&*login; 2]);
    }
}

#[test]
fn a_body_that_may_be_unread_ends_the_backend_connection() {
    let server = Numbering::new().behind("");
    let mut client = server.connect();
    let with_body = ask(&mut client, "GET / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\nx").body;
    let next = get(&mut client, "a", "/").body;
    assert_ne!(next, with_body);
    assert_eq!(get(&mut client, "a", "/").body, next);

    let early = ask(&mut client, "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\n").body;
    client.write_all(b"x").unwrap();
    assert_ne!(get(&mut client, "a", "/").body, early);
}

#[test]
fn a_full_idle_list_gives_up_its_oldest_connection() {
    let [busy, quiet] = [Numbering::new(), Numbering::new()];
    let listener = format!(
        "tls = false\nmode = 'http'\nbackends = ['{}']\n[[listener.route]]\nnames = ['quiet']\nbackends = ['{}']",
        busy.address, quiet.address
    );
    // The list then holds under 50.
    let server = crate::limits::with_descriptors(500, "", &listener);
    let burst: Vec<_> = (0..70)
        .map(|_| connect_plain(server.address()))
        .map(|mut client| (carrier(&mut client, POST), client))
        .collect();
    let used = get(&mut connect_plain(server.address()), "quiet", "/").body;
    assert_eq!(get(&mut connect_plain(server.address()), "quiet", "/").body, used);
    assert!(eventually(|| busy.has_closed(&burst[0].0)));
}
