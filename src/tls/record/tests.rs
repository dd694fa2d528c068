//! The record layer against rustls as the peer, for every suite and in both roles.

use std::collections::HashSet;
use std::io::Write;

use aws_lc_rs::aead::{self, Aad, LessSafeKey, Nonce, UnboundKey};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use rustls::AlertDescription::{BadRecordMac, DecodeError, IllegalParameter, RecordOverflow, UnexpectedMessage};
use rustls::{AlertDescription, Connection, ConnectionTrafficSecrets};

use super::aead::AeadKey;
use super::content_type::{ALERT, APPLICATION_DATA, HANDSHAKE};
use super::key::MAX_BLOCKS_PER_KEY;
use super::*;
use crate::config::{Aead, Cipher, Version};
use crate::sys::testing::seeded;
use crate::tls::TlsError;
use crate::tls::testing::{connect, deliver, take_output};

struct Ours {
    sealer: Sealer,
    opener: Opener,
    controls: Controls,
    unfinished: Vec<u8>,
    data: Vec<u8>,
    owes_update: bool,
    tickets: usize,
}

impl Ours {
    fn connect(cipher: &Cipher, role: Role) -> (Self, Connection, Vec<u8>) {
        let (established, peer, sent) = connect(cipher, role);
        let ours = Self {
            sealer: Sealer::new(established.send),
            opener: Opener::new(established.receive),
            controls: Controls::new(role, cipher.version),
            unfinished: established.received,
            data: Vec::new(),
            owes_update: false,
            tickets: 0,
        };
        (ours, peer, sent)
    }

    /// Takes `wire` in pieces of `size`, and returns whether it held close_notify.
    fn receive(&mut self, wire: &[u8], size: usize) -> Result<bool, TlsError> {
        let mut output = vec![0; size.min(wire.len()) + 20_000];
        for piece in wire.chunks(size) {
            self.unfinished.extend_from_slice(piece);
            let progress = self.opener.open(&self.unfinished, &mut output, &mut self.controls, |event| match event {
                Event::KeyUpdate { is_request } => self.owes_update |= is_request,
                Event::Ticket(_) => self.tickets += 1,
            });
            self.data.extend_from_slice(&output[..progress.data]);
            self.unfinished.drain(..progress.consumed);
            if progress.result? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn send(&mut self, data: &[u8]) -> Result<Vec<u8>, TlsError> {
        let mut wire = vec![0; data.len() + data.len() / 32 + 64];
        let length = self.sealer.seal_data(data, std::mem::take(&mut self.owes_update), &mut wire)?;
        wire.truncate(length);
        Ok(wire)
    }
}

/// Seals, with the peer's key and none of our code, records that rustls would not send.
struct Forger {
    cipher: Cipher,
    key: LessSafeKey,
    iv: [u8; 12],
    sequence: u64,
}

impl Forger {
    fn connect(cipher: &Cipher, role: Role) -> (Ours, Self) {
        let (mut ours, mut peer, _) = Ours::connect(cipher, role);
        ours.receive(&take_output(&mut peer), usize::MAX).unwrap();
        let (sequence, secrets) = peer.dangerous_extract_secrets().unwrap().tx;
        let (algorithm, key, iv) = match secrets {
            ConnectionTrafficSecrets::Aes128Gcm { key, iv } => (&aead::AES_128_GCM, key, iv),
            ConnectionTrafficSecrets::Aes256Gcm { key, iv } => (&aead::AES_256_GCM, key, iv),
            ConnectionTrafficSecrets::Chacha20Poly1305 { key, iv } => (&aead::CHACHA20_POLY1305, key, iv),
            _ => panic!("an unknown cipher"),
        };
        let key = LessSafeKey::new(UnboundKey::new(algorithm, key.as_ref()).unwrap());
        (ours, Self { cipher: *cipher, key, iv: iv.as_ref().try_into().unwrap(), sequence })
    }

    /// Only TLS 1.3 has padding.
    fn record(&mut self, kind: u8, content: &[u8], padding: usize) -> Vec<u8> {
        let header = |kind, length: usize| [&[kind, 3, 3][..], &(length as u16).to_be_bytes()].concat();
        let count = u128::from(self.sequence).to_be_bytes();
        let nonce: [u8; 12] = std::array::from_fn(|index| self.iv[index] ^ count[4 + index]);
        self.sequence += 1;
        let (kind, mut body, additional_data, explicit) = if self.cipher.version == Version::Tls13 {
            let body = [content, &[kind], &vec![0; padding]].concat();
            let additional_data = header(APPLICATION_DATA, body.len() + 16);
            (APPLICATION_DATA, body, additional_data, &[][..])
        } else {
            let explicit = if self.cipher.aead == Aead::ChaCha20Poly1305 { &[][..] } else { &nonce[4..] };
            (kind, content.to_vec(), [&count[8..], &header(kind, content.len())].concat(), explicit)
        };
        self.key
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(additional_data), &mut body)
            .unwrap();
        [&header(kind, explicit.len() + body.len()), explicit, &body].concat()
    }
}

fn sides() -> impl Iterator<Item = (&'static Cipher, Role)> {
    Cipher::ALL.iter().flat_map(|cipher| [(cipher, Role::Server), (cipher, Role::Client)])
}

fn any_side() -> impl Strategy<Value = (&'static Cipher, Role)> {
    select(sides().collect::<Vec<_>>())
}

fn bytes(length: usize) -> Vec<u8> {
    // The zeros at the end of most lengths must not be taken for padding.
    (0..length).map(|index| if index % 7 == 0 { (index / 7) as u8 } else { 0 }).collect()
}

fn records(mut wire: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || wire.split_off(..5 + usize::from(u16::from_be_bytes([*wire.get(3)?, wire[4]]))))
}

