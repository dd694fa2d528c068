//! Applies name constraints (RFC 5280, section 4.2.1.10).
//!
//! webpki applies those of the CAs that a peer sends. It cannot apply those of the listed CAs above its anchor, and it
//! reads neither common names nor certificates of version 1.

use std::cell::Cell;

use rustls::CertificateError;

use super::refusal::refusal;
use crate::pki::x509::{CertInfo, GeneralName, NameConstraints};

/// The comparisons that are left for one peer. A CA chooses both the names and the constraints below it, and could
/// otherwise keep a shard busy with their product.
pub struct Budget(Cell<usize>);

impl Budget {
    /// webpki allows as many.
    pub fn new() -> Self {
        Self(Cell::new(250_000))
    }

    fn spend(&self, comparisons: usize) -> Result<(), CertificateError> {
        let left = self.0.take().checked_sub(comparisons);
        self.0.set(left.ok_or_else(|| refusal("its chain has too many names and name constraints".into()))?);
        Ok(())
    }
}

/// Checks the names of each certificate against all the CAs after it. `chain` starts with the peer's own.
pub fn check(chain: &[&CertInfo], budget: &Budget) -> Result<(), CertificateError> {
    for (index, certificate) in chain.iter().enumerate() {
        let constrained = chain[index + 1..].iter().filter_map(|ca| Some((ca, ca.limits.name_constraints.as_ref()?)));
        let mut constrained = constrained.peekable();
        // A CA that certifies its own new key need not be within its own constraints.
        if constrained.peek().is_none() || index > 0 && certificate.subject == certificate.issuer {
            continue;
        }
        let mut names = GeneralName::all_in(&certificate.der).ok_or(CertificateError::BadEncoding)?;
        // Without DNS names, programs take a common name for the peer's host name.
        if index == 0 && certificate.dns_names.is_empty() {
            let hosts = certificate.common_names.iter().filter(|name| is_host_name(name));
            names.extend(hosts.cloned().map(GeneralName::Dns));
        }
        for (ca, constraints) in constrained {
            budget.spend(names.len() * (1 + constraints.permitted.len() + constraints.excluded.len()))?;
            if !names.iter().all(|name| permits(constraints, name)) {
                let (subject, ca) = (&certificate.subject, &ca.subject);
                return Err(refusal(format!("{subject} has a name that the CA {ca} may not issue")));
            }
        }
    }
    Ok(())
}

/// Says whether all of `cas` could have certified `name` as an alternative name.
pub fn all_permit(cas: &[&CertInfo], name: &GeneralName) -> bool {
    cas.iter().filter_map(|ca| ca.limits.name_constraints.as_ref()).all(|constraints| permits(constraints, name))
}

/// This is OpenSSL's test: two labels or more, of which none starts or ends with a hyphen.
fn is_host_name(name: &str) -> bool {
    let is_label = |label: &str| {
        let is_plain = label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        is_plain && !label.is_empty() && !label.starts_with('-') && !label.ends_with('-')
    };
    name.contains('.') && name.split('.').all(is_label)
}

/// Constraints of other forms do not apply to a name. One that applies and cannot be compared refuses it.
fn permits(constraints: &NameConstraints, name: &GeneralName) -> bool {
    let applies = |base: &&GeneralName| base.form() == name.form();
    let mut permitted = constraints.permitted.iter().filter(applies).peekable();
    let is_permitted = permitted.peek().is_none() || permitted.any(|base| is_within(name, base) == Some(true));
    let is_clear_of = |base: &GeneralName| is_within(name, base) == Some(false) && !is_wildcard_for(name, base);
    is_permitted && constraints.excluded.iter().filter(applies).all(is_clear_of)
}

/// Returns `None` if the two cannot be compared.
fn is_within(name: &GeneralName, base: &GeneralName) -> Option<bool> {
    use GeneralName::*;
    Some(match (name, base) {
        (Dns(host), Dns(base)) => {
            let host = host.trim_end_matches('.');
            base.is_empty() || is_on_host(host, base) || strip_suffix(host, base).is_some_and(|it| it.ends_with(b"."))
        }
        (Email(address), Email(base)) => {
            let (mailbox, host) = address.rsplit_once('@')?;
            let (only_mailbox, base) = base.rsplit_once('@').unwrap_or(("", base));
            (only_mailbox.is_empty() || only_mailbox == mailbox) && is_on_host(host, base)
        }
        (Uri(uri), Uri(base)) => is_on_host(host_of(uri)?, base),
        (Directory(name), Directory(base)) => name.starts_with(base),
        (Address(address), Address(base)) if matches!((address.len(), base.len()), (4 | 16, 8 | 32)) => {
            let (network, mask) = base.split_at(base.len() / 2);
            address.len() == network.len()
                && address.iter().zip(network).zip(mask).all(|((own, network), mask)| own & mask == network & mask)
        }
        _ => return None,
    })
}

