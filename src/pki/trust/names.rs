//! Matches the names in a peer's certificate. The caller has verified the certificate.

use rustls::CertificateError;
use rustls::pki_types::CertificateDer;

use super::refusal::refusal;
use crate::pki::x509::CertInfo;

/// Refuses a client that has none of the `allowed` names.
pub fn check_client(leaf: &CertificateDer<'_>, allowed: &[String]) -> Result<(), CertificateError> {
    let info = CertInfo::parse(leaf).ok_or(CertificateError::BadEncoding)?;
    let is_met = |pattern: &String| {
        if pattern.contains("://") {
            return info.uris.contains(pattern);
        }
        let is_wildcard = pattern.starts_with("*.");
        info.uris.contains(pattern)
            || info.dns_names.iter().any(|name| matches_host(pattern, name))
            || info.common_name.iter().any(|name| name == pattern || is_wildcard && matches_host(pattern, name))
    };
    if allowed.iter().any(is_met) {
        return Ok(());
    }
    Err(refusal(format!("no name of {} is in client_names", info.subject)))
}

/// A `*.` in `pattern` stands for one label.
pub fn matches_host(pattern: &str, host: &str) -> bool {
    let Some(parent) = pattern.strip_prefix("*.") else { return pattern.eq_ignore_ascii_case(host) };
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    host.split_once('.').is_some_and(|(label, rest)| is_label(label) && rest.eq_ignore_ascii_case(parent))
}
