//! Every byte arrives in order, and each side learns truthfully how the other ended: in every mode.

mod model;
#[path = "../support/mod.rs"]
mod support;

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::thread;

use model::random_conversations_are_relayed_truthfully;
use support::*;

#[derive(Clone, Copy)]
struct Mode {
    ktls: &'static str,
    needs_kernel: bool,
}

macro_rules! in_every_mode {
    ($($test:ident,)*) => {
        in_every_mode!(@ off "off" false [$($test)*]);
        in_every_mode!(@ auto "auto" false [$($test)*]);
        in_every_mode!(@ kernel_tls_auto "auto" true [$($test)*]);
        in_every_mode!(@ kernel_tls_always "always" true [$($test)*]);
    };
    (@ $module:ident $ktls:literal $needs_kernel:literal [$($test:ident)*]) => {
        mod $module {$(
            #[test]
            #[cfg_attr($needs_kernel, ignore = "needs kernel TLS")]
            fn $test() {
                super::$test(super::Mode { ktls: $ktls, needs_kernel: $needs_kernel });
            }
        )*}
    };
}

in_every_mode! {
    every_size_is_echoed,
    a_slow_reader_gets_the_tail_and_close_notify,
    a_reply_follows_the_clients_half_close,
    an_upload_follows_the_backends_half_close,
    a_backend_reset_comes_after_its_bytes_and_without_close_notify,
    a_reset_in_the_middle_of_a_stream_is_never_passed_on_as_its_end,
    a_client_cut_off_in_mid_record_resets_the_backend,
    a_tampered_record_is_not_passed_on,
    floods_of_records_without_data_are_cut_off,
    an_empty_record_before_a_control_record_ends_no_upload,
    a_download_outlasts_any_number_of_key_updates,
    a_stalled_client_holds_up_nobody_and_times_out,
    a_file_arrives_whole_or_without_close_notify,
    an_overwritten_file_never_looks_whole,
    a_chmod_or_chown_leaves_a_download_alone,
    a_client_that_never_reads_loses_no_tail,
    a_killed_server_resets_its_backends,
    random_conversations_are_relayed_truthfully,
}

impl Mode {
    fn serve(self, top: &str, listener: &str) -> Ringbolt {
        self.serve_in(Folder::new(), top, listener)
    }

    fn serve_in(self, folder: Folder, top: &str, listener: &str) -> Ringbolt {
        let server =
            folder.serve(&format!("shards = 1\nktls = '{}'\nktls_without_rekey = true\n{top}", self.ktls), listener);
        assert!(!self.needs_kernel || server.metric("ringbolt_ktls_available") == 1.0, "this kernel has no TLS");
        server
    }

    fn can_rekey(self, server: &Ringbolt) -> bool {
        self.ktls == "off" || !server.log().contains("cannot change keys")
    }

    /// A client and the backend's end of its connection, after enough traffic for `auto` to hand over.
    fn pair(self, top: &str) -> (Ringbolt, Client, TcpStream) {
        let backend = Backend::new();
        let server = self.serve(&format!("ktls_threshold = 20000\n{top}"), &backend.setting());
        let (mut client, mut peer) = (server.connect(), backend.accept());
        for _ in 0..2 {
            peer.write_all(&[1; 20_000]).unwrap();
            client.read_exact(&mut [0; 20_000]).unwrap();
        }
        if self.needs_kernel {
            server.wait_for_metric("ringbolt_ktls_offloads_total", 1);
        }
        (server, client, peer)
    }
}

/// All that comes, and whether a FIN rather than a reset ended it.
fn read_rest(socket: &mut TcpStream) -> (Vec<u8>, bool) {
    let mut bytes = Vec::new();
    let ending = socket.read_to_end(&mut bytes).map_err(|error| error.kind());
    assert_ne!(ending, Err(ErrorKind::WouldBlock), "it hangs after {} bytes", bytes.len());
    (bytes, ending.is_ok())
}

fn every_size_is_echoed(mode: Mode) {
    let backend = EchoBackend::new();
    let (server, mut total) = (mode.serve("", &backend.setting()), 0);
    for suite in [TLS12, TLS13] {
        let mut client = Offer::of(suite).connect(server.address()).unwrap();
        for size in [1, 4031, 4033, 16_383, 16_384, 16_385, 700_000, 1] {
            client.echo(&payload(size));
            total += size;
        }
    }
    server.wait_for_metric("ringbolt_bytes_total direction=\"in\"", total);
    server.wait_for_metric("ringbolt_bytes_total direction=\"out\"", total);
    if mode.needs_kernel {
        assert_eq!(server.metric("ringbolt_ktls_offloads_total"), 2.0);
    }
}

