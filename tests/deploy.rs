//! The files in deploy/, and the package that scripts/deb makes of them.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

const RINGBOLT: &str = env!("CARGO_BIN_EXE_ringbolt");
const EXAMPLE: &str = include_str!("../deploy/ringbolt.toml");
const SERVICE: &str = include_str!("../deploy/ringbolt.service");
const SOCKET: &str = include_str!("../deploy/ringbolt.socket");
const MANIFEST: &str = include_str!("../deploy/kubernetes.yaml");
const DOCKERFILE: &str = include_str!("../deploy/Dockerfile");
const MANUAL: &str = include_str!("../docs/deploying.md");
const SECCOMP: &str = include_str!("../deploy/seccomp.json");

/// What sandboxes commonly block, and the server cannot do without.
const UNUSUAL_CALLS: [&str; 9] = [
    "io_uring_setup",
    "io_uring_enter",
    "io_uring_register",
    "openat2",
    "sendfile",
    "splice",
    "sched_setaffinity",
    "prlimit64",
    "prctl",
];

#[test]
fn the_example_passes_check() {
    check(EXAMPLE);
}

#[test]
fn the_example_passes_check_with_its_suggestions_taken() {
    let is_setting = |line: &&str| line.starts_with('[') || line.contains(" = ");
    let lines = EXAMPLE.lines().map(|line| line.strip_prefix("# ").filter(is_setting).unwrap_or(line));
    let config = lines.collect::<Vec<_>>().join("\n");
    assert!(config.contains("\nticket_key_file = "), "{config}");
    check(&config);
}

#[test]
fn the_manifests_configuration_passes_check() {
    check(&manifest_config());
}

#[test]
fn the_manuals_configuration_for_the_image_passes_check() {
    check(manual_config());
}

#[test]
fn the_image_is_built_from_files_that_reach_the_build() {
    let allowed: Vec<_> = include_str!("../.dockerignore").lines().filter_map(|line| line.strip_prefix('!')).collect();
    let scripts: Vec<_> = DOCKERFILE.split_whitespace().filter(|word| word.starts_with("scripts/")).collect();
    assert!(scripts.contains(&"scripts/notices"), "the image has no third-party notices");
    for script in scripts {
        assert!(allowed.contains(&script), ".dockerignore leaves {script} out");
    }
}

#[test]
fn a_drain_ends_before_the_supervisor_kills() {
    let seconds = |text: &str| humantime::parse_duration(text).unwrap().as_secs();
    let drain = |config: &str| -> u64 {
        let config: toml::Table = config.parse().unwrap();
        let timeouts = ["drain_delay", "drain"].into_iter().filter_map(|key| config["timeouts"].get(key));
        timeouts.map(|timeout| seconds(timeout.as_str().unwrap())).sum()
    };
    assert!(drain(EXAMPLE) < seconds(setting(SERVICE, "TimeoutStopSec=")));
    assert!(drain(&manifest_config()) < setting(MANIFEST, "terminationGracePeriodSeconds: ").parse().unwrap());
}

#[test]
fn the_socket_unit_has_the_examples_address() {
    let config: toml::Table = EXAMPLE.parse().unwrap();
    assert_eq!(config["listener"][0]["address"].as_str(), Some(setting(SOCKET, "ListenStream=")));
}

#[test]
fn the_seccomp_profile_allows_io_uring_and_refuses_the_rest() {
    let profile: Value = serde_json::from_str(SECCOMP).unwrap();
    assert_eq!(profile["defaultAction"], "SCMP_ACT_ERRNO");
    assert_eq!(profile["defaultErrnoRet"], libc::ENOSYS, "libc falls back from clone3 on this error alone");
    let allows = |call: &str| {
        let mut rules = profile["syscalls"].as_array().unwrap().iter();
        rules.any(|rule| rule["action"] == "SCMP_ACT_ALLOW" && rule["names"].as_array().unwrap().contains(&call.into()))
    };
    for call in UNUSUAL_CALLS {
        assert!(allows(call), "{call} is refused");
    }
    for call in ["bpf", "clone3", "finit_module", "keyctl", "mount", "ptrace", "setns", "unshare", "userfaultfd"] {
        assert!(!allows(call), "{call} is allowed");
    }
}

