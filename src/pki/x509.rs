//! Parses certificates, and checks the signatures of certificates, CRLs and OCSP responses. It does no I/O, and its
//! input may come from a peer.

mod general_name;
mod limits;

use std::net::IpAddr;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, anyhow, bail, ensure};
use aws_lc_rs::signature::{RSA_PKCS1_2048_8192_SHA1_FOR_LEGACY_USE_ONLY, UnparsedPublicKey};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{CertificateDer, alg_id};
use x509_cert::der::asn1::AnyRef;
use x509_cert::der::{Decode, Reader, SliceReader};
use x509_parser::asn1_rs::Oid;
use x509_parser::objects::{oid_registry, oid2sn};
use x509_parser::oid_registry::{OID_PKCS1_RSASSAPSS, OID_PKIX_ACCESS_DESCRIPTOR_OCSP};
use x509_parser::prelude::{
    ASN1Time, FromDer, GeneralName as AltName, ParsedExtension, X509Certificate, X509Name, X509Version,
};

pub use self::general_name::GeneralName;
use self::general_name::attribute_text;
pub use self::limits::{Limits, NameConstraints, Purpose};
use crate::pki::key_kind::KeyKind;

pub static ALGORITHMS: LazyLock<WebPkiSupportedAlgorithms> =
    LazyLock::new(|| rustls::crypto::aws_lc_rs::default_provider().signature_verification_algorithms);

/// The fields of a certificate of any version. Nothing here says that it is to be trusted.
#[derive(Clone, Debug)]
pub struct CertInfo {
    pub der: CertificateDer<'static>,
    pub subject: Name,
    pub issuer: Name,
    pub serial: Vec<u8>,
    pub common_names: Vec<String>,
    /// Whether it has an alternative name of any form.
    pub has_alt_names: bool,
    pub dns_names: Vec<String>,
    pub addresses: Vec<IpAddr>,
    pub uris: Vec<String>,
    /// It is of version 1, and so has no extensions.
    pub is_version_1: bool,
    pub limits: Limits,
    pub not_before: SystemTime,
    pub not_after: SystemTime,
    pub public_key: PublicKey,
    pub is_ca: bool,
    pub signs_ocsp: bool,
    pub responder: Option<String>,
    key_id: Option<Vec<u8>>,
    pub issuer_key_id: Option<Vec<u8>>,
}

impl CertInfo {
    /// Ignores what follows the certificate, such as OpenSSL's trust settings.
    pub fn parse(der: &[u8]) -> Option<Self> {
        let (rest, parsed) = X509Certificate::from_der(der).ok()?;
        let mut info = Self {
            der: der[..der.len() - rest.len()].to_vec().into(),
            subject: Name::new(parsed.subject()),
            issuer: Name::new(parsed.issuer()),
            serial: parsed.raw_serial().to_vec(),
            common_names: parsed.subject().iter_common_name().map(attribute_text).collect(),
            has_alt_names: false,
            dns_names: Vec::new(),
            addresses: Vec::new(),
            uris: Vec::new(),
            is_version_1: parsed.version() == X509Version::V1 && parsed.extensions().is_empty(),
            limits: Limits::new(parsed.extensions()),
            not_before: time(parsed.validity().not_before),
            not_after: time(parsed.validity().not_after),
            public_key: PublicKey::parse(parsed.public_key().raw)?,
            is_ca: false,
            signs_ocsp: false,
            responder: None,
            key_id: None,
            issuer_key_id: None,
        };
        for extension in parsed.extensions() {
            info.read_extension(extension.parsed_extension());
        }
        Some(info)
    }

    fn read_extension(&mut self, extension: &ParsedExtension<'_>) {
        match extension {
            ParsedExtension::SubjectAlternativeName(names) => {
                self.has_alt_names |= !names.general_names.is_empty();
                for name in &names.general_names {
                    match *name {
                        AltName::DNSName(name) => self.dns_names.push(name.to_owned()),
                        AltName::URI(uri) => self.uris.push(uri.to_owned()),
                        AltName::IPAddress(bytes) => {
                            self.addresses.extend(<[u8; 4]>::try_from(bytes).map(IpAddr::from));
                            self.addresses.extend(<[u8; 16]>::try_from(bytes).map(IpAddr::from));
                        }
                        _ => {}
                    }
                }
            }
            ParsedExtension::BasicConstraints(constraints) => self.is_ca = constraints.ca,
            ParsedExtension::ExtendedKeyUsage(usage) => self.signs_ocsp = usage.ocsp_signing,
            ParsedExtension::SubjectKeyIdentifier(id) => self.key_id = Some(id.0.to_vec()),
            ParsedExtension::AuthorityKeyIdentifier(authority) => {
                self.issuer_key_id = authority.key_identifier.as_ref().map(|id| id.0.to_vec());
            }
            ParsedExtension::AuthorityInfoAccess(access) => {
                let responders = access.iter().filter(|entry| entry.access_method == OID_PKIX_ACCESS_DESCRIPTOR_OCSP);
                let urls = responders.filter_map(|entry| match entry.access_location {
                    AltName::URI(url) => Some(url),
                    _ => None,
                });
                self.responder = urls.min_by_key(|url| !url.starts_with("http:")).map(str::to_owned);
            }
            _ => {}
        }
    }

