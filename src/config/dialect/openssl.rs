//! Applies OpenSSL's cipher strings and lists (`man openssl-ciphers`) to the algorithms that Ringbolt has. It assumes
//! the default order of OpenSSL 3.

use anyhow::Result;

use super::{Notes, Setting};
use crate::config::{Cipher, Group, Version};

/// The suites are in OpenSSL's order. Samples of unsupported ones follow Ringbolt's, to detect what else a string asks
/// for.
const SUITES: [&str; 19] = [
    "ECDHE-ECDSA-AES256-GCM-SHA384",
    "ECDHE-RSA-AES256-GCM-SHA384",
    "ECDHE-ECDSA-CHACHA20-POLY1305",
    "ECDHE-RSA-CHACHA20-POLY1305",
    "ECDHE-ECDSA-AES128-GCM-SHA256",
    "ECDHE-RSA-AES128-GCM-SHA256",
    "ECDHE-RSA-AES256-SHA384",
    "ECDHE-RSA-AES128-SHA256",
    "ECDHE-RSA-AES256-SHA",
    "ECDHE-RSA-AES128-SHA",
    "ECDHE-ECDSA-AES256-SHA",
    "ECDHE-ECDSA-AES128-SHA",
    "DHE-RSA-AES256-GCM-SHA384",
    "DHE-RSA-AES128-GCM-SHA256",
    "DHE-RSA-CHACHA20-POLY1305",
    "AES256-GCM-SHA384",
    "AES128-GCM-SHA256",
    "DES-CBC3-SHA",
    "RC4-SHA",
];

/// Above this, OpenSSL demands longer keys of peers than Ringbolt can.
pub const MAX_SECURITY_LEVEL: i64 = 2;
pub const LEVEL_TOO_HIGH: &str = "Ringbolt cannot enforce a security level above 2: lower it, and name the ciphers";

/// The versions and algorithms of one listener or backend.
#[derive(Clone, Debug, PartialEq)]
pub struct Algorithms {
    pub versions: Vec<Version>,
    /// The list is in order of preference.
    pub ciphers: Vec<Cipher>,
    pub groups: Vec<Group>,
}

/// The settings that choose algorithms, where they were given.
#[derive(Clone, Default)]
pub struct Choices {
    pub versions: Option<Vec<Version>>,
    /// This cipher string applies to TLS 1.2.
    pub ciphers: Option<Setting>,
    /// This list of names applies to TLS 1.3.
    pub ciphersuites: Option<Setting>,
    pub curves: Option<Setting>,
}

impl Choices {
    pub fn or(&self, wider: &Self) -> Self {
        let own = self.clone();
        let wider = wider.clone();
        Self {
            versions: own.versions.or(wider.versions),
            ciphers: own.ciphers.or(wider.ciphers),
            ciphersuites: own.ciphersuites.or(wider.ciphersuites),
            curves: own.curves.or(wider.curves),
        }
    }

    /// `usual` is the cipher string of a program that was given none.
    pub fn resolve(&self, usual: &str, notes: &mut Notes) -> Result<Algorithms> {
        let versions = self.versions.clone().unwrap_or(Version::ALL.to_vec());
        let mut ciphers = Vec::new();
        if versions.contains(&Version::Tls13) {
            ciphers = match &self.ciphersuites {
                Some(setting) => named(setting, "TLS 1.3 cipher", &tls13_ciphers(), notes)?,
                None => tls13_ciphers(),
            };
        }
        if versions.contains(&Version::Tls12) {
            ciphers.extend(match &self.ciphers {
                Some(setting) => tls12_ciphers(setting, notes)?,
                None => ours(&select(usual)),
            });
        }
        let mut groups = Group::ALL.to_vec();
        if let Some(setting) = self.curves.as_ref().filter(|setting| setting.text() != "auto") {
            groups = named(setting, "curve", &Group::ALL, notes)?;
            if groups == [Group::X25519MlKem768] && !versions.contains(&Version::Tls13) {
                return Err(setting.error("X25519MLKEM768 works only with TLS 1.3: add X25519"));
            }
        }
        Ok(Algorithms { versions, ciphers, groups })
    }
}

fn tls13_ciphers() -> Vec<Cipher> {
    ours(&["TLS_AES_256_GCM_SHA384", "TLS_CHACHA20_POLY1305_SHA256", "TLS_AES_128_GCM_SHA256"])
}

fn ours(names: &[&str]) -> Vec<Cipher> {
    names.iter().filter_map(|name| name.parse().ok()).collect()
}

trait Algorithm: std::str::FromStr + PartialEq + Copy {
    fn name(self) -> &'static str;
}

impl Algorithm for Cipher {
    fn name(self) -> &'static str {
        self.openssl_name
    }
}

impl Algorithm for Group {
    fn name(self) -> &'static str {
        self.name()
    }
}

