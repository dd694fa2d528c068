//! A password file as `htpasswd` and `openssl passwd` write it.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use ahash::AHashMap;
use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest;
use sha_crypt::{PasswordVerifier, ShaCrypt};

const SUPPORTED: &str = "write the line with `htpasswd -B`, or with `openssl passwd -6`";

pub struct PasswordFile {
    users: AHashMap<Box<[u8]>, User>,
    /// One hash of each cost in the file. A failure takes one of each, so that its time tells nothing about the user.
    by_cost: BTreeMap<Cost, Box<str>>,
    salt: [u8; 16],
}

struct User {
    hash: Box<str>,
    cost: Cost,
    /// This is a quick digest of the password, once that has been verified.
    remembered: OnceLock<digest::Digest>,
}

/// A scheme, and its number of rounds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Cost {
    Apr1,
    Bcrypt(u32),
    Sha256(u32),
    Sha512(u32),
}

impl PasswordFile {
    /// Also returns what is wrong with each line that it has left out, after the line's number.
    pub fn parse(text: &str) -> (Self, Vec<(usize, String)>) {
        let mut file = Self { users: AHashMap::new(), by_cost: BTreeMap::new(), salt: [0; 16] };
        aws_lc_rs::rand::fill(&mut file.salt).expect("the system has random numbers");
        let lines =
            (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
        let problems = lines.filter_map(|(number, line)| Some((number, file.add(line).err()?))).collect();
        (file, problems)
    }

    /// An error does not quote the line, which may hold a password.
    fn add(&mut self, line: &str) -> Result<(), String> {
        let mut fields = line.split(':');
        let (Some(name), Some(hash)) = (fields.next().filter(|name| !name.is_empty()), fields.next()) else {
            return Err(format!("it is not NAME:HASH: {SUPPORTED}"));
        };
        let cost = Cost::of(hash).ok_or_else(|| format!("its hash is not bcrypt, apr1 or SHA-crypt: {SUPPORTED}"))?;
        if self.users.contains_key(name.as_bytes()) {
            return Err("an earlier line has the same user: keep one".into());
        }
        self.by_cost.entry(cost).or_insert_with(|| hash.into());
        self.users.insert(name.as_bytes().into(), User { hash: hash.into(), cost, remembered: OnceLock::new() });
        Ok(())
    }

    /// Whether [`Self::verify`] has accepted these before. This is quick.
    pub fn remembers(&self, name: &[u8], password: &[u8]) -> bool {
        let digest = self.digest(password);
        let remembered = self.users.get(name).and_then(|user| user.remembered.get());
        remembered.is_some_and(|remembered| verify_slices_are_equal(remembered.as_ref(), digest.as_ref()).is_ok())
    }

    /// This is slow on purpose, so no shard calls it.
    pub fn verify(&self, name: &[u8], password: &[u8]) -> bool {
        // A page's assets all come before the first of them has been verified.
        if self.remembers(name, password) {
            return true;
        }
        let user = self.users.get(name);
        if let Some(user) = user.filter(|user| user.cost.verify(password, &user.hash)) {
            user.remembered.get_or_init(|| self.digest(password));
            return true;
        }
        for (cost, hash) in self.by_cost.iter().filter(|(cost, _)| user.is_none_or(|user| user.cost != **cost)) {
            std::hint::black_box(cost.verify(password, hash));
        }
        false
    }

    fn digest(&self, password: &[u8]) -> digest::Digest {
        digest::digest(&digest::SHA256, &zeroize::Zeroizing::new([&self.salt, password].concat()))
    }
}

impl Cost {
    /// Returns `None` unless `hash` is whole and of a known scheme.
    fn of(hash: &str) -> Option<Self> {
        let is_encoded = |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"./".contains(&byte));
        let is_whole = |salt: &str, max_salt, digest: &str, length| {
            (1..=max_salt).contains(&salt.len()) && is_encoded(salt) && digest.len() == length && is_encoded(digest)
        };
        let sha = |scheme, rounds, salt, digest| match scheme {
            "5" => is_whole(salt, 16, digest, 43).then_some(Self::Sha256(rounds)),
            _ => is_whole(salt, 16, digest, 86).then_some(Self::Sha512(rounds)),
        };
        match hash.split('$').collect::<Vec<_>>()[..] {
            ["", "apr1", salt, digest] => is_whole(salt, 8, digest, 22).then_some(Self::Apr1),
            ["", "2a" | "2b" | "2y", _, _] => {
                let cost = hash.parse::<bcrypt::HashParts>().ok()?.get_cost();
                (4..=31).contains(&cost).then_some(Self::Bcrypt(cost))
            }
            ["", scheme @ ("5" | "6"), salt, digest] => sha(scheme, 5000, salt, digest),
            ["", scheme @ ("5" | "6"), rounds, salt, digest] => {
                let rounds = rounds.strip_prefix("rounds=")?.parse().ok();
                sha(scheme, rounds.filter(|&rounds| sha_crypt::Params::new(rounds).is_ok())?, salt, digest)
            }
            _ => None,
        }
    }