fn violation(result: Result<bool, TlsError>) -> Option<AlertDescription> {
    if let Err(TlsError::Violation(alert)) = result { Some(alert) } else { None }
}

#[derive(Clone, Debug)]
enum Action {
    Send(usize),
    Receive(usize),
    PeerUpdates,
    WeUpdate,
    /// Both directions go through their serialised form, as in an upgrade.
    Move,
}

fn any_action() -> impl Strategy<Value = Action> {
    let size = || prop_oneof![1..20usize, 16_380..16_390usize, 1..50_000usize];
    prop_oneof![
        size().prop_map(Action::Send),
        size().prop_map(Action::Receive),
        select(&[Action::PeerUpdates, Action::WeUpdate, Action::Move][..])
    ]
}

proptest! {
    #![proptest_config(seeded(120))]

    #[test]
    fn any_conversation_arrives_whole_however_it_is_split(
        (cipher, role) in any_side(),
        actions in prop::collection::vec(any_action(), 1..12),
        piece in prop_oneof![1..8usize, 1..40_000usize],
    ) {
        let (mut ours, mut peer, _) = Ours::connect(cipher, role);
        let is_tls13 = cipher.version == Version::Tls13;
        for action in actions {
            match action {
                Action::Send(size) => assert!(deliver(&mut peer, &ours.send(&bytes(size)).unwrap()).unwrap() == bytes(size)),
                Action::Receive(size) => {
                    peer.writer().write_all(&bytes(size)).unwrap();
                    assert!(!ours.receive(&take_output(&mut peer), piece).unwrap());
                    assert!(std::mem::take(&mut ours.data) == bytes(size));
                }
                Action::PeerUpdates if is_tls13 => peer.refresh_traffic_keys().unwrap(),
                Action::WeUpdate => ours.owes_update = is_tls13,
                Action::PeerUpdates => {}
                Action::Move => {
                    let state = serde_json::to_vec(&(&ours.sealer, &ours.opener, &ours.controls)).unwrap();
                    (ours.sealer, ours.opener, ours.controls) = serde_json::from_slice(&state).unwrap();
                }
            }
        }
        peer.send_close_notify();
        assert!(ours.receive(&[take_output(&mut peer), b"ignored".to_vec()].concat(), piece).unwrap());
        assert_eq!(ours.tickets > 0, is_tls13 && role == Role::Client);
        let mut alert = [0; 32];
        let length = ours.sealer.seal_alert(CLOSE_NOTIFY, &mut alert).unwrap();
        deliver(&mut peer, &alert[..length]).unwrap();
        assert!(peer.process_new_packets().unwrap().peer_has_closed());
    }

    #[test]
    fn no_byte_of_a_damaged_record_is_passed_on((cipher, role) in any_side(), at: Index, bit in 0..8u8, size in 1..300usize) {
        let (mut ours, mut forger) = Forger::connect(cipher, role);
        let good = forger.record(APPLICATION_DATA, b"good", 0);
        let mut bad = forger.record(APPLICATION_DATA, &bytes(size), 3);
        *at.get_mut(&mut bad) ^= 1 << bit;
        // A longer length makes the reader wait, so enough must follow for it to find out.
        assert!(violation(ours.receive(&[good, bad, vec![1; 20_000]].concat(), usize::MAX)).is_some());
        assert_eq!(ours.data, b"good");
    }

    #[test]
    fn padding_and_empty_records_carry_no_data((cipher, role) in any_side(), parts in prop::collection::vec((0..3usize, 0..600usize), 1..20)) {
        let (mut ours, mut forger) = Forger::connect(cipher, role);
        let wire = parts.iter().flat_map(|&(size, padding)| forger.record(APPLICATION_DATA, &bytes(size), padding));
        assert!(!ours.receive(&wire.collect::<Vec<_>>(), 97).unwrap());
        assert_eq!(ours.data, parts.iter().flat_map(|&(size, _)| bytes(size)).collect::<Vec<_>>());
    }

    #[test]
    fn tickets_may_be_split_and_joined(size in 8..200usize) {
        let (mut ours, mut forger) = Forger::connect(&Cipher::ALL[0], Role::Client);
        let before = ours.tickets;
        let messages = [&[4, 0, 0, 50][..], &[7; 50]].concat().repeat(3);
        let wire: Vec<u8> = messages.chunks(size).flat_map(|part| forger.record(HANDSHAKE, part, 0)).collect();
        assert!(!ours.receive(&wire, 11).unwrap());
        assert_eq!(ours.tickets - before, 3);
    }
}

