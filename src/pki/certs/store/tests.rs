use std::fs;

use proptest::prelude::{Just, Strategy, proptest};
use tempfile::TempDir;

use super::*;
use crate::pki::certs::samples::Sample;
use crate::sys::disk::LocalDisk;

/// A store, with a temporary folder to load from.
struct Fixture {
    folder: TempDir,
    store: CertStore,
    authority: Sample,
}

impl Fixture {
    fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), store: CertStore::default(), authority: Sample::authority("Root") }
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    fn load(&mut self, name: &str) -> Found {
        self.store.load(&[CertSource::new(self.folder.path().join(name))], &LocalDisk)
    }
}

fn names(found: &Found) -> Vec<&str> {
    found.certificates.iter().map(|certificate| certificate.names[0].as_str()).collect()
}

proptest! {
    #![proptest_config(crate::sys::testing::seeded(30))]

    #[test]
    fn any_order_gives_the_same_chain(order in Just(Vec::from_iter(0..6usize)).prop_shuffle()) {
        let mut fixture = Fixture::new();
        let middle = fixture.authority.sign(Sample::authority_params("Middle"));
        let leaf = middle.issue(&["A.test"]);
        let certificates = [&leaf, &middle, &middle, &fixture.authority, &Sample::authority("Stranger")];
        let mut blocks = certificates.map(Sample::certificate_pem).to_vec();
        blocks.push(leaf.key.serialize_pem());
        fixture.write("site.pem", order.iter().map(|&index| blocks[index].as_str()).collect::<String>());
        let found = fixture.load("site.pem");
        assert_eq!(names(&found), ["a.test"]);
        assert_eq!(found.certificates[0].chain(), [leaf.der(), middle.der(), fixture.authority.der()]);
        assert!(matches!(&found.warnings[..], [warning] if warning.contains("Stranger")), "{found:?}");
    }
}

#[test]
fn a_file_with_two_keys_gives_two_certificates() {
    let mut fixture = Fixture::new();
    fixture.write("both.pem", ["a.test", "b.test"].map(|name| fixture.authority.issue(&[name]).bundle()).concat());
    let found = fixture.load("both.pem");
    assert_eq!((names(&found), found.warnings.len()), (vec!["a.test", "b.test"], 0));
}

#[test]
fn a_half_written_file_keeps_its_last_good_certificate() {
    for source in ["d", "d/site.pem"] {
        let mut fixture = Fixture::new();
        fixture.write("d/site.pem", fixture.authority.issue(&["old.test"]).bundle());
        let first = fixture.load(source).certificates.remove(0);
        assert!(Arc::ptr_eq(&first, &fixture.load(source).certificates[0]));
        let new = fixture.authority.issue(&["new.test"]).bundle();
        for length in (0..new.len() - 30).step_by(7) {
            fixture.write("d/site.pem", &new[..length]);
            let found = fixture.load(source);
            assert!(Arc::ptr_eq(&first, &found.certificates[0]));
            let [Problem { message, in_folder, .. }] = &found.problems[..] else { panic!("{length}: {found:?}") };
            assert!(message.contains("site.pem") && *in_folder == (source == "d"), "{found:?}");
        }
        fixture.write("d/site.pem", new);
        assert_eq!(names(&fixture.load(source)), ["new.test"]);
    }
}

#[test]
fn what_was_removed_or_swept_is_forgotten() {
    let mut fixture = Fixture::new();
    for name in ["a", "b"] {
        fixture.write(&format!("d/{name}.pem"), fixture.authority.issue(&[name]).bundle());
    }
    assert_eq!(names(&fixture.load("d")), ["a", "b"]);
    fs::remove_file(fixture.folder.path().join("d/a.pem")).unwrap();
    assert_eq!(names(&fixture.load("d")), ["b"]);

    fs::remove_dir_all(fixture.folder.path().join("d")).unwrap();
    fixture.store.sweep();
    let found = fixture.load("d");
    assert_eq!((names(&found), found.problems[0].in_folder), (vec!["b"], false));
    fixture.store.sweep();
    fixture.store.sweep();
    assert!(fixture.load("d").certificates.is_empty());
}

#[test]
fn a_folder_with_nothing_usable_is_a_problem_of_its_own() {
    let mut fixture = Fixture::new();
    fixture.write("d/README", "notes");
    fixture.write("d/bad.pem", "");
    let found = fixture.load("d");
    assert_eq!(found.problems.iter().map(|problem| problem.in_folder).collect::<Vec<_>>(), [true, false]);
}

#[test]
fn a_large_folder_keeps_its_order() {
    let mut fixture = Fixture::new();
    let expected: Vec<String> = (0..200).map(|number| format!("{number:03}.test")).collect();
    for name in &expected {
        let site = fixture.authority.issue(&[name]);
        fixture.write(&format!("d/{name}.crt"), site.certificate_pem());
        fixture.write(&format!("d/{name}.key"), site.key.serialize_pem());
    }
    assert_eq!(names(&fixture.load("d")), expected);
}

#[test]
fn the_folders_of_acme_clients_load_without_a_problem() {
    let layouts: [(&str, &str, &[&str]); 6] = [
        ("a/fullchain.pem", "a/privkey.pem", &["a/fullchain-1700000000.pem", "a/cert-1700000000.pem", "a/ocsp.der"]),
        ("a_ecc/fullchain.cer", "a_ecc/a.test.key", &["a_ecc/a.test.conf", "dnsapi/dns_a.sh"]),
        ("certificates/a.test.crt", "certificates/a.test.key", &["certificates/a.test.pfx"]),
        ("tls.crt", "tls.key", &["keystore.p12", "truststore.p12", "keystore.jks"]),
        ("a/pubcert.pem", "a/privkey.pem", &["a/md.json"]),
        ("a.test/a.test.crt", "a.test/a.test.key", &["a.test/a.test.json"]),
    ];
    for (certificate, key, others) in layouts {
        let mut fixture = Fixture::new();
        let site = fixture.authority.issue(&["a.test"]);
        fixture.write(certificate, site.certificate_pem());
        fixture.write(key, site.key.serialize_pem());
        for other in others {
            fixture.write(other, "-----BEGIN CERTIFICATE-----");
        }
        let found = fixture.load("");
        assert_eq!((names(&found), found.problems.len()), (vec!["a.test"], 0), "{found:?}");
    }
}

#[test]
fn a_folder_that_is_too_high_names_the_right_one() {
    for (file, advice) in [
        ("live/a/fullchain.pem", "/live instead"),
        ("certificates/ca/a/a.crt", "/certificates/ca instead"),
        ("ca/a/a.crt", "/ca instead"),
        ("acme.json", "traefik-certs-dumper"),
    ] {
        let mut fixture = Fixture::new();
        fixture.write(file, "");
        fixture.write("keys/0000_key.pem", fixture.authority.key.serialize_pem());
        let found = fixture.load("");
        assert!(found.problems[0].message.contains(advice), "{found:?}");
    }
}
