//! Measures the speed of keys, ciphers and kernel TLS on this machine. It assumes an otherwise idle machine.

mod cipher;
mod handshake;
mod offload;
mod timing;

use std::fmt;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use rcgen::{KeyPair, RsaKeySize};
use serde::Serialize;

use self::cipher::Sealer;
use self::handshake::HandshakeBench;
use self::timing::timed;
use crate::pki::certs::{Key, KeyKind, Signing};

const DEFAULT_KINDS: [KeyKind; 6] =
    [KeyKind::Rsa(2048), KeyKind::Rsa(3072), KeyKind::Rsa(4096), KeyKind::P256, KeyKind::P384, KeyKind::Ed25519];
const RECORD_BYTES: usize = 16 << 10;
/// The message is as long as the one that TLS 1.3 signs.
const MESSAGE: &[u8] = &[0x5a; 130];

#[derive(Clone, Copy)]
pub struct Plan {
    /// Each figure is measured for this long.
    pub duration: Duration,
    pub threads: usize,
}

#[derive(Serialize)]
pub struct Report {
    threads: usize,
    keys: Vec<KeyRow>,
    ciphers: Vec<CipherRow>,
    kernel_tls: offload::Comparison,
}

#[derive(Serialize)]
struct KeyRow {
    key: String,
    source: KeyOrigin,
    signatures_per_second: f64,
    /// Verification is not measured for a token, because the server never verifies there.
    verifications_per_second: Option<f64>,
    /// The rate is `None` for a token that cannot sign as TLS 1.3 requires.
    handshakes_per_second: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum KeyOrigin {
    /// The key was generated for this measurement.
    Software,
    File,
    Token,
}

impl KeyOrigin {
    fn of(key: &Key) -> Self {
        if matches!(key.signing, Signing::Token(_)) { Self::Token } else { Self::File }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Software => "software",
            Self::File => "file",
            Self::Token => "token",
        }
    }
}

#[derive(Serialize)]
struct CipherRow {
    cipher: &'static str,
    bytes_per_second: f64,
}

impl Plan {
    /// Each of the `given` keys is listed right after software of its kind.
    pub fn run(self, given: &[Key]) -> anyhow::Result<Report> {
        let mut kinds = DEFAULT_KINDS.to_vec();
        for key in given {
            kinds.extend(Some(key.kind).filter(|kind| !kinds.contains(kind)));
        }
        let mut keys = Vec::new();
        for kind in kinds {
            if let Some(key) = generate(kind)? {
                keys.push(self.key_row(&key, KeyOrigin::Software)?);
            }
            for key in given.iter().filter(|key| key.kind == kind) {
                keys.push(self.key_row(key, KeyOrigin::of(key))?);
            }
        }
        let ciphers = cipher::all()?.into_iter().map(|(name, seal)| self.cipher_row(name, &seal));
        let ciphers = ciphers.collect::<anyhow::Result<_>>()?;
        Ok(Report { threads: self.threads, keys, ciphers, kernel_tls: offload::compare(self.duration) })
    }

    fn key_row(self, key: &Key, source: KeyOrigin) -> anyhow::Result<KeyRow> {
        let modern = key.signer.choose_scheme(&key.kind.schemes()[..1]);
        let pair = modern.is_some().then(|| HandshakeBench::new(key)).transpose()?;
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
            verifications_per_second: (source != KeyOrigin::Token).then(|| self.rate((), verify)).transpose()?,
            handshakes_per_second: pair.map(|pair| self.rate((), |()| pair.time_handshake())).transpose()?,
        })
    }

    fn cipher_row(self, cipher: &'static str, seal: &Sealer) -> anyhow::Result<CipherRow> {
        let seal = |record: &mut Vec<u8>| timed(|| seal(record));
        Ok(CipherRow { cipher, bytes_per_second: self.rate(vec![0; RECORD_BYTES], seal)? * RECORD_BYTES as f64 })
    }

    /// Repeats `step` on every thread, and returns the total steps a second. `step` returns the time that it should be
    /// charged.
    fn rate<S: Clone + Sync>(
        self,
        state: S,
        step: impl Fn(&mut S) -> anyhow::Result<Duration> + Sync,
    ) -> anyhow::Result<f64> {
        let one_thread = || {
            let mut state = state.clone();
            // The first use sets up caches and sessions.
            step(&mut state)?;
            let started = Instant::now();
            let mut steps = 0.0;
            let mut spent = Duration::ZERO;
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

/// Returns `None` for an RSA size that cannot be generated here.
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
            let verify = figure(row.verifications_per_second);
            let handshakes = figure(row.handshakes_per_second);
            write!(
                f,
                "{:<10}{:<10}{:>12.0}{verify:>12}{handshakes:>14}",
                row.key,
                row.source.name(),
                row.signatures_per_second
            )?;
            let software = self.keys.iter().find(|other| other.key == row.key && other.source == KeyOrigin::Software);
            if let Some(software) = software.filter(|_| row.source == KeyOrigin::Token) {
                write!(f, "   signs {:.2} times as fast", row.signatures_per_second / software.signatures_per_second)?;
            }
            writeln!(f)?;
        }
        writeln!(f, "\n{:<20}{:>12}", "cipher", "MB/s")?;
        for row in &self.ciphers {
            writeln!(f, "{:<20}{:>12.0}", row.cipher, row.bytes_per_second / 1e6)?;
        }
        writeln!(f, "\nThreads: {}. Handshakes: the server's side of full TLS 1.3 with X25519.", self.threads)?;
        writeln!(f, "Ciphers: encrypting records of {} KiB.", RECORD_BYTES >> 10)?;
        write!(f, "\n{}", self.kernel_tls)
    }
}