#[test]
fn records_past_the_size_limit_and_replays_are_refused() {
    for (cipher, role) in sides() {
        let (mut ours, mut forger) = Forger::connect(cipher, role);
        let largest = forger.record(APPLICATION_DATA, &bytes(MAX_PLAINTEXT), 0);
        assert!(!ours.receive(&largest, 5000).unwrap());
        assert_eq!(violation(ours.receive(&largest, 5000)), Some(BadRecordMac));

        let (mut ours, mut forger) = Forger::connect(cipher, role);
        let (size, padding) =
            if cipher.version == Version::Tls13 { (MAX_PLAINTEXT - 1, 2) } else { (MAX_PLAINTEXT + 1, 0) };
        assert_eq!(
            violation(ours.receive(&forger.record(APPLICATION_DATA, &bytes(size), padding), 5000)),
            Some(RecordOverflow)
        );
        for (wire, alert) in [
            (&[23, 3, 3, 0x50, 0][..], RecordOverflow),
            (&[23, 3, 3, 0, 0], BadRecordMac),
            (&[20, 3, 3, 0, 1, 1], UnexpectedMessage),
        ] {
            let (mut ours, _) = Forger::connect(cipher, role);
            assert_eq!(violation(ours.receive(wire, 1)), Some(alert));
        }
    }
}

#[test]
fn our_own_data_allows_the_peer_a_bounded_number_of_records_without_data() {
    let allowed = |sent: usize| {
        let mut controls = Controls::new(Role::Server, Version::Tls13);
        (0..32).for_each(|_| controls.handle_data(0).unwrap());
        controls.count_sent(sent);
        (0..).take_while(|_| controls.handle(HANDSHAKE, &KEY_UPDATE, |_| {}).is_ok()).count()
    };
    assert_eq!([0, 1, 100 << 10, usize::MAX].map(allowed), [0, 32, 132, 32 + 65_535]);
}

#[test]
fn control_records_mean_what_the_rfcs_say() {
    let [tls13, _, _, tls12, ..] = &Cipher::ALL;
    let outcome = |cipher, role, sent: &[(u8, &[u8])]| {
        let (mut ours, mut forger) = Forger::connect(cipher, role);
        let wire: Vec<u8> = sent.iter().flat_map(|&(kind, content)| forger.record(kind, content, 0)).collect();
        ours.receive(&wire, usize::MAX)
    };
    let server = |cipher, sent: &[(u8, &[u8])]| outcome(cipher, Role::Server, sent);
    assert!(matches!(server(tls12, &[(ALERT, &[1, 100])]), Ok(false)));
    assert!(matches!(server(tls13, &[(ALERT, &[1, 90])]), Ok(false)));
    assert!(matches!(server(tls13, &[(HANDSHAKE, &KEY_UPDATE[..2]), (HANDSHAKE, &KEY_UPDATE[2..])]), Ok(false)));
    assert!(matches!(outcome(tls12, Role::Client, &[(HANDSHAKE, &[0; 4])]), Ok(false)));
    assert!(matches!(server(tls13, &[(ALERT, &[1, 100])]), Err(TlsError::Protocol(_))));
    assert!(matches!(server(tls12, &[(ALERT, &[2, 40])]), Err(TlsError::Protocol(_))));
    assert!(matches!(server(tls13, &[(APPLICATION_DATA, &[][..]); 33]), Err(TlsError::Flood)));
    assert!(matches!(server(tls12, &[(ALERT, &[1, 100][..]); 33]), Err(TlsError::Flood)));
    for (cipher, sent, alert) in [
        (tls13, &[(0, &[][..])][..], UnexpectedMessage),
        (tls13, &[(HANDSHAKE, &[])], UnexpectedMessage),
        (tls13, &[(ALERT, &[1, 0, 1, 0])], DecodeError),
        (tls13, &[(HANDSHAKE, &[24, 0, 0, 1, 2])], IllegalParameter),
        (tls13, &[(HANDSHAKE, &[24, 0, 0, 2, 0, 0])], DecodeError),
        (tls13, &[(HANDSHAKE, &[KEY_UPDATE, KEY_UPDATE].concat())], UnexpectedMessage),
        (tls13, &[(HANDSHAKE, &KEY_UPDATE[..2]), (APPLICATION_DATA, b"between")], UnexpectedMessage),
        (tls13, &[(HANDSHAKE, &[4, 0, 0, 1, 0])], UnexpectedMessage),
        (tls12, &[(HANDSHAKE, &KEY_UPDATE)], UnexpectedMessage),
        (tls12, &[(HANDSHAKE, &[1, 0, 0, 200])], UnexpectedMessage),
    ] {
        assert_eq!(violation(server(cipher, sent)), Some(alert), "{sent:?}");
    }
}

