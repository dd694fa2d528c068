//! Parses PKCS#11 URIs (RFC 7512). A token locks after a few wrong PINs, so a `pin-value` whose end is ambiguous is
//! refused here, before the token sees it.
//!
//! A PIN with an unescaped `&` or `;` spills into the attributes after it, so errors quote no part of a URI that
//! was not understood.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use percent_encoding::percent_decode_str;
use zeroize::Zeroizing;

use crate::config::{pkcs11, text};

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

/// A parsed PKCS#11 URI: the module, the token, the key and the PIN.
pub struct TokenUri {
    pub module: PathBuf,
    /// These attributes must match those of the token, its slot and its module.
    pub token: Vec<(&'static str, String)>,
    pub label: Option<Vec<u8>>,
    pub id: Option<Vec<u8>>,
    pub pin: Option<Zeroizing<String>>,
}

impl TokenUri {
    pub fn parse(text: &str, pin_file: Option<&[u8]>) -> anyhow::Result<Self> {
        let mut uri = Self { module: PathBuf::new(), token: Vec::new(), label: None, id: None, pin: None };
        ensure!(text.contains(':'), "it must start with pkcs11:");
        // Tools disagree on which attributes go before the question mark, so any may go anywhere.
        let mut attributes = pkcs11::attributes(text).peekable();
        let mut number = 0;
        while let Some(attribute) = attributes.next() {
            if attribute.trim().is_empty() {
                continue;
            }
            number += 1;
            let precedes_empty = attributes.peek().is_some_and(|next| next.trim().is_empty());
            uri.set(attribute, precedes_empty).with_context(|| format!("attribute {number}"))?;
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

    /// `precedes_empty` says that the separator after `attribute` introduces nothing.
    fn set(&mut self, attribute: &str, precedes_empty: bool) -> anyhow::Result<()> {
        let (name, value) =
            attribute.trim().split_once('=').context("it is not NAME=VALUE: write ; ? & as %3B %3F %26")?;
        let bytes = || percent_decode_str(value).collect::<Vec<u8>>();
        let text = || percent_decode_str(value).decode_utf8_lossy().into_owned();
        match name.to_ascii_lowercase().as_str() {
            "object" => self.label = Some(bytes()),
            "id" => self.id = Some(bytes()),
            "module-path" => self.module = text().into(),
            "module-name" if self.module == PathBuf::new() => self.module = module_named(&text()),
            "pin-value" => {
                // A line break cannot belong to a PIN, but a space can.
                let ends_in_space = attribute[attribute.trim_end().len()..].starts_with(|c| c != '\r' && c != '\n');
                ensure!(
                    !precedes_empty && !ends_in_space,
                    "the PIN's end is ambiguous: remove the separator or space after it, \
                     or write ; ? & and space as %3B %3F %26 %20"
                );
                ensure!(self.pin.is_none(), "pin-value is given twice: remove one");
                let pin =
                    percent_decode_str(value).decode_utf8().ok().context("the PIN is not UTF-8: write % as %25")?;
                self.pin = Some(pin.into_owned().into());
            }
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
    use std::path::Path;

    use proptest::prelude::*;

    use super::*;
    use crate::config::KeySource;

    #[test]
    fn attributes_are_decoded() {
        let text = "PKCS11:token=my%20edge;id=%01%ff;object=site;type=private?module-path=/m.so&pin-value=a%26b";
        let uri = TokenUri::parse(text, None).unwrap();
        assert_eq!(uri.token, [("token", "my edge".to_owned())]);
        assert_eq!((uri.id, uri.label), (Some(vec![1, 255]), Some(b"site".to_vec())));
        assert_eq!((uri.module.to_str(), uri.pin.unwrap().as_str()), (Some("/m.so"), "a&b"));
        assert_eq!(TokenUri::parse(text, Some(b"\xef\xbb\xbf1234\r\n")).unwrap().pin.unwrap().as_str(), "1234");
    }

    fn parse_pin(pin: &str) -> anyhow::Result<String> {
        let uri = TokenUri::parse(&format!("pkcs11:token=a?module-path=/m.so&pin-value={pin}"), None)?;
        Ok(uri.pin.unwrap().to_string())
    }

    #[test]
    fn a_question_mark_in_the_query_belongs_to_the_value() {
        for pin in ["1234?", "?", "12?34", "12??", "12?id=3", "12?pin-source=x"] {
            assert_eq!(parse_pin(pin).unwrap(), pin);
        }
        for (query, expected) in [
            ("pin-source=pin?", Some("/etc/pin?")),
            (" PIN-SOURCE=a ", Some("/etc/a")),
            ("pin-value=1?pin-source=x", None),
        ] {
            let source = KeySource::parse(&format!("pkcs11:token=a?{query}"), Path::new("/etc"));
            assert!(matches!(source, KeySource::Token { pin_file, .. } if pin_file == expected.map(PathBuf::from)));
        }
    }

    #[test]
    fn an_ambiguous_pin_is_refused() {
        for pin in ["1234&", "1234;", "1234 ", "1234&&id=1", "1234%ff", "12&pin-value=34"] {
            assert!(parse_pin(pin).is_err(), "{pin}");
        }
        for uri in ["pkcs11:module-path=/m.so;pin-value=1234?", "pkcs11:pin-value=1234??module-path=/m.so"] {
            assert!(TokenUri::parse(uri, None).is_err(), "{uri}");
        }
        assert_eq!(parse_pin("1234\n").unwrap(), "1234");
        let in_path = TokenUri::parse("pkcs11:pin-value=1234?module-path=/m.so;", None).unwrap();
        assert_eq!(in_path.pin.unwrap().as_str(), "1234");
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_pin_is_read_whole_or_refused_without_being_quoted(pin in "(hush|[;&?=% é]|%ff|%3F){0,8}") {
            match parse_pin(&pin) {
                Ok(parsed) => prop_assert_eq!(parsed, pin.replace("%3F", "?")),
                Err(error) => prop_assert!(!format!("{error:#}").contains("hush"), "{error:#}"),
            }
        }
    }
}
