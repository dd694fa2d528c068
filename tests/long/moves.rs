//! How long an upgrade takes to move many connections, and how long any of them pauses. `scripts/moves` runs it.

#[path = "../support/mod.rs"]
mod support;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use support::*;

const UPGRADES: usize = 5;
/// This many connections, spread evenly among the rest, make a round trip every 2 ms.
const PROBES: usize = 30;

type Pair = (Client, TcpStream);

fn main() {
    let descriptors = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: descriptors, maximum: descriptors }).unwrap();
    let count = std::env::args().nth(1).map_or(9000, |count| count.parse().unwrap());
    let backend = Backend::new();
    let folder = Folder::new();
    folder.configure("", &backend.setting());
    let command = folder.command_of(&std::env::var("RINGBOLT").unwrap(), "serve --config ringbolt.toml");
    let server = folder.launch(command);
    let offer = Offer::new();
    let mut pairs: Vec<Pair> =
        (0..count).map(|_| (offer.connect(server.address()).unwrap(), backend.accept())).collect();

    let (_, pause) = probe_during(&mut pairs, || thread::sleep(Duration::from_secs(1)));
    println!("with no upgrade, the longest round trip of {PROBES} busy connections was {pause:.1?}");
    for _ in 0..UPGRADES {
        let (took, pause) = probe_during(&mut pairs, || {
            let old = server.pid();
            server.signal(Signal::USR2);
            server.wait_until("the old process has exited", || !is_running(old));
        });
        pairs.iter_mut().for_each(round_trip);
        let log = server.log();
        let own = log.lines().rev().find_map(|line| line.split_once("the longest pause")).unwrap().1;
        println!(
            "{count} connections moved in {took:.2?}, from the signal to the old process's exit; the longest round \
             trip was {pause:.1?}; by the old process's clock, the longest pause{own}"
        );
    }
    assert_eq!(server.metric("ringbolt_connections_moved_total"), (count * UPGRADES) as f64);
}

/// Returns how long `action` took, and the longest round trip meanwhile.
fn probe_during(pairs: &mut [Pair], action: impl FnOnce()) -> (Duration, Duration) {
    let must_stop = AtomicBool::new(false);
    let probe = |pair: &mut Pair| {
        let mut longest = Duration::ZERO;
        while !must_stop.load(SeqCst) {
            let began = Instant::now();
            round_trip(pair);
            longest = longest.max(began.elapsed());
            thread::sleep(Duration::from_millis(2));
        }
        longest
    };
    thread::scope(|scope| {
        let spacing = pairs.len().div_ceil(PROBES);
        let probes: Vec<_> = pairs.iter_mut().step_by(spacing).map(|pair| scope.spawn(|| probe(pair))).collect();
        let began = Instant::now();
        let acted = std::panic::catch_unwind(std::panic::AssertUnwindSafe(action));
        let took = began.elapsed();
        must_stop.store(true, SeqCst);
        acted.unwrap();
        (took, probes.into_iter().map(|probe| probe.join().unwrap()).max().unwrap())
    })
}

fn round_trip((client, peer): &mut Pair) {
    let sent = fastrand::u64(..).to_be_bytes();
    let mut received = [0; 8];
    client.write_all(&sent).unwrap();
    peer.read_exact(&mut received).and_then(|()| peer.write_all(&received)).unwrap();
    client.read_exact(&mut received).unwrap();
    assert_eq!(received, sent);
}
