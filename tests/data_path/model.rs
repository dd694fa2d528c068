//! A seeded model of the relay. One thread plays both peers, with random sizes, splits, stalls and endings, and
//! the hand-over falls at a random byte. `SEEDS=FIRST..LAST` runs other conversations.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use fastrand::Rng;
use socket2::SockRef;

use super::Mode;
use super::support::*;

pub fn random_conversations_are_relayed_truthfully(mode: Mode) {
    let seeds = std::env::var("SEEDS").unwrap_or("0..40".into());
    let (first, last) = seeds.split_once("..").unwrap();
    let backend = Backend::new();
    let server = mode.serve("", &backend.setting());
    for seed in first.parse().unwrap()..last.parse().unwrap() {
        let mut random = Rng::with_seed(seed);
        let settings = format!(
            "shards = 1\nktls = '{}'\nktls_without_rekey = true\nktls_threshold = {}",
            mode.ktls,
            1 + size(&mut random)
        );
        let buffers = if random.bool() {
            "send_buffer = 8192\nreceive_buffer = 70000"
        } else {
            "send_buffer = 1000000\nreceive_buffer = 1000000"
        };
        server.folder.configure(&settings, &format!("{}\n{buffers}", backend.setting()));
        assert!(server.reload());
        let client = Offer::of(if random.bool() { TLS12 } else { TLS13 }).connect(server.address()).unwrap();
        let mut peers =
            [Peer::new(client.socket, Some(client.tls), &mut random), Peer::new(backend.accept(), None, &mut random)];
        converse(&mut peers, &mut random, seed);
        judge(&peers[0], &peers[1], seed);
        judge(&peers[1], &peers[0], seed);
        server.wait_for_metric("ringbolt_connections_open", 0);
    }
    assert!(!mode.needs_kernel || server.metric("ringbolt_ktls_offloads_total") > 0.0);
}

/// Small ones are as likely as large ones.
fn size(random: &mut Rng) -> usize {
    let bits = random.u32(..21);
    random.usize(..1 << bits)
}

fn converse(peers: &mut [Peer; 2], random: &mut Rng, seed: u64) {
    let mut last_progress = Instant::now();
    while peers.iter().any(|peer| peer.socket.is_some()) {
        let moved = peers.iter_mut().map(|peer| peer.act(random)).sum::<usize>();
        if moved > 0 {
            last_progress = Instant::now();
        } else {
            let state = peers
                .each_ref()
                .map(|peer| (peer.plan, peer.written, peer.message.len(), peer.received.len(), peer.heard_clean_end));
            assert!(last_progress.elapsed() < wait_limit(), "seed {seed} hangs: {state:?}");
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

fn judge(sender: &Peer, receiver: &Peer, seed: u64) {
    assert!(sender.message[..sender.written].starts_with(&receiver.received), "seed {seed}: the bytes differ");
    let is_whole = receiver.received == sender.message && sender.has_finished;
    // A plain peer cannot tell a reset that one of its own writes has swallowed from a FIN.
    let can_tell = receiver.tls.is_some() || !receiver.write_failed;
    assert!(
        is_whole || receiver.heard_clean_end != Some(true) || !can_tell,
        "seed {seed}: a broken stream ended cleanly"
    );
    if sender.plan == Plan::Finish && receiver.plan == Plan::Finish {
        assert!(
            is_whole && receiver.heard_clean_end == Some(true),
            "seed {seed}: {} of {} bytes came",
            receiver.received.len(),
            sender.message.len()
        );
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Plan {
    Finish,
    /// Once the message is out, instead of ending it.
    Reset,
    /// After the message has been ended, without waiting for the other's.
    FinishAndLeave,
}

struct Peer {
    socket: Option<TcpStream>,
    tls: Option<rustls::ClientConnection>,
    plan: Plan,
    message: Vec<u8>,
    written: usize,
    /// As it goes on the wire, so that records are split anywhere.
    outgoing: Vec<u8>,
    has_finished: bool,
    has_sent_fin: bool,
    write_failed: bool,
    received: Vec<u8>,
    heard_clean_end: Option<bool>,
    stalled_for: u32,
}

impl Peer {
    fn new(socket: TcpStream, tls: Option<rustls::ClientConnection>, random: &mut Rng) -> Self {
        socket.set_nonblocking(true).unwrap();
        if random.bool() {
            SockRef::from(&socket).set_recv_buffer_size(70_000).unwrap();
        }
        Self {
            socket: Some(socket),
            tls,
            plan: [Plan::Reset, Plan::FinishAndLeave].get(random.usize(..8)).copied().unwrap_or(Plan::Finish),
            message: payload(size(random) + size(random)),
            written: 0,
            outgoing: Vec::new(),
            has_finished: false,
            has_sent_fin: false,
            write_failed: false,
            received: Vec::new(),
            heard_clean_end: None,
            stalled_for: 0,
        }
    }

    fn act(&mut self, random: &mut Rng) -> usize {
        let Some(mut socket) = self.socket.take() else { return 0 };
        self.stalled_for = if random.u8(..50) == 0 { random.u32(..60) } else { self.stalled_for.saturating_sub(1) };
        let mut moved = if self.has_sent_fin || self.write_failed { 0 } else { self.write(&mut socket, random) };
        if self.stalled_for == 0 && self.heard_clean_end.is_none() {
            moved += self.read(&mut socket, random);
        }
        let is_out = self.write_failed || (self.written == self.message.len() && self.outgoing.is_empty());
        match self.plan {
            Plan::Reset if is_out => reset(&socket),
            Plan::FinishAndLeave if self.has_sent_fin => {}
            _ if (self.has_sent_fin || self.write_failed) && self.heard_clean_end.is_some() => {}
            _ => self.socket = Some(socket),
        }
        moved
    }

    fn write(&mut self, socket: &mut TcpStream, random: &mut Rng) -> usize {
        if self.outgoing.is_empty() && self.has_finished {
            self.has_sent_fin = true;
            let _ = socket.shutdown(Shutdown::Write);
            return 1;
        }
        if self.outgoing.is_empty() {
            let piece = &self.message[self.written..self.message.len().min(self.written + 1 + size(random))];
            self.written += piece.len();
            self.has_finished = self.written == self.message.len() && self.plan != Plan::Reset;
            match &mut self.tls {
                None => self.outgoing.extend_from_slice(piece),
                Some(tls) => {
                    tls.writer().write_all(piece).unwrap();
                    if self.has_finished {
                        tls.send_close_notify();
                    }
                    while tls.write_tls(&mut self.outgoing).unwrap() > 0 {}
                }
            }
        }
        match socket.write(&self.outgoing[..self.outgoing.len().min(1 + size(random))]) {
            Ok(count) => self.outgoing.drain(..count).len(),
            Err(error) => {
                self.write_failed = error.kind() != ErrorKind::WouldBlock;
                0
            }
        }
    }

    fn read(&mut self, socket: &mut TcpStream, random: &mut Rng) -> usize {
        let mut buffer = vec![0; 1 + size(random)];
        let count = match socket.read(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return 0,
            Ok(count @ 1..) => count,
            ended => {
                self.heard_clean_end = Some(ended.is_ok() && self.tls.is_none());
                return 1;
            }
        };
        let mut wire = &buffer[..count];
        let Some(tls) = &mut self.tls else { return self.received.write(wire).unwrap() };
        while !wire.is_empty() && self.heard_clean_end.is_none() {
            tls.read_tls(&mut wire).unwrap();
            tls.process_new_packets().unwrap();
            self.heard_clean_end = io::copy(&mut tls.reader(), &mut self.received).is_ok().then_some(true);
        }
        count
    }
}
