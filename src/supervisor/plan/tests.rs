//! Counts the work that large configurations cost: files read, calls to the disk, and objects that are shared.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use super::{Plan, PlanReason, Planner};
use crate::config::watch::{Pipes, Recorder, Watch};
use crate::config::{self, Config, native};
use crate::pki::certs::samples::Sample;
use crate::routing::frontend::{Handler, Target};
use crate::sys::disk::{Contents, Disk, FileRole, LocalDisk, Stamp};

const COUNT: usize = 200;

/// Counts the calls that would each be a round trip to the privileged helper.
#[derive(Default)]
struct CountingDisk {
    read: Mutex<Vec<PathBuf>>,
    stat_calls: AtomicUsize,
    stat_paths: AtomicUsize,
}

impl Disk for CountingDisk {
    fn read_as(&self, path: &Path, role: FileRole) -> io::Result<Contents> {
        self.read.lock().unwrap().push(path.into());
        LocalDisk.read_as(path, role)
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        LocalDisk.list(folder)
    }

    fn stamp(&self, path: &Path) -> io::Result<Stamp> {
        self.stamps(&[path])?.remove(0)
    }

    fn stamps(&self, paths: &[&Path]) -> io::Result<Vec<io::Result<Stamp>>> {
        self.stat_calls.fetch_add(1, Ordering::Relaxed);
        self.stat_paths.fetch_add(paths.len(), Ordering::Relaxed);
        LocalDisk.stamps(paths)
    }
}

/// A planner, with a folder that holds `ca.pem` and `COUNT` certificates in `certs/`.
struct Fixture {
    folder: TempDir,
    ca: Sample,
    planner: Planner,
    watch: Option<Watch>,
}

impl Fixture {
    fn new() -> Self {
        let fixture = Self {
            folder: TempDir::new().unwrap(),
            ca: Sample::authority("CA"),
            planner: Planner::new(1),
            watch: None,
        };
        fs::create_dir(fixture.folder.path().join("certs")).unwrap();
        fs::write(fixture.folder.path().join("ca.pem"), fixture.ca.certificate_pem()).unwrap();
        for number in 0..COUNT {
            fixture.issue(number);
        }
        fixture
    }

    fn issue(&self, number: usize) -> PathBuf {
        let path = self.folder.path().join(format!("certs/{number}.pem"));
        fs::write(&path, self.ca.issue(&[&format!("{number}.test")]).bundle()).unwrap();
        path
    }

    /// Each route gets a name and the keys that `route` returns for its number.
    fn config(&self, listener: &str, route: impl Fn(usize) -> String) -> Config {
        let mut text = format!("[[listener]]\naddress = '127.0.0.1:0'\n{listener}\n");
        for number in 0..COUNT {
            text += &format!("[[listener.route]]\nnames = ['{number}.test']\n{}\n", route(number));
        }
        native::parse(&text, &self.folder.path().join("ringbolt.toml")).unwrap()
    }

    /// Plans and commits as a reload does.
    fn load(&mut self, config: &Config, mode: PlanReason) -> (Plan, CountingDisk) {
        let disk = CountingDisk::default();
        let recorder = Recorder::for_reload(&disk, &Pipes::default());
        if let Some(watch) = &self.watch {
            recorder.prefetch(watch);
        }
        let mut plan = self.planner.plan(config, &recorder, mode).unwrap();
        self.watch = Some(recorder.take_watch());
        self.planner.commit(std::mem::take(&mut plan.targets), &plan.groups);
        drop(recorder);
        (plan, disk)
    }
}

fn own_certificate(number: usize) -> String {
    format!("certs = ['certs/{number}.pem']")
}

fn site_ids(plan: &Plan) -> Vec<u64> {
    let sites = plan.frontends[0].services.iter().filter_map(|service| match &service.target {
        Target::Http(route) => match &route.handler {
            Handler::Files(site, _) => Some(site.id),
            _ => None,
        },
        _ => None,
    });
    sites.collect()
}