fn a_slow_reader_gets_the_tail_and_close_notify(mode: Mode) {
    let (server, mut client, mut peer) = mode.pair("");
    socket2::SockRef::from(&client.socket).set_recv_buffer_size(100_000).unwrap();
    client.half_close();
    let sender = thread::spawn(move || peer.write_all(&payload(6 << 20)).unwrap());
    server.wait_until("the sockets are full", || server.metric("ringbolt_bytes_total direction=\"out\"") > 100_000.0);
    assert!(client.read_rest() == (payload(6 << 20), true));
    sender.join().unwrap();
    server.wait_for_metric("ringbolt_connections_ended_total completed", 1);
}

fn a_reply_follows_the_clients_half_close(mode: Mode) {
    let (_server, mut client, mut peer) = mode.pair("");
    let backend = thread::spawn(move || {
        assert!(read_rest(&mut peer) == (payload(900_000), true));
        peer.write_all(&payload(500_000)).unwrap();
    });
    client.write_all(&payload(900_000)).unwrap();
    client.half_close();
    assert!(client.read_rest() == (payload(500_000), true));
    backend.join().unwrap();
}

fn an_upload_follows_the_backends_half_close(mode: Mode) {
    let (_server, mut client, mut peer) = mode.pair("");
    peer.shutdown(Shutdown::Write).unwrap();
    assert_eq!(client.read_rest(), (vec![], true));
    let backend = thread::spawn(move || read_rest(&mut peer));
    client.write_all(&payload(2 << 20)).unwrap();
    client.half_close();
    assert!(backend.join().unwrap() == (payload(2 << 20), true));
}

fn a_backend_reset_comes_after_its_bytes_and_without_close_notify(mode: Mode) {
    let (server, mut client, mut peer) = mode.pair("");
    peer.write_all(&payload(30_000)).unwrap();
    reset(&peer);
    drop(peer);
    assert!(client.read_rest() == (payload(30_000), false));
    server.wait_for_metric("ringbolt_connections_ended_total backend_reset", 1);
}

/// The side that resets is also the sink of a stream, so that a write or a splice is likely to meet the error first.
fn a_reset_in_the_middle_of_a_stream_is_never_passed_on_as_its_end(mode: Mode) {
    let flood = |sink: &mut dyn Write| (0..1 << 14).try_for_each(|_| sink.write_all(&[7; 1 << 16])).unwrap_err();
    let mut taken = vec![0; 1 << 20];

    let (server, mut client, mut peer) = mode.pair("");
    let mut sender = peer.try_clone().unwrap();
    let sender = thread::spawn(move || flood(&mut sender));
    client.read_exact(&mut taken).unwrap();
    reset(&client.socket);
    drop(client);
    // Either of the backend's threads may be the one that is told.
    let (was_clean, error) = (read_rest(&mut peer).1, sender.join().unwrap());
    assert!(!was_clean || error.kind() == ErrorKind::ConnectionReset, "the backend got a FIN, then {error}");
    server.wait_for_metric("ringbolt_connections_ended_total client_reset", 1);
    assert!(!mode.needs_kernel || server.metric("ringbolt_bytes_total direction=\"out\" splice") > 0.0);

    let (server, mut client, mut peer) = mode.pair("");
    let backend = thread::spawn(move || {
        peer.read_exact(&mut taken).unwrap();
        reset(&peer);
    });
    flood(&mut client);
    assert_eq!(client.read_rest(), (vec![], false));
    backend.join().unwrap();
    server.wait_for_metric("ringbolt_connections_ended_total backend_reset", 1);
}

fn a_client_cut_off_in_mid_record_resets_the_backend(mode: Mode) {
    let (_server, client, mut peer) = mode.pair("");
    let mut forger = client.into_forger();
    let records = [forger.record(23, b"whole"), forger.record(23, b"half")].concat();
    forger.socket.write_all(&records[..records.len() - 3]).unwrap();
    forger.socket.shutdown(Shutdown::Write).unwrap();
    assert_eq!(read_rest(&mut peer), (b"whole".to_vec(), false));
}

fn a_tampered_record_is_not_passed_on(mode: Mode) {
    let (server, client, mut peer) = mode.pair("");
    let mut forger = client.into_forger();
    let mut records = [forger.record(23, b"good"), forger.record(23, b""), forger.record(23, b"evil")].concat();
    *records.last_mut().unwrap() ^= 1;
    forger.socket.write_all(&records).unwrap();
    assert_eq!(read_rest(&mut peer), (b"good".to_vec(), false));
    server.wait_for_metric("ringbolt_connections_ended_total client_protocol", 1);
}

