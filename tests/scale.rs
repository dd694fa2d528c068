//! Large configurations, large files and bursts of streams, and the privileged helper that reads many files.

mod support;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process};
use support::frames::{Frames, RST_STREAM};
use support::{Backend, EchoBackend, Folder, Offer, Ringbolt};

#[test]
fn a_file_over_its_limit_is_refused_by_name() {
    let folder = Folder::new();
    let refusal = |arguments: &str| {
        let output = folder.command(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    };
    // The file is sparse, and far too large to read.
    File::create(folder.path("huge")).unwrap().set_len(1 << 36).unwrap();
    assert!(refusal("check --config huge").contains("huge: it is larger than 16 MiB"));
    for (top, listener, mebibytes) in [
        ("", "certs = ['huge']", 4),
        ("", "certs = ['/dev/zero']", 4),
        ("", "certs = [{ cert = 'site.pem', key = 'huge' }]", 4),
        ("", "certs = [{ cert = 'site.pem', passphrase_file = 'huge' }]", 1),
        ("", "client_ca = 'huge'", 16),
        ("", "client_ca = 'site.pem'\nclient_crl = 'huge'", 64),
        ("sessions.ticket_key_file = 'huge'", "", 1),
    ] {
        folder.configure(top, &format!("{listener}\nbackends = ['127.0.0.1:1']"));
        let text = refusal("check --config ringbolt.toml");
        assert!(text.contains("huge") || text.contains("/dev/zero"), "{text}");
        assert!(text.contains(&format!("larger than {mebibytes} MiB")), "{text}");
    }
}

/// Returns a field of the process's `stat`, numbered as in proc_pid_stat(5).
fn stat(pid: u32, field: usize) -> u64 {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    text.rsplit_once(") ").unwrap().1.split(' ').nth(field - 3).unwrap().parse().unwrap()
}

#[test]
fn ten_thousand_routes_make_a_small_scrape_and_a_quiet_old_process() {
    const ROUTES: usize = 10_000;
    const CLIENTS: usize = 3;
    let hung = Backend::new();
    let folder = Folder::new();
    // Each route has a backend of its own, which is missing, so that it has a series of failures too.
    let route = |number| {
        let socket = folder.path(&format!("{number}")).display().to_string();
        format!("[[listener.route]]\nnames = ['site{number}.example.test']\nbackends = ['unix:{socket}']\n")
    };
    let routes: String = (0..ROUTES).map(route).collect();
    let server = folder.serve("shards = 4", &format!("tls = false\nmode = 'http'\n{}\n{routes}", hung.setting()));
    for _ in 0..CLIENTS {
        let mut client = TcpStream::connect(server.address()).unwrap();
        let mut reader = client.try_clone().unwrap();
        let replies = std::thread::spawn(move || reader.read_to_end(&mut Vec::new()));
        for number in 0..ROUTES {
            let close = if number + 1 == ROUTES { "Connection: close\r\n" } else { "" };
            let request = format!("GET / HTTP/1.1\r\nHost: site{number}.example.test\r\n{close}\r\n");
            client.write_all(request.as_bytes()).unwrap();
        }
        replies.join().unwrap().unwrap();
    }
    let check_scrape = || {
        let scrape = server.admin("/metrics");
        assert!(scrape.len() < 10_000_000, "the scrape has {} bytes", scrape.len());
        let each = format!("}} {CLIENTS}");
        let counted =
            scrape.lines().filter(|line| line.starts_with("ringbolt_requests_total") && line.ends_with(&each));
        assert_eq!(counted.count(), ROUTES);
    };
    check_scrape();
    assert_eq!(server.metric("ringbolt_request_duration_seconds_count"), (CLIENTS * ROUTES) as f64);

    let mut waiting = TcpStream::connect(server.address()).unwrap();
    waiting.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    let _peer = hung.accept();
    let old = server.pid();
    assert!(server.upgrade());
    check_scrape();
    let ticks = || stat(old, 14) + stat(old, 15);
    let (before, began) = (ticks(), Instant::now());
    // This is the time that is measured, and no wait for an event.
    std::thread::sleep(Duration::from_secs(3));
    let cores =
        (ticks() - before) as f64 / rustix::param::clock_ticks_per_second() as f64 / began.elapsed().as_secs_f64();
    assert!(cores < 0.05, "the idle old process takes {cores} of a core");
    assert_eq!(server.metric("ringbolt_connections_draining"), 1.0);
}

#[test]
fn memory_returns_after_a_few_connections_with_many_streams() {
    const CANCEL: u32 = 8;
    let folder = Folder::new();
    folder.write("www/small", "small");
    let uploads = "[[listener.route]]\npaths = ['/upload']\nbackends = ['127.0.0.1:1']\nbuffer_uploads = true";
    let server = folder.serve("shards = 1", &format!("mode = 'http'\nroot = 'www'\n{uploads}"));
    // A scrape would call the allocator, and so might release memory by itself.
    let resident = || stat(server.pid(), 24) * rustix::param::page_size() as u64;
    let mut clients: Vec<_> = (0..48).map(|_| Frames::connect(&server)).collect();
    clients.iter_mut().for_each(|client| assert_eq!(client.fetch("/small"), "small"));
    let before = resident();

    // No body comes, so every stream waits and keeps its large head.
    let value = "v".repeat(126);
    let fields = [("x-padding", value.as_str()); 90];
    let mut streams = Vec::new();
    for client in &mut clients {
        streams = (0..40).map(|_| client.open("POST", "/upload", &fields, 0)).collect();
        client.ping();
    }
    let growth = resident().saturating_sub(before);
    assert!(growth > 16 << 20, "the streams take only {growth} bytes, which is too little to measure");
    for client in &mut clients {
        streams.iter().for_each(|&stream| client.send(RST_STREAM, 0, stream, &CANCEL.to_be_bytes()));
        client.ping();
    }
    let has_returned = support::eventually(|| resident() < before + growth / 2);
    assert!(has_returned, "{} of {growth} bytes are still resident", resident() - before);
    clients.iter_mut().for_each(Frames::ping);
}

#[test]
#[ignore = "needs root"]
fn a_new_file_among_many_is_served_after_the_drop_as_root() {
    let backend = EchoBackend::new();
    let folder = Folder::new();
    // The helper is asked about these in more than one batch.
    for number in 0..2100 {
        folder.issue(&format!("certs.d/{number}.pem"), &format!("{number}.test"));
    }
    let server = folder.serve("user = 'nobody'", &format!("certs = ['certs.d']\n{}", backend.setting()));
    let added = server.folder.issue("certs.d/new.pem", "new.test");
    server.wait_for_log("reloaded certificates");
    assert_eq!(Offer::new().name("new.test").connect(server.address()).unwrap().certificate(), added);
    assert_eq!(server.metric("ringbolt_certificates"), 2101.0);
}

#[test]
#[ignore = "needs root"]
fn a_dead_helper_is_reported_as_root() {
    let backend = EchoBackend::new();
    let server = Ringbolt::start("user = 'nobody'", &backend.setting());
    assert_eq!(server.metric("ringbolt_privileged_helper_up"), 1.0);
    let is_child = |pid: &i32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.contains(&format!("\nPPid:\t{}\n", server.pid()))
    };
    let mut pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    kill_process(Pid::from_raw(pids.find(is_child).unwrap()).unwrap(), Signal::KILL).unwrap();
    server.wait_for_log("the privileged helper has died");
    assert!(server.admin("/metrics").contains("\nringbolt_privileged_helper_up 0\n"));
    server.connect().echo(b"still served");
}

#[test]
#[ignore = "needs root"]
fn a_lack_of_descriptors_is_not_blamed_on_the_helper_as_root() {
    let backend = EchoBackend::new();
    let server = Ringbolt::start("user = 'nobody'", &backend.setting());
    // Without CAP_SYS_RESOURCE, only the server's own user may change its limits.
    let Rlimit { maximum, .. } = rustix::process::getrlimit(Resource::Nofile);
    let set_soft_limit = |limit: u64| {
        let arguments =
            format!("--reuid=65534 --regid=65534 --clear-groups prlimit --pid {} --nofile={limit}:", server.pid());
        assert!(server.folder.command_of("setpriv", &arguments).status().unwrap().success());
    };
    set_soft_limit(3);
    assert!(!server.reload());
    assert!(server.log().contains("Too many open files") && !server.log().contains("helper"), "{}", server.log());
    set_soft_limit(maximum.unwrap());
    assert!(server.reload(), "{}", server.log());
}
