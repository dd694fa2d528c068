//! Looks for what loads but cannot work: expired credentials, and ciphers or names that fit no certificate.
//!
//! A fault fails `check`. A server only logs it, because one expired certificate must not stop the other sites at a
//! restart or hold up a reload.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};

use super::addresses;
use super::auth_bypass::{self, CertificateNames};
use super::credentials::{Loader, PlanReason, TrustFiles};
use crate::config::{Cipher, Config, Listener, Mode, Route, Tls, Version};
use crate::pki::certs::Certificate;
use crate::pki::trust::{CrlStatus, Trust};
use crate::pki::x509::date;
use crate::routing::PerRoute;
use crate::routing::frontend::Frontend;
use crate::routing::routes::Routes;

/// The faults and warnings of a configuration that loads, and when its CAs and CRLs expire.
#[derive(Default)]
pub struct Review {
    pub faults: Vec<String>,
    pub warnings: Vec<String>,
    pub crls: Vec<CrlStatus>,
    /// When the next CA or CRL expires.
    pub trust_deadline: Option<SystemTime>,
}

impl Review {
    /// Fails if a listener could complete no handshake at all. `loader` has loaded all that `config` names.
    pub(super) fn of(config: &Config, loader: &mut Loader<'_>, now: SystemTime) -> Result<Self> {
        let mut review = Self::default();
        review.faults.extend(addresses::overlapping_listeners(config));
        let mut serves_any = config.listeners.is_empty();
        for listener in &config.listeners {
            serves_any |= review.listener(listener, loader)?;
        }
        ensure!(serves_any, "{}", loader.empty_folders.join("\n"));
        review.auth_bypass(config, loader)?;
        for (files, trust) in &loader.trusts {
            review.trust(files, trust, now);
        }
        review.sort_and_dedup();
        Ok(review)
    }

    /// Refuses a bypass that only the names in certificates reveal. A renewal that opens one is logged, but still served.
    fn auth_bypass(&mut self, config: &Config, loader: &mut Loader<'_>) -> Result<()> {
        let mut names = CertificateNames::new();
        let listeners = config.listeners.iter().filter(|listener| auth_bypass::needs_certificate_names(listener));
        for route in listeners.flat_map(|listener| &listener.routes).filter(|route| route.is_chosen_by_certs()) {
            let certificates = loader.certificates(&route.service.certs)?;
            names.insert(&route.service.certs, certificates.iter().flat_map(|it| it.names.clone()).collect());
        }
        if !names.is_empty()
            && let Some(bypass) = auth_bypass::find(config, Some(&names))
        {
            ensure!(loader.reason == PlanReason::FileChanged, "{bypass}");
            self.faults.push(bypass);
        }
        Ok(())
    }

    /// Says whether the listener can serve, which it cannot while it has only empty folders.
    fn listener(&mut self, listener: &Listener, loader: &mut Loader<'_>) -> Result<bool> {
        let place = format!("listener {}", listener.address);
        for service in listener.services() {
            if let Some(backends) = service.target.backends()
                && let Some(tls) = &backends.tls
            {
                self.tls13(&format!("backend_tls of {place}"), &tls.versions, &tls.ciphers);
            }
        }
        let Some(tls) = &listener.tls else { return Ok(true) };
        self.tls13(&place, &tls.versions, &tls.ciphers);

        let mut names = HashMap::new();
        let mut can_serve = false;
        let mut has_certificates = false;
        for service in listener.services() {
            if !names.contains_key(&service.certs) {
                let certificates = loader.certificates(&service.certs)?;
                has_certificates |= !certificates.is_empty();
                can_serve |= self.ciphers(&place, tls, &certificates);
                names.insert(&service.certs, NameIndex::of(&certificates));
            }
        }
        if !has_certificates {
            return Ok(false);
        }
        ensure!(can_serve || loader.reason == PlanReason::FileChanged, "{}", no_cipher(&place, "its certificates"));
        // A passthrough shows no certificate, and a route with paths is reached under that of its host's route.
        for route in listener.routes.iter().filter(|route| route.service.mode != Mode::Passthrough) {
            let is_covered = |name: &str| {
                names[&route.service.certs].covers(name)
                    || (route.is_chosen_by_request() && names.values().any(|index| index.covers(name)))
            };
            for name in route.names.iter().filter(|name| !is_covered(name)) {
                self.warnings.push(format!(
                    "{place}: no certificate has the route name {name}, so its clients will not trust the one that \
                     they get: add one to certs, or correct the name"
                ));
            }
        }
        Ok(true)
    }

