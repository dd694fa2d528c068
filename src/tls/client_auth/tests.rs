use rcgen::{CertificateParams, CertificateRevocationListParams, KeyIdMethod, RevokedCertParams, date_time_ymd};

use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, UnixTime};

use super::*;
use crate::pki::certs::samples::Sample;
use crate::pki::x509::CertInfo;
use crate::tls::context::HandshakeContext;

fn crl(ca: &Sample, revoked: &[&Sample], last_year: i32) -> CertificateRevocationListDer<'static> {
    numbered_crl(ca, revoked, last_year, 1)
}

fn numbered_crl(
    ca: &Sample,
    revoked: &[&Sample],
    last_year: i32,
    number: u64,
) -> CertificateRevocationListDer<'static> {
    let entry = |sample: &&Sample| RevokedCertParams {
        serial_number: CertInfo::parse(&sample.der()).unwrap().serial.into(),
        revocation_time: date_time_ymd(2001, 1, 1),
        reason_code: None,
        invalidity_date: None,
    };
    let params = CertificateRevocationListParams {
        this_update: date_time_ymd(2001, 1, 1),
        next_update: date_time_ymd(last_year, 1, 1),
        crl_number: number.into(),
        issuing_distribution_point: None,
        revoked_certs: revoked.iter().map(entry).collect(),
        key_identifier_method: KeyIdMethod::Sha256,
    };
    params.signed_by(&ca.as_issuer()).unwrap().into()
}

fn policy(cas: &[&Sample], crls: &[CertificateRevocationListDer<'static>]) -> ClientPolicy {
    let trust = Trust::new(cas.iter().map(|ca| ca.der()).collect(), crls.to_vec()).unwrap();
    ClientPolicy::new(true, trust.into(), &[]).unwrap()
}

fn verdict(policy: &ClientPolicy, chain: &[&Sample]) -> String {
    let chain: Vec<_> = chain.iter().map(|link| link.der()).collect();
    let result = policy.verifier.verify_client_cert(&chain[0], &chain[1..], UnixTime::now());
    result.map_or_else(|error| explain(&error).unwrap(), |_| "accepted".into())
}

#[test]
fn a_crl_touches_only_its_own_ca() {
    let ca = Sample::authority("CA");
    let namesake = Sample::authority("CA");
    let other = Sample::authority("Other");
    let [good, bad] = [(); 2].map(|()| ca.issue(&["client"]));
    for (last_year, for_good) in [(3000, "accepted"), (2002, "CRL of \"CN=CA\" expired")] {
        let policy = policy(&[&ca, &namesake, &other], &[crl(&ca, &[&bad], last_year)]);
        assert!(verdict(&policy, &[&good]).contains(for_good));
        assert!(verdict(&policy, &[&bad]).contains("revoked"));
        assert_eq!(verdict(&policy, &[&namesake.issue(&["client"])]), "accepted");
        assert_eq!(verdict(&policy, &[&other.issue(&["client"])]), "accepted");
    }
    let error = Trust::new(vec![namesake.der()], vec![crl(&ca, &[], 3000)]).err().unwrap();
    assert!(error.to_string().contains("not signed by"));
}

#[test]
fn every_list_of_a_ca_counts() {
    let ca = Sample::authority("CA");
    let [good, early, late] = [(); 3].map(|()| ca.issue(&["client"]));
    let policy = policy(&[&ca], &[crl(&ca, &[&early], 2002), crl(&ca, &[&late], 3000)]);
    assert_eq!(verdict(&policy, &[&good]), "accepted");
    assert!([early, late].iter().all(|client| verdict(&policy, &[client]).contains("revoked")));
}

#[test]
fn revocation_reaches_through_an_intermediate() {
    let root = Sample::authority("Root");
    let middle = root.sign(Sample::authority_params("Middle"));
    let client = middle.issue(&["client"]);
    for cas in [&[&root][..], &[&root, &middle]] {
        assert_eq!(verdict(&policy(cas, &[crl(&root, &[], 3000)]), &[&client, &middle]), "accepted");
        for list in [crl(&root, &[&middle], 3000), crl(&middle, &[&client], 3000)] {
            assert!(verdict(&policy(cas, &[list]), &[&client, &middle]).contains("revoked"));
        }
    }
    let forged = crl(&Sample::authority("Middle"), &[], 3000);
    assert!(verdict(&policy(&[&root], &[forged]), &[&client, &middle]).contains("not signed by"));
}

#[test]
fn a_self_signed_client_can_be_listed_itself() {
    let client = Sample::authority("Client");
    let policy = policy(&[&client], &[]);
    assert_eq!(verdict(&policy, &[&client]), "accepted");
    for other in [Sample::authority("Client"), client.sign(Sample::authority_params("Below"))] {
        assert!(verdict(&policy, &[&other]).contains("CA:FALSE"));
    }
}

#[test]
fn a_listed_client_is_asked_for_by_its_issuer_and_issues_nothing() {
    let ca = Sample::authority("CA");
    let member = ca.issue(&["member"]);
    let policy = policy(&[&member], &[]);
    let hints: Vec<&[u8]> = policy.verifier.root_hint_subjects().iter().map(AsRef::as_ref).collect();
    assert_eq!(hints, [CertInfo::parse(&ca.der()).unwrap().subject.der]);
    assert_eq!(verdict(&policy, &[&member]), "accepted");
    assert!(verdict(&policy, &[&member.issue(&["admin"])]).contains("is not a CA, and so admits only itself"));
}

#[test]
fn one_good_chain_through_renewed_and_cross_signed_cas_is_enough() {
    let (one, two) = (Sample::authority("One"), Sample::authority("Two"));
    let middle = one.sign(Sample::authority_params("Middle"));
    let client = middle.issue(&["client"]);
    let copy = |ca: &Sample, name, issuer: &Sample, path_length| {
        let mut params = Sample::authority_params(name);
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Constrained(path_length));
        params.signed_by(&ca.key, &issuer.as_issuer()).unwrap().der().clone()
    };
    let is_accepted = |roots: Vec<CertificateDer<'static>>| {
        let trust = Trust::new([vec![middle.der()], roots].concat(), Vec::new()).unwrap();
        verdict(&ClientPolicy::new(true, trust.into(), &[]).unwrap(), &[&client]) == "accepted"
    };
    assert!(!is_accepted(vec![copy(&one, "One", &one, 0)]));
    assert!(is_accepted(vec![copy(&one, "One", &one, 0), one.der()]));
    for (path_length, expected) in [(1, false), (2, true)] {
        assert_eq!(is_accepted(vec![copy(&one, "One", &two, 9), copy(&two, "Two", &one, path_length)]), expected);
    }
}

