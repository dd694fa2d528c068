//! Tests ticket sealing and key rotation with a simulated clock.

use std::path::Path;

use proptest::prelude::*;

use super::file::FileKeys;
use super::*;
use crate::config::Sessions;
use crate::telemetry::shard::TicketResult;

const START: u64 = 1_800_000_000;
const HOUR: u64 = 3600;
const POLICY: [u8; 32] = [0; 32];

fn node(file: &FileKeys, now: u64) -> KeySet {
    let mut rotator = Rotator::default();
    rotator.use_file(Some(file.clone()));
    rotator.keys(&Sessions::default(), now)
}

fn opens(sealer: &KeySet, opener: &KeySet, now: u64) -> bool {
    opener.open(&sealer.seal(b"session", &POLICY).unwrap(), &POLICY, now).is_ok_and(|session| *session == b"session")
}

#[test]
fn random_keys_rotate_and_are_dropped_after_the_lifetime() {
    let mut rotator = Rotator::default();
    let settings = Sessions::default();
    let first = rotator.keys(&settings, START);
    assert!(!rotator.is_due(&first, &settings, START + HOUR - 1));
    assert!(rotator.is_due(&first, &settings, START + HOUR));
    for hour in 1..=13 {
        let keys = rotator.keys(&settings, START + hour * HOUR);
        assert!(opens(&first, &keys, START + hour * HOUR), "hour {hour}");
        assert!(!opens(&keys, &first, START + hour * HOUR), "the key of hour {hour} is not new");
    }
    let later = rotator.keys(&settings, START + 13 * HOUR + 1);
    let ticket = first.seal(b"session", &POLICY).unwrap();
    assert_eq!(later.open(&ticket, &POLICY, START + 13 * HOUR + 1), Err(TicketResult::UnknownKey));
    assert_eq!(rotator.export_keys().len(), 13);
}

#[test]
fn an_altered_ticket_or_another_policy_fails() {
    let keys = Rotator::default().keys(&Sessions::default(), START);
    let ticket = keys.seal(b"session", &POLICY).unwrap();
    assert_eq!(keys.open(&ticket, &[1; 32], START), Err(TicketResult::Invalid));
    for at in 0..ticket.len() {
        for flip in [0x01, 0xff] {
            let mut altered = ticket.clone();
            altered[at] ^= flip;
            assert!(keys.open(&altered, &POLICY, START).is_err() && keys.open(&ticket[..at], &POLICY, START).is_err());
        }
    }
}

#[test]
fn file_keys_rotate_by_the_clock_and_tolerate_skew() {
    let file = FileKeys::generate();
    let behind = node(&file, START - 60);
    let ahead = node(&file, START + 60);
    assert_ne!(behind.sealing_name, ahead.sealing_name);
    assert!(opens(&ahead, &behind, START - 60) && opens(&behind, &ahead, START + 60));
    assert!(!opens(&behind, &node(&file, START + 24 * HOUR), START + 24 * HOUR));
}

#[test]
fn rotating_a_file_misses_no_ticket_in_either_format() {
    let nginx = FileKeys::parse(Path::new("k"), &[0x80; 48]).unwrap();
    for old in [FileKeys::generate(), nginx] {
        let new = FileKeys::parse(Path::new("k"), old.clone().rotated().to_text().as_bytes()).unwrap();
        let before = node(&old, START);
        let after = node(&new, START);
        assert!(opens(&before, &after, START) && opens(&after, &before, START));
        assert!(!opens(&before, &node(&new.rotated().rotated(), START), START));
    }
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    let text = FileKeys::generate().to_text();
    for length in 0..text.len() - 1 {
        assert!(FileKeys::parse(Path::new("k"), &text.as_bytes()[..length]).is_err(), "{length}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn random_bytes_are_not_a_key_file(bytes in prop::collection::vec(any::<u8>(), 81..200)) {
        prop_assert!(FileKeys::parse(Path::new("k"), &bytes).is_err());
    }
}
