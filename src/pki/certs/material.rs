//! Sorts a file's contents into certificates, keys and CRLs. What a thing is counts, never its label or file name.

use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use p12_keystore::Pkcs12Archive;
use p12_keystore::error::Error as Pkcs12Error;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};
use x509_parser::prelude::{CertificateRevocationList, FromDer};
use zeroize::Zeroizing;

use super::pem;
use crate::config::text;
use crate::pki::x509::{CertInfo, children, values};
use crate::sys::disk::Contents;

const SEQUENCE: u8 = 0x30;
const OCTET_STRING: u8 = 0x04;
const OBJECT_ID: u8 = 0x06;
const FIRST_TAGGED: u8 = 0xa0;
const NEEDS_PASSPHRASE: &str = "name a file that holds its passphrase with `passphrase_file` or --passphrase-file";
const WRONG_PASSPHRASE: &str = "the passphrase does not open it: the first line of the passphrase file must hold it";

/// Reads a bundle of CAs.
pub fn parse_certificates(path: &Path, bytes: &[u8]) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let certificates = Material::parse(path, bytes)?.certificates;
    ensure!(!certificates.is_empty(), "{}: it holds no certificate: give a PEM, DER or PKCS#7 file", path.display());
    Ok(certificates.into_iter().map(|info| info.der).collect())
}

pub fn parse_crls(path: &Path, bytes: &[u8]) -> anyhow::Result<Vec<CertificateRevocationListDer<'static>>> {
    let crls = Material::parse(path, bytes)?.crls;
    ensure!(!crls.is_empty(), "{}: it holds no CRL: give a PEM or DER file from `openssl ca -gencrl`", path.display());
    Ok(crls)
}

/// The certificates, keys and CRLs that one file holds.
#[derive(Default)]
pub struct Material {
    pub certificates: Vec<CertInfo>,
    pub secrets: Vec<Secret>,
    pub crls: Vec<CertificateRevocationListDer<'static>>,
    /// It has PEM blocks of no use here, such as DH parameters or a certificate request.
    pub has_other_blocks: bool,
}

/// A private key as it was stored. Opening one is slow by design, so it waits until the key is needed.
pub enum Secret {
    Plain(Contents),
    Encrypted(Contents),
    Pkcs12(Contents),
    LegacyEncrypted,
    OpenSsh,
}

impl Material {
    pub fn parse(path: &Path, bytes: &[u8]) -> anyhow::Result<Self> {
        let mut material = Self::default();
        material.add_file(bytes).with_context(|| path.display().to_string())?;
        Ok(material)
    }

    fn add_file(&mut self, bytes: &[u8]) -> anyhow::Result<()> {
        let is_java_keystore = bytes.starts_with(b"\xfe\xed\xfe\xed") || bytes.starts_with(b"\xce\xce\xce\xce");
        ensure!(
            !is_java_keystore,
            "it is a Java keystore: run `keytool -importkeystore -srckeystore FILE -destkeystore site.p12 \
             -deststoretype PKCS12` and name the new file"
        );
        // Text can start with "0" too, but it has none of the small tags that follow in DER.
        let is_binary = bytes.first() == Some(&SEQUENCE) && bytes.iter().take(24).any(|byte| (1..=6).contains(byte));
        if is_binary && self.add_binary(bytes)? {
            return Ok(());
        }
        let blocks = pem::blocks(bytes)?;
        if blocks.is_empty()
            && let Some(der) = pem::bare(bytes)
        {
            self.add_der(&der);
        }
        blocks.into_iter().try_for_each(|block| self.add_block(block))
    }

    fn add_binary(&mut self, bytes: &[u8]) -> anyhow::Result<bool> {
        // PKCS#12 from Windows and Java can be BER, which has no length to split by.
        if bytes.starts_with(b"\x30\x80\x02\x01\x03") {
            self.secrets.push(Secret::Pkcs12(bytes.to_vec().into()));
            return Ok(true);
        }
        let found = values(bytes).or_else(|| values(bytes.strip_suffix(b"\n")?));
        let found = found.or_else(|| values(bytes.strip_suffix(b"\r\n")?));
        let found = found.context("it is DER that is cut off or damaged: copy it again, as binary")?;
        Ok(found.into_iter().filter(|der| self.add_der(der)).count() > 0)
    }