#[test]
#[ignore = "needs systemd"]
fn systemd_finds_no_fault_in_the_units() {
    let folder = tempfile::tempdir().unwrap();
    let service = folder.path().join("ringbolt.service");
    let socket = folder.path().join("ringbolt.socket");
    fs::write(&service, SERVICE.replace("/usr/bin/ringbolt", &format!("\"{RINGBOLT}\""))).unwrap();
    fs::write(&socket, SOCKET).unwrap();
    let report = run(Command::new("systemd-analyze").args(["verify", "--man=no"]).args([service, socket]));
    // An unknown key is only a warning, and the machine's own units may have some.
    assert!(!report.contains("ringbolt"), "{report}");
}

#[test]
#[ignore = "needs systemd"]
fn the_unit_allows_the_calls_that_the_server_makes() {
    let allowed = expand(setting(SERVICE, "SystemCallFilter="));
    for call in UNUSUAL_CALLS.into_iter().chain(["chroot", "setgroups", "setuid"]) {
        assert!(allowed.iter().any(|name| name == call), "{call} is refused");
    }
    for blocks_openat2 in ["\nRestrictSUIDSGID=", "\nDynamicUser="] {
        assert!(!SERVICE.contains(blocks_openat2));
    }
}

#[test]
#[ignore = "needs dpkg-dev and jq"]
fn the_package_holds_the_program_and_its_files() {
    let folder = tempfile::tempdir().unwrap();
    run(Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/deb"))
        .arg(folder.path())
        .env("RINGBOLT", RINGBOLT)
        .env("DPKG_DEB_COMPRESSOR_TYPE", "none"));
    let package = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
    let root = folder.path().join("root");
    run(Command::new("dpkg-deb").arg("--raw-extract").args([&package, &root]));

    assert!(run(Command::new(root.join("usr/bin/ringbolt")).arg("--version")).contains(env!("CARGO_PKG_VERSION")));
    assert!(run(Command::new("zcat").arg(root.join("usr/share/man/man1/ringbolt.1.gz"))).contains(".TH "));
    for (path, text) in [
        ("DEBIAN/control", "libc6 (>= "),
        ("DEBIAN/conffiles", "/etc/ringbolt/ringbolt.toml\n"),
        ("DEBIAN/postinst", "ringbolt upgrade"),
        ("DEBIAN/postinst", "kill -USR2"),
        ("etc/ringbolt/ringbolt.toml", EXAMPLE),
        ("usr/lib/modules-load.d/ringbolt.conf", "tls\n"),
        ("usr/lib/systemd/system/ringbolt.service", SERVICE),
        ("usr/lib/systemd/system/ringbolt.socket", SOCKET),
        ("usr/share/bash-completion/completions/ringbolt", "--config"),
        ("usr/share/doc/ringbolt/LICENSE-MIT", "The Ringbolt authors"),
        ("usr/share/doc/ringbolt/THIRD-PARTY-NOTICES", "\nCrate: rustls "),
        ("usr/share/doc/ringbolt/copyright", "THIRD-PARTY-NOTICES"),
        ("usr/share/fish/vendor_completions.d/ringbolt.fish", "complete -c ringbolt"),
        ("usr/share/zsh/vendor-completions/_ringbolt", "#compdef ringbolt"),
    ] {
        assert!(fs::read_to_string(root.join(path)).expect(path).contains(text), "{path} lacks {text:?}");
    }
}

