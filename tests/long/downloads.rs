//! Many stalled downloads from one process: what each costs, and that each then arrives whole.
//! `scripts/downloads` runs it.

#[path = "../support/mod.rs"]
mod support;

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};
use support::*;

const SIZE: usize = 64 << 10;

fn main() {
    let descriptors = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: descriptors, maximum: descriptors }).unwrap();
    let folder = Folder::new();
    let contents = payload(SIZE);
    let started = Instant::now();
    folder.write("www/file", &contents);
    // Small socket buffers at both ends, or the kernel would take each file whole.
    let top = "ktls_threshold = 1000\nktls_without_rekey = true\ntimeouts.idle = '1d'\nlimits.cached_files = 8";
    folder.configure(top, "root = 'www'\nsend_buffer = 4096\ngroups = ['X25519']");
    let command = folder.command_of(&std::env::var("RINGBOLT").unwrap(), "serve --config ringbolt.toml");
    let server = folder.launch(command);
    let most = server.metric("ringbolt_connections_limit") as usize;
    let count = std::env::args().nth(1).map_or(most.min(80_000), |count| count.parse().unwrap());
    let before = server.metric("process_resident_memory_bytes");

    let halves = std::thread::scope(|scope| {
        let address = server.address();
        let open = |numbers: std::ops::Range<usize>| {
            let offer = Offer::new();
            scope.spawn(move || numbers.map(|number| stall(&offer, number, address)).collect::<Vec<_>>())
        };
        [0..count / 2, count / 2..count].map(open).map(|thread| thread.join().unwrap())
    });
    let sent = || server.metric("ringbolt_bytes_total \"out\"");
    let mut last = 0.0;
    while std::mem::replace(&mut last, sent()) != last {
        std::thread::sleep(Duration::from_secs(2));
    }
    assert_eq!(server.metric("ringbolt_connections_open"), count as f64);
    assert!(last < (count * SIZE / 2) as f64, "the downloads have not stalled");
    let each = (server.metric("process_resident_memory_bytes") - before) / count as f64;
    let offloaded = server.metric("ringbolt_ktls_offloads_total");
    let seconds = started.elapsed().as_secs();
    println!(
        "{count} downloads are stalled, {offloaded} in kernel TLS, at {each:.0} bytes of process memory each ({seconds} s)"
    );

    let faults = std::thread::scope(|scope| {
        let verify_all = |half: Vec<Client>| half.into_iter().filter_map(|client| verify(client, &contents).err());
        let threads = halves.map(|half| scope.spawn(move || verify_all(half).collect::<Vec<_>>()));
        threads.map(|thread| thread.join().unwrap()).concat()
    });
    assert!(faults.is_empty(), "{} downloads failed; the first {}\n{}", faults.len(), faults[0], server.log());
    server.wait_for_metric("ringbolt_connections_ended_total completed", count);
    println!("all {count} arrived whole ({} s)", started.elapsed().as_secs());
    assert!(each < 10_240.0, "that is over 10 KiB each");
}

fn stall(offer: &Offer, number: usize, server: SocketAddr) -> Client {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    // One address has too few ports.
    socket.bind(&SocketAddr::from(([127, 0, 0, 2 + (number % 200) as u8], 0)).into()).unwrap();
    socket.connect(&server.into()).unwrap();
    let mut client = offer.over(socket.into()).handshake().unwrap();
    client.write_all(b"GET /file HTTP/1.0\r\n\r\n").unwrap();
    client.read_exact(&mut [0]).unwrap();
    client
}

fn verify(mut client: Client, contents: &[u8]) -> Result<(), String> {
    let mut reply = Vec::new();
    client.read_to_end(&mut reply).map_err(|error| format!("broke off after {} bytes: {error}", reply.len()))?;
    let mut body = &reply[..];
    let is_whole = http::read_head(&mut body).is_some_and(|head| head.starts_with("TTP/1.1 200")) && body == contents;
    is_whole.then_some(()).ok_or_else(|| "ended cleanly, with the wrong bytes".into())
}
