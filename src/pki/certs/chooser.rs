//! Picks the certificate for a ClientHello. It runs on a shard in every full handshake, so it does not allocate.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use ahash::HashMap;
use rustls::server::ClientHello;
use rustls::{CipherSuite, NamedGroup, SignatureScheme};

use crate::pki::certs::certificate::Certificate;
use crate::pki::key_kind::{KeyKind, Signing};

const MAX_NAME: usize = 255;

/// Elliptic keys before RSA, which costs more to sign with, a renewal before what it renews, and otherwise in the order
/// given.
type Candidates = Vec<Arc<Certificate>>;

/// An immutable index of certificates by name.
#[derive(Debug)]
pub struct Chooser {
    exact: HashMap<Box<[u8]>, Candidates>,
    /// These are keyed by what follows `*.`.
    wildcard: HashMap<Box<[u8]>, Candidates>,
    by_address: HashMap<IpAddr, Candidates>,
    /// The first certificate, and those with the same names.
    default: Candidates,
    /// The first with each kind of key, for a client that can use none of the default ones.
    fallback: Candidates,
    slow_signing: Option<Signing>,
    refuse_unknown_names: bool,
}

impl Chooser {
    /// The first certificate is the default. Among equals the earlier wins.
    pub fn new(certificates: Vec<Arc<Certificate>>, refuse_unknown_names: bool) -> Self {
        let mut exact = HashMap::default();
        let mut wildcard = HashMap::default();
        let mut by_address = HashMap::default();
        let mut default = Candidates::new();
        let mut fallback = Candidates::new();
        for certificate in &certificates {
            for name in &certificate.names {
                let (map, name) = match name.strip_prefix("*.") {
                    Some(parent) => (&mut wildcard, parent),
                    None => (&mut exact, name.as_str()),
                };
                add(map.entry(name.as_bytes().into()).or_default(), certificate);
            }
            for address in &certificate.addresses {
                add(by_address.entry(*address).or_default(), certificate);
            }
            if certificate.has_same_names(&certificates[0]) {
                add(&mut default, certificate);
            }
            if !fallback.iter().any(|other| other.key_kind == certificate.key_kind) {
                add(&mut fallback, certificate);
            }
        }
        let slow_signing = certificates.iter().map(|it| it.signing).find(|&signing| signing != Signing::Fast);
        Self { exact, wildcard, by_address, default, fallback, slow_signing, refuse_unknown_names }
    }

    /// Describes the first key that is too slow to sign on a shard, if there is one.
    pub fn slow_signing(&self) -> Option<Signing> {
        self.slow_signing
    }

    /// `None` means that the client is to be refused. `destination_ip` is given for a client that sent no name.
    pub fn choose(
        &self,
        hello: &ClientHello<'_>,
        destination_ip: Option<IpAddr>,
        now: SystemTime,
    ) -> Option<&Arc<Certificate>> {
        let offer = Offer::new(hello.signature_schemes(), hello.cipher_suites(), hello.named_groups());
        let for_address = destination_ip.and_then(|address| self.by_address.get(&address));
        let for_address = for_address.and_then(|list| best(&[list], &offer, now)).filter(|it| it.is_valid_at(now));
        for_address.or_else(|| self.choose_for(hello.server_name(), &offer, now))
    }

    /// Says whether the address that a client dialled can make a difference.
    pub fn has_addresses(&self) -> bool {
        !self.by_address.is_empty()
    }

    fn choose_for(&self, name: Option<&str>, offer: &Offer<'_>, now: SystemTime) -> Option<&Arc<Certificate>> {
        let named = name.map_or([&[][..]; 2], |name| self.named(name));
        if let Some(best) = best(&named, offer, now) {
            return Some(best);
        }
        // With a certificate that the client cannot use, the handshake fails for its true reason.
        if self.refuse_unknown_names && name.is_some() {
            return named.into_iter().flatten().next();
        }
        best(&[&self.default], offer, now).or_else(|| best(&[&self.fallback], offer, now)).or(self.default.first())
    }

    /// Whether a client that asks for `name` must be refused.
    pub fn refuses(&self, name: &str) -> bool {
        self.refuse_unknown_names && self.named(name).iter().all(|list| list.is_empty())
    }

    /// The certificates that a client which asks for `name` could accept.
    pub fn matching(&self, name: &str) -> impl Iterator<Item = &Arc<Certificate>> {
        self.named(name).into_iter().flatten()
    }