fn floods_of_records_without_data_are_cut_off(mode: Mode) {
    for (kind, content) in [(23, &[][..]), (21, &[1, 90])] {
        let (server, client, mut peer) = mode.pair("");
        let mut forger = client.into_forger();
        let harmless = [forger.record(23, b""), forger.record(23, b""), forger.record(23, b"good")].concat();
        forger.socket.write_all(&harmless).unwrap();
        peer.read_exact(&mut [0; 4]).unwrap();
        server.wait_until("the flood is cut off", || {
            let burst: Vec<u8> = (0..500).flat_map(|_| forger.record(kind, content)).collect();
            forger.socket.write_all(&burst).is_err()
        });
        assert_eq!(read_rest(&mut peer), (vec![], false));
        server.wait_for_metric("ringbolt_connections_ended_total", 1);
        // A kernel with a limit of its own on empty records gets there first.
        let is_offloaded = server.metric("ringbolt_ktls_offloads_total") == 1.0;
        if is_offloaded && content.is_empty() && server.metric("ringbolt_connections_ended_total flood") == 0.0 {
            server.wait_for_log("or a flood of empty ones");
        } else {
            server.wait_for_metric("ringbolt_connections_ended_total flood", 1);
        }
    }
}

fn an_empty_record_before_a_control_record_ends_no_upload(mode: Mode) {
    let (server, mut client, mut peer) = mode.pair("");
    client.write_all(&[1; 30_000]).unwrap();
    peer.read_exact(&mut [0; 30_000]).unwrap();
    let mut forger = client.into_forger();
    let mut updates = vec![(21, &[1, 90][..])];
    if mode.can_rekey(&server) {
        updates.push((22, &[24, 0, 0, 1, 0]));
    }
    for (kind, content) in updates {
        let mut records = [forger.record(23, b""), forger.record(23, b""), forger.record(kind, content)].concat();
        if kind == 22 {
            forger.update_key();
        }
        records.extend(forger.record(23, b"more"));
        forger.socket.write_all(&records).unwrap();
        peer.read_exact(&mut [0; 4]).unwrap();
    }
    let last = [forger.record(23, b"end"), forger.record(23, b"")].concat();
    forger.socket.write_all(&last).unwrap();
    forger.socket.shutdown(Shutdown::Write).unwrap();
    assert_eq!(read_rest(&mut peer), (b"end".to_vec(), true));
}

/// The client changes its key after each piece that it reads, also when the server's buffers have long been full.
fn a_download_outlasts_any_number_of_key_updates(mode: Mode) {
    const SIZE: usize = 6 << 20;
    let backend = Backend::new();
    let folder = Folder::new();
    folder.write("www/file", payload(SIZE));
    let files = "[[listener.route]]\nnames = ['files']\nroot = 'www'";
    let listener = format!("{}\n{files}", backend.setting());
    let server = mode.serve_in(folder, "", &listener);
    if !mode.can_rekey(&server) {
        // By default, such a kernel is given no TLS 1.3 connection.
        server.folder.configure("shards = 1", &listener);
        assert!(server.upgrade());
    }
    let download = |client: &mut Client| {
        let mut body = vec![0; SIZE];
        for piece in body.chunks_mut(2048) {
            client.read_exact(piece).unwrap();
            client.tls.refresh_traffic_keys().unwrap();
            client.flush().unwrap();
        }
        assert!(body == payload(SIZE));
    };

    let (mut client, mut peer) = (server.connect(), backend.accept());
    let sender = thread::spawn(move || peer.write_all(&payload(SIZE)).map(|()| read_rest(&mut peer)));
    download(&mut client);
    client.write_all(b"thanks").unwrap();
    client.half_close();
    assert_eq!(sender.join().unwrap().unwrap(), (b"thanks".to_vec(), true));

    // The file server reads these key updates only after the download.
    let mut client = Offer::new().name("files").connect(server.address()).unwrap();
    client.write_all(b"GET /file HTTP/1.1\r\nHost: files\r\n\r\n").unwrap();
    http::read_head(&mut client).unwrap();
    download(&mut client);
    client.write_all(b"HEAD /file HTTP/1.1\r\nHost: files\r\n\r\n").unwrap();
    assert_eq!(http::content_length(&http::read_head(&mut client).unwrap()), SIZE);
}

fn a_stalled_client_holds_up_nobody_and_times_out(mode: Mode) {
    with_enough_time(|factor| {
        let backend = Backend::new();
        let server =
            mode.serve(&format!("timeouts.idle = '{}s'", wait_limit().as_secs() / 40 + 2 * factor), &backend.setting());
        let (mut stalled, mut flood) = (server.connect(), backend.accept());
        stalled.half_close();
        let flood = thread::spawn(move || while flood.write_all(&[0; 1 << 16]).is_ok() {});
        let (mut client, peer) = (server.connect(), backend.accept());
        thread::spawn(move || std::io::copy(&mut &peer, &mut &peer));
        server.wait_until("the stalled one times out", || {
            client.echo(b"ping");
            server.metric("ringbolt_connections_ended_total idle_timeout") == 1.0
        });
        flood.join().unwrap();
        assert!(!stalled.read_rest().1);
        client.echo(b"ping");
    });
}

