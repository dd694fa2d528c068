//! The hot paths that need no socket, each as a closure that does one operation.

use std::hint::black_box;
use std::sync::Arc;
use std::time::SystemTime;

use arc_swap::ArcSwap;
use rustls::ClientConfig;
use rustls::client::Resumption;

use crate::config::{BackendTls, Sessions, Tls};
use crate::file_store::Found;
use crate::http::http1::{self, Head, RequestHead};
use crate::pki::certs::{Certificate, Chooser};
use crate::proxy_protocol::incoming;
use crate::routing::routes::Routes;
use crate::service::http::handlers::files::reply;
use crate::tls::cache::Caches;

use crate::config::Version;
use crate::tls::handshake::{Established, Handshake};
use crate::tls::record::{Controls, Event, Opener, Role};
use crate::tls::resumption::SessionStore;
use crate::tls::{client, server};

pub fn seal_and_open_ticket() -> impl FnMut() {
    let keys = super::ticket_keys();
    move || {
        let ticket = keys.seal(black_box(&[7; 120]), &[0; 32]).expect("sealing works");
        assert!(keys.open(&ticket, &[0; 32], 0).is_ok());
    }
}

fn names(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|number| format!("*.site{number}.test"))
}

fn chooser(count: usize) -> Chooser {
    let issue = |name: String| Arc::new(Certificate::self_signed(&[&name]).expect("a valid name"));
    Chooser::new(names(count).map(issue).collect(), true)
}

pub fn choose_certificate(among: usize) -> impl FnMut() {
    let (chooser, now) = (chooser(among), SystemTime::now());
    let mut acceptor = rustls::server::Acceptor::default();
    acceptor.read_tls(&mut start(&client_config()).1.as_slice()).expect("there is room");
    let Ok(Some(accepted)) = acceptor.accept() else { panic!("our own hello") };
    move || assert!(chooser.choose(&black_box(&accepted).client_hello(), None, now).is_some())
}

pub fn choose_route(among: usize) -> impl FnMut() {
    let mut routes = Routes::default();
    let ids: Vec<_> = names(among).map(|name| routes.add(&[name], &[], true)).collect();
    move || assert_eq!(routes.choose(black_box(Some("www.site0.test")), &[]), ids[0])
}

pub fn parse_proxy_header() -> impl FnMut() {
    || drop(black_box(incoming::parse(black_box(b"PROXY TCP4 192.0.2.1 192.0.2.2 50000 443\r\n"))))
}

pub fn answer_request() -> impl FnMut() {
    const HEAD: &[u8] = b"GET /pool/main/a.deb HTTP/1.1\r\nHost: a.test\r\nAccept: */*\r\nUser-Agent: bench\r\n\r\n";
    let (found, mut out) = (Found::welcome(), Vec::new());
    move || {
        let (RequestHead { request, .. }, _) =
            RequestHead::parse(black_box(HEAD)).ok().flatten().expect("a whole request");
        out.clear();
        let (response, _) = reply::answer(&request, &request.target, &found);
        http1::write_response(&response, request.version, true, black_box(&mut out));
    }
}

/// Both sides of a TLS 1.3 handshake, with the default group.
pub fn handshake(resumed: bool) -> impl FnMut() {
    let store = Arc::new(SessionStore { keys: ArcSwap::new(super::ticket_keys()), caches: Caches::new(1) });
    let (tls, sessions, chooser) = (Tls::default(), Sessions::default(), Arc::new(chooser(1)));
    let parts = server::Parts { tls: &tls, alpn: &[], chooser, clients: None, sessions: &sessions, store: &store };
    let (server_config, mut client_config) = (server::config(parts).expect("the defaults work"), client_config());
    if !resumed {
        Arc::make_mut(&mut client_config).resumption = Resumption::disabled();
    }
    let mut is_first = true;
    move || {
        let (mut client, mut flight) = start(&client_config);
        let mut server = Handshake::server(server_config.clone()).expect("a valid config");
        while server.is_handshaking() {
            let reply = answer(&mut server, &flight);
            flight = if client.is_handshaking() { answer(&mut client, &reply) } else { reply };
        }
        assert_eq!(server.negotiated().map(|agreed| agreed.resumed), Some(resumed && !std::mem::take(&mut is_first)));
        let Established { receive, ticket_store: Some(mut store), .. } = client.finish().expect("it has ended") else {
            panic!("a client stores tickets")
        };
        Opener::new(receive).open(&flight, &mut [0; 1024], &mut Controls::new(Role::Client, Version::Tls13), |event| {
            if let Event::Ticket(ticket) = event {
                store.handle_new_session_ticket(ticket).expect("a valid ticket");
            }
        });
    }
}

fn client_config() -> Arc<ClientConfig> {
    client::config(&BackendTls::default(), None, None).expect("the defaults work")
}

fn start(config: &ClientConfig) -> (Box<Handshake>, Vec<u8>) {
    let name = "www.site0.test".try_into().expect("a name");
    let mut client = Handshake::client(config.clone(), name).expect("a valid config");
    let hello = answer(&mut client, &[]);
    (client, hello)
}

fn answer(side: &mut Handshake, flight: &[u8]) -> Vec<u8> {
    let mut reply = Vec::new();
    side.advance(flight, &mut reply).expect("an honest peer");
    reply
}
