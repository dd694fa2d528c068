//! Either process dies or hangs in the middle of a move. The test passes their messages on, and so chooses the moment.

use std::collections::HashSet;
use std::io::{ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::os::unix::net::{UnixListener, UnixStream};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::Mode;
use crate::support::*;

const CONNECTIONS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Side {
    Old,
    New,
}

struct Frame {
    body: Vec<u8>,
    descriptors: Vec<OwnedFd>,
}

impl Frame {
    fn read(mut socket: &UnixStream) -> Self {
        let [length, count] = [(); 2].map(|()| {
            let mut number = [0; 4];
            socket.read_exact(&mut number).unwrap();
            u32::from_be_bytes(number) as usize
        });
        let descriptors = (0..count).map(|_| receive_descriptor(socket)).collect();
        let mut body = vec![0; length];
        socket.read_exact(&mut body).unwrap();
        Self { body, descriptors }
    }

    fn write(self, mut socket: &UnixStream) {
        for number in [self.body.len(), self.descriptors.len()] {
            socket.write_all(&(number as u32).to_be_bytes()).unwrap();
        }
        for descriptor in &self.descriptors {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            let descriptors = [descriptor.as_fd()];
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
            rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL).unwrap();
        }
        socket.write_all(&self.body).unwrap();
    }
}

fn receive_descriptor(socket: &UnixStream) -> OwnedFd {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC).unwrap();
    let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next() else { panic!("none came") };
    descriptors.next().unwrap()
}

/// An upgrade under way. The arrays are indexed by [`Side`].
struct Upgrade {
    server: Ringbolt,
    pairs: Vec<(Client, TcpStream)>,
    /// What each peer has sent.
    sent: Vec<u8>,
    pids: [u32; 2],
    channels: Option<[UnixStream; 2]>,
    /// How many connections the old process has been told it may give up, and the new one that it may serve.
    answered: usize,
    committed: usize,
}

impl Upgrade {
    fn begin(mode: Mode) -> Self {
        let backend = Backend::new();
        let folder = Folder::new();
        folder.configure(&format!("shards = 1\n{}", mode.setting()), &backend.setting());
        for name in ["program", "real"] {
            symlink(env!("CARGO_BIN_EXE_ringbolt"), folder.path(name)).unwrap();
        }
        let command = folder.command_of(folder.path("program").to_str().unwrap(), "serve --config ringbolt.toml");
        let server = folder.launch(command);
        // TLS 1.2 with AES-GCM puts each record's nonce on the wire.
        let connect = |_| (Offer::of(TLS12).connect(server.address()).unwrap(), backend.accept());
        let mut pairs: Vec<_> = (0..CONNECTIONS).map(connect).collect();
        for (client, _) in &mut pairs {
            client.wire = Some(Vec::new());
        }
        server.wait_for_metric("ringbolt_ktls_offloads_total", if mode == Mode::KernelTls { CONNECTIONS } else { 0 });

        std::fs::remove_file(server.folder.path("program")).unwrap();
        symlink(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/moving/tap.py"), server.folder.path("program")).unwrap();
        let tap = UnixListener::bind(server.folder.path("tap")).unwrap();
        socket2::SockRef::from(&tap).set_read_timeout(Some(wait_limit())).unwrap();
        let old_pid = server.pid();
        server.signal(Signal::USR2);
        let (new, _) = tap.accept().unwrap();
        let new_pid = rustix::net::sockopt::socket_peercred(&new).unwrap().pid.as_raw_pid() as u32;
        let old = UnixStream::from(receive_descriptor(&new));
        for channel in [&old, &new] {
            channel.set_read_timeout(Some(wait_limit())).unwrap();
        }
        // These are the greeting and the listening sockets.
        for _ in 0..2 {
            Frame::read(&old).write(&new);
        }
        let channels = Some([old, new]);
        Self { server, pairs, sent: Vec::new(), pids: [old_pid, new_pid], channels, answered: 0, committed: 0 }
    }

    /// Gives whichever process serves a connection something to seal and to open.
    fn send_both_ways(&mut self) {
        let bytes = payload(100 + self.sent.len() % 7);
        for (client, peer) in &mut self.pairs {
            client.write_all(&bytes).unwrap();
            peer.write_all(&bytes).unwrap();
        }
        self.sent.extend(bytes);
    }

    /// Passes messages on until `must_stop` holds one back. Returns whether it has done so before the end of the move.
    fn run(&mut self, mut must_stop: impl FnMut(&Value) -> bool) -> bool {
        let mut has_reported = false;
        let mut pass = |upgrade: &mut Self, from: Side| {
            upgrade.send_both_ways();
            let channels = upgrade.channels.as_ref().unwrap();
            let frame = Frame::read(&channels[from as usize]);
            let message: Value = serde_json::from_slice(&frame.body).unwrap();
            let is_routine = message.get("report").is_some() && std::mem::replace(&mut has_reported, true);
            (is_routine || !must_stop(&message)).then(|| frame.write(&channels[1 - from as usize])).map(|()| message)
        };
        let mut pass_all = || {
            pass(self, Side::New)?;
            while self.committed < CONNECTIONS {
                let Some(count) = pass(self, Side::Old)?["batch"].as_u64() else { continue };
                for _ in 0..count {
                    pass(self, Side::Old)?;
                }
                pass(self, Side::New)?;
                self.answered += count as usize;
                pass(self, Side::Old)?;
                self.committed += count as usize;
            }
            Some(())
        };
        pass_all().is_none()
    }

    fn kill(&mut self, side: Side) {
        let pid = self.pids[side as usize];
        // An old process that has nothing left may have exited already.
        let _ = kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL);
        self.server.wait_until("it is dead", || !is_running(pid));
        self.channels = None;
    }