fn a_file_arrives_whole_or_without_close_notify(mode: Mode) {
    let (folder, contents) = (Folder::new(), payload(3 << 20));
    folder.write("www/whole", &contents);
    let shrinking = std::fs::File::create(folder.path("www/shrinking")).unwrap();
    shrinking.set_len(1 << 30).unwrap();
    let server = mode.serve_in(folder, "", "root = 'www'");
    for suite in [TLS12, TLS13] {
        let mut client = Offer::of(suite).connect(server.address()).unwrap();
        client
            .write_all(b"GET /whole HTTP/1.1\r\nHost: a\r\n\r\nGET /whole HTTP/1.0\r\nRange: bytes=7-\r\n\r\n")
            .unwrap();
        let (replies, is_clean) = client.read_rest();
        let mut rest = &replies[..];
        http::read_head(&mut rest).unwrap();
        assert!(is_clean && rest.starts_with(&contents) && replies.ends_with(&contents[7..]));
    }
    let mut client = server.connect();
    client.write_all(b"GET /shrinking HTTP/1.0\r\n\r\n").unwrap();
    client.read_exact(&mut [0; 1000]).unwrap();
    shrinking.set_len(10).unwrap();
    assert!(!client.read_rest().1);
    server.wait_for_metric("ringbolt_connections_ended_total file_failed", 1);
    assert!(!mode.needs_kernel || server.metric("ringbolt_bytes_total sendfile") > 12e6);
}

fn an_overwritten_file_never_looks_whole(mode: Mode) {
    const SIZE: u64 = 64 << 20;
    let folder = Folder::new();
    let file = std::fs::File::create(folder.write("www/image", "")).unwrap();
    file.set_len(SIZE).unwrap();
    let server = mode.serve_in(folder, "", "root = 'www'");
    for restores_time in [false, true] {
        let mut client = server.connect();
        client.write_all(b"GET /image HTTP/1.0\r\n\r\n").unwrap();
        client.read_exact(&mut [0; 1000]).unwrap();
        let modified = file.metadata().unwrap().modified().unwrap();
        std::os::unix::fs::FileExt::write_all_at(&file, b"new", SIZE - 3).unwrap();
        if restores_time {
            file.set_modified(modified).unwrap();
        }
        let (rest, is_clean) = client.read_rest();
        assert!(!is_clean && (rest.len() as u64) < SIZE - 1000);
    }
}

fn a_chmod_or_chown_leaves_a_download_alone(mode: Mode) {
    const SIZE: usize = 12 << 20;
    let folder = Folder::new();
    let path = folder.write("www/image", payload(SIZE));
    let server = mode.serve_in(folder, "", "root = 'www'\nsend_buffer = 65536");
    let mut client = server.connect();
    socket2::SockRef::from(&client.socket).set_recv_buffer_size(200_000).unwrap();
    client.write_all(b"GET /image HTTP/1.0\r\n\r\n").unwrap();
    http::read_head(&mut client).unwrap();
    let chmod = |mode| std::fs::set_permissions(&path, PermissionsExt::from_mode(mode)).unwrap();
    let chown = || std::os::unix::fs::chown(&path, Some(path.metadata().unwrap().uid()), None).unwrap();
    let changes: [&dyn Fn(); 4] = [&|| chmod(0o664), &|| chmod(0o664), &chown, &|| chmod(0o644)];
    let mut body = vec![0; SIZE];
    for (change, part) in changes.iter().zip(body.chunks_mut(SIZE / 4)) {
        change();
        client.read_exact(part).unwrap();
    }
    assert!(body == payload(SIZE) && client.read_rest() == (vec![], true));
}

/// Unread tickets would turn the client's close into a reset.
fn a_client_that_never_reads_loses_no_tail(mode: Mode) {
    let backend = Backend::new();
    let server = mode.serve("", &backend.setting());
    // The first byte leaves with the handshake's last record, so that the client never seems silent.
    let mut client = Offer::new().over(TcpStream::connect(server.address()).unwrap());
    client.write_all(&[0]).unwrap();
    let mut client = client.handshake().unwrap();
    let mut peer = backend.accept();
    peer.read_exact(&mut [0]).unwrap();
    // A second client, which sends nothing, gets its ticket after the first one's would have been due.
    server.connect().socket.peek(&mut [0]).unwrap();
    let reader = thread::spawn(move || read_rest(&mut peer));
    client.write_all(&payload(2 << 20)).unwrap();
    drop(client);
    assert!(reader.join().unwrap() == (payload(2 << 20), true));
}

fn a_killed_server_resets_its_backends(mode: Mode) {
    let (server, _client, mut peer) = mode.pair("");
    server.signal(rustix::process::Signal::KILL);
    assert_eq!(read_rest(&mut peer), (vec![], false));
}