    fn add_block(&mut self, block: pem::Block) -> anyhow::Result<()> {
        let pem::Block { label, line, der, has_legacy_encryption } = block;
        if has_legacy_encryption {
            self.secrets.push(Secret::LegacyEncrypted);
        } else if label == "OPENSSH PRIVATE KEY" {
            self.secrets.push(Secret::OpenSsh);
        } else if !der.is_some_and(|der| self.add_der(&der)) {
            let matters = ["CERTIFICATE", "PRIVATE KEY", "CRL", "PKCS7"].iter().any(|end| label.ends_with(end));
            ensure!(!matters, "the {label} block at line {line} is damaged: copy it again");
            self.has_other_blocks = true;
        }
        Ok(())
    }

    /// Says whether `der` was recognised.
    fn add_der(&mut self, der: &[u8]) -> bool {
        if let Some(info) = CertInfo::parse(der) {
            self.certificates.push(info);
            return true;
        }
        if CertificateRevocationList::from_der(der).is_ok() {
            self.crls.push(der.to_vec().into());
            return true;
        }
        let secret = match children(der).unwrap_or_default()[..] {
            [[OBJECT_ID, ..], signed_data @ [FIRST_TAGGED, ..]] => return self.add_pkcs7(signed_data).is_some(),
            [[0x02, 1, 3], [SEQUENCE, ..], ..] => Secret::Pkcs12,
            [[SEQUENCE, ..], [OCTET_STRING, ..]] => Secret::Encrypted,
            [_, _, ..] if PrivateKeyDer::try_from(der).is_ok() => Secret::Plain,
            _ => return false,
        };
        self.secrets.push(secret(der.to_vec().into()));
        true
    }

    /// The `.p7b` files that CAs send (RFC 5652, section 5.1).
    fn add_pkcs7(&mut self, signed_data: &[u8]) -> Option<()> {
        let fields = children(children(signed_data)?.first()?)?;
        for set in fields.into_iter().filter(|field| matches!(field, [FIRST_TAGGED | 0xa1, ..])) {
            for der in children(set)? {
                match CertInfo::parse(der) {
                    Some(info) => self.certificates.push(info),
                    None => self.crls.push(CertificateRevocationList::from_der(der).ok().map(|_| der.to_vec().into())?),
                }
            }
        }
        Some(())
    }

    pub fn has_certificates(&self) -> bool {
        !self.certificates.is_empty() || self.secrets.iter().any(|secret| matches!(secret, Secret::Pkcs12(_)))
    }
}

impl Secret {
    /// Returns the keys as DER. A PKCS#12 archive also adds to `certificates`.
    pub fn open(
        &self,
        path: &Path,
        passphrase_file: Option<&[u8]>,
        certificates: &mut Vec<CertInfo>,
    ) -> anyhow::Result<Vec<Contents>> {
        let file = path.display();
        let old_encryption = || {
            anyhow!(
                "its key is encrypted in an outdated way: run `openssl pkcs8 -topk8 -v2 aes-256-cbc -in '{file}' \
                 -out '{file}.new.key'` and give the new file as the key"
            )
        };
        match self {
            Self::Plain(der) => Ok(vec![der.clone()]),
            Self::Encrypted(der) => {
                let encrypted = pkcs8::EncryptedPrivateKeyInfoRef::try_from(&der[..]).map_err(|_| old_encryption())?;
                encrypted.encryption_algorithm.pbes2().ok_or_else(old_encryption)?;
                let file = passphrase_file.with_context(|| format!("its key is encrypted: {NEEDS_PASSPHRASE}"))?;
                let key = passphrase_candidates(file)
                    .iter()
                    .find_map(|passphrase| encrypted.decrypt(passphrase.as_bytes()).ok());
                Ok(vec![key.context(WRONG_PASSPHRASE)?.to_bytes()])
            }
            Self::Pkcs12(der) => {
                let archive = open_pkcs12(path, der, passphrase_file)?;
                certificates.extend(archive.certs.iter().filter_map(|bag| CertInfo::parse(bag.cert.as_der())));
                Ok(archive.keys.iter().map(|bag| bag.key.as_der().to_vec().into()).collect())
            }
            Self::LegacyEncrypted => Err(old_encryption()),
            Self::OpenSsh => {
                bail!("its key is in OpenSSH's format: convert a copy with `ssh-keygen -p -m PKCS8 -f COPY`")
            }
        }
    }
}