    /// Of several common names the last counts, since a subject runs from the general to the specific.
    pub fn common_name(&self) -> Option<&str> {
        self.common_names.last().map(String::as_str)
    }

    /// The host names it serves: lower case, without a trailing dot or repeats.
    pub fn names(&self) -> Vec<String> {
        let fallback = self.common_name().filter(|_| self.dns_names.is_empty());
        let given = self.dns_names.iter().map(String::as_str).chain(fallback);
        let mut seen = ahash::HashSet::default();
        let names = given.map(|name| name.trim_end_matches('.').to_ascii_lowercase());
        names.filter(|name| seen.insert(name.clone())).collect()
    }

    /// Compares names and key identifiers alone, which is enough to order a chain.
    pub fn names_as_issuer(&self, other: &Self) -> bool {
        let keys_differ = matches!((&self.issuer_key_id, &other.key_id), (Some(wanted), Some(id)) if wanted != id);
        self.issuer == other.subject && !keys_differ
    }

    pub fn is_signed_by(&self, other: &Self) -> bool {
        self.issuer == other.subject && Signed::parse(&self.der).is_some_and(|signed| signed.is_by(&other.public_key))
    }

    pub fn is_self_issued(&self) -> bool {
        self.names_as_issuer(self)
    }

    /// `openssl req -x509` marks a self-signed server certificate as a CA too, so the names are checked as well.
    pub fn is_only_an_authority(&self) -> bool {
        let is_host = |name: &str| name == "localhost" || name.contains('.') && !name.contains(' ');
        let serves_itself = self.is_self_issued() && self.common_name().is_some_and(is_host);
        self.is_ca && self.dns_names.is_empty() && !serves_itself
    }

    pub fn is_valid_at(&self, now: SystemTime) -> bool {
        (self.not_before..=self.not_after).contains(&now)
    }
}

pub fn time(time: ASN1Time) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(time.timestamp().try_into().unwrap_or(0))
}

pub fn date(time: SystemTime) -> impl std::fmt::Display {
    humantime::format_rfc3339_seconds(time)
}

/// A distinguished name. Letter case and string types do not count (RFC 5280, section 7.1).
#[derive(Clone, Debug)]
pub struct Name {
    pub der: Vec<u8>,
    text: String,
}

impl Name {
    pub fn new(name: &X509Name<'_>) -> Self {
        Self { der: name.as_raw().to_vec(), text: name.to_string() }
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        self.text.eq_ignore_ascii_case(&other.text)
    }
}

/// The name is quoted and escaped, since a client may have chosen it.
impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}", self.text.chars().take(200).collect::<String>())
    }
}

/// A public key, with the identifier of its algorithm.
#[derive(Clone, Debug, PartialEq)]
pub struct PublicKey {
    algorithm: Vec<u8>,
    pub bits: Vec<u8>,
}

impl PublicKey {
    /// Reads a SubjectPublicKeyInfo.
    pub fn parse(der: &[u8]) -> Option<Self> {
        let [algorithm, bits] = children(der)?[..] else { return None };
        Some(Self { algorithm: contents(algorithm)?.to_vec(), bits: contents(bits)?.get(1..)?.to_vec() })
    }

    /// Fails for a key that cannot serve.
    pub fn kind(&self) -> anyhow::Result<KeyKind> {
        let is = |id: rustls::pki_types::AlgorithmIdentifier| self.algorithm == id.as_ref();
        Ok(match () {
            () if is(alg_id::ECDSA_P256) => KeyKind::P256,
            () if is(alg_id::ECDSA_P384) => KeyKind::P384,
            () if is(alg_id::ECDSA_P521) => KeyKind::P521,
            () if is(alg_id::ED25519) => KeyKind::Ed25519,
            () if is(alg_id::RSA_ENCRYPTION) => {
                let modulus = children(&self.bits).and_then(|numbers| contents(numbers.first()?));
                rsa_kind(modulus.context("its RSA key is damaged: restore the file")?)?
            }
            () => bail!("its kind of key is not supported: {USABLE_KEYS}"),
        })
    }