    fn tls13(&mut self, place: &str, versions: &[Version], ciphers: &[Cipher]) {
        if versions.contains(&Version::Tls13) && !ciphers.iter().any(|cipher| cipher.version == Version::Tls13) {
            self.warnings.push(format!(
                "{place}: ciphers has no TLS 1.3 suite, which switches TLS 1.3 off: add TLS_AES_128_GCM_SHA256, or \
                 set versions = [\"1.2\"] if that is meant"
            ));
        }
    }

    /// Says whether any of the certificates can be served.
    fn ciphers(&mut self, place: &str, tls: &Tls, certificates: &[Arc<Certificate>]) -> bool {
        let enabled = || tls.ciphers.iter().filter(|cipher| tls.versions.contains(&cipher.version));
        let fits = |cipher: &Cipher, certificate: &Certificate| cipher.works_with(certificate.key_kind.is_rsa());
        let (usable, unusable): (Vec<_>, Vec<_>) =
            certificates.iter().partition(|certificate| enabled().any(|cipher| fits(cipher, certificate)));
        let served: HashSet<&String> = usable.iter().flat_map(|certificate| &certificate.names).collect();
        for certificate in unusable.iter().filter(|it| !it.names.iter().all(|name| served.contains(name))) {
            let what = format!("the {} key of {}", certificate.key_kind, certificate.origin.display());
            self.faults.push(no_cipher(place, &what));
        }
        let tls12: Vec<_> = enabled().filter(|cipher| cipher.version == Version::Tls12).collect();
        let has_tls12 = usable.iter().any(|certificate| tls12.iter().any(|cipher| fits(cipher, certificate)));
        if !usable.is_empty() && !tls12.is_empty() && !has_tls12 {
            self.faults.push(no_cipher(&format!("{place}, in TLS 1.2"), "its certificates"));
        }
        !usable.is_empty()
    }

    fn trust(&mut self, files: &TrustFiles, trust: &Trust, now: SystemTime) {
        // Verification counts whole seconds, so it accepts a peer throughout the last one.
        let deadlines = trust.deadlines().map(|deadline| deadline + Duration::from_secs(1));
        let deadlines = deadlines.filter(|&deadline| deadline >= now);
        self.trust_deadline = deadlines.chain(self.trust_deadline).min();
        // The system's roots often include an expired one, which is not the operator's to remove.
        if let Some(file) = &files.ca {
            let has_valid = trust.cas().iter().any(|ca| ca.is_valid_at(now));
            for ca in trust.cas().iter().filter(|ca| !ca.is_valid_at(now)) {
                let is_replaced = trust.cas().iter().any(|other| other.subject == ca.subject && other.is_valid_at(now));
                let is_needed = !ca.is_self_issued() && !is_replaced && ca.not_after < now;
                let list = if has_valid && !is_needed { &mut self.warnings } else { &mut self.faults };
                list.push(format!(
                    "{}: the CA {} is valid only from {} to {}, so its certificates are refused: replace it",
                    file.display(),
                    ca.subject,
                    date(ca.not_before),
                    date(ca.not_after)
                ));
            }
        }
        let Some(file) = &files.crl else { return };
        for expiry in trust.crl_expiries() {
            if expiry.time < now {
                self.faults.push(format!(
                    "{}: the CRL of {} expired at {}, so that CA's certificates are refused: renew it",
                    file.display(),
                    expiry.issuer,
                    date(expiry.time)
                ));
            }
            self.crls.push(CrlStatus { expiry, file: file.clone() });
        }
    }

    /// Removes repeats, and puts the CRL that expires first at the front.
    fn sort_and_dedup(&mut self) {
        for lines in [&mut self.faults, &mut self.warnings] {
            lines.sort();
            lines.dedup();
        }
        self.crls.sort();
        self.crls.dedup();
    }
}