fn open_pkcs12(path: &Path, der: &[u8], passphrase_file: Option<&[u8]>) -> anyhow::Result<Pkcs12Archive> {
    let mut passphrases = passphrase_file.map(passphrase_candidates).unwrap_or_default();
    passphrases.push(Zeroizing::default());
    for passphrase in passphrases {
        match Pkcs12Archive::from_pkcs12(der, &passphrase) {
            Ok(archive) => return Ok(archive),
            Err(Pkcs12Error::MacError(_) | Pkcs12Error::UnpadError | Pkcs12Error::Pkcs5Error(_)) => {}
            Err(error) => bail!(
                "this PKCS#12 file cannot be read ({error}): run `openssl pkcs12 -legacy -in '{0}' -out '{0}.pem'` \
                 and use the new file",
                path.display()
            ),
        }
    }
    ensure!(passphrase_file.is_some(), "it is an encrypted PKCS#12 file: {NEEDS_PASSPHRASE}");
    bail!(WRONG_PASSPHRASE)
}

/// Returns the first line as it stands, and then without the spaces that `echo` on Windows leaves.
fn passphrase_candidates(passphrase_file: &[u8]) -> Vec<Zeroizing<String>> {
    let text = Zeroizing::new(text::decode(passphrase_file));
    let line = text.lines().next().unwrap_or_default();
    let mut passphrase_candidates = vec![line, line.trim()];
    passphrase_candidates.dedup();
    passphrase_candidates.into_iter().map(|candidate| candidate.to_owned().into()).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::TestRunner;

    use super::super::samples::Sample;
    use super::*;

    #[test]
    fn a_bundle_is_read_whole_or_refused_by_name() {
        let one = Sample::authority("One");
        let two = Sample::authority("Two");
        let path = Path::new("cas.pem");
        let text = one.certificate_pem() + &two.certificate_pem();
        let both = [one.der(), two.der()];
        assert_eq!(parse_certificates(path, text.as_bytes()).unwrap(), both);
        let binary = [&both[0][..], &both[1]].concat();
        assert_eq!(parse_certificates(path, &binary).unwrap(), both);
        for bad in [&text.as_bytes()[..text.len() - 40], &binary[..binary.len() - 40], b"", b"hello"] {
            assert!(format!("{:#}", parse_certificates(path, bad).unwrap_err()).starts_with("cas.pem: "));
        }
        assert!(parse_crls(path, text.as_bytes()).unwrap_err().to_string().contains("no CRL"));
    }

    #[test]
    fn damaged_der_never_becomes_more_than_it_was() {
        let sample = Sample::authority("CA").issue(&["a.test"]);
        for der in [sample.der().to_vec(), sample.key.serialize_der()] {
            let flips = prop::collection::vec((any::<Index>(), 1..=u8::MAX), 1..4);
            let mut runner = TestRunner::new(crate::sys::testing::seeded(1500));
            let result = runner.run(&(flips, any::<Index>()), |(flips, length)| {
                let mut damaged = der.clone();
                for (at, bits) in flips {
                    damaged[at.index(der.len())] ^= bits;
                }
                // One case in eight is also cut short.
                damaged.truncate(length.index(8 * der.len()));
                let Ok(material) = Material::parse(Path::new("x"), &damaged) else { return Ok(()) };
                prop_assert!(material.certificates.len() + material.secrets.len() + material.crls.len() <= 1);
                for info in &material.certificates {
                    drop((info.names(), info.public_key.kind()));
                }
                Ok(())
            });
            result.unwrap();
        }
    }
}
