//! Implements rustls's signing traits with a key on a PKCS#11 token. Every call may block.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, bail, ensure};
use aws_lc_rs::digest::{self, SHA256, SHA384, SHA512};
use cryptoki::mechanism::rsa::{PkcsMgfType, PkcsPssParams};
use cryptoki::mechanism::{Mechanism, MechanismType};
use cryptoki::object::{Attribute, AttributeType, ObjectClass, ObjectHandle};
use cryptoki::session::Session;
use rustls::pki_types::alg_id;
use rustls::sign::{Signer, SigningKey};
use rustls::{SignatureAlgorithm, SignatureScheme};
use x509_cert::der::Encode;
use x509_cert::der::asn1::UintRef;

use super::device::{Token, concise_error, lock};
use super::uri::TokenUri;
use crate::pki::key_kind::KeyKind;
use crate::pki::x509::rsa_kind;

/// A key that was found on a token and has signed the probe.
pub struct Opened {
    pub signer: Arc<dyn SigningKey>,
    pub kind: KeyKind,
    pub token_id: u64,
    /// The probe was signed with this scheme.
    pub scheme: SignatureScheme,
    pub signature: Vec<u8>,
}

/// A private key on a token, as rustls's signing key.
#[derive(Clone)]
pub struct TokenKey {
    object: Arc<KeyObject>,
    kind: KeyKind,
    methods: Vec<SigningMethod>,
}

/// What is needed to find a key on its token and to sign with it.
struct KeyObject {
    token: Arc<Token>,
    uri: TokenUri,
    /// The handle is cached with its epoch, because in a later epoch the same number may mean another key.
    handle: Mutex<Option<(u64, ObjectHandle)>>,
    is_failing: AtomicBool,
}

/// How a token is asked for the signatures of one TLS scheme.
#[derive(Clone, Copy, Debug)]
struct SigningMethod {
    scheme: SignatureScheme,
    /// Some tokens sign only what they have hashed themselves.
    token_hashes: bool,
}

impl TokenKey {
    pub fn open(uri: TokenUri, probe: &[u8]) -> anyhow::Result<Opened> {
        let token = Token::find(&uri)?;
        let object = Arc::new(KeyObject { token, uri, handle: Mutex::default(), is_failing: AtomicBool::default() });
        Self::probe_key(object.clone(), probe).with_context(|| format!("PKCS#11 token {:?}", object.token.label()))
    }

    fn probe_key(object: Arc<KeyObject>, probe: &[u8]) -> anyhow::Result<Opened> {
        let kind = object.with_session(kind_of)?;
        let supported = object.token.mechanisms()?;
        let schemes = kind.schemes().iter().chain(kind.legacy_schemes());
        let methods: Vec<SigningMethod> =
            schemes.filter_map(|&scheme| SigningMethod::find(scheme, &supported)).collect();
        let method = *methods.first().with_context(|| format!("it cannot sign with {kind} keys"))?;
        let signature = object.sign(method, probe).context("the key does not sign: it needs CKA_SIGN")?;
        let token_id = object.token.id;
        Ok(Opened {
            signer: Arc::new(Self { object, kind, methods }),
            kind,
            token_id,
            scheme: method.scheme,
            signature,
        })
    }
}

fn kind_of(session: &Session, handle: ObjectHandle) -> anyhow::Result<KeyKind> {
    let curves =
        [(alg_id::ECDSA_P256, KeyKind::P256), (alg_id::ECDSA_P384, KeyKind::P384), (alg_id::ECDSA_P521, KeyKind::P521)];
    for attribute in
        session.get_attributes(handle, &[AttributeType::Modulus, AttributeType::EcParams]).map_err(concise_error)?
    {
        match attribute {
            Attribute::Modulus(modulus) if !modulus.is_empty() => return rsa_kind(&modulus),
            Attribute::EcParams(curve) if !curve.is_empty() => {
                if let Some((_, kind)) = curves.iter().find(|(id, _)| id.ends_with(&curve)) {
                    return Ok(*kind);
                }
            }
            _ => {}
        }
    }
    bail!("this kind of key is not supported on a token: use RSA, P-256, P-384 or P-521")
}