/// Describes the routes that lie within another, and fall back to their listener's destination instead of that one's.
pub fn misplaced_routes(listener: &Listener, routes: &Routes) -> Vec<String> {
    let by_id: PerRoute<_> = std::iter::once(None).chain(listener.routes.iter().map(Some)).collect();
    let inheritors =
        listener.routes.iter().filter(|it| it.is_chosen_by_request() && !it.has_destination && !it.only_guards);
    let describe = |route: &Route| {
        let host = routes.match_host(route.names.first().map_or("", String::as_str));
        let mut around = route.path_rules().into_iter().filter_map(|rule| by_id[routes.route_around(&host, &rule)]);
        let around = around.find(|it| it.has_destination && !it.service.target.is_same_place(&route.service.target))?;
        Some(format!(
            "listener {}: the route for {} lies within that for {}, but names no destination, so its requests go to the \
             listener's: give it backends or root",
            listener.address,
            route.label(),
            around.label()
        ))
    };
    inheritors.filter_map(describe).collect()
}

/// Says which names of a listener with `http3` will not get it.
pub fn names_without_http3(listener: &Listener, frontend: &Frontend) -> Option<String> {
    const SHOWN: usize = 20;
    let is_by_name = listener.routes.iter().map(|route| !route.is_chosen_by_request() && route.protocols.is_empty());
    let services =
        frontend.services.iter().zip([true].into_iter().chain(is_by_name)).filter(|(_, is_by_name)| *is_by_name);
    let left_out: Vec<_> =
        services.filter(|(it, _)| listener.http3 && !it.speaks_http3()).map(|(it, _)| &*it.label).collect();
    let more = if left_out.len() > SHOWN { format!(" and {} more", left_out.len() - SHOWN) } else { String::new() };
    (!left_out.is_empty()).then(|| {
        format!(
            "listener {}: these get no HTTP/3, since they ask for client certificates, have a key on a token or are not \
             in the HTTP mode: {}{more}",
            listener.address,
            left_out[..left_out.len().min(SHOWN)].join(", ")
        )
    })
}

/// Describes the certificates that are out of date. One that waits to follow a valid one is not.
pub fn out_of_date(certificates: &[Arc<Certificate>], now: SystemTime) -> Vec<String> {
    let valid = certificates.iter().filter(|certificate| certificate.is_valid_at(now));
    let served: HashSet<&String> = valid.flat_map(|certificate| &certificate.names).collect();
    let describe = |certificate: &Arc<Certificate>| {
        let file = certificate.origin.display();
        if certificate.not_after < now {
            return Some(format!("{file}: the certificate has expired: renew or remove it"));
        }
        if certificate.issuer_expiry.is_some_and(|expiry| expiry < now) {
            return Some(format!("{file}: the intermediate that issued it has expired: get the CA's current chain"));
        }
        let is_needed = !certificate.names.iter().all(|name| served.contains(name));
        (now < certificate.not_before && is_needed)
            .then(|| format!("{file}: the certificate is not valid yet: check the clock"))
    };
    certificates.iter().filter_map(describe).collect()
}

fn no_cipher(place: &str, what: &str) -> String {
    format!(
        "{place}: no cipher in ciphers works with {what}: an RSA key needs an ECDHE-RSA suite, and any other key an \
         ECDHE-ECDSA suite"
    )
}

/// The names in a list of certificates, for finding routes that none of them fits.
struct NameIndex {
    names: HashSet<String>,
    /// Each name without its first label.
    parents: HashSet<String>,
}

impl NameIndex {
    fn of(certificates: &[Arc<Certificate>]) -> Self {
        let names: HashSet<String> = certificates.iter().flat_map(|it| it.names.iter().cloned()).collect();
        let parents = names.iter().filter_map(|name| Some(name.split_once('.')?.1.to_owned())).collect();
        Self { names, parents }
    }

    /// A wildcard route is of use if a certificate has any name under it.
    fn covers(&self, name: &str) -> bool {
        match name.split_once('.') {
            _ if self.names.contains(name) => true,
            Some(("*", parent)) => self.parents.contains(parent),
            Some((_, parent)) => self.names.contains(&format!("*.{parent}")),
            None => false,
        }
    }
}
