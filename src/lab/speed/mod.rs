//! Measures what keys and ciphers can do on this machine, with no network involved.

mod cipher;
mod handshake;

use std::fmt;
use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use rcgen::{KeyPair, RsaKeySize};
use serde::Serialize;

use self::cipher::Sealer;
use self::handshake::Pair;
use crate::tls::certs::{Key, KeyKind, Signing};

const USUAL_KINDS: [KeyKind; 6] =
    [KeyKind::Rsa(2048), KeyKind::Rsa(3072), KeyKind::Rsa(4096), KeyKind::P256, KeyKind::P384, KeyKind::Ed25519];
const RECORD: usize = 16 << 10;
/// As long as what TLS 1.3 signs.
const MESSAGE: &[u8] = &[0x5a; 130];

#[derive(Clone, Copy)]
pub struct Plan {
    /// For each figure.
    pub duration: Duration,
    pub threads: usize,
}

#[derive(Serialize)]
pub struct Report {
    threads: usize,
    keys: Vec<KeyRow>,
    ciphers: Vec<CipherRow>,
}

#[derive(Serialize)]
struct KeyRow {
    key: String,
    /// `software` for a key made up here, else `file` or `token`.
    source: &'static str,
    signatures_per_second: f64,
    /// Never measured on a token, since nothing is verified there.
    verifications_per_second: Option<f64>,
    /// Missing for a token that cannot sign as TLS 1.3 needs.
    handshakes_per_second: Option<f64>,
}

#[derive(Serialize)]
struct CipherRow {
    cipher: &'static str,
    bytes_per_second: f64,
}

impl Plan {
    /// Each of the `given` keys is listed right after software of its kind.
    pub fn run(self, given: &[Key]) -> anyhow::Result<Report> {
        let mut kinds = USUAL_KINDS.to_vec();
        for key in given {
            kinds.extend(Some(key.kind).filter(|kind| !kinds.contains(kind)));
        }
        let mut keys = Vec::new();
        for kind in kinds {
            if let Some(key) = generate(kind)? {
                keys.push(self.key_row(&key, "software")?);
            }
            for key in given.iter().filter(|key| key.kind == kind) {
                keys.push(self.key_row(key, if matches!(key.signing, Signing::Token(_)) { "token" } else { "file" })?);
            }
        }
        let ciphers = cipher::all()?.into_iter().map(|(name, seal)| self.cipher_row(name, &seal));
        Ok(Report { threads: self.threads, keys, ciphers: ciphers.collect::<anyhow::Result<_>>()? })
    }

    fn key_row(self, key: &Key, source: &'static str) -> anyhow::Result<KeyRow> {
        let modern = key.signer.choose_scheme(&key.kind.schemes()[..1]);
        let pair = modern.is_some().then(|| Pair::new(key)).transpose()?;
        let signer = modern.or_else(|| key.signer.choose_scheme(key.kind.legacy_schemes()));
        let signer = signer.with_context(|| format!("the {} key cannot sign for TLS", key.kind))?;
        let signature = signer.sign(MESSAGE)?;
        let verify = |(): &mut ()| {
            timed(|| {
                ensure!(key.verifies(signer.scheme(), MESSAGE, &signature), "a {} signature is wrong", key.kind);
                Ok(())
            })
        };
        Ok(KeyRow {
            key: key.kind.to_string(),
            source,
            signatures_per_second: self.rate((), |()| timed(|| Ok(signer.sign(MESSAGE)?)))?,
            verifications_per_second: (source != "token").then(|| self.rate((), verify)).transpose()?,
            handshakes_per_second: pair.map(|pair| self.rate((), |()| pair.shake())).transpose()?,
        })
    }

    fn cipher_row(self, cipher: &'static str, seal: &Sealer) -> anyhow::Result<CipherRow> {
        let seal = |record: &mut Vec<u8>| timed(|| seal(record));
        Ok(CipherRow { cipher, bytes_per_second: self.rate(vec![0; RECORD], seal)? * RECORD as f64 })
    }

    /// Runs `step` over and over on every thread. It returns the time that counts.
    fn rate<S: Clone + Sync>(
        self,
        state: S,
        step: impl Fn(&mut S) -> anyhow::Result<Duration> + Sync,
    ) -> anyhow::Result<f64> {
        let one_thread = || {
            let mut state = state.clone();
            // The first use sets up caches and sessions.
            step(&mut state)?;
            let (started, mut steps, mut spent) = (Instant::now(), 0.0, Duration::ZERO);
            while spent.is_zero() || started.elapsed() < self.duration {
                spent += step(&mut state)?;
                steps += 1.0;
            }
            anyhow::Ok(steps / spent.as_secs_f64())
        };
        thread::scope(|scope| {
            let threads = (0..self.threads).map(|_| thread::Builder::new().spawn_scoped(scope, one_thread));
            let threads = threads.collect::<Result<Vec<_>, _>>()?;
            threads.into_iter().map(|thread| thread.join().map_err(|_| anyhow!("a measurement panicked"))?).sum()
        })
    }
}

fn timed<T>(work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<Duration> {
    let started = Instant::now();
    black_box(work()?);
    Ok(started.elapsed())
}

/// `None` for an RSA size that cannot be made here.
fn generate(kind: KeyKind) -> anyhow::Result<Option<Key>> {
    let rsa = |size| KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, size);
    let pair = match kind {
        KeyKind::Rsa(2048) => rsa(RsaKeySize::_2048),
        KeyKind::Rsa(3072) => rsa(RsaKeySize::_3072),
        KeyKind::Rsa(4096) => rsa(RsaKeySize::_4096),
        KeyKind::Rsa(_) => return Ok(None),
        KeyKind::P256 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256),
        KeyKind::P384 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384),
        KeyKind::P521 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P521_SHA512),
        KeyKind::Ed25519 => KeyPair::generate_for(&rcgen::PKCS_ED25519),
    };
    Key::from_der(&pair?.serialize_der()).map(Some)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let figure = |rate: Option<f64>| rate.map_or("-".to_owned(), |rate| format!("{rate:.0}"));
        writeln!(f, "{:<10}{:<10}{:>12}{:>12}{:>14}", "key", "source", "sign/s", "verify/s", "handshakes/s")?;
        for row in &self.keys {
            let (verify, shake) = (figure(row.verifications_per_second), figure(row.handshakes_per_second));
            write!(f, "{:<10}{:<10}{:>12.0}{verify:>12}{shake:>14}", row.key, row.source, row.signatures_per_second)?;
            let software = self.keys.iter().find(|other| other.key == row.key && other.source == "software");
            if let Some(software) = software.filter(|_| row.source == "token") {
                write!(f, "   signs {:.2} times as fast", row.signatures_per_second / software.signatures_per_second)?;
            }
            writeln!(f)?;
        }
        writeln!(f, "\n{:<20}{:>12}", "cipher", "MB/s")?;
        for row in &self.ciphers {
            writeln!(f, "{:<20}{:>12.0}", row.cipher, row.bytes_per_second / 1e6)?;
        }
        writeln!(f, "\nThreads: {}. Handshakes: the server's side of full TLS 1.3 with X25519.", self.threads)?;
        write!(f, "Ciphers: encrypting records of {} KiB.", RECORD >> 10)
    }
}