    /// Checks a signature as TLS 1.3 makes them.
    pub fn verifies(&self, scheme: rustls::SignatureScheme, message: &[u8], signature: &[u8]) -> bool {
        let algorithms = ALGORITHMS.mapping.iter().filter(|(known, _)| *known == scheme);
        algorithms.flat_map(|(_, algorithms)| *algorithms).any(|algorithm| {
            algorithm.public_key_alg_id().as_ref() == self.algorithm
                && algorithm.verify_signature(&self.bits, message, signature).is_ok()
        })
    }
}

pub const USABLE_KEYS: &str = "get a certificate for an RSA (2048 to 8192 bits), P-256, P-384, P-521 or Ed25519 key, with the curve given by name";

pub fn rsa_kind(modulus: &[u8]) -> anyhow::Result<KeyKind> {
    let first = modulus.iter().position(|&byte| byte != 0).ok_or_else(|| anyhow!("its RSA key is empty"))?;
    let bits = (modulus.len() - first) as u32 * 8 - modulus[first].leading_zeros();
    ensure!(bits >= 2048, "its RSA key has {bits} bits, which is too weak: get a certificate for 2048 bits or more");
    ensure!(bits <= 8192, "its RSA key has {bits} bits: {USABLE_KEYS}");
    Ok(KeyKind::Rsa(bits))
}

/// The envelope of a certificate, a CRL or an OCSP response.
pub struct Signed<'a> {
    body: &'a [u8],
    algorithm: &'a [u8],
    signature: &'a [u8],
}

impl<'a> Signed<'a> {
    /// Private CAs and responders still sign CRLs and OCSP responses so. No client's chain is checked with it.
    const SHA1_WITH_RSA: &'static [u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x05";

    pub fn parse(der: &'a [u8]) -> Option<Self> {
        let [body, algorithm, signature, ..] = children(der)?[..] else { return None };
        Some(Self { body, algorithm: contents(algorithm)?, signature: contents(signature)?.get(1..)? })
    }

    pub fn is_sha1(&self) -> bool {
        self.algorithm.starts_with(Self::SHA1_WITH_RSA)
    }

    /// Names the algorithm if it is one that [`Signed::is_by`] cannot check.
    pub fn unsupported_algorithm(&self) -> Option<String> {
        let is_known = ALGORITHMS.all.iter().any(|known| known.signature_alg_id().as_ref() == self.algorithm);
        (!is_known && !self.is_sha1()).then(|| algorithm_name(self.algorithm))
    }

    /// Names the algorithm, or the signer's kind of key, if that is why the signature cannot be checked.
    pub fn unsupported(&self, key: &PublicKey) -> Option<String> {
        const ODD_KEY: &str = "an RSA key outside 2048 to 8192 bits, or a key of an unusual kind";
        self.unsupported_algorithm().or_else(|| key.kind().is_err().then(|| ODD_KEY.into()))
    }

    pub fn is_by(&self, key: &PublicKey) -> bool {
        if self.is_sha1() {
            let key = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA1_FOR_LEGACY_USE_ONLY, &key.bits);
            return key.verify(self.body, self.signature).is_ok();
        }
        ALGORITHMS.all.iter().any(|algorithm| {
            algorithm.signature_alg_id().as_ref() == self.algorithm
                && algorithm.public_key_alg_id().as_ref() == key.algorithm
                && algorithm.verify_signature(&key.bits, self.body, self.signature).is_ok()
        })
    }
}

/// `identifier` is the contents of an AlgorithmIdentifier.
fn algorithm_name(identifier: &[u8]) -> String {
    let Ok((_, oid)) = Oid::from_der(identifier) else { return "an unknown algorithm".into() };
    if oid == OID_PKCS1_RSASSAPSS {
        return "RSA-PSS with a salt that is not as long as its hash, or with an unusual hash".into();
    }
    match oid2sn(&oid, oid_registry()) {
        Ok(name) => name.into(),
        Err(_) => format!("the algorithm {:.60}", oid.to_id_string()),
    }
}

/// The whole DER values inside a constructed one.
pub fn children(der: &[u8]) -> Option<Vec<&[u8]>> {
    values(contents(der)?)
}

/// Splits DER values that follow one another.
pub fn values(der: &[u8]) -> Option<Vec<&[u8]>> {
    let mut reader = SliceReader::new(der).ok()?;
    std::iter::from_fn(|| (!reader.is_finished()).then(|| reader.tlv_bytes().ok())).collect()
}

fn contents(der: &[u8]) -> Option<&[u8]> {
    AnyRef::from_der(der).ok().map(AnyRef::value)
}
