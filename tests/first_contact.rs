//! What a newcomer tries first works, or says how to mend it.

mod support;

use std::io::Write;
use std::net::TcpListener;

use support::*;

/// The exit status, and all that was printed.
fn run(folder: &Folder, arguments: &str) -> (i32, String) {
    let output = folder.command(arguments).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn serve_needs_no_certificate_or_backend_on_either_family() {
    let folder = Folder::new();
    let has_ipv6 = TcpListener::bind("[::1]:0").is_ok();
    let command = folder.command(if has_ipv6 {
        "serve --listen 127.0.0.1:0 --listen [::1]:0"
    } else {
        "serve --listen 127.0.0.1:0"
    });
    let server = folder.launch(command);
    for &address in &server.addresses {
        let mut client = Offer::new().connect(address).unwrap();
        client.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
        assert!(String::from_utf8(client.read_rest().0).unwrap().contains("Ringbolt"));
        assert_eq!(client.tls.negotiated_cipher_suite(), Some(TLS13));
    }
}

#[test]
fn each_mistake_gets_one_message_with_its_mend() {
    let folder = Folder::new();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let another = Ringbolt::start("", "root = '.'");
    folder.write("typo.toml", "[[listener]]\nadress = '127.0.0.1:1'\n");
    folder.write("half.pem", folder.read("site.pem").split("-----BEGIN PRIVATE").next().unwrap());
    let mistakes = [
        (format!("serve --listen {}", taken.local_addr().unwrap()), 1, "choose another port"),
        (format!("serve --listen {}", another.address()), 1, "choose another port"),
        ("serve --config typo.toml".into(), 1, "typo.toml:2: unknown field `adress`"),
        ("check --config none.toml".into(), 1, "none.toml"),
        ("serve --listen 127.0.0.1:0 --cert half.pem".into(), 1, "half.pem: it holds no private key"),
        ("serve --listen 127.0.0.1:0 --root nowhere".into(), 1, "cannot serve files from nowhere"),
        ("check --cert site.pem --key pkcs1:?pin-value=4711".into(), 1, "pin-value=*** "),
        ("check pkcs11:?pin-value=4711".into(), 2, "pin-value=*** "),
        ("ticket-key .".into(), 1, "not a regular file"),
        ("serve --backend nowhere".into(), 2, "--backend"),
        ("serve --root . --backend 127.0.0.1:1".into(), 2, "cannot be used with"),
    ];
    for (arguments, status, complaint) in mistakes {
        let (code, text) = run(&folder, &arguments);
        assert!(code == status && text.matches(complaint).count() == 1, "{arguments} gave {code}: {text}");
    }
}

#[test]
fn check_lists_certificates_and_binds_nothing() {
    let folder = Folder::new();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    folder.configure("", &format!("address = '{}'\nroot = '.'", taken.local_addr().unwrap()));
    let (code, text) = run(&folder, "check --config ringbolt.toml");
    assert!(
        code == 0 && text.contains("site.pem") && text.contains("until 4096-01-01") && text.contains("localhost"),
        "{text}"
    );
    assert!(!folder.path("pid").exists());
}

#[test]
fn doctor_agrees_with_serve_about_kernel_support() {
    let folder = Folder::new();
    let report: serde_json::Value = serde_json::from_str(&run(&folder, "doctor --json").1).unwrap();
    let findings = report["findings"].as_array().unwrap();
    assert!(
        report["can_serve"] == true
            && findings.iter().all(|finding| (finding["status"] == "ok") == finding["fix"].is_null())
    );
    if findings.iter().any(|finding| finding["check"] == "ktls" && finding["status"] == "ok") {
        assert!(folder.serve("ktls = 'always'", "root = '.'").log().contains("takes every connection"));
    } else {
        let (code, text) = run(&folder, "serve --listen 127.0.0.1:0 --ktls always");
        assert!(code == 1 && text.contains("modprobe tls"), "{text}");
    }
}

#[test]
#[ignore = "needs strace"]
fn a_blocked_io_uring_is_explained() {
    let folder = Folder::new();
    for arguments in [&["serve", "--listen", "127.0.0.1:0"][..], &["doctor"]] {
        let mut strace = std::process::Command::new("strace");
        strace.arg("-o").arg(folder.path("trace")).args([
            "-f",
            "-e",
            "inject=io_uring_setup:error=EPERM",
            env!("CARGO_BIN_EXE_ringbolt"),
        ]);
        let output = strace.args(arguments).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.code() == Some(1) && text.contains("seccomp=deploy/seccomp.json"), "{text}");
    }
}

#[test]
fn shards_are_pinned_within_the_inherited_mask() {
    let cpu = (0..1024).rfind(|&cpu| rustix::thread::sched_getaffinity(None).unwrap().is_set(cpu)).unwrap();
    let mut only = rustix::thread::CpuSet::new();
    only.set(cpu);
    rustix::thread::sched_setaffinity(None, &only).unwrap();
    let folder = Folder::new();
    let command = folder.command("serve --listen 127.0.0.1:0");
    assert!(folder.launch(command).log().contains("shards: 1)"));
    let server = Ringbolt::start("shards = 3", "root = '.'");
    for thread in std::fs::read_dir(format!("/proc/{}/task", server.pid())).unwrap() {
        let status = std::fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        assert!(status.contains(&format!("Cpus_allowed_list:\t{cpu}\n")), "{status}");
    }
}

#[test]
fn the_manual_and_completions_know_every_flag() {
    for arguments in ["man", "completions bash"] {
        let (code, text) = run(&Folder::new(), arguments);
        assert!(
            code == 0 && ["passphrase", "ticket", "insecure"].iter().all(|word| text.contains(word)),
            "{arguments}"
        );
    }
}