#[test]
fn dates_and_purpose_are_checked() {
    let root = Sample::authority("Root");
    let expired = |mut params: CertificateParams| {
        params.not_after = date_time_ymd(2002, 1, 1);
        root.sign(params)
    };
    let old_ca = expired(Sample::authority_params("Old"));
    let old_client = expired(CertificateParams::default());
    assert!(verdict(&policy(&[&old_ca], &[]), &[&old_ca.issue(&["client"])]).contains("\"CN=Old\" is valid only"));
    assert!(verdict(&policy(&[&root], &[]), &[&old_client]).contains("expired at 2002-01-01"));
    assert!(verdict(&policy(&[&old_ca], &[]), &[&root.issue(&["client"])]).contains("not issued by"));
    let mut server = CertificateParams::default();
    server.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ServerAuth];
    assert!(verdict(&policy(&[&root], &[]), &[&root.sign(server)]).contains("clientAuth"));

    let mut context = HandshakeContext::default();
    assert_eq!(context.lend(|| verdict(&policy(&[&root], &[]), &[&root.issue(&["client"]), &old_ca])), "accepted");
    assert_eq!(context.client_certificate_expiry, Some(date_time_ymd(2002, 1, 1).unix_timestamp() as u64));
}

#[test]
fn the_digest_follows_content_and_not_order() {
    let one = Sample::authority("One");
    let two = Sample::authority("Two");
    let plain = policy(&[&one, &two], &[]);
    assert_eq!(plain.digest, policy(&[&two, &one, &two], &[]).digest);
    let with_crl = policy(&[&one, &two], &[crl(&one, &[], 3000)]);
    assert_eq!(date(with_crl.expires.unwrap()).to_string(), "3000-01-01T00:00:00Z");
    let optional =
        ClientPolicy::new(false, Trust::new(vec![one.der(), two.der()], Vec::new()).unwrap().into(), &[]).unwrap();
    assert!([with_crl, optional, policy(&[&one], &[])].iter().all(|other| other.digest != plain.digest));
}