impl SigningKey for TokenKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        let method = *self.methods.iter().find(|method| offered.contains(&method.scheme))?;
        Some(Box::new(TokenSigner { object: self.object.clone(), method }))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        if self.kind.is_rsa() { SignatureAlgorithm::RSA } else { SignatureAlgorithm::ECDSA }
    }
}

/// A token's key, with the scheme that one handshake has chosen.
#[derive(Debug)]
struct TokenSigner {
    object: Arc<KeyObject>,
    method: SigningMethod,
}

impl Signer for TokenSigner {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let object = &self.object;
        let result = object.sign(self.method, message);
        // Only a change of state is logged, however many handshakes fail.
        match (&result, object.is_failing.swap(result.is_err(), Ordering::Relaxed)) {
            (Err(error), false) => log::error!("{object:?} cannot sign: {error:#}"),
            (Ok(_), true) => log::info!("{object:?} signs again"),
            _ => {}
        }
        result.map_err(|error| rustls::Error::General(format!("{object:?} cannot sign: {error:#}")))
    }

    fn scheme(&self) -> SignatureScheme {
        self.method.scheme
    }
}

impl KeyObject {
    fn sign(&self, method: SigningMethod, message: &[u8]) -> anyhow::Result<Vec<u8>> {
        let signature = self.with_session(|session, handle| {
            let (mechanism, input) = method.prepare(message);
            session.sign(&mechanism, handle, &input).map_err(concise_error)
        })?;
        if matches!(method.padding(), Padding::Ecdsa) { ecdsa_der(&signature) } else { Ok(signature) }
    }

    /// Modules report a lost session in many ways, so any failure is retried once with a new session.
    fn with_session<T>(&self, work: impl Fn(&Session, ObjectHandle) -> anyhow::Result<T>) -> anyhow::Result<T> {
        let attempt = || {
            let lease = self.token.lease()?;
            let cached = lock(&self.handle).filter(|(epoch, _)| *epoch == lease.epoch);
            let handle = cached.map_or_else(|| self.find(&lease.session), |(_, handle)| Ok(handle))?;
            *lock(&self.handle) = Some((lease.epoch, handle));
            let result = work(&lease.session, handle)?;
            self.token.release(lease);
            Ok(result)
        };
        attempt().or_else(|error: anyhow::Error| {
            log::debug!("{self:?}: {error:#}; opening a new session");
            self.token.reconnect()?;
            attempt()
        })
    }

    fn find(&self, session: &Session) -> anyhow::Result<ObjectHandle> {
        if let Some(pin) = &self.uri.pin {
            self.token.log_in(session, pin)?;
        }
        let mut template = vec![Attribute::Class(ObjectClass::PRIVATE_KEY)];
        template.extend(self.uri.label.clone().map(Attribute::Label));
        template.extend(self.uri.id.clone().map(Attribute::Id));
        match session.find_objects(&template).map_err(concise_error)?[..] {
            [only] => Ok(only),
            [] if self.uri.pin.is_none() => bail!("it shows no such key without a PIN: add pin-source=FILE to the URI"),
            [] => {
                bail!("it has no such private key: compare object= and id= with `pkcs11-tool --login --list-objects`")
            }
            _ => bail!("several private keys match the URI: add object= or id="),
        }
    }
}

impl fmt::Debug for KeyObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label = self.uri.label.as_deref().map(String::from_utf8_lossy).unwrap_or_default();
        write!(f, "the key {label:?} on PKCS#11 token {:?}", self.token.label())
    }
}

impl fmt::Debug for TokenKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.object.fmt(f)
    }
}

/// The kind of signature that a scheme needs.
enum Padding {
    Pss,
    Pkcs1,
    Ecdsa,
}