#[test]
fn the_limit_counts_blocks_and_changes_the_key_or_ends_the_connection() {
    for (cipher, role) in sides() {
        let (mut ours, mut peer, _) = Ours::connect(cipher, role);
        ours.sealer.key_mut().count_sent(16 * (MAX_BLOCKS_PER_KEY as usize - 8 * 1024), 0);
        // Far more small records fit than full ones would.
        for _ in 0..1000 {
            assert_eq!(
                records(&ours.send(b"x").map(|wire| deliver(&mut peer, &wire).map(|_| wire).unwrap()).unwrap()).count(),
                1
            );
        }
        let sent = ours.send(&bytes(100_000));
        match (cipher.version, cipher.aead) {
            (Version::Tls12, Aead::Aes128Gcm | Aead::Aes256Gcm) => assert!(matches!(sent, Err(TlsError::KeyExhausted))),
            (_, aead) => {
                let wire = sent.unwrap();
                let is_key_update = records(&wire).next().unwrap().len() < 30;
                assert_eq!(is_key_update, aead != Aead::ChaCha20Poly1305);
                assert!(deliver(&mut peer, &wire).unwrap() == bytes(100_000));
            }
        }
    }
}

/// TLS 1.2 sends eight bytes of each AES-GCM nonce in the clear.
#[test]
fn no_nonce_on_the_wire_repeats_and_the_kernel_goes_on_from_ours() {
    for (cipher, role) in
        sides().filter(|(cipher, _)| cipher.version == Version::Tls12 && cipher.aead != Aead::ChaCha20Poly1305)
    {
        let (mut ours, _, mut wire) = Ours::connect(cipher, role);
        for _ in 0..300 {
            wire.extend(ours.send(b"x").unwrap());
        }
        let encrypted = records(&wire).skip_while(|record| record[0] != 20).skip(1);
        let nonces: Vec<u64> = encrypted.map(|record| u64::from_be_bytes(record[5..13].try_into().unwrap())).collect();
        assert_eq!(nonces.iter().collect::<HashSet<_>>().len(), 301);
        let key = ours.sealer.into_key();
        let next = key.for_kernel();
        assert_eq!((next.sequence, &next.iv[4..]), (301, &nonces[300].wrapping_add(1).to_be_bytes()[..]));
    }
}

#[test]
fn records_start_within_one_packet_and_grow_to_full_size() {
    let (mut ours, ..) = Ours::connect(&Cipher::ALL[0], Role::Server);
    let wire = ours.send(&bytes(200_000)).unwrap();
    let sizes: Vec<usize> = records(&wire).map(<[u8]>::len).collect();
    assert!(sizes[..8].iter().all(|&size| size <= 1400) && sizes.contains(&(MAX_PLAINTEXT + 22)) && sizes.len() < 40);
}

/// A CPU uses only one of them, so the tests above hold only that one.
#[test]
fn both_libraries_give_the_same_records() {
    for aead in Aead::ALL {
        let key = &bytes(32)[..aead.key_length()];
        let libraries = [AeadKey::in_aws_lc(aead, key).unwrap(), AeadKey::in_ring(aead, key).unwrap()];
        for (size, suffix) in
            [0, 1, 16, 1000, MAX_PLAINTEXT].into_iter().flat_map(|size| [(size, &[][..]), (size, &[23])])
        {
            let plain = [&bytes(size), suffix].concat();
            for (sealing, opening, first_part) in [(0, 1, size), (1, 0, size), (0, 1, size / 3), (1, 0, size / 3)] {
                let mut sealed = vec![0; plain.len() + 16];
                let content = bytes::Buf::chain(&plain[..first_part], &plain[first_part..size]);
                libraries[sealing].seal([1; 12], b"header", content, suffix, &mut sealed).unwrap();
                let (ciphertext, tag) = sealed.split_last_chunk().unwrap();
                let mut opened = vec![0; plain.len()];
                assert_eq!(libraries[opening].open([1; 12], b"Header", ciphertext, *tag, &mut opened), None);
                libraries[opening].open([1; 12], b"header", ciphertext, *tag, &mut opened).unwrap();
                assert_eq!(opened, plain);
            }
        }
    }
}