#[test]
#[ignore = "needs jq"]
fn the_notices_cover_the_linked_crates_and_their_c_libraries() {
    let folder = tempfile::tempdir().unwrap();
    run(Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/notices")).arg(folder.path()));
    let notices = fs::read_to_string(folder.path().join("THIRD-PARTY-NOTICES")).unwrap();
    let entries: Vec<_> = notices.split("\nCrate: ").skip(1).collect();
    let entry = |start: &str| entries.iter().find(|entry| entry.starts_with(start));

    let listed: BTreeSet<_> = entries.iter().map(|entry| entry.lines().next().unwrap().replace(' ', "-")).collect();
    let linked = crates_named_in_the_program();
    assert!(linked.len() > 100, "{linked:?}");
    assert_eq!(linked.difference(&listed).collect::<Vec<_>>(), Vec::<&String>::new(), "linked, but without a notice");
    // These only build or test the program, or are not third-party code.
    for name in ["cc ", "proptest ", "serde_derive ", "ringbolt "] {
        assert!(entry(name).is_none(), "{name}is listed");
    }
    for entry in &entries {
        assert!(entry.contains("\n--- "), "no licence text for {entry}");
    }
    for (name, text) in [
        ("aws-lc-sys ", "Amazon.com"),
        ("aws-lc-sys ", "The OpenSSL Project"),
        ("aws-lc-sys ", "fiat-crypto"),
        ("libmimalloc-sys ", "Microsoft Corporation, Daan Leijen"),
        ("ring ", "Brian Smith"),
        // The MPL asks that users are told where the source is.
        ("bitmaps ", "\nSource: https://"),
    ] {
        assert!(entry(name).expect(name).contains(text), "the entry for {name}lacks {text:?}");
    }
    assert!(notices.contains("The standard library of rustc"));
}

/// Each `NAME-VERSION` in the source paths of the program's panic messages and debug information.
/// This shows what is linked without asking Cargo, as the notices do.
fn crates_named_in_the_program() -> BTreeSet<String> {
    let mut grep = Command::new("grep");
    let paths =
        run(grep.env("LC_ALL", "C").args(["-aoE", r"/registry/src/[[:alnum:]._-]+/[[:alnum:].+_-]+/", RINGBOLT]));
    paths.lines().map(|path| path.split('/').nth(4).unwrap().to_owned()).collect()
}

/// Runs `ringbolt check` with a scratch folder in the place of /etc/ringbolt, and a certificate and ticket keys in it.
fn check(config: &str) {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path();
    let site = rcgen::generate_simple_self_signed(["site.example".to_owned()]).unwrap();
    write(&folder.join("certs/tls.crt"), &site.cert.pem());
    write(&folder.join("certs/tls.key"), &site.signing_key.serialize_pem());
    fs::create_dir(folder.join("tickets")).unwrap();
    for keys in ["tickets.key", "tickets/tickets.key"] {
        run(Command::new(RINGBOLT).arg("ticket-key").arg(folder.join(keys)));
    }
    let here = folder.to_str().unwrap();
    let config = config
        .replace("/etc/ringbolt", here)
        .replace("/var/log/ringbolt", here)
        .replace("/run/ringbolt", here)
        .replace("user = \"ringbolt\"", "user = \"nobody\"")
        .replace("\"app:", "\"localhost:");
    let path = folder.join("ringbolt.toml");
    write(&path, &config);
    let report = run(Command::new(RINGBOLT).args(["check", "--config"]).arg(path));
    assert!(report.contains("site.example"), "{report}");
}

fn manifest_config() -> String {
    let (_, block) = MANIFEST.split_once("ringbolt.toml: |\n").unwrap();
    block.split_once("---\n").unwrap().0.to_owned()
}

fn manual_config() -> &'static str {
    let (_, block) = MANUAL.split_once("```toml\n").unwrap();
    block.split_once("```").unwrap().0
}

/// The rest of the first line that starts with `key`.
fn setting<'a>(file: &'a str, key: &str) -> &'a str {
    file.lines().find_map(|line| line.trim().strip_prefix(key)).expect(key)
}

/// Replaces systemd's names for sets of system calls with their members.
fn expand(names: &str) -> Vec<String> {
    let members = |name: &str| {
        if !name.starts_with('@') {
            return vec![name.to_owned()];
        }
        let listing = run(Command::new("systemd-analyze").args(["syscall-filter", name]));
        listing.lines().skip(1).filter(|line| !line.contains('#')).flat_map(expand).collect()
    };
    names.split_whitespace().flat_map(members).collect()
}

fn write(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

/// Returns all that the command printed. It must succeed.
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?}\n{text}");
    text
}