    fn verify(self, password: &[u8], hash: &str) -> bool {
        match self {
            Self::Apr1 => crypt3_rs::crypt::apr1::verify(password, hash),
            Self::Bcrypt(_) => bcrypt::verify(password, hash).unwrap_or(false),
            Self::Sha256(_) | Self::Sha512(_) => ShaCrypt::default().verify_password(password, hash).is_ok(),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Each password is `s:cret`.
    const LINES: &str = "\
apr1:$apr1$kQ8iGsMp$xPlE/AuCIadliHcPY8HMM.
five:$5$nhE6f22JkdWDdZ4m$1n3fP.JMQqKaVtdoaCizy3oVpqj7jCicSgY2K59Li83
six:$6$GDDsJA3cobPocONx$FWnOvNhosuL1tmE6rhPgeg46L6V3okWF/YcJetUqwWMzwxUppUCtfEZPDvDNu722cj3ukUv975VnhXgiGDtTz0
rounds:$5$rounds=1000$abcdefgh$wA6hUo/HqDbzYYBuvwY2LMjv3/.XdzvAk56sTp4T.bD
bcrypt:$2y$04$abcdefghijklmnopqrstuuy6.ORrbZz832rLg6yL/E2IsVobagKA.
";

    #[test]
    fn each_scheme_takes_its_password_and_no_other() {
        let (file, problems) = PasswordFile::parse(LINES);
        assert_eq!((problems, file.users.len()), (Vec::new(), 5));
        for name in file.users.keys() {
            assert!(
                !file.verify(name, b"s:cre") && !file.remembers(name, b"s:cre") && !file.remembers(name, b"s:cret")
            );
            assert!(file.verify(name, b"s:cret") && file.remembers(name, b"s:cret") && !file.remembers(name, b""));
        }
        assert!(!file.verify(b"nobody", b"s:cret"));
    }

    #[test]
    fn a_line_of_another_kind_is_named_and_not_quoted() {
        let first = LINES.lines().next().unwrap();
        let text = format!("# note\n\na:hunter2\nb:{{SHA}}hunter2=\nhunter2\n{first}:note \n{first}\n");
        let (file, problems) = PasswordFile::parse(&text);
        assert_eq!((problems.iter().map(|it| it.0).collect::<Vec<_>>(), file.users.len()), (vec![3, 4, 5, 7], 1));
        assert!(problems.iter().all(|(_, problem)| !problem.contains("hunter2")));
    }

    proptest! {
        #![proptest_config(crate::sys::testing::seeded(500))]

        #[test]
        fn a_damaged_line_is_a_user_or_a_problem(at in 0..LINES.len(), damage in "[$:a9=é]{0,2}") {
            let text = [&LINES[..at], &damage, &LINES[at + 1..]].concat();
            let (file, problems) = PasswordFile::parse(&text);
            prop_assert_eq!(file.users.len() + problems.len(), text.lines().filter(|line| !line.is_empty()).count());
            prop_assert!(file.users.len() >= 3);
        }
    }
}