/// Reads a plain list of names.
fn named<T: Algorithm>(setting: &Setting, kind: &str, known: &[T], notes: &mut Notes) -> Result<Vec<T>> {
    let text = setting.text();
    let mut chosen = Vec::new();
    let mut dropped = Vec::new();
    for name in words(&text) {
        match name.parse().ok().filter(|algorithm| known.contains(algorithm)) {
            Some(algorithm) if chosen.contains(&algorithm) => {}
            Some(algorithm) => chosen.push(algorithm),
            None => dropped.push(name),
        }
    }
    let list = |algorithms: &[T]| algorithms.iter().map(|one| one.name()).collect::<Vec<_>>().join(":");
    if chosen.is_empty() {
        return Err(setting.error(format!("this names no {kind} that Ringbolt has: choose from {}", list(known))));
    }
    if !dropped.is_empty() {
        notes.add(setting, format!("dropped {}, which Ringbolt lacks; using {}", dropped.join(", "), list(&chosen)));
    }
    Ok(chosen)
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c.is_whitespace() || ":,;".contains(c)).filter(|word| !word.is_empty())
}

fn tls12_ciphers(setting: &Setting, notes: &mut Notes) -> Result<Vec<Cipher>> {
    let text = setting.text();
    let level = text.rsplit_once("@SECLEVEL=").and_then(|(_, rest)| rest.chars().next()?.to_digit(10));
    if level.is_some_and(|level| i64::from(level) > MAX_SECURITY_LEVEL) {
        return Err(setting.error(LEVEL_TOO_HIGH));
    }
    let selected = select(&text);
    let ciphers = ours(&selected);
    if ciphers.is_empty() {
        return Err(
            setting.error("this leaves no TLS 1.2 cipher that Ringbolt has: use \"ECDHE+AESGCM:ECDHE+CHACHA20\"")
        );
    }
    let mut dropped: Vec<_> = selected.iter().filter(|suite| !SUITES[..6].contains(suite)).map(|s| family(s)).collect();
    dropped.sort();
    dropped.dedup();
    if !dropped.is_empty() {
        let kinds = dropped.join(", ");
        notes.add(setting, format!("dropped the {kinds} ciphers; clients use ECDHE with AES-GCM or ChaCha20 instead"));
    }
    Ok(ciphers)
}

fn family(suite: &str) -> &'static str {
    let families = [("RC4", "RC4"), ("3DES", "3DES"), ("DHE", "DHE"), ("CBC", "CBC"), ("kRSA", "static RSA")];
    families.iter().find(|(word, _)| is(suite, word)).map_or("other", |(_, family)| family)
}

/// Runs a cipher string, and gives the suites that it leaves on, in order.
fn select(text: &str) -> Vec<&str> {
    let mut list: Vec<(&str, bool)> = SUITES.iter().map(|&suite| (suite, false)).collect();
    for (position, word) in words(text).enumerate() {
        let (word, command) = word.split_once('@').unwrap_or((word, ""));
        let rule = match word {
            "SUITEB128" | "SUITEB128C2" if position == 0 => return vec![SUITES[4], SUITES[0]],
            "SUITEB128ONLY" if position == 0 => return vec![SUITES[4]],
            "SUITEB192" if position == 0 => return vec![SUITES[0]],
            "DEFAULT" | "PROFILE=SYSTEM" if position == 0 => "HIGH",
            _ => word.strip_prefix(['!', '-', '+']).unwrap_or(word),
        };
        let is_foreign_suite = rule.contains('-') && !rule.contains('+') && rule.parse::<Cipher>().is_err();
        if is_foreign_suite && !SUITES.contains(&rule) && !list.iter().any(|(suite, _)| *suite == rule) {
            list.push((rule, false));
        }
        let chosen = |suite: &str| rule.split('+').all(|part| is(suite, part));
        // The sorts are stable, so each moves some suites to one end and keeps their order, as OpenSSL does.
        match word.chars().next() {
            Some('!') => list.retain(|(suite, _)| !chosen(suite)),
            Some('+') => list.sort_by_key(|&(suite, on)| on && chosen(suite)),
            Some('-') => {
                list.sort_by_key(|&(suite, on)| !(on && chosen(suite)));
                list.iter_mut().for_each(|(suite, on)| *on &= !chosen(suite));
            }
            _ => {
                list.sort_by_key(|&(suite, on)| !on && chosen(suite));
                list.iter_mut().for_each(|(suite, on)| *on |= chosen(suite));
            }
        }
        if command == "STRENGTH" {
            list.sort_by_key(|&(suite, on)| (on, on && is(suite, "AES128")));
        }
    }
    list.into_iter().filter_map(|(suite, on)| on.then_some(suite)).collect()
}