/// `*.example.com` is not within `db.example.com`, but it stands for that host too.
fn is_wildcard_for(name: &GeneralName, base: &GeneralName) -> bool {
    let (GeneralName::Dns(name), GeneralName::Dns(base)) = (name, base) else { return false };
    let parents = name.trim_end_matches('.').strip_prefix("*.").zip(base.split_once('.'));
    parents.is_some_and(|(own, (_, other))| own.eq_ignore_ascii_case(other))
}

/// A `base` that starts with a dot stands for all hosts below it, and any other for one host.
fn is_on_host(host: &str, base: &str) -> bool {
    strip_suffix(host.trim_end_matches('.'), base).is_some_and(|rest| rest.is_empty() != base.starts_with('.'))
}

/// Letter case does not count.
fn strip_suffix<'a>(text: &'a str, suffix: &str) -> Option<&'a [u8]> {
    let (rest, end) = text.as_bytes().split_at(text.len().checked_sub(suffix.len())?);
    end.eq_ignore_ascii_case(suffix.as_bytes()).then_some(rest)
}

fn host_of(uri: &str) -> Option<&str> {
    let authority = uri.split_once("://")?.1.split(['/', '?', '#']).next()?;
    authority.rsplit('@').next()?.split(':').next().filter(|host| !host.is_empty())
}

#[cfg(test)]
mod tests {
    use super::GeneralName::{Address, Dns, Email, Opaque, Uri};
    use super::*;

    /// Returns whether `name` passes with `base` as the permitted subtree, and with it as the excluded one.
    fn verdicts(name: &GeneralName, base: &GeneralName) -> (bool, bool) {
        let only = NameConstraints { permitted: vec![base.clone()], excluded: Vec::new() };
        let except = NameConstraints { permitted: Vec::new(), excluded: vec![base.clone()] };
        (permits(&only, name), permits(&except, name))
    }

    #[test]
    fn odd_spellings_do_not_get_round_a_constraint() {
        let (inside, outside, refused) = ((true, false), (false, true), (false, false));
        let upn = || Opaque { tag: 0, type_id: vec![1] };
        for (name, base, expected) in [
            (Dns("DB.a.test.".into()), Dns("a.TEST".into()), inside),
            (Dns("xa.test".into()), Dns("a.test".into()), outside),
            (Dns("a.test".into()), Dns(".a.test".into()), outside),
            (Dns("a.test".into()), Dns(String::new()), inside),
            (Dns("*.a.test".into()), Dns("a.test".into()), inside),
            (Dns("*.a.test".into()), Dns("db.a.test".into()), refused),
            (Uri("s://a.test:1@b.test/".into()), Uri("a.test".into()), outside),
            (Uri("s://b.test#@a.test".into()), Uri("a.test".into()), outside),
            (Uri("s://me@a.test:1/x".into()), Uri("a.test".into()), inside),
            (Uri("urn:a.test".into()), Uri("a.test".into()), refused),
            (Email("me@a.test@b.test".into()), Email("a.test".into()), outside),
            (Email("you@a.test".into()), Email("me@a.test".into()), outside),
            (Email("a.test".into()), Email("a.test".into()), refused),
            (Address(vec![0; 16]), Address(vec![0; 8]), outside),
            (Address(vec![0; 5]), Address(vec![0; 10]), refused),
            (upn(), upn(), refused),
            (upn(), Dns("a.test".into()), (true, true)),
        ] {
            assert_eq!(verdicts(&name, &base), expected, "{name:?} under {base:?}");
        }
    }

    #[test]
    fn no_name_passes_both_a_subtree_and_its_exclusion() {
        let mut random = fastrand::Rng::with_seed(1);
        let pieces = ["a", "B", ".", ".", "*", "@", "://", ":", "/", "é"];
        for form in [Dns, Email, Uri] {
            for _ in 0..5000 {
                let [name, base] = [7, 3].map(|most| {
                    form((0..random.usize(..=most)).map(|_| pieces[random.usize(..pieces.len())]).collect::<String>())
                });
                assert_ne!(verdicts(&name, &base), (true, true), "{name:?} under {base:?}");
            }
        }
    }
}