#[test]
fn the_list_with_the_highest_number_decides_the_expiry() {
    let ca = Sample::authority("CA");
    for (years, expected) in [([3000, 2002], "expired at 2002"), ([2002, 3000], "accepted")] {
        let lists = [numbered_crl(&ca, &[], years[0], 1), numbered_crl(&ca, &[], years[1], 2)];
        assert!(verdict(&policy(&[&ca], &lists), &[&ca.issue(&["client"])]).contains(expected));
    }
}

#[test]
fn only_the_named_clients_get_in() {
    let ca = Sample::authority("CA");
    let names = ["alice", "*.ops.test", "spiffe://test/billing"].map(String::from);
    let named = ClientPolicy::new(true, Trust::new(vec![ca.der()], Vec::new()).unwrap().into(), &names).unwrap();
    let with = |common_name: &str, uri: &str| {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(rcgen::DnType::CommonName, common_name);
        params.subject_alt_names.push(rcgen::SanType::URI(uri.try_into().unwrap()));
        ca.sign(params)
    };
    for client in [with("alice", "a:b"), with("bob", "spiffe://test/billing"), ca.issue(&["A.Ops.test"])] {
        assert_eq!(verdict(&named, &[&client]), "accepted");
    }
    let hosts = ["ops.test", "a.b.ops.test", "xops.test"].map(|name| ca.issue(&[name]));
    for client in hosts.into_iter().chain([with("Alice", "a:b"), with("spiffe://test/billing", "spiffe://test/b")]) {
        assert!(verdict(&named, &[&client]).contains("client_names"));
    }
    assert_ne!(named.digest, policy(&[&ca], &[]).digest);
}

#[test]
fn a_client_has_one_name_whether_it_is_verified_or_resumed() {
    let ca = Sample::authority("CA");
    for (common, expected) in [(Some("alice"), "alice"), (None, "a.test")] {
        let mut params = CertificateParams::new(["a.test".to_owned()]).unwrap();
        params.distinguished_name = rcgen::DistinguishedName::new();
        common.inspect(|name| params.distinguished_name.push(rcgen::DnType::CommonName, *name));
        let client = ca.sign(params);
        let mut context = HandshakeContext::default();
        assert_eq!(context.lend(|| verdict(&policy(&[&ca], &[]), &[&client])), "accepted");
        // The first has no DER, so its name can come only from the verifier.
        for certificate in [ClientCertificate::new(Vec::new(), &[], context.client_name), client.der().to_vec().into()]
        {
            assert_eq!((common_name(&certificate), client_name(&certificate).as_deref()), (common, Some(expected)));
        }
    }
}

#[test]
fn a_pin_admits_only_its_own_certificate() {
    let ca = Sample::authority("CA");
    let pinned = ca.sign(Sample::authority_params("Pinned"));
    let client = ca.issue(&["client"]);
    let pin = |chain| {
        ClientPolicy::new(true, Trust::pinned(chain, vec![pinned.der(), client.der()]).unwrap().into(), &[]).unwrap()
    };
    assert_eq!(verdict(&pin(None), &[&client]), "accepted");
    for other in [ca.issue(&["client"]), pinned.issue(&["client"])] {
        assert!(verdict(&pin(None), &[&other, &pinned]).contains("pinned"));
    }
    let revoking = Trust::new(vec![ca.der()], vec![crl(&ca, &[&client], 3000)]).unwrap();
    assert!(verdict(&pin(Some(revoking)), &[&client]).contains("revoked"));
    assert_ne!(pin(None).digest, policy(&[&pinned, &client], &[]).digest);
}
