//! Generates certificates and files for the servers, once each. They are kept in a private folder that is removed at
//! the end.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use rcgen::{CertificateParams, DnType, KeyPair, RsaKeySize};
use tempfile::TempDir;

use super::settings::KeyType;
use crate::lab::load::Size;

pub struct Fixtures {
    folder: TempDir,
    keys: Vec<(KeyType, KeyPair)>,
}

impl Fixtures {
    pub fn new() -> anyhow::Result<Self> {
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let folder = tempfile::Builder::new().prefix("ringbolt-tune-").permissions(private).tempdir();
        Ok(Self { folder: folder.context("cannot create a temporary folder: set TMPDIR")?, keys: Vec::new() })
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Returns a folder of `count` files, each a certificate with its key.
    pub fn certificates(&mut self, key: KeyType, count: usize) -> anyhow::Result<PathBuf> {
        let folder = self.folder().join(format!("{key:?}-{count}"));
        if folder.exists() {
            return Ok(folder);
        }
        if self.keys.iter().all(|(kind, _)| *kind != key) {
            self.keys.push((key, generate(key)?));
        }
        let common = &self.keys.iter().find(|(kind, _)| *kind == key).context("the key was just made")?.1;
        fs::create_dir(&folder)?;
        for index in 0..count {
            // RSA keys take too long to make by the thousand.
            let own = (key == KeyType::P256).then(|| generate(key)).transpose()?;
            let pair = own.as_ref().unwrap_or(common);
            let mut params = CertificateParams::new([site_name(index)])?;
            params.distinguished_name.push(DnType::CommonName, site_name(index));
            fs::write(certificate(&folder, index), params.self_signed(pair)?.pem() + &pair.serialize_pem())?;
        }
        Ok(folder)
    }

    /// Returns a folder with a file of `size` bytes, named by that number.
    pub fn root_with(&self, size: Size) -> io::Result<PathBuf> {
        let root = self.folder().join("www");
        let path = root.join(size.0.to_string());
        if !path.exists() {
            fs::create_dir_all(&root)?;
            let mut file = BufWriter::new(File::create(&path)?);
            io::copy(&mut io::repeat(b'x').take(size.0), &mut file)?;
            file.flush()?;
        }
        Ok(root)
    }
}

pub fn site_name(index: usize) -> String {
    format!("site-{index}.test")
}

pub fn certificate(folder: &Path, index: usize) -> PathBuf {
    folder.join(format!("{index}.pem"))
}

fn generate(key: KeyType) -> Result<KeyPair, rcgen::Error> {
    match key {
        KeyType::P256 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256),
        KeyType::Rsa2048 => KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, RsaKeySize::_2048),
        KeyType::Rsa4096 => KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, RsaKeySize::_4096),
    }
}
