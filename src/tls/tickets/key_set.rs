//! Seals and opens session tickets with a fixed set of keys. The caller supplies the time, and tickets are untrusted.

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hkdf::{HKDF_SHA256, Prk, Salt};
use zeroize::Zeroizing;

use crate::telemetry::shard::TicketResult;

/// Another node's clock may differ from ours by this many seconds.
const CLOCK_SKEW: u64 = 3600;
const NAME_LENGTH: usize = 16;

/// An immutable set of ticket keys. The keys are wiped when the last set that holds them is dropped.
pub struct KeySet {
    masters: Vec<MasterKey>,
    pub(super) sealing_name: [u8; NAME_LENGTH],
    sealing_key: LessSafeKey,
    /// The sealing key came into use at this time, in Unix seconds.
    pub since: u64,
    /// No ticket is valid this many seconds after the start of its period.
    max_age: u64,
}

struct MasterKey {
    id: [u8; 8],
    secret: Prk,
}

impl KeySet {
    /// The first of `secrets` seals new tickets, and all of them open tickets.
    pub(super) fn new<'a>(secrets: impl Iterator<Item = &'a [u8]>, since: u64, max_age: u64) -> Self {
        let masters: Vec<MasterKey> = secrets.map(MasterKey::new).collect();
        let mut sealing_name = [0; NAME_LENGTH];
        sealing_name[..8].copy_from_slice(&masters[0].id);
        sealing_name[8..].copy_from_slice(&since.to_be_bytes());
        Self { sealing_key: masters[0].key(since), masters, sealing_name, since, max_age }
    }

    /// GCM-SIV stays safe with random nonces however many tickets a fleet seals under one key.
    pub fn seal(&self, session: &[u8], policy: &[u8; 32]) -> Option<Vec<u8>> {
        let mut nonce = [0; NONCE_LEN];
        rand::fill(&mut nonce);
        let mut ticket = Vec::with_capacity(NAME_LENGTH + NONCE_LEN + session.len() + AES_256_GCM_SIV.tag_len());
        ticket.extend_from_slice(&self.sealing_name);
        ticket.extend_from_slice(&nonce);
        ticket.extend_from_slice(session);
        let nonce = Nonce::assume_unique_for_key(nonce);
        let body = &mut ticket[NAME_LENGTH + NONCE_LEN..];
        let tag = self.sealing_key.seal_in_place_separate_tag(nonce, Aad::from(policy), body).ok()?;
        ticket.extend_from_slice(tag.as_ref());
        Some(ticket)
    }

    pub fn open(&self, ticket: &[u8], policy: &[u8; 32], now: u64) -> Result<Zeroizing<Vec<u8>>, TicketResult> {
        let (name, rest) = ticket.split_first_chunk::<NAME_LENGTH>().ok_or(TicketResult::Invalid)?;
        let (nonce, sealed) = rest.split_first_chunk::<NONCE_LEN>().ok_or(TicketResult::Invalid)?;
        let earlier_key;
        let key = if *name == self.sealing_name {
            &self.sealing_key
        } else {
            let master =
                self.masters.iter().find(|master| name.starts_with(&master.id)).ok_or(TicketResult::UnknownKey)?;
            let period = u64::from_be_bytes(std::array::from_fn(|index| name[8 + index]));
            if period > now + CLOCK_SKEW || period + self.max_age + CLOCK_SKEW < now {
                return Err(TicketResult::Expired);
            }
            earlier_key = master.key(period);
            &earlier_key
        };
        let mut session = Zeroizing::new(sealed.to_vec());
        let opened = key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(policy), &mut session);
        let length = opened.map_err(|_| TicketResult::Invalid)?.len();
        session.truncate(length);
        Ok(session)
    }
}

impl MasterKey {
    fn new(secret: &[u8]) -> Self {
        let secret = Salt::new(HKDF_SHA256, b"ringbolt tickets 1").extract(secret);
        let mut digest = [0; 32];
        secret.expand(&[b"id"], HKDF_SHA256).and_then(|output| output.fill(&mut digest)).expect("one block of HKDF");
        Self { id: std::array::from_fn(|index| digest[index]), secret }
    }

    fn key(&self, period: u64) -> LessSafeKey {
        let info: [&[u8]; 2] = [b"period", &period.to_be_bytes()];
        LessSafeKey::new(UnboundKey::from(self.secret.expand(&info, &AES_256_GCM_SIV).expect("one block of HKDF")))
    }
}
