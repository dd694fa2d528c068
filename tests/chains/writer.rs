//! Writes certificates and revocation lists in DER. rcgen cannot write version 1, or every form of name constraint.

use base64::Engine;
use rcgen::{KeyPair, PublicKeyData, SigningKey};

const SEQUENCE: u8 = 0x30;
const OID: u8 = 0x06;

/// The bits of keyUsage.
pub const SIGNS: u8 = 0x80;
pub const ENCRYPTS_KEYS: u8 = 0x20;
pub const ENCRYPTS_DATA: u8 = 0x10;
pub const SIGNS_CERTIFICATES: u8 = 0x04;
pub const SIGNS_LISTS: u8 = 0x02;

/// The last numbers of the identifiers in extendedKeyUsage.
pub const SERVER_AUTH: u8 = 1;
pub const CLIENT_AUTH: u8 = 2;
pub const CODE_SIGNING: u8 = 3;

#[derive(Clone, Copy, Debug)]
pub enum Name {
    Email(&'static str),
    Dns(&'static str),
    /// A distinguished name that has only this organisation.
    Organisation(&'static str),
    Uri(&'static str),
    Address(&'static [u8]),
}

/// What one certificate says. An empty list leaves its extension out.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub organisation: &'static str,
    pub common_names: Vec<&'static str>,
    /// Such a certificate has none of the extensions.
    pub is_version_1: bool,
    pub has_expired: bool,
    pub ca_flag: Option<bool>,
    pub path_length: Option<u8>,
    pub key_usage: Option<u8>,
    pub purposes: Vec<u8>,
    pub alt_names: Vec<Name>,
    pub permitted: Vec<Name>,
    pub excluded: Vec<Name>,
    pub has_unknown_critical_extension: bool,
}

pub struct Identity {
    pub der: Vec<u8>,
    pub key: KeyPair,
    subject: Vec<u8>,
    serial: Vec<u8>,
}

impl Identity {
    /// With no issuer it signs itself.
    pub fn new(profile: &Profile, serial: u8, issuer: Option<&Self>) -> Self {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let subject = distinguished_name(profile.organisation, &profile.common_names);
        let serial = value(0x02, &[serial]);
        let (issuer_name, issuer_key) = issuer.map_or((&subject, &key), |issuer| (&issuer.subject, &issuer.key));
        let validity = sequence(&[new_year(2001), new_year(if profile.has_expired { 2002 } else { 2999 })]);
        let mut fields = vec![
            serial.clone(),
            algorithm(),
            issuer_name.clone(),
            validity,
            subject.clone(),
            key.subject_public_key_info(),
        ];
        if !profile.is_version_1 {
            fields.insert(0, value(0xa0, &value(0x02, &[2])));
            fields.push(value(0xa3, &sequence(&profile.extensions())));
        }
        Self { der: signed(&fields, issuer_key), key, subject, serial }
    }

    pub fn pem(&self) -> String {
        pem("CERTIFICATE", &self.der)
    }

    pub fn revocation_list(&self, revoked: Option<&Self>) -> String {
        let mut fields = vec![algorithm(), self.subject.clone(), new_year(2001), new_year(2999)];
        fields.extend(revoked.map(|it| sequence(&[sequence(&[it.serial.clone(), new_year(2001)])])));
        pem("X509 CRL", &signed(&fields, &self.key))
    }
}

impl Profile {
    fn extensions(&self) -> Vec<Vec<u8>> {
        let critical = |number, contents: Vec<u8>| {
            sequence(&[value(OID, &[0x55, 0x1d, number]), value(0x01, &[0xff]), value(0x04, &contents)])
        };
        // An extension that means nothing keeps the list from being empty.
        let mut all = vec![sequence(&[value(OID, &[0x2a, 0x03]), value(0x04, &[0x05, 0x00])])];
        if let Some(is_ca) = self.ca_flag {
            let length = self.path_length.map(|most| value(0x02, &[most])).unwrap_or_default();
            all.push(critical(19, sequence(&if is_ca { vec![value(0x01, &[0xff]), length] } else { Vec::new() })));
        }
        all.extend(self.key_usage.map(|bits| critical(15, value(0x03, &[bits.trailing_zeros() as u8, bits]))));
        if !self.purposes.is_empty() {
            let identifiers = self.purposes.iter().map(|&last| value(OID, &[0x2b, 6, 1, 5, 5, 7, 3, last]));
            all.push(critical(37, sequence(&identifiers.collect::<Vec<_>>())));
        }
        if !self.alt_names.is_empty() {
            all.push(critical(17, sequence(&self.alt_names.iter().map(Name::der).collect::<Vec<_>>())));
        }
        let subtrees = [(0xa0, &self.permitted), (0xa1, &self.excluded)].into_iter();
        let subtrees = subtrees
            .filter(|(_, bases)| !bases.is_empty())
            .map(|(tag, bases)| value(tag, &bases.iter().flat_map(|base| sequence(&[base.der()])).collect::<Vec<_>>()));
        let subtrees: Vec<_> = subtrees.collect();
        all.extend((!subtrees.is_empty()).then(|| critical(30, sequence(&subtrees))));
        all.extend(self.has_unknown_critical_extension.then(|| critical(99, vec![0x05, 0x00])));
        all
    }
}

impl Name {
    fn der(&self) -> Vec<u8> {
        match self {
            Self::Email(text) => value(0x81, text.as_bytes()),
            Self::Dns(text) => value(0x82, text.as_bytes()),
            Self::Organisation(text) => value(0xa4, &distinguished_name(text, &[])),
            Self::Uri(text) => value(0x86, text.as_bytes()),
            Self::Address(bytes) => value(0x87, bytes),
        }
    }
}

fn distinguished_name(organisation: &str, common_names: &[&str]) -> Vec<u8> {
    let step = |kind, text: &str| value(0x31, &sequence(&[value(OID, &[0x55, 4, kind]), value(0x0c, text.as_bytes())]));
    let steps = [step(10, organisation)].into_iter().chain(common_names.iter().map(|name| step(3, name)));
    sequence(&steps.collect::<Vec<_>>())
}

fn signed(fields: &[Vec<u8>], key: &KeyPair) -> Vec<u8> {
    let body = sequence(fields);
    let signature = value(0x03, &[&[0], &key.sign(&body).unwrap()[..]].concat());
    sequence(&[body, algorithm(), signature])
}

/// This is ECDSA with SHA-256.
fn algorithm() -> Vec<u8> {
    sequence(&[value(OID, &[0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 3, 2])])
}

fn new_year(year: u16) -> Vec<u8> {
    let text = format!("{year}0101000000Z");
    if year < 2050 { value(0x17, &text.as_bytes()[2..]) } else { value(0x18, text.as_bytes()) }
}

fn sequence(parts: &[Vec<u8>]) -> Vec<u8> {
    value(SEQUENCE, &parts.concat())
}

fn value(tag: u8, contents: &[u8]) -> Vec<u8> {
    let header = match u16::try_from(contents.len()).unwrap().to_be_bytes() {
        [0, low @ ..0x80] => vec![tag, low],
        [0, low] => vec![tag, 0x81, low],
        [high, low] => vec![tag, 0x82, high, low],
    };
    [&header, contents].concat()
}

fn pem(label: &str, der: &[u8]) -> String {
    let lines: String =
        der.chunks(48).map(|part| base64::engine::general_purpose::STANDARD.encode(part) + "\n").collect();
    format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n")
}
