//! Mixed load, aborting clients and a dying backend, through 200 reloads and 30 upgrades that move the connections.
//! `scripts/soak` runs it.

#[path = "../support/mod.rs"]
mod support;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use support::frames::{Bodies, Frames};
use support::*;

const RELOADS: u32 = 200;
const UPGRADES: u32 = 30;
/// These connections are open from the first upgrade to the last.
const HELD: usize = 200;
const FILE: usize = 3 << 20;

type ClientKind = fn(&Offer, SocketAddr, &mut Rng, &[u8]);
const CLIENT_KINDS: [ClientKind; 9] =
    [short_echo, short_echo, long_echo, download, abort, dying_backend, slow_echo, slow_downloads, http2_downloads];

fn main() {
    let length = Duration::from_secs(std::env::args().nth(1).map_or(600, |seconds| seconds.parse().unwrap()));
    let folder = Folder::new();
    let healthy = EchoBackend::new();
    let dying = SocketAddr::from(([127, 0, 0, 9], free_port()));
    thread::spawn(move || live_and_die(dying));
    folder.write("www/file", payload(FILE));
    folder.write("www/small", "small");
    let routes = format!(
        "[[listener.route]]\nnames = ['files']\nroot = 'www'\n[[listener.route]]\nnames = ['web']\nmode = 'http'\nroot = 'www'\n\
         [[listener.route]]\nnames = ['dying']\nbackends = ['{dying}']"
    );
    // The cache is bounded, but would take longer than this run to fill at its usual size.
    folder.configure(
        "log.access = '/dev/null'\nsessions.cache_size = 100",
        &format!("{}\nhealth_check = true\n{routes}", healthy.setting()),
    );
    let command = folder.command_of(&std::env::var("RINGBOLT").unwrap(), "serve --config ringbolt.toml");
    let server = folder.launch(command);

    let mut connections = under_load(&server, || (0..5).for_each(|_| reload_after(&server, length / RELOADS)));
    let began = at_rest(&server, "after warming up");
    let mut held: Vec<_> = (0..HELD).map(|_| server.connect()).collect();
    let mut held_http2: Vec<_> = (0..HELD / 4).map(|_| http2(&Offer::new(), server.address())).collect();
    let mut pids = Vec::new();
    // The upgrades come early, so that the last process has time to show a leak.
    connections += under_load(&server, || {
        for number in 0..RELOADS {
            reload_after(&server, length / RELOADS);
            if number < 3 * UPGRADES && number % 3 == 0 {
                pids.push(server.pid());
                assert!(server.upgrade(), "{}", server.log());
            }
            for client in &mut held {
                client.echo(&fastrand::u128(..).to_be_bytes());
            }
            for frames in &mut held_http2 {
                let stream = frames.get("/small");
                let mut bodies = Bodies::new();
                while frames.read_into(&mut bodies).is_none() {}
                assert_eq!(bodies[&stream], b"small");
            }
        }
    });
    server.wait_until("every old process has exited", || !pids.iter().any(|&pid| is_running(pid)));
    let moves = server.metric("ringbolt_connections_moved_total");
    assert!(moves >= f64::from(UPGRADES) * (HELD + HELD / 4) as f64, "only {moves} connections have moved");
    drop((held, held_http2));
    let ended = at_rest(&server, "at the end");
    println!(
        "{connections} connections, {RELOADS} reloads and {UPGRADES} upgrades with {moves} moves; every transfer to a healthy backend was intact"
    );
    // Disk workers start on demand, so their number differs a little from process to process.
    assert!(ended[0] <= began[0] * 1.25 && ended[1] == began[1] && ended[2] <= began[2] + 2.0, "something has leaked");
}

fn reload_after(server: &Ringbolt, pause: Duration) {
    thread::sleep(pause);
    server.folder.issue("site.pem", "localhost");
    assert!(server.reload(), "{}", server.log());
}

/// Returns the number of connections made.
fn under_load(server: &Ringbolt, action: impl FnOnce()) -> usize {
    let stop = AtomicBool::new(false);
    let connections = AtomicUsize::new(0);
    let address = server.address();
    let bytes = payload(FILE);
    thread::scope(|scope| {
        for (seed, run_client) in (0..).zip(CLIENT_KINDS) {
            let stop = &stop;
            let connections = &connections;
            let bytes = &bytes;
            scope.spawn(move || {
                let mut random = Rng::with_seed(seed);
                let mut offer = Offer::new();
                while !stop.load(SeqCst) {
                    if random.u8(..4) == 0 {
                        offer = Offer::of(if random.bool() { TLS12 } else { TLS13 });
                    }
                    run_client(&offer, address, &mut random, bytes);
                    connections.fetch_add(1, SeqCst);
                    thread::sleep(Duration::from_millis(random.u64(..40)));
                }
            });
        }
        let acted = std::panic::catch_unwind(std::panic::AssertUnwindSafe(action));
        stop.store(true, SeqCst);
        acted.unwrap();
    });
    connections.into_inner()
}

/// Memory, descriptors and threads. The least of several looks, since a health check or scrape comes and goes.
fn at_rest(server: &Ringbolt, when: &str) -> [f64; 3] {
    server.wait_for_metric("ringbolt_connections_open", 0);
    let mut least = [f64::MAX; 3];
    for _ in 0..10 {
        thread::sleep(Duration::from_millis(300));
        let names = ["process_resident_memory_bytes", "process_open_fds", "process_threads"];
        least = std::array::from_fn(|index| least[index].min(server.metric(names[index])));
    }
    println!("{when}: {:.1} MiB, {} descriptors, {} threads", least[0] / f64::from(1 << 20), least[1], least[2]);
    least
}

