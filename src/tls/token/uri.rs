//! PKCS#11 URIs (RFC 7512).
//!
//! A PIN with an unescaped `&` or `;` spills into the attributes after it, so errors quote no part of a URI that
//! was not understood.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use percent_encoding::percent_decode_str;
use zeroize::Zeroizing;

use crate::config::text;

const TOKEN_ATTRIBUTES: [&str; 10] = [
    "token",
    "manufacturer",
    "model",
    "serial",
    "slot-id",
    "slot-description",
    "slot-manufacturer",
    "library-manufacturer",
    "library-description",
    "library-version",
];

pub struct Uri {
    pub module: PathBuf,
    /// What the token, its slot and its module must say about themselves.
    pub token: Vec<(&'static str, String)>,
    pub label: Option<Vec<u8>>,
    pub id: Option<Vec<u8>>,
    pub pin: Option<Zeroizing<String>>,
}

impl Uri {
    pub fn parse(text: &str, pin_file: Option<&[u8]>) -> anyhow::Result<Self> {
        let mut uri = Self { module: PathBuf::new(), token: Vec::new(), label: None, id: None, pin: None };
        let (_scheme, attributes) = text.split_once(':').context("it must start with pkcs11:")?;
        // Tools disagree on which attributes go before the question mark, so any may go anywhere.
        for (index, attribute) in attributes.split([';', '?', '&']).filter(|part| !part.trim().is_empty()).enumerate() {
            uri.set(attribute.trim()).with_context(|| format!("attribute {}", index + 1))?;
        }
        if let Some(bytes) = pin_file {
            let text = Zeroizing::new(text::decode(bytes));
            let pin = text.lines().next().filter(|pin| !pin.is_empty());
            uri.pin =
                Some(pin.context("the first line of the PIN file is empty: put the PIN there")?.to_owned().into());
        }
        ensure!(uri.module != PathBuf::new(), "it names no module: add ?module-path=/path/to/the/module.so");
        Ok(uri)
    }

    fn set(&mut self, attribute: &str) -> anyhow::Result<()> {
        let (name, value) = attribute.split_once('=').context("it is not NAME=VALUE: write ; ? & as %3B %3F %26")?;
        let bytes = || percent_decode_str(value).collect::<Vec<u8>>();
        let text = || percent_decode_str(value).decode_utf8_lossy().into_owned();
        match name.to_ascii_lowercase().as_str() {
            "object" => self.label = Some(bytes()),
            "id" => self.id = Some(bytes()),
            "module-path" => self.module = text().into(),
            "module-name" if self.module == PathBuf::new() => self.module = module_named(&text()),
            "pin-value" => self.pin = Some(text().into()),
            // A URI copied from the certificate or the public key leads to the private key of the same name.
            "type" | "object-type" | "pin-source" | "module-name" => {}
            name => match TOKEN_ATTRIBUTES.into_iter().find(|known| *known == name) {
                Some(known) => self.token.push((known, text())),
                None => bail!(
                    "it is unknown: choose from object, id, type, module-path, module-name, pin-source, pin-value, {}",
                    TOKEN_ATTRIBUTES.join(", ")
                ),
            },
        }
        Ok(())
    }
}

/// Looks where distributions put modules, and otherwise leaves the search to the dynamic linker.
fn module_named(name: &str) -> PathBuf {
    let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let files = [format!("{name}.so"), format!("lib{name}.so")];
    let folders = [&multiarch, "/usr/lib64", "/usr/lib"]
        .into_iter()
        .flat_map(|lib| ["pkcs11", "softhsm", ""].map(|folder| PathBuf::from(lib).join(folder)));
    let mut paths = folders.flat_map(|folder| files.each_ref().map(|file| folder.join(file)));
    paths.find(|path| path.exists()).unwrap_or_else(|| files[1].clone().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_are_decoded() {
        let text = "PKCS11:token=my%20edge;id=%01%ff;object=site;type=private?module-path=/m.so&pin-value=a%26b";
        let uri = Uri::parse(text, None).unwrap();
        assert_eq!(uri.token, [("token", "my edge".to_owned())]);
        assert_eq!((uri.id, uri.label), (Some(vec![1, 255]), Some(b"site".to_vec())));
        assert_eq!((uri.module.to_str(), uri.pin.unwrap().as_str()), (Some("/m.so"), "a&b"));
        assert_eq!(Uri::parse(text, Some(b"\xef\xbb\xbf1234\r\n")).unwrap().pin.unwrap().as_str(), "1234");
    }

    #[test]
    fn no_error_quotes_any_part_of_a_pin() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut errors = 0;
        for _ in 0..3000 {
            let pieces = ["hush", ";", "&", "?", "=", "%", "%ff", "é", " "];
            let pin: String = (0..random.usize(..8)).map(|_| random.choice(pieces).unwrap()).collect();
            if let Err(error) = Uri::parse(&format!("pkcs11:token=a?module-path=/m.so&pin-value={pin}"), None) {
                assert!(!format!("{error:#}").contains("hush"), "{error:#}");
                errors += 1;
            }
        }
        assert!(errors > 100);
    }
}
