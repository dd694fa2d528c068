//! No client and no site can take every descriptor.

use std::io::Write;

use crate::origin::Origin;
use crate::support::frames::{END_STREAM, Frames};
use crate::support::{Folder, Ringbolt};
use crate::wire::*;

pub fn with_descriptors(limit: u32, top: &str, listener: &str) -> Ringbolt {
    let folder = Folder::new();
    folder.configure(&format!("shards = 1\n{top}"), listener);
    let mut command = folder.command_of("sh", "-c");
    command
        .arg(format!("ulimit -n {limit} && exec \"$0\" serve --config ringbolt.toml"))
        .arg(env!("CARGO_BIN_EXE_ringbolt"));
    folder.launch(command)
}

/// Sends 500 requests that are never answered, and waits until each has a backend connection or has been refused.
fn hang(server: &Ringbolt, origin: &Origin, fields: &[(&str, &str)]) -> Vec<Frames> {
    let open = |_| {
        let mut frames = Frames::connect(server);
        for _ in 0..100 {
            frames.open("GET", "/hang", fields, END_STREAM);
        }
        frames
    };
    let clients = (0..5).map(open).collect();
    let ended = || server.metric("ringbolt_requests_total") as usize;
    server.wait_until("every request has its place", || origin.heads().len() + ended() == 500);
    clients
}

#[test]
fn a_hung_site_leaves_descriptors_to_the_others() {
    let [hung, healthy] = ["hung", "healthy"].map(Origin::new);
    let route = format!("[[listener.route]]\nnames = ['healthy']\n{}", healthy.setting());
    let server = with_descriptors(400, "", &format!("mode = 'http'\n{}\n{route}", hung.setting()));
    let _waiting = hang(&server, &hung, &[]);
    server.wait_for_log("hold their share");
    let mut clients: Vec<_> = (0..20).map(|_| server.connect()).collect();
    for client in &mut clients {
        client.write_all(request("healthy", "/hang").as_bytes()).unwrap();
    }
    server.wait_until("the other site has its requests", || healthy.heads().len() == 20);
    assert_eq!(get(&mut server.connect(), "healthy", "/").status, 200);
}

#[test]
fn one_client_leaves_descriptors_to_the_others_of_its_site() {
    let origin = Origin::new("app");
    let listener = format!("mode = 'http'\ntrusted_forwarders = ['127.0.0.1']\n{}", origin.setting());
    let server = with_descriptors(400, "log.access = 'access'", &listener);
    let _waiting = hang(&server, &origin, &[("x-forwarded-for", "192.0.2.1")]);
    let status = |client| {
        ask(&mut server.connect(), &format!("GET / HTTP/1.1\r\nHost: a\r\nX-Forwarded-For: {client}\r\n\r\n")).status
    };
    assert_eq!(["192.0.2.1", "192.0.2.2", "192.0.2.2, 192.0.2.1"].map(status), [503, 200, 503]);
    let is_refusal = |line: &str| line.contains("client=192.0.2.1:0 ") && line.contains("outcome=client_share");
    server.wait_until("the log names the client", || server.folder.read("access").lines().any(is_refusal));
}