fn short_echo(offer: &Offer, address: SocketAddr, random: &mut Rng, bytes: &[u8]) {
    offer.connect(address).unwrap().echo(&bytes[..random.usize(1..5000)]);
}

fn long_echo(offer: &Offer, address: SocketAddr, random: &mut Rng, bytes: &[u8]) {
    let mut client = offer.connect(address).unwrap();
    client.echo(&bytes[random.usize(..FILE)..]).half_close();
    assert_eq!(client.read_rest(), (vec![], true));
}

fn download(offer: &Offer, address: SocketAddr, random: &mut Rng, bytes: &[u8]) {
    let mut client = offer.clone().name("files").connect(address).unwrap();
    let start = random.usize(..FILE);
    client.write_all(format!("GET /file HTTP/1.0\r\nRange: bytes={start}-\r\n\r\n").as_bytes()).unwrap();
    let (reply, is_clean) = client.read_rest();
    assert!(is_clean && reply.ends_with(&bytes[start..]), "a download is damaged");
}

/// This lasts long enough to be moved with a record half sent and a reply unread.
fn slow_echo(offer: &Offer, address: SocketAddr, random: &mut Rng, bytes: &[u8]) {
    let mut client = offer.connect(address).unwrap();
    for piece in bytes.chunks(random.usize(1000..30_000)).take(20) {
        client.tls.writer().write_all(piece).unwrap();
        let mut wire = Vec::new();
        while client.tls.write_tls(&mut wire).unwrap() > 0 {}
        let (first, second) = wire.split_at(random.usize(..wire.len()));
        for part in [first, second] {
            client.socket.write_all(part).unwrap();
            thread::sleep(Duration::from_millis(random.u64(..100)));
        }
        let mut echoed = vec![0; piece.len()];
        client.read_exact(&mut echoed).unwrap();
        assert!(echoed == piece, "an echo is damaged");
    }
}

/// This asks for the file three times at once and reads slowly, so that downloads are moved in the middle.
fn slow_downloads(offer: &Offer, address: SocketAddr, random: &mut Rng, bytes: &[u8]) {
    let mut client = offer.clone().name("files").connect(address).unwrap();
    client.write_all(&b"GET /file HTTP/1.1\r\nHost: files\r\n\r\n".repeat(3)).unwrap();
    for _ in 0..3 {
        http::read_head(&mut client).unwrap();
        for piece in bytes.chunks(FILE / 8) {
            thread::sleep(Duration::from_millis(random.u64(..150)));
            let mut received = vec![0; piece.len()];
            client.read_exact(&mut received).unwrap();
            assert!(received == piece, "a download is damaged");
        }
    }
}

fn http2(offer: &Offer, address: SocketAddr) -> Frames {
    let mut frames = Frames::over(offer.clone().name("web").alpn(&["h2"]).connect(address).unwrap());
    frames.authority = "web";
    frames.widen_windows();
    frames
}

/// This is [`slow_downloads`] on three streams. A GOAWAY fails it.
fn http2_downloads(offer: &Offer, address: SocketAddr, random: &mut Rng, bytes: &[u8]) {
    let mut frames = http2(offer, address);
    let (streams, mut bodies) = ([(); 3].map(|()| frames.get("/file")), Bodies::new());
    for _ in streams {
        while frames.read_into(&mut bodies).is_none() {
            thread::sleep(Duration::from_millis(random.u64(..5)));
        }
    }
    assert!(streams.iter().all(|stream| bodies[stream] == bytes), "a download is damaged");
}

fn abort(offer: &Offer, address: SocketAddr, random: &mut Rng, bytes: &[u8]) {
    let mut client = offer
        .clone()
        .name(if random.bool() { "files" } else { "localhost" })
        .over(TcpStream::connect(address).unwrap());
    if random.bool() {
        reset(&client.socket);
    }
    match random.u8(..3) {
        0 => {}
        1 => client.flush().unwrap(),
        _ => {
            let request = [b"GET /file HTTP/1.0\r\n\r\n", &bytes[..random.usize(..50_000)]].concat();
            client.handshake().unwrap().write_all(&request).unwrap();
        }
    }
}

/// It may fail, but what does come is right, and the ending is never called clean.
fn dying_backend(offer: &Offer, address: SocketAddr, _: &mut Rng, bytes: &[u8]) {
    let Ok(mut client) = offer.clone().name("dying").connect(address) else { return };
    let _ = client.write_all(&bytes[..1]);
    let (received, is_clean) = client.read_rest();
    assert!(bytes.starts_with(&received) && !is_clean);
}

/// Resets every connection in mid-reply, and is gone altogether for half of the time.
fn live_and_die(address: SocketAddr) {
    let bytes = payload(FILE);
    loop {
        let listener = TcpListener::bind(address).unwrap();
        let born = Instant::now();
        for mut socket in
            listener.incoming().flatten().take_while(|socket| (reset(socket), born.elapsed().as_secs() < 2).1)
        {
            let _ = socket.read(&mut [0]).and_then(|_| socket.write_all(&bytes[..fastrand::usize(..500_000)]));
        }
        drop(listener);
        thread::sleep(Duration::from_secs(2));
    }
}
