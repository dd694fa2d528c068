use std::fs;

use tempfile::TempDir;

use super::*;
use crate::pki::certs::samples::Sample;
use crate::sys::disk::LocalDisk;

struct Bench {
    folder: TempDir,
    library: CertStore,
    authority: Sample,
}

impl Bench {
    fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), library: CertStore::default(), authority: Sample::authority("Root") }
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    fn load(&mut self, name: &str) -> Found {
        self.library.load(&[CertSource::new(self.folder.path().join(name))], &LocalDisk)
    }
}

fn names(found: &Found) -> Vec<&str> {
    found.certificates.iter().map(|certificate| certificate.names[0].as_str()).collect()
}

#[test]
fn any_order_gives_the_same_chain() {
    let mut bench = Bench::new();
    let middle = bench.authority.sign(Sample::authority_params("Middle"));
    let leaf = middle.issue(&["A.test"]);
    let certificates = [&leaf, &middle, &middle, &bench.authority, &Sample::authority("Stranger")];
    let mut blocks = certificates.map(Sample::certificate_pem).to_vec();
    blocks.push(leaf.key.serialize_pem());
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..30 {
        random.shuffle(&mut blocks);
        bench.write("site.pem", blocks.concat());
        let found = bench.load("site.pem");
        assert_eq!(names(&found), ["a.test"]);
        assert_eq!(found.certificates[0].chain(), [leaf.der(), middle.der(), bench.authority.der()]);
        assert!(matches!(&found.warnings[..], [warning] if warning.contains("Stranger")), "{found:?}");
    }
}

#[test]
fn a_file_with_two_keys_gives_two_certificates() {
    let mut bench = Bench::new();
    bench.write("both.pem", ["a.test", "b.test"].map(|name| bench.authority.issue(&[name]).bundle()).concat());
    let found = bench.load("both.pem");
    assert_eq!((names(&found), found.warnings.len()), (vec!["a.test", "b.test"], 0));
}

#[test]
fn a_half_written_file_keeps_its_last_good_certificate() {
    for source in ["d", "d/site.pem"] {
        let mut bench = Bench::new();
        bench.write("d/site.pem", bench.authority.issue(&["old.test"]).bundle());
        let first = bench.load(source).certificates.remove(0);
        assert!(Arc::ptr_eq(&first, &bench.load(source).certificates[0]));
        let new = bench.authority.issue(&["new.test"]).bundle();
        for length in (0..new.len() - 30).step_by(7) {
            bench.write("d/site.pem", &new[..length]);
            let found = bench.load(source);
            assert!(Arc::ptr_eq(&first, &found.certificates[0]));
            let [Problem { message, in_folder, .. }] = &found.problems[..] else { panic!("{length}: {found:?}") };
            assert!(message.contains("site.pem") && *in_folder == (source == "d"), "{found:?}");
        }
        bench.write("d/site.pem", new);
        assert_eq!(names(&bench.load(source)), ["new.test"]);
    }
}

#[test]
fn what_was_removed_or_swept_is_forgotten() {
    let mut bench = Bench::new();
    for name in ["a", "b"] {
        bench.write(&format!("d/{name}.pem"), bench.authority.issue(&[name]).bundle());
    }
    assert_eq!(names(&bench.load("d")), ["a", "b"]);
    fs::remove_file(bench.folder.path().join("d/a.pem")).unwrap();
    assert_eq!(names(&bench.load("d")), ["b"]);

    fs::remove_dir_all(bench.folder.path().join("d")).unwrap();
    bench.library.sweep();
    let found = bench.load("d");
    assert_eq!((names(&found), found.problems[0].in_folder), (vec!["b"], false));
    bench.library.sweep();
    bench.library.sweep();
    assert!(bench.load("d").certificates.is_empty());
}

#[test]
fn a_folder_with_nothing_usable_is_a_problem_of_its_own() {
    let mut bench = Bench::new();
    bench.write("d/README", "notes");
    bench.write("d/bad.pem", "");
    let found = bench.load("d");
    assert_eq!(found.problems.iter().map(|problem| problem.in_folder).collect::<Vec<_>>(), [true, false]);
}

#[test]
fn a_large_folder_keeps_its_order() {
    let mut bench = Bench::new();
    let expected: Vec<String> = (0..200).map(|number| format!("{number:03}.test")).collect();
    for name in &expected {
        let site = bench.authority.issue(&[name]);
        bench.write(&format!("d/{name}.crt"), site.certificate_pem());
        bench.write(&format!("d/{name}.key"), site.key.serialize_pem());
    }
    assert_eq!(names(&bench.load("d")), expected);
}
