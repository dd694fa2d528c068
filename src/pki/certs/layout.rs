//! Finds the certificate files in a folder, and each one's key, issuer and staple. It looks at names, not contents.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::sys::disk::{Disk, Kind};

const CERTIFICATE_ENDINGS: [&str; 10] = ["pem", "crt", "cer", "cert", "der", "p12", "pfx", "p7b", "rsa", "ecdsa"];
const OTHER_ENDINGS: [&str; 23] = [
    "key", "ocsp", "issuer", "sctl", "csr", "crl", "srl", "conf", "cnf", "json", "toml", "md", "bak", "old", "orig",
    "new", "tmp", "swp", "disabled", "rpmnew", "rpmsave", "sh", "log",
];
/// Up to this many key files in a folder are all tried for a certificate whose name leads to none.
const FEW_KEYS: usize = 4;

/// A file that may hold a certificate.
pub struct CertFile {
    pub path: PathBuf,
    found_as: FoundAs,
}

/// How a certificate file was found, which decides where its other files are looked for.
enum FoundAs {
    FolderEntry(Arc<Listing>),
    /// Only its [`companions`] can be reached once privileges are dropped.
    File,
    Pipe,
}

/// The entries of one folder.
struct Listing {
    sorted: Vec<PathBuf>,
    few_keys: Vec<PathBuf>,
}

/// The files that one configured path leads to.
#[derive(Default)]
pub struct SourceScan {
    pub is_folder: bool,
    pub cert_files: Vec<CertFile>,
    pub unreadable: Vec<(PathBuf, io::Error)>,
}

impl SourceScan {
    pub fn of(path: &Path, disk: &dyn Disk) -> Self {
        let mut scan = Self::default();
        match disk.stamp(path).map(|stamp| stamp.kind) {
            Ok(Kind::Folder) => {
                scan.is_folder = true;
                scan.add_folder(path, true, disk);
            }
            Ok(Kind::File) => scan.cert_files.push(CertFile { path: path.to_owned(), found_as: FoundAs::File }),
            Ok(Kind::Stream) => scan.cert_files.push(CertFile { path: path.to_owned(), found_as: FoundAs::Pipe }),
            Err(error) => scan.unreadable.push((path.to_owned(), error)),
        }
        scan
    }

    /// Goes one level down, which is where certbot and acme.sh keep each site.
    fn add_folder(&mut self, folder: &Path, descend: bool, disk: &dyn Disk) {
        let listing = match disk.list(folder) {
            Ok(sorted) => Arc::new(Listing::new(sorted)),
            Err(error) => return self.unreadable.push((folder.to_owned(), error)),
        };
        for path in listing.sorted.iter().filter(|path| !is_hidden(path) && !listing.is_spare(path)) {
            // A site's folder can end in anything, such as the country code "md".
            match disk.stamp(path).map(|stamp| stamp.kind) {
                Ok(Kind::Folder) if descend => self.add_folder(path, false, disk),
                Ok(Kind::File) if !ends_in(path, &OTHER_ENDINGS) => {
                    self.cert_files
                        .push(CertFile { path: path.clone(), found_as: FoundAs::FolderEntry(listing.clone()) });
                }
                Err(error) if !ends_in(path, &OTHER_ENDINGS) => self.unreadable.push((path.clone(), error)),
                _ => {}
            }
        }
    }
}

impl Listing {
    fn new(sorted: Vec<PathBuf>) -> Self {
        let is_key = |path: &&PathBuf| {
            let name = name(path);
            !is_hidden(path) && (name.ends_with(".key") || name.starts_with("privkey") || name.ends_with("key.pem"))
        };
        let keys: Vec<PathBuf> = sorted.iter().filter(is_key).take(FEW_KEYS + 1).cloned().collect();
        Self { few_keys: if keys.len() <= FEW_KEYS { keys } else { Vec::new() }, sorted }
    }

    fn has(&self, path: &Path) -> bool {
        self.sorted.binary_search_by(|entry| entry.as_path().cmp(path)).is_ok()
    }

    /// Says whether a file is an earlier or another form of one that is served, or is no certificate at all.
    fn is_spare(&self, path: &Path) -> bool {
        let name = name(path);
        let has = |name: &str| self.has(&path.with_file_name(name));
        // dehydrated keeps every `fullchain-TIME.pem`, and links `fullchain.pem` to the current one.
        let dated = name.strip_suffix(".pem").and_then(|stem| stem.split_once('-')).filter(|(stem, time)| {
            ["cert", "chain", "fullchain"].contains(stem) && time.len() >= 10 && time.parse::<u64>().is_ok()
        });
        // cert-manager, lego and acme.sh can save a keystore beside the PEM files.
        let has_pem_form = || {
            (has("tls.crt") && (name.starts_with("keystore.") || name.starts_with("truststore.")))
                || (self.has(&path.with_extension("key"))
                    && ["crt", "cer"].iter().any(|ending| self.has(&path.with_extension(ending))))
        };
        self.has_full_chain_for(path)
            || dated.is_some_and(|_| has("fullchain.pem"))
            || (ends_in(path, &["p12", "pfx", "jks"]) && has_pem_form())
            || (name.starts_with("ocsp") && ends_in(path, &["der"]))
    }

