//! No client takes more than its share of descriptors, memory or a shard's time.

use std::fs::{self, File};

use rustix::process::Signal;

use crate::browser::{Browser, request};
use crate::support::{Folder, Offer, Ringbolt, payload};
use crate::{HUGE, site};

#[test]
fn the_cache_holds_no_more_descriptors_than_its_limit() {
    let server = site("shards = 1\nlimits.cached_files = 4", "");
    let mut browser = Browser::of(&server);
    browser.get("/a.txt", &[]);
    let before = server.metric("process_open_fds");
    for name in 0..40 {
        server.folder.write(&format!("www/{name}"), payload(20_000));
        assert_eq!(browser.get(&format!("/{name}"), &[]).status, 200);
    }
    // The scrape has descriptors of its own.
    server.wait_until("the rest are closed", || server.metric("process_open_fds") <= before + 4.0 + 2.0);
}

fn site_with_few_descriptors(listener: &str) -> Ringbolt {
    let folder = Folder::new();
    folder.write("www/a.txt", "alpha");
    folder.configure("shards = 1", &format!("root = 'www'\n{listener}"));
    let mut bash = std::process::Command::new("bash");
    let script = "ulimit -n 256; exec \"$0\" serve -c ringbolt.toml";
    bash.current_dir(folder.path("")).args(["-c", script, env!("CARGO_BIN_EXE_ringbolt")]);
    folder.launch(bash)
}

#[test]
fn lookups_that_come_all_at_once_never_take_the_last_descriptors() {
    let server = site_with_few_descriptors("precompressed = true");
    for name in ["big", "big.br", "big.gz", "big.zst"] {
        server.folder.write(&format!("www/{name}"), payload(20_000));
    }
    let limit = server.metric("ringbolt_connections_limit") as usize;
    let mut browsers: Vec<_> = (0..limit).map(|_| Browser::of(&server)).collect();
    // Each spelling of the path is a lookup of its own.
    let ask = |dots: usize| request("HEAD", &format!("/{}big", "./".repeat(dots)), &[]);
    at_once(&server, || {
        for (number, browser) in browsers.iter_mut().enumerate() {
            browser.send((0..5).map(|round| ask(round * limit + number)).collect::<String>());
        }
    });
    for browser in &mut browsers {
        (0..5).for_each(|_| assert_eq!(browser.head().status, 200, "{}", server.log()));
    }
}

/// The server finds all that `send` sends in one turn.
fn at_once(server: &Ringbolt, send: impl FnOnce()) {
    let is_stopped =
        |thread: fs::DirEntry| fs::read_to_string(thread.path().join("stat")).is_ok_and(|stat| stat.contains(") T "));
    server.signal(Signal::STOP);
    server.wait_until("it has stopped", || {
        fs::read_dir(format!("/proc/{}/task", server.pid())).unwrap().flatten().all(is_stopped)
    });
    send();
    server.signal(Signal::CONT);
}

#[test]
fn a_client_that_pipelines_lets_others_have_their_turn() {
    let server = site("shards = 1\nlog.access = 'access.log'", "");
    let (mut eager, mut other) = (Browser::of(&server), Browser::of(&server));
    for browser in [&mut eager, &mut other] {
        assert_eq!(browser.get("/a.txt", &[]).status, 200);
    }
    at_once(&server, || {
        eager.send(request("GET", "/a.txt", &[]).repeat(150));
        other.send(request("HEAD", "/a.txt", &[]));
    });
    server.wait_until("all are logged", || server.folder.read("access.log").lines().count() == 153);
    let place = server.folder.read("access.log").lines().position(|line| line.contains("HEAD")).unwrap();
    assert!(place < 50, "it came after {place} others");
}

#[test]
fn downloads_of_different_files_never_take_the_last_descriptors() {
    let server = site_with_few_descriptors("send_buffer = 4096");
    let limit = server.metric("ringbolt_connections_limit") as usize;
    let mut browsers: Vec<_> = (0..limit - 10).map(|_| Browser::of(&server)).collect();
    let mut ask =
        |number: usize, name: usize| browsers[number].send(request("GET", &format!("/{name}"), &[])).head().status;
    let statuses = (0..limit - 13).map(|name| {
        File::create(server.folder.path(&format!("www/{name}"))).unwrap().set_len(HUGE).unwrap();
        ask(name, name)
    });
    assert_eq!(statuses.collect::<Vec<_>>(), [vec![200; 26], vec![503; limit - 13 - 26]].concat());
    assert_eq!(ask(limit - 12, 0), 200, "a file that is open already needs no other descriptor");
    assert_eq!(browsers[limit - 11].get("/a.txt", &[]).text(), (200, "alpha"));
    assert!(Offer::new().connect(server.address()).is_err());
    server.wait_for_log("no descriptor is left for another download");
    assert_eq!(server.metric("ringbolt_accept_errors_total"), 0.0);

    browsers.clear();
    server.wait_for_metric("ringbolt_connections_open", 0);
    assert_eq!(Browser::of(&server).send(request("GET", "/30", &[])).head().status, 200);
}

#[test]
fn a_client_that_pipelines_and_does_not_read_leaves_little_with_us() {
    for size in [1000, 15_000] {
        let server = site("shards = 1", "send_buffer = 16384");
        server.folder.write("www/b", payload(size));
        let mut browser = Browser::of(&server);
        let count = 1_500_000 / size;
        browser.send(request("GET", "/b", &[]).repeat(count.min(400)));
        // What the server has made, less what is in its socket and in ours.
        let socket = &browser.0.get_ref().socket;
        let kept = || {
            let made = server.metric("ringbolt_bytes_total \"out\"");
            (made, made - (unsent(socket) + rustix::io::ioctl_fionread(socket).unwrap()) as f64)
        };
        let mut last = (0.0, 0.0);
        server.wait_until("it has stalled, with little kept", || {
            std::mem::replace(&mut last, kept()) == last && last.0 > 30_000.0 && last.1 < 6000.0
        });
        (0..count.min(400)).for_each(|_| assert!(browser.reply().body == payload(size)));
    }
}

/// The send queue at the other end of `socket`.
fn unsent(socket: &std::net::TcpStream) -> u64 {
    let [own, other] = [socket.local_addr(), socket.peer_addr()].map(|end| format!(":{:04X}", end.unwrap().port()));
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    let mut rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let row = rows.find(|row| row[1].ends_with(&other) && row[2].ends_with(&own)).unwrap();
    u64::from_str_radix(&row[4][..8], 16).unwrap()
}