    /// Returns how many connections have carried on. Each of the others must have been cut off visibly.
    fn count_whole(self) -> usize {
        let mut whole = 0;
        for (mut client, mut peer) in self.pairs {
            // A write would take the reset's error, so nothing is written unless all has come.
            let mut downloaded = vec![0; self.sent.len()];
            let read = client.read_exact(&mut downloaded).map_err(|error| error.kind());
            assert_ne!(read, Err(ErrorKind::WouldBlock), "the connection hangs:\n{}", self.server.log());
            let is_open = read.is_ok() && {
                assert!(downloaded == self.sent);
                client.tls.send_close_notify();
                client.flush().is_ok()
            };
            let mut uploaded = Vec::new();
            let ending = peer.read_to_end(&mut uploaded).map_err(|error| error.kind());
            drop(peer);
            let (rest, is_clean) = client.read_rest();
            assert!(self.sent.starts_with(&uploaded) && rest.is_empty());
            if ending.is_ok() {
                assert!(is_open && is_clean && uploaded == self.sent, "{}", self.server.log());
                whole += 1;
            } else {
                assert!(ending == Err(ErrorKind::ConnectionReset) && !is_clean, "{ending:?}");
            }
            assert_unique_nonces(&client.wire.unwrap());
        }
        whole
    }
}

fn assert_unique_nonces(mut wire: &[u8]) {
    let mut nonces = HashSet::new();
    while let Some((header, rest)) = wire.split_first_chunk::<5>() {
        let length = usize::from(u16::from_be_bytes([header[3], header[4]]));
        let Some((record, rest)) = rest.split_at_checked(length) else { break };
        assert!(nonces.insert(&record[..8]), "a nonce was used twice");
        wire = rest;
    }
}

pub fn a_kill_at_any_step_leaves_each_connection_whole_or_reset(mode: Mode) {
    for victim in [Side::Old, Side::New] {
        // Kernel TLS changes nothing before the answer to the offer, and its tests may run in an emulator.
        let first = if mode == Mode::KernelTls { 3 + CONNECTIONS } else { 0 };
        for step in first.. {
            let mut upgrade = Upgrade::begin(mode);
            let mut steps = 0..;
            let was_cut_short = upgrade.run(|_| steps.next() == Some(step));
            let expected = if victim == Side::Old { upgrade.committed } else { CONNECTIONS - upgrade.answered };
            upgrade.kill(victim);
            assert_eq!(upgrade.count_whole(), expected, "with {victim:?} killed at step {step}");
            if !was_cut_short {
                assert!(step >= 5 + CONNECTIONS);
                break;
            }
        }
    }
}

#[test]
fn the_old_process_carries_on_if_the_new_one_hangs() {
    let mut upgrade = Upgrade::begin(Mode::UserSpace);
    assert!(upgrade.run(|message| message.get("takes").is_some()));
    upgrade.server.wait_for_log("the new process does not answer");
    // The new process still holds the sockets and the keys. It must use neither, nor keep the connections from ending.
    upgrade.send_both_ways();
    let (mut client, peer) = upgrade.pairs.pop().unwrap();
    client.read_exact(&mut vec![0; upgrade.sent.len()]).unwrap();
    reset(&client.socket);
    drop(client);
    assert_eq!((&peer).read_to_end(&mut Vec::new()).unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!(upgrade.count_whole(), CONNECTIONS - 1);
}
