//! The kernel really carries the traffic, and safely. On a kernel without TLS these fail; they never skip.

mod support;

use std::collections::HashSet;
use std::io::{Read, Write};

use support::*;

fn serve(folder: Folder, top: &str, listener: &str) -> Ringbolt {
    let server = folder.serve(&format!("shards = 1\n{top}"), listener);
    assert_eq!(server.metric("ringbolt_ktls_available"), 1.0, "this kernel has no TLS");
    server
}

fn echoing(top: &str) -> (Ringbolt, EchoBackend) {
    let backend = EchoBackend::new();
    (serve(Folder::new(), top, &backend.setting()), backend)
}

fn can_rekey(server: &Ringbolt) -> bool {
    !server.log().contains("cannot change keys")
}

fn number_after(text: &str, name: &str) -> u64 {
    text.split(name).nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
#[ignore = "needs kernel TLS"]
fn kernel_tls_carries_every_cipher_both_ways() {
    let (server, _backend) = echoing("ktls = 'always'");
    let offloaded = || {
        ["TlsTxSw", "TlsRxSw"].map(|name| number_after(&std::fs::read_to_string("/proc/net/tls_stat").unwrap(), name))
    };
    for suite in SUITES {
        let before = offloaded();
        Offer::of(suite).connect(server.address()).unwrap().echo(b"x").echo(&payload(300_000));
        assert!(offloaded().iter().zip(before).all(|(&now, before)| now > before), "{suite:?}");
    }
    assert_eq!(server.metric("ringbolt_ktls_offloads_total"), 6.0);
    assert!(server.metric("ringbolt_bytes_total direction=\"out\" splice") > 0.0);
}

#[test]
#[ignore = "needs kernel TLS"]
fn kernel_tls_repeats_no_nonce_that_rustls_has_used() {
    let (server, _backend) = echoing("ktls_threshold = 1000");
    for (count, small_records) in (1..).zip(20..30) {
        let mut client = Offer::of(TLS12).connect(server.address()).unwrap();
        client.wire = Some(Vec::new());
        for size in std::iter::repeat_n(1, small_records).chain([1000]).chain([1; 70]) {
            client.echo(&payload(size));
        }
        assert_eq!(server.metric("ringbolt_ktls_offloads_total"), f64::from(count));
        // TLS 1.2 sends eight bytes of each record's nonce in the clear.
        let (wire, mut nonces, mut at) = (client.wire.unwrap(), HashSet::new(), 0);
        while at < wire.len() {
            assert!(nonces.insert(&wire[at + 5..at + 13]), "a nonce was used twice");
            at += 5 + usize::from(u16::from_be_bytes([wire[at + 3], wire[at + 4]]));
        }
        assert!(nonces.len() > 90);
    }
}

#[test]
#[ignore = "needs kernel TLS"]
fn kernel_tls_in_auto_waits_for_bulk_and_survives_key_updates_on_any_kernel() {
    let (server, _backend) = echoing("");
    let mut client = server.connect();
    client.echo(&payload(10_000));
    assert_eq!(server.metric("ringbolt_ktls_offloads_total") + server.metric("ringbolt_ktls_fallbacks_total"), 0.0);
    // Some of these fall just before the hand-over, when rustls has not yet sent its answer.
    for _ in 0..30 {
        client.tls.refresh_traffic_keys().unwrap();
        client.echo(&payload(20_000));
    }
    if can_rekey(&server) {
        assert!(
            server.metric("ringbolt_ktls_rekeys_total \"in\"") > 10.0
                && server.metric("ringbolt_ktls_rekeys_total \"out\"") > 10.0
        );
    } else {
        assert_eq!(server.metric("ringbolt_ktls_fallbacks_total no_rekey"), 1.0);
    }
}

#[test]
#[ignore = "needs kernel TLS"]
fn kernel_tls_answers_a_key_update_behind_a_full_send_buffer_or_says_why_not() {
    let backend = Backend::new();
    let server = serve(Folder::new(), "ktls = 'always'", &format!("{}\nsend_buffer = 16384", backend.setting()));
    let (mut client, mut peer) = (server.connect(), backend.accept());
    let sender = std::thread::spawn(move || peer.write_all(&payload(4 << 20)));
    server.wait_until("the sockets are full", || server.metric("ringbolt_bytes_total \"out\"") > 50_000.0);
    client.tls.refresh_traffic_keys().unwrap();
    client.flush().unwrap();
    if can_rekey(&server) {
        assert!(client.read_rest() == (payload(4 << 20), true));
        assert_eq!(server.metric("ringbolt_ktls_rekeys_total"), 2.0);
    } else {
        server.wait_for_log("only from Linux 6.14");
        assert!(!client.read_rest().1);
    }
    let _ = sender.join().unwrap();
}

#[test]
#[ignore = "needs kernel TLS"]
fn kernel_tls_cuts_off_a_flood_of_key_updates() {
    let (server, _backend) = echoing("ktls = 'always'");
    let mut client = server.connect();
    client.echo(b"x");
    (0..100).for_each(|_| client.tls.refresh_traffic_keys().unwrap());
    assert!(client.try_echo(b"x").is_err());
    server.wait_for_metric(
        if can_rekey(&server) {
            "ringbolt_connections_ended_total flood"
        } else {
            "ringbolt_connections_ended_total kernel_tls"
        },
        1,
    );
}

#[test]
#[ignore = "needs kernel TLS"]
fn kernel_tls_never_passes_the_record_limit() {
    let (server, _backend) = echoing("ktls = 'always'\nktls_records_per_key = 256");
    let records_until_it_ends = |suite| {
        let mut client = Offer::of(suite).connect(server.address()).unwrap();
        (0..600).take_while(|_| client.try_echo(&[0; 16 << 10]).is_ok()).count()
    };
    let mut chatty = Offer::of(TLS12).connect(server.address()).unwrap();
    assert!((0..600).all(|_| chatty.try_echo(b"x").is_ok()), "small records take few blocks");
    assert!((100..256).contains(&records_until_it_ends(TLS12)));
    server.wait_for_metric("ringbolt_connections_ended_total key_exhausted", 1);
    if can_rekey(&server) {
        assert_eq!(records_until_it_ends(TLS13), 600);
        assert!(server.metric("ringbolt_ktls_rekeys_total") >= 2.0);
    } else {
        assert!(records_until_it_ends(TLS13) < 256);
    }
}

#[test]
#[ignore = "needs kernel TLS and strace"]
fn kernel_tls_sends_a_large_file_without_reading_it() {
    const SIZE: u64 = 100_000_000;
    let folder = Folder::new();
    std::fs::File::create(folder.write("www/large", "")).unwrap().set_len(SIZE).unwrap();
    folder.configure("shards = 1\nktls_without_rekey = true", "root = 'www'");
    let mut strace = std::process::Command::new("strace");
    strace.current_dir(folder.path("")).args(["-ff", "-qq", "-s0", "-o", "trace", "--seccomp-bpf", "-e"]);
    strace.arg("trace=read,readv,pread64,preadv,preadv2,write,writev,sendto,sendmsg,sendfile,mmap");
    strace.args([env!("CARGO_BIN_EXE_ringbolt"), "serve", "--config", "ringbolt.toml"]);
    let mut server = folder.launch(strace);
    let mut client = server.connect();
    client.write_all(b"GET /large HTTP/1.0\r\n\r\n").unwrap();
    assert!((SIZE..SIZE + 500).contains(&std::io::copy(&mut Read::by_ref(&mut client), &mut std::io::sink()).unwrap()));
    drop(client);
    server.signal(rustix::process::Signal::TERM);
    assert!(server.exit_status().success());

    let files = std::fs::read_dir(server.folder.path(""))
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let calls: String = files.filter(|name| name.starts_with("trace.")).map(|name| server.folder.read(&name)).collect();
    let (mut by_sendfile, mut by_copying) = (0, 0);
    for (call, result) in calls.lines().filter_map(|line| line.rsplit_once(" = ")) {
        assert!(!(call.starts_with("mmap") && call.contains(&format!(", {SIZE},"))), "the file was mapped");
        *(if call.starts_with("sendfile") { &mut by_sendfile } else { &mut by_copying }) += result.parse().unwrap_or(0);
    }
    assert!(
        by_sendfile == SIZE - 1 && by_copying < 1_000_000,
        "{by_sendfile} by sendfile, {by_copying} through user space"
    );
}

/// Linux 6.1 drops what does not fit the pipe when it splices out of a kernel TLS socket.
#[test]
#[ignore = "needs kernel TLS"]
fn kernel_tls_never_splices_an_upload() {
    let backend = Backend::new();
    let server = serve(Folder::new(), "ktls = 'always'", &backend.setting());
    let mut client = Offer::of(TLS12).connect(server.address()).unwrap();
    let mut peer = backend.accept();
    let upload = payload(8 << 20);
    let reader = std::thread::spawn(move || {
        let mut received = Vec::new();
        peer.read_to_end(&mut received).map(|_| received).unwrap()
    });
    let mut rest = &upload[..];
    for size in (1..65_536).step_by(7919).cycle() {
        let Some(piece) = rest.split_off(..size.min(rest.len())).filter(|piece| !piece.is_empty()) else { break };
        client.write_all(piece).unwrap();
    }
    client.half_close();
    assert!(reader.join().unwrap() == upload);
    assert_eq!(server.metric("ringbolt_ktls_offloads_total"), 1.0);
    assert_eq!(server.metric("ringbolt_bytes_total direction=\"in\" splice"), 0.0);
}

/// This needs no kernel TLS. Its name makes it run on Linux 6.1 too, where the shard has another way to wait.
#[test]
#[ignore = "needs kernel TLS"]
fn kernel_tls_leaves_an_idle_shard_out_of_iowait() {
    let (server, _backend) = echoing("");
    server.connect().echo(b"x");
    let blocked = || number_after(&std::fs::read_to_string("/proc/stat").unwrap(), "procs_blocked");
    server.wait_until("no task waits for I/O, many times in a row", || (0..200).all(|_| blocked() == 0));
}
