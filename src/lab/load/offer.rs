//! Builds the TLS configuration of the load generator's clients. It assumes that resumption and ALPN are set later,
//! for each session.

use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, ensure};
use rustls::client::{KeyShareSelection, KeyShareSelector, Resumption, Tls12Resumption};
use rustls::crypto::SupportedKxGroup;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use serde::{Deserialize, Serialize};

use crate::config::{Cipher, Group, Version, text};
use crate::sys::disk::{Disk, LocalDisk};
use crate::tls::client::accept_any_certificate;
use crate::tls::provider;

pub struct Offer<'a> {
    pub versions: &'a [Version],
    pub ciphers: &'a [Cipher],
    pub groups: &'a [Group],
    /// Every ClientHello has key shares for these groups. If there are none, rustls chooses.
    pub key_shares: &'a [Group],
    pub trust: Trust<'a>,
}

pub enum Trust<'a> {
    System,
    Authorities(&'a Path),
    Anyone,
}

impl Offer<'_> {
    pub fn to(&self, host: &str) -> anyhow::Result<(ClientConfig, ServerName<'static>)> {
        let builder = ClientConfig::builder_with_provider(provider::build(self.ciphers, self.groups).into())
            .with_protocol_versions(&provider::versions(self.versions))
            .context("the TLS version, cipher and group do not go together")?;
        let builder = match self.trust {
            Trust::Anyone => builder.dangerous().with_custom_certificate_verifier(accept_any_certificate()),
            Trust::System => builder.with_root_certificates(roots(rustls_native_certs::load_native_certs().certs)),
            Trust::Authorities(path) => builder.with_root_certificates(read_roots(path)?),
        };
        let name = ServerName::try_from(host.to_owned()).with_context(|| format!("{host:?} is not a host name"))?;
        let mut config = builder.with_no_client_auth();
        if !self.key_shares.is_empty() {
            let mut selection = KeyShareSelection::new();
            for share in self.key_shares {
                let place = self.groups.iter().position(|group| group == share);
                let name = share.name();
                selection.insert(place.with_context(|| format!("{name} has a key share: list it as a group too"))?);
            }
            // rustls needs a static reference, and only eight bytes are lost for each offer.
            config.kx_selector = Box::leak(Box::new(FixedKeyShares(selection)));
        }
        Ok((config, name))
    }
}

#[derive(Debug)]
struct FixedKeyShares(KeyShareSelection);

impl KeyShareSelector for FixedKeyShares {
    fn select_key_shares(&self, _: Option<usize>, _: &[&'static dyn SupportedKxGroup]) -> KeyShareSelection {
        self.0
    }
}

fn read_roots(path: &Path) -> anyhow::Result<RootCertStore> {
    let bytes = LocalDisk.read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let roots = roots(CertificateDer::pem_slice_iter(text::decode(&bytes).as_bytes()).flatten().collect());
    ensure!(!roots.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(roots)
}

fn roots(certificates: Vec<CertificateDer<'static>>) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    roots
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Resume {
    /// Session tickets, or ids where a TLS 1.2 server gives no ticket
    Tickets,
    /// Session ids, which only TLS 1.2 has
    Ids,
}

impl Resume {
    pub(super) fn empty_store(self) -> Resumption {
        Resumption::in_memory_sessions(32).tls12_resumption(match self {
            Self::Tickets => Tls12Resumption::SessionIdOrTickets,
            Self::Ids => Tls12Resumption::SessionIdOnly,
        })
    }
}

/// A choice is one suite by its name, or every suite of a bulk cipher, which fits any version and key.
#[derive(Clone, Debug)]
pub struct CipherChoice(pub Vec<Cipher>);

impl FromStr for CipherChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let part = match text.to_ascii_lowercase().replace('-', "").as_str() {
            "aes128" => "AES_128",
            "aes256" => "AES_256",
            "chacha20" => "CHACHA20",
            _ => {
                let suite = text.parse().map_err(|error| format!("{error}; or aes128, aes256 or chacha20"))?;
                return Ok(Self(vec![suite]));
            }
        };
        Ok(Self(Cipher::ALL.into_iter().filter(|cipher| cipher.iana_name.contains(part)).collect()))
    }
}
