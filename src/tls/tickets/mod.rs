//! Session tickets and the keys that seal them.
//!
//! A ticket is `master id (8) | period start (8) | nonce (12) | AES-256-GCM-SIV(session)`. Its key is derived from
//! a master secret and the start of a period, so nodes that share masters rotate by the clock alone, and each can
//! open what another sealed though their clocks or periods differ.

pub mod file;
mod rotator;
#[cfg(test)]
mod tests;

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hkdf::{HKDF_SHA256, Prk, Salt};
pub use rotator::{RandomKey, Rotator};
use zeroize::Zeroizing;

use crate::telemetry::shard::TicketResult;

/// How far, in seconds, another node's clock may be from ours.
const CLOCK_SKEW: u64 = 3600;
const NAME_LENGTH: usize = 16;

/// Immutable. The keys are wiped when the last set that holds them is dropped.
pub struct KeySet {
    masters: Vec<Master>,
    sealing_name: [u8; NAME_LENGTH],
    sealing_key: LessSafeKey,
    /// When the sealing key came into use, in Unix seconds.
    pub since: u64,
    /// Seconds from the start of a period until none of its tickets can be valid.
    horizon: u64,
}

struct Master {
    id: [u8; 8],
    secret: Prk,
}

impl KeySet {
    /// The first of `secrets` seals.
    fn new<'a>(secrets: impl Iterator<Item = &'a [u8]>, since: u64, horizon: u64) -> Self {
        let masters: Vec<Master> = secrets.map(Master::new).collect();
        let mut sealing_name = [0; NAME_LENGTH];
        sealing_name[..8].copy_from_slice(&masters[0].id);
        sealing_name[8..].copy_from_slice(&since.to_be_bytes());
        Self { sealing_key: masters[0].key(since), masters, sealing_name, since, horizon }
    }

    /// GCM-SIV stays safe with random nonces however many tickets a fleet seals under one key.
    pub fn seal(&self, session: &[u8], policy: &[u8; 32]) -> Option<Vec<u8>> {
        let mut nonce = [0; NONCE_LEN];
        aws_lc_rs::rand::fill(&mut nonce).ok()?;
        let mut ticket = Vec::with_capacity(NAME_LENGTH + NONCE_LEN + session.len() + AES_256_GCM_SIV.tag_len());
        ticket.extend_from_slice(&self.sealing_name);
        ticket.extend_from_slice(&nonce);
        ticket.extend_from_slice(session);
        let (nonce, body) = (Nonce::assume_unique_for_key(nonce), &mut ticket[NAME_LENGTH + NONCE_LEN..]);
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
            if period > now + CLOCK_SKEW || period + self.horizon + CLOCK_SKEW < now {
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

impl Master {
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