    /// certbot's `cert.pem` must never be served in place of its `fullchain.pem`, even in the middle of a renewal.
    fn has_full_chain_for(&self, path: &Path) -> bool {
        name(path).strip_prefix("cert").is_some_and(|rest| self.has(&path.with_file_name(format!("fullchain{rest}"))))
    }
}

impl CertFile {
    pub fn is_in_folder(&self) -> bool {
        matches!(self.found_as, FoundAs::FolderEntry(_))
    }

    pub fn is_named_like_a_certificate(&self) -> bool {
        ends_in(&self.path, &CERTIFICATE_ENDINGS)
    }

    /// Key files that are named after this one.
    pub fn own_keys(&self, disk: &dyn Disk) -> Vec<PathBuf> {
        let mut paths = self.key_names();
        if self.is_in_folder() {
            let name = name(&self.path);
            let swaps = [
                ("fullchain", "privkey"),
                ("pubcert", "privkey"),
                ("cert", "privkey"),
                ("cert", "key"),
                ("crt", "key"),
            ];
            paths.extend(swaps.map(|(from, to)| self.path.with_file_name(name.replace(from, to))));
        }
        self.existing(paths, disk)
    }

    pub fn other_keys(&self) -> &[PathBuf] {
        if let FoundAs::FolderEntry(listing) = &self.found_as { &listing.few_keys } else { &[] }
    }

    pub fn issuers(&self, disk: &dyn Disk) -> Vec<PathBuf> {
        let mut paths = self.with_ending("issuer");
        if self.is_in_folder() {
            paths.push(self.with_stem(".issuer.crt"));
            match &*name(&self.path) {
                "cert.pem" => paths.push(self.path.with_file_name("chain.pem")),
                "tls.crt" => paths.push(self.path.with_file_name("ca.crt")),
                _ => {}
            }
        }
        self.existing(paths, disk)
    }

    pub fn staple(&self, disk: &dyn Disk) -> Option<PathBuf> {
        self.existing(self.with_ending("ocsp"), disk).into_iter().next()
    }

    fn key_names(&self) -> Vec<PathBuf> {
        let mut paths = self.with_ending("key");
        paths.extend([".key.pem", "-key.pem", "_key.pem"].map(|ending| self.with_stem(ending)));
        paths
    }

    /// `site.pem.ENDING`, then `site.ENDING`.
    fn with_ending(&self, ending: &str) -> Vec<PathBuf> {
        let mut paths = vec![self.path.with_added_extension(ending)];
        paths.extend(self.is_named_like_a_certificate().then(|| self.path.with_extension(ending)));
        paths
    }

    fn with_stem(&self, ending: &str) -> PathBuf {
        let mut name = self.path.file_stem().unwrap_or_default().to_owned();
        name.push(ending);
        self.path.with_file_name(name)
    }

    fn existing(&self, paths: Vec<PathBuf>, disk: &dyn Disk) -> Vec<PathBuf> {
        let exists = |path: &Path| match &self.found_as {
            FoundAs::FolderEntry(listing) => listing.has(path),
            FoundAs::File => disk.stamp(path).is_ok(),
            FoundAs::Pipe => false,
        };
        let mut found = Vec::new();
        for path in paths {
            if path != self.path && !found.contains(&path) && exists(&path) {
                found.push(path);
            }
        }
        found
    }
}

/// Recognises the folders of certbot, Caddy and Traefik, which cannot be served as they are.
pub fn advice(folder: &Path, disk: &dyn Disk) -> Option<String> {
    let entries = |folder: &Path| disk.list(folder).unwrap_or_default();
    let top = entries(folder);
    let named = |wanted: &str| top.iter().find(|path| name(path) == wanted);
    if let Some(file) = named("acme.json") {
        return Some(format!("export {} with traefik-certs-dumper, and name its output", file.display()));
    }
    if let Some(live) = named("live") {
        return Some(format!("name {} instead", live.display()));
    }
    // Caddy keeps `certificates/CA/SITE/SITE.crt`.
    let has_sites = |ca: &&PathBuf| {
        let sites = entries(ca);
        sites.first().is_some_and(|site| entries(site).iter().any(|file| ends_in(file, &CERTIFICATE_ENDINGS)))
    };
    let cas = named("certificates").map_or_else(|| top.clone(), |certificates| entries(certificates));
    cas.iter().find(has_sites).map(|ca| format!("name {} instead", ca.display()))
}

/// Every file that may be read along with a certificate file that is named by itself.
pub fn companions(path: &Path) -> Vec<PathBuf> {
    let cert_file = CertFile { path: path.into(), found_as: FoundAs::File };
    [cert_file.key_names(), cert_file.with_ending("issuer"), cert_file.with_ending("ocsp")].concat()
}

/// Hidden files include Kubernetes' `..data`, and what editors and package managers leave behind.
fn is_hidden(path: &Path) -> bool {
    let name = name(path);
    name.starts_with(['.', '#']) || name.ends_with('~') || name.contains(".dpkg-") || name == "lost+found"
}

fn ends_in(path: &Path, endings: &[&str]) -> bool {
    path.extension().is_some_and(|ending| endings.iter().any(|known| ending.eq_ignore_ascii_case(known)))
}

fn name(path: &Path) -> std::borrow::Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}
