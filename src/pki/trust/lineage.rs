//! Finds which certificates in the operator's file issued which, so that a listed intermediate keeps their limits.

use std::cmp::Reverse;

use crate::pki::x509::{CertInfo, Signed};

/// CAs that certify each other have very many paths, and each may be tried in a handshake.
const MAX_LINEAGES: usize = 16;

/// The indices of a listed certificate, its listed issuer, that one's listed issuer, and so on to the last.
pub type Lineage = Vec<usize>;

/// Returns the lineages of each certificate. It has several if a CA above it was renewed or cross-signed.
pub fn of_each(listed: &[CertInfo]) -> Vec<Vec<Lineage>> {
    let issuers_of = |certificate: &CertInfo| {
        let mut issuers: Vec<usize> = (0..listed.len()).filter(|&it| has_issued(&listed[it], certificate)).collect();
        issuers.sort_by_key(|&index| Reverse(listed[index].not_after));
        issuers
    };
    let issuers: Vec<Vec<usize>> = listed.iter().map(issuers_of).collect();
    let lineages_of = |index| {
        let mut found = Vec::new();
        extend(&mut vec![index], listed, &issuers, &mut found);
        found
    };
    (0..listed.len()).map(lineages_of).collect()
}

fn extend(path: &mut Lineage, listed: &[CertInfo], issuers: &[Vec<usize>], found: &mut Vec<Lineage>) {
    let is_new = |&next: &usize| !path.iter().any(|&link| is_same_ca(&listed[link], &listed[next]));
    let next: Vec<usize> = issuers[path[path.len() - 1]].iter().copied().filter(is_new).collect();
    if next.is_empty() {
        found.push(path.clone());
    }
    for issuer in next {
        if found.len() < MAX_LINEAGES {
            path.push(issuer);
            extend(path, listed, issuers, found);
            path.pop();
        }
    }
}

/// An issuer only adds limits, so its name is enough where the signature is of a kind that cannot be checked.
fn has_issued(issuer: &CertInfo, certificate: &CertInfo) -> bool {
    let is_uncheckable =
        || Signed::parse(&certificate.der).is_some_and(|it| it.unsupported(&issuer.public_key).is_some());
    let is_named = || certificate.subject != certificate.issuer && certificate.names_as_issuer(issuer);
    !is_same_ca(issuer, certificate) && (certificate.is_signed_by(issuer) || is_named() && is_uncheckable())
}

fn is_same_ca(one: &CertInfo, other: &CertInfo) -> bool {
    one.subject == other.subject && one.public_key == other.public_key
}