    /// Exact matches, then wildcards.
    fn named(&self, name: &str) -> [&[Arc<Certificate>]; 2] {
        let name = name.strip_suffix('.').unwrap_or(name);
        let mut buffer = [0; MAX_NAME];
        let Some(lower) = buffer.get_mut(..name.len()) else { return [&[]; 2] };
        lower.copy_from_slice(name.as_bytes());
        lower.make_ascii_lowercase();
        let wildcard = name.find('.').and_then(|dot| self.wildcard.get(&lower[dot + 1..]));
        [self.exact.get(&*lower), wildcard].map(|found| found.map_or(&[][..], Vec::as_slice))
    }
}

fn add(candidates: &mut Candidates, certificate: &Arc<Certificate>) {
    let position = candidates.partition_point(|other| other.key_kind.is_rsa() <= certificate.key_kind.is_rsa());
    let position = candidates[..position].iter().position(|other| certificate.renews(other)).unwrap_or(position);
    candidates.insert(position, certificate.clone());
}

/// Being valid counts most, then the earlier list, then the fit.
fn best<'a>(lists: &[&'a [Arc<Certificate>]], offer: &Offer<'_>, now: SystemTime) -> Option<&'a Arc<Certificate>> {
    let mut best = None;
    for (list, candidates) in lists.iter().enumerate() {
        for certificate in *candidates {
            let Some(fit) = offer.fit(certificate.key_kind) else { continue };
            let rank = (!certificate.is_valid_at(now), list, fit);
            if best.is_none_or(|(best, _)| rank < best) {
                best = Some((rank, certificate));
            }
            if matches!(rank, (false, _, Fit::EveryVersion)) {
                return best.map(|(_, certificate)| certificate);
            }
        }
    }
    best.map(|(_, certificate)| certificate)
}

/// The hello does not tell which version will be agreed, so a key that suits all those offered is the safer one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    EveryVersion,
    OneVersion,
}

/// The parts of a ClientHello that limit which keys the client can use.
struct Offer<'a> {
    schemes: &'a [SignatureScheme],
    groups: Option<&'a [NamedGroup]>,
    tls13: bool,
    tls12_rsa: bool,
    tls12_ecdsa: bool,
}

impl<'a> Offer<'a> {
    fn new(schemes: &'a [SignatureScheme], suites: &[CipherSuite], groups: Option<&'a [NamedGroup]>) -> Self {
        let mut offer = Self { schemes, groups, tls13: false, tls12_rsa: false, tls12_ecdsa: false };
        for &suite in suites {
            match u16::from(suite) {
                0x1301..=0x1303 => offer.tls13 = true,
                0xc02f | 0xc030 | 0xcca8 => offer.tls12_rsa = true,
                0xc02b | 0xc02c | 0xcca9 => offer.tls12_ecdsa = true,
                _ => {}
            }
        }
        offer
    }

    fn fit(&self, kind: KeyKind) -> Option<Fit> {
        let offers = |schemes: &[SignatureScheme]| schemes.iter().any(|scheme| self.schemes.contains(scheme));
        let can_sign = offers(kind.schemes());
        let in_tls13 = self.tls13 && can_sign;
        let in_tls12 = match kind {
            KeyKind::Rsa(_) => self.tls12_rsa && (can_sign || offers(kind.legacy_schemes())),
            _ => self.tls12_ecdsa && can_sign && (self.tls13 || self.knows_curve(kind)),
        };
        let everywhere = in_tls13 == self.tls13 && in_tls12 == (self.tls12_rsa || self.tls12_ecdsa);
        (in_tls13 || in_tls12).then_some(if everywhere { Fit::EveryVersion } else { Fit::OneVersion })
    }