impl SigningMethod {
    fn find(scheme: SignatureScheme, supported: &[MechanismType]) -> Option<Self> {
        let mut both = [false, true].into_iter().map(|token_hashes| Self { scheme, token_hashes });
        both.find(|method| supported.contains(&method.prepare(&[]).0.mechanism_type()))
    }

    fn padding(self) -> Padding {
        use SignatureScheme::*;
        match self.scheme {
            RSA_PSS_SHA256 | RSA_PSS_SHA384 | RSA_PSS_SHA512 => Padding::Pss,
            RSA_PKCS1_SHA256 | RSA_PKCS1_SHA384 | RSA_PKCS1_SHA512 => Padding::Pkcs1,
            _ => Padding::Ecdsa,
        }
    }

    /// Returns the PKCS#11 mechanism and its input.
    fn prepare(self, message: &[u8]) -> (Mechanism<'static>, Vec<u8>) {
        use Mechanism::*;
        use SignatureScheme::*;
        let (hash, hash_alg, mgf, oid_end) = match self.scheme {
            RSA_PSS_SHA384 | RSA_PKCS1_SHA384 | ECDSA_NISTP384_SHA384 => {
                (&SHA384, MechanismType::SHA384, PkcsMgfType::MGF1_SHA384, 2)
            }
            RSA_PSS_SHA512 | RSA_PKCS1_SHA512 | ECDSA_NISTP521_SHA512 => {
                (&SHA512, MechanismType::SHA512, PkcsMgfType::MGF1_SHA512, 3)
            }
            _ => (&SHA256, MechanismType::SHA256, PkcsMgfType::MGF1_SHA256, 1),
        };
        let length = hash.output_len() as u8;
        let pss = PkcsPssParams { hash_alg, mgf, s_len: std::ffi::c_ulong::from(length).into() };
        if self.token_hashes {
            let by_hash = match self.padding() {
                Padding::Pss => [Sha256RsaPkcsPss(pss), Sha384RsaPkcsPss(pss), Sha512RsaPkcsPss(pss)],
                Padding::Pkcs1 => [Sha256RsaPkcs, Sha384RsaPkcs, Sha512RsaPkcs],
                Padding::Ecdsa => [EcdsaSha256, EcdsaSha384, EcdsaSha512],
            };
            let mechanism = by_hash.into_iter().nth(usize::from(oid_end - 1)).expect("there are three hashes");
            return (mechanism, message.to_vec());
        }
        let hashed = digest::digest(hash, message).as_ref().to_vec();
        match self.padding() {
            Padding::Pss => (RsaPkcsPss(pss), hashed),
            Padding::Ecdsa => (Ecdsa, hashed),
            Padding::Pkcs1 => {
                // PKCS#1 v1.5 signs the hash inside a DigestInfo (RFC 8017, section 9.2).
                let sha2 = b"\x30\x0d\x06\x09\x60\x86\x48\x01\x65\x03\x04\x02";
                (RsaPkcs, [&[0x30, length + 17][..], sha2, &[oid_end, 0x05, 0x00, 0x04, length], &hashed].concat())
            }
        }
    }
}

/// A token gives r and s side by side. TLS wants a SEQUENCE of two INTEGERs.
fn ecdsa_der(raw: &[u8]) -> anyhow::Result<Vec<u8>> {
    ensure!(!raw.is_empty() && raw.len().is_multiple_of(2), "it made a malformed ECDSA signature");
    let (r, s) = raw.split_at(raw.len() / 2);
    Ok([UintRef::new(r)?, UintRef::new(s)?].to_der()?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn ecdsa_integers_are_minimal_and_positive() {
        assert_eq!(super::ecdsa_der(&[0, 1, 0x80, 0]).unwrap(), [0x30, 8, 2, 1, 1, 2, 3, 0, 0x80, 0]);
        assert!(super::ecdsa_der(&[1, 2, 3]).is_err());
    }
}