/// Returns whether `word` covers `suite`. As in OpenSSL, an unknown word covers nothing.
fn is(suite: &str, word: &str) -> bool {
    let has = |part: &str| suite.contains(part);
    let ecdhe = suite.starts_with("ECDHE-");
    let dhe = suite.starts_with("DHE-") || suite.starts_with("EDH-");
    let aead = has("GCM") || has("CCM") || has("POLY1305");
    match word {
        "ALL" => true,
        "HIGH" => !has("RC4") && !has("DES"),
        "MEDIUM" => has("RC4") || has("DES"),
        "ECDHE" | "EECDH" | "kECDHE" | "kEECDH" | "ECDH" => ecdhe,
        "DHE" | "EDH" | "kDHE" | "kEDH" | "DH" => dhe,
        "RSA" | "kRSA" => !ecdhe && !dhe,
        "aRSA" => !has("ECDSA"),
        "ECDSA" | "aECDSA" => has("ECDSA"),
        "AES" | "AES128" | "AES256" | "CHACHA20" | "RC4" => has(word),
        "FIPS" => has("AES"),
        "AESGCM" => has("AES") && has("GCM"),
        "3DES" => has("CBC3"),
        "CBC" => !aead && !has("RC4"),
        // These name the MAC, which an AEAD suite does not have.
        "SHA256" | "SHA384" => !aead && suite.ends_with(word),
        "SHA" | "SHA1" | "SSLv3" | "TLSv1" | "TLSv1.0" => suite.ends_with("-SHA"),
        "TLSv1.2" => !suite.ends_with("-SHA"),
        _ => suite == word,
    }
}

#[cfg(test)]
mod tests {
    use proptest::sample::select;

    use super::*;

    fn resolve(ciphers: &str) -> Result<(Vec<&'static str>, Vec<String>)> {
        let mut notes = Notes::default();
        let ciphers = tls12_ciphers(&Setting::new("ciphers", ciphers, "-c".into()), &mut notes)?;
        Ok((ciphers.iter().map(|cipher| cipher.openssl_name).collect(), notes.0))
    }

    #[test]
    fn strings_select_and_order() {
        for (text, expected) in [
            ("HIGH:!aNULL:!MD5", &[0, 1, 2, 3, 4, 5][..]),
            ("DEFAULT:!AES128:!SHA256", &[0, 1, 2, 3]),
            ("EECDH+AESGCM+aRSA, CHACHA20", &[1, 5, 2, 3]),
            ("ECDHE-RSA-AES128-GCM-SHA256:ECDHE-RSA-AES256-GCM-SHA384", &[5, 1]),
            ("ALL:+AES256:-ECDSA", &[3, 5, 1]),
            ("!AESGCM:ALL", &[2, 3]),
            ("AES128:AES256:@STRENGTH", &[0, 1, 4, 5]),
        ] {
            assert_eq!(resolve(text).unwrap().0, expected.iter().map(|&at| SUITES[at]).collect::<Vec<_>>(), "{text}");
        }
    }

    #[test]
    fn what_is_dropped_gets_one_warning() {
        assert_eq!(resolve("ECDHE+AESGCM:!aNULL").unwrap().1, [""; 0]);
        let (_, notes) = resolve("ECDHE+AESGCM:DHE-RSA-AES128-SHA256:CAMELLIA128-SHA:RC4").unwrap();
        assert_eq!(
            notes,
            ["-c: dropped the CBC, DHE, RC4 ciphers; clients use ECDHE with AES-GCM or ChaCha20 instead"]
        );
    }

    #[test]
    fn nothing_usable_is_an_error() {
        for text in ["RC4-SHA:AES128-SHA", "EDH+AESGCM", "high", "HIGH:!ECDH", "HIGH:@SECLEVEL=3"] {
            assert!(resolve(text).is_err(), "{text}");
        }
    }

    #[test]
    fn damaged_strings_never_repeat_a_cipher() {
        super::super::testing::with_damaged("ECDHE-RSA-AES128-GCM-SHA256:+AES:ALL:-RC4-MD5@STRENGTH", |text| {
            let ciphers = resolve(&text).unwrap_or_default().0;
            assert!(ciphers.iter().enumerate().all(|(at, cipher)| !ciphers[..at].contains(cipher)), "{text}");
        });
    }

    #[test]
    #[ignore = "needs openssl"]
    fn random_strings_agree_with_openssl() {
        let known = "ALL HIGH ECDHE kEECDH aRSA RSA ECDSA AES AES128 AES256 AESGCM CHACHA20 SHA256 TLSv1.2 SSLv3 DH \
                     aNULL nonsense AESGCM+aECDSA EECDH+AES256 ECDHE-RSA-AES128-GCM-SHA256 @STRENGTH";
        let known: Vec<_> = known.split_whitespace().collect();
        let rule = (select(known), select(&["", "", "", "", "!", "-", "+"][..]));
        proptest::proptest!(crate::sys::testing::seeded(150), |(rules in proptest::collection::vec(rule, 1..7))| {
            let rules = rules.into_iter().map(|(word, operator)| match word {
                "@STRENGTH" => word.to_owned(),
                _ => format!("{operator}{word}"),
            });
            let text = rules.collect::<Vec<_>>().join(":");
            let output = std::process::Command::new("openssl").args(["ciphers", "--", &text]).output().unwrap();
            let listed = String::from_utf8(output.stdout).unwrap();
            let expected: Vec<_> = words(&listed).filter(|suite| SUITES[..6].contains(suite)).collect();
            assert_eq!(resolve(&text).unwrap_or_default().0, expected, "{text}");
        });
    }
}
