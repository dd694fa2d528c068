//! Wraps every private key, to time its signatures and to keep slow ones off the shards.

use std::sync::Arc;
use std::time::Instant;

use metrics::Histogram;
use rustls::pki_types::SubjectPublicKeyInfoDer;
use rustls::sign::{Signer, SigningKey};
use rustls::{Error, SignatureAlgorithm, SignatureScheme};

use super::context;
use crate::pki::certs::{KeyKind, Signing};
use crate::telemetry::catalog::SIGNING_DURATION;

pub fn wrap(key: Arc<dyn SigningKey>, kind: KeyKind, signing: Signing) -> Arc<dyn SigningKey> {
    let held_in = if matches!(signing, Signing::Token(_)) { "token" } else { "software" };
    let duration = SIGNING_DURATION.histogram(&[("key", &kind.to_string()), ("held_in", held_in)]);
    Arc::new(Watched { inner: key, class: class(signing), duration })
}

/// Each token has a job class of its own in the signing pool, so that it can hold up only itself.
pub fn class(signing: Signing) -> Option<u64> {
    match signing {
        Signing::Fast => None,
        Signing::Slow => Some(0),
        Signing::Token(id) => Some(id | 1),
    }
}

#[derive(Debug)]
struct Watched<T> {
    inner: T,
    class: Option<u64>,
    duration: Histogram,
}

impl SigningKey for Watched<Arc<dyn SigningKey>> {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        let inner = self.inner.choose_scheme(offered)?;
        Some(Box::new(Watched { inner, class: self.class, duration: self.duration.clone() }))
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        self.inner.public_key()
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        self.inner.algorithm()
    }
}

impl Signer for Watched<Box<dyn Signer>> {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        let put_off = context::with(|context| {
            // A signature means a full handshake, whatever session was offered.
            context.resumed = None;
            context.signing_class = self.class.filter(|_| context.must_not_block);
            context.signing_class.is_some()
        });
        if put_off {
            return Err(Error::General("this key is too slow for a shard".into()));
        }
        let started = Instant::now();
        let signature = self.inner.sign(message);
        self.duration.record(started.elapsed());
        signature.inspect_err(|error| context::with(|context| context.signing_error = Some(error.to_string())))
    }

    fn scheme(&self) -> SignatureScheme {
        self.inner.scheme()
    }
}