    /// In TLS 1.2 the groups also limit the certificate's curve (RFC 8422, section 5.1).
    fn knows_curve(&self, kind: KeyKind) -> bool {
        let curve = match kind {
            KeyKind::P256 => NamedGroup::secp256r1,
            KeyKind::P384 => NamedGroup::secp384r1,
            KeyKind::P521 => NamedGroup::secp521r1,
            KeyKind::Rsa(_) | KeyKind::Ed25519 => return true,
        };
        self.groups.is_none_or(|groups| groups.contains(&curve))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rustls::CipherSuite::{
        TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256 as ECDSA, TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256 as RSA,
        TLS13_AES_128_GCM_SHA256 as TLS13,
    };

    use super::*;

    const SCHEMES: [SignatureScheme; 2] = [SignatureScheme::ECDSA_NISTP256_SHA256, SignatureScheme::RSA_PSS_SHA256];

    /// Each label is a name, followed by `rsa`, `newer` or `expired` if it is so.
    fn chooser(labels: &[&str], refuse_unknown_names: bool) -> Chooser {
        let make = |label: &&str| {
            let mut certificate = Certificate::self_signed(&[label.split(' ').next().unwrap()]).unwrap();
            certificate.origin = label.into();
            certificate.not_before = SystemTime::UNIX_EPOCH;
            certificate.not_after = certificate.not_before + Duration::from_secs(1 << 33);
            if label.contains(" newer") {
                certificate.not_before += Duration::from_secs(1);
            }
            if label.contains(" rsa") {
                certificate.key_kind = KeyKind::Rsa(2048);
            }
            if label.contains(" expired") {
                certificate.not_after = certificate.not_before;
            }
            Arc::new(certificate)
        };
        Chooser::new(labels.iter().map(make).collect(), refuse_unknown_names)
    }

    fn pick<'a>(chooser: &'a Chooser, name: Option<&str>, offer: &Offer<'_>) -> &'a str {
        chooser.choose_for(name, offer, SystemTime::now()).map_or("refused", |chosen| chosen.origin.to_str().unwrap())
    }

    fn offer(suites: &[CipherSuite]) -> Offer<'static> {
        Offer::new(&SCHEMES, suites, None)
    }

    #[test]
    fn names_go_exact_then_wildcard_then_default() {
        let labels = ["first.test", "*.shop.test", "pay.shop.test", "pay.shop.test again"];
        let lenient = chooser(&labels, false);
        let strict = chooser(&labels, true);
        let any = offer(&[TLS13]);
        for chooser in [&lenient, &strict] {
            assert_eq!(pick(chooser, Some("PAY.Shop.test."), &any), "pay.shop.test");
            assert_eq!(pick(chooser, Some("www.shop.test"), &any), "*.shop.test");
            assert_eq!(pick(chooser, None, &any), "first.test");
        }
        for unknown in ["shop.test", "a.b.shop.test", "", ".", &"a".repeat(300)] {
            assert_eq!(pick(&lenient, Some(unknown), &any), "first.test");
            assert_eq!(pick(&strict, Some(unknown), &any), "refused");
        }
    }

    #[test]
    fn ecdsa_is_chosen_when_the_client_can_use_it() {
        let both = chooser(&["a.test rsa", "a.test"], false);
        for name in [Some("a.test"), None] {
            assert_eq!(pick(&both, name, &offer(&[TLS13, RSA, ECDSA])), "a.test");
            assert_eq!(pick(&both, name, &offer(&[RSA, ECDSA])), "a.test");
            assert_eq!(pick(&both, name, &offer(&[RSA])), "a.test rsa");
            assert_eq!(pick(&both, name, &offer(&[TLS13, RSA])), "a.test rsa");
            assert_eq!(pick(&both, name, &Offer::new(&SCHEMES[1..], &[TLS13], None)), "a.test rsa");
            assert_eq!(
                pick(&both, name, &Offer::new(&SCHEMES, &[RSA, ECDSA], Some(&[NamedGroup::X25519]))),
                "a.test rsa"
            );
        }
        assert_eq!(pick(&chooser(&["a.test", "b.test rsa"], false), None, &offer(&[RSA])), "b.test rsa");
    }

    #[test]
    fn a_renewal_beats_what_it_renews() {
        let chooser = chooser(&["a.test", "a.test rsa newer", "a.test newer"], false);
        for name in [Some("a.test"), None] {
            assert_eq!(pick(&chooser, name, &offer(&[TLS13])), "a.test newer");
        }
    }

    #[test]
    fn a_valid_certificate_beats_an_expired_one() {
        let labels = ["a.test expired", "a.test rsa", "b.x.test expired", "*.x.test", "c.test expired"];
        let chooser = chooser(&labels, false);
        let any = offer(&[TLS13]);
        assert_eq!(pick(&chooser, Some("a.test"), &any), "a.test rsa");
        assert_eq!(pick(&chooser, Some("b.x.test"), &any), "*.x.test");
        assert_eq!(pick(&chooser, Some("c.test"), &any), "c.test expired");
    }
}