#[test]
fn routes_share_what_they_inherit() {
    let mut fixture = Fixture::new();
    let certs: Vec<String> = (0..COUNT).map(|number| format!("certs/{number}.pem")).collect();
    let listener = format!("certs = {certs:?}\nbackends = ['127.0.0.1:1', '127.0.0.1:2']\nclient_ca = 'ca.pem'");
    let config = fixture.config(&listener, |_| String::new());
    let lists = |service: &config::Service| match &service.target {
        config::Target::Backends(backends) => (service.certs.as_ptr(), backends.members.as_ptr()),
        other => panic!("{other:?}"),
    };
    assert!(config.services().all(|service| lists(service) == lists(&config.listeners[0].service)));

    let (plan, disk) = fixture.load(&config, PlanReason::StartOrReload);
    let tls: Vec<_> = plan.frontends[0].services.iter().map(|service| service.tls.as_ref().unwrap()).collect();
    assert!(tls.iter().all(|other| Arc::ptr_eq(&other.config, &tls[0].config)));
    assert_eq!(plan.groups.len(), 1);
    assert_eq!(disk.read.lock().unwrap().len(), COUNT + 1);
}

#[test]
fn a_reload_reads_each_file_once_and_stats_in_one_batch() {
    let mut fixture = Fixture::new();
    let config = fixture.config("certs = ['certs/0.pem']\nroot = '.'", own_certificate);
    fixture.load(&config, PlanReason::StartOrReload);
    let (_, disk) = fixture.load(&config, PlanReason::StartOrReload);
    assert_eq!(disk.read.lock().unwrap().len(), COUNT);
    // The second call is for the root, which is not watched.
    assert_eq!(disk.stat_calls.into_inner(), 2);
}

#[test]
fn a_new_certificate_reads_one_file_and_keeps_pools_and_caches() {
    let mut fixture = Fixture::new();
    let listener = "certs = ['certs']\nbackends = ['127.0.0.1:1']\nbackend_tls.ca = 'ca.pem'\nhealth_check = true";
    let config = fixture.config(listener, |_| "root = '.'\nclient_ca = 'ca.pem'".into());
    let (first, _) = fixture.load(&config, PlanReason::StartOrReload);

    let added = fixture.issue(COUNT);
    let (second, disk) = fixture.load(&config, PlanReason::FileChanged);
    assert_eq!(*disk.read.lock().unwrap(), [added]);
    assert_eq!(second.certificates.len(), COUNT + 1);
    assert!(Arc::ptr_eq(&first.groups[0], &second.groups[0]));
    assert_eq!(site_ids(&first), site_ids(&second));

    let both = fixture.ca.certificate_pem() + &Sample::authority("Other").certificate_pem();
    fs::write(fixture.folder.path().join("ca.pem"), both).unwrap();
    let (third, _) = fixture.load(&config, PlanReason::FileChanged);
    assert!(!Arc::ptr_eq(&first.groups[0], &third.groups[0]), "a pool must follow its own CA");

    let (reloaded, _) = fixture.load(&config, PlanReason::StartOrReload);
    assert!(site_ids(&reloaded).iter().min() > site_ids(&first).iter().max(), "a reload must empty the caches");
}

#[test]
fn scans_skip_missing_files_until_their_folder_changes() {
    let mut fixture = Fixture::new();
    let config = fixture.config("certs = ['certs/0.pem']\nroot = '.'", own_certificate);
    fixture.load(&config, PlanReason::StartOrReload);
    let mut watch = fixture.watch.take().unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    let mut scan = || loop {
        assert!(Instant::now() < deadline, "no scan has become due");
        let disk = CountingDisk::default();
        let changed = watch.scan(&disk);
        if disk.stat_calls.into_inner() > 0 {
            return (changed, disk.stat_paths.into_inner());
        }
        std::thread::sleep(Duration::from_millis(5));
    };
    assert!(scan().1 > 2 * COUNT);
    assert_eq!(scan(), (None, COUNT + 1));
    let issuer = fixture.folder.path().join("certs/7.issuer");
    fs::write(&issuer, fixture.ca.certificate_pem()).unwrap();
    assert_eq!([scan().0, scan().0], [None, Some(issuer)]);
}
