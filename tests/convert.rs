//! One file, served by the program it was written for, by Ringbolt in its place, and by Ringbolt after `convert`.

mod support;

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustix::process::{Pid, Signal, geteuid, kill_process_group};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::CertificateDer;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use support::{EchoBackend, Folder, Offer, Ringbolt, TLS12, TLS13, eventually, free_port, wait_limit};

/// An address as the name makes a client send none.
const NAMES: [&str; 9] = [
    "127.0.0.1",
    "unknown.test",
    "a.test",
    "twice.test",
    "common.test",
    "wild.test",
    "www.wild.test",
    "Other.WILD.test",
    "too.deep.wild.test",
];

/// Each with the certificates that [`NAMES`] get, where `-` is a refusal. `FRONTEND` is a block left open.
const HITCH_FILES: [(&str, &str); 10] = [
    (
        r#"FRONTEND } write-proxy-v2 = on alpn-protos = "h2, http/1.1" pem-file = "www" pem-file = "wild"
           pem-file = "twice1" pem-file = "twice2" pem-file = "common" pem-file = "a""#,
        "a a a twice2 common a www wild a",
    ),
    (
        r#"FRONTEND } write-proxy-v1 = on pem-file = "twice1" pem-file = "twice2""#,
        "twice2 twice2 twice2 twice1 twice2 twice2 twice2 twice2 twice2",
    ),
    (r#"FRONTEND } write-ip = on pem-dir = "folder""#, "a a a twice2 common a www wild a"),
    (
        r#"FRONTEND } write-proxy = on proxy-tlv = off sni-nomatch-abort = on pem-file = "wild" pem-file = "a""#,
        "a - a - - - wild wild -",
    ),
    (r#"FRONTEND pem-file = "www" } pem-file = "a""#, "www www www www www www www www www"),
    (r#"FRONTEND pem-file = "www" match-global-certs = on } pem-file = "a""#, "www www a www www www www www www"),
    (
        r#"FRONTEND } write-proxy-v2 = on proxy-client-cert = on pem-file = "wild"
           pem-file = { cert = "www" client-verify = required client-verify-ca = "ca" } pem-file = "a""#,
        "a a a a a a - wild a",
    ),
    (
        r#"FRONTEND } pem-file = { cert = "a" client-verify = required client-verify-ca = "ca" } pem-file = "a""#,
        "a a - a a a a a a",
    ),
    (
        r#"FRONTEND } write-proxy-v2 = on client-verify = optional client-verify-ca = "ca" pem-file = "a""#,
        "a a a a a a a a a",
    ),
    (
        r#"FRONTEND pem-file = "a" client-verify = required client-verify-ca = "ca" }
           write-proxy-v2 = on"#,
        "- - - - - - - - -",
    ),
];

const STUNNEL_FILE: &str = "foreground = yes\nsyslog = no\nprotocol = proxy\nTIMEOUTidle = 60\n\
    [main]\naccept = 127.0.0.1:FRONT\nconnect = 127.0.0.1:BACK\ncert = a\n\
    [private]\nsni = main:www.wild.test\nconnect = 127.0.0.1:VAULT\ncert = www\nverifyChain = yes\nCAfile = ca\n\
    include = services\n";
const STUNNEL_INCLUDED: &str = "[twice]\nsni = main:twice.test\nconnect = 127.0.0.1:BACK\ncert = twice1\n";

/// Certificates, a backend that echoes, and a client's certificate from the CA in `ca`.
struct Site {
    folder: Folder,
    backend: EchoBackend,
    /// For a service that requires a client certificate.
    vault: EchoBackend,
    certificates: Vec<(&'static str, CertificateDer<'static>)>,
    identity: Arc<SingleCertAndKey>,
}

/// The certificate that a client got, and what the backend got ahead of the client's bytes.
type Observation = (&'static str, String);

impl Site {
    fn new() -> Self {
        let params = |common_name: &str, names: Option<&str>| {
            let mut params = CertificateParams::new(Vec::from_iter(names.map(String::from))).unwrap();
            params.distinguished_name.push(DnType::CommonName, common_name);
            params
        };
        let folder = Folder::new();
        let mut certificates = Vec::new();
        for (file, name) in [
            ("a", Some("a.test")),
            ("common", None),
            ("twice1", Some("twice.test")),
            ("twice2", Some("twice.test")),
            ("wild", Some("*.wild.test")),
            ("www", Some("www.wild.test")),
        ] {
            let key = KeyPair::generate().unwrap();
            let certificate = params(&format!("{file}.test"), name).self_signed(&key).unwrap();
            for path in [file, &format!("folder/{file}.pem")] {
                folder.write(path, certificate.pem() + &key.serialize_pem());
            }
            certificates.push((file, certificate.der().clone()));
        }
        let mut ca = params("CA", None);
        ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate().unwrap()).unwrap();
        folder.write("ca", ca.pem());
        let key = KeyPair::generate().unwrap();
        let chain = vec![params("client", Some("client.test")).signed_by(&key, &ca).unwrap().der().clone()];
        let identity = CertifiedKey::from_der(chain, key.serialize_der().try_into().unwrap(), &default_provider());
        Self {
            folder,
            backend: EchoBackend::new(),
            vault: EchoBackend::new(),
            certificates,
            identity: Arc::new(identity.unwrap().into()),
        }
    }

    /// Writes the file `conf`.
    fn configure(&self, text: &str, port: u16) {
        let back = self.backend.address.port().to_string();
        let text = text.replace("VAULT", &self.vault.address.port().to_string());
        self.folder.write("conf", text.replace("FRONT", &port.to_string()).replace("BACK", &back));
        self.folder.write("services/twice.conf", STUNNEL_INCLUDED.replace("BACK", &back));
    }

    fn in_place_of(&self, program: &str, text: &str) -> Ringbolt {
        self.configure(text, 0);
        Folder::new().launch(self.folder.command(&format!("{program} --config conf")))
    }

    /// The result is checked and served from another folder.
    fn converted(&self, program: &str, text: &str) -> Ringbolt {
        self.configure(text, 0);
        let output = self.folder.command(&format!("convert {program} conf")).output();
        let elsewhere = Folder::new();
        let output = output.unwrap();
        assert!(output.status.success(), "{output:?}");
        elsewhere.write("ringbolt.toml", output.stdout);
        let checked = elsewhere.command("check --config ringbolt.toml").output().unwrap();
        assert!(checked.status.success(), "{checked:?}");
        let command = elsewhere.command("serve --config ringbolt.toml");
        elsewhere.launch(command)
    }

    /// Runs the real program until its log says `ready`, and surveys it.
    fn survey_original(&self, line: &[&str], text: &str, ready: &str) -> Vec<Observation> {
        let port = free_port();
        let log = File::create(self.folder.path("log")).unwrap();
        self.configure(text, port);
        let mut command = Command::new(line[0]);
        command.args(&line[1..]).current_dir(self.folder.path("")).stdout(log.try_clone().unwrap()).stderr(log);
        let _original = Original(command.process_group(0).spawn().unwrap());
        assert!(eventually(|| self.folder.read("log").contains(ready)), "{}", self.folder.read("log"));
        self.observe_all(([127, 0, 0, 1], port).into())
    }

    /// Visits under each of [`NAMES`]: first with no certificate, then with one, over both versions.
    fn observe_all(&self, address: SocketAddr) -> Vec<Observation> {
        let mut observations = Vec::new();
        for (suite, is_known) in [(TLS13, false), (TLS12, false), (TLS13, true), (TLS12, true)] {
            for name in NAMES {
                let mut offer = Offer::of(suite).name(name).alpn(&["http/1.1", "h2"]);
                if is_known {
                    offer.config.client_auth_cert_resolver = self.identity.clone();
                }
                observations.push(self.observe(&offer, address).unwrap_or(("-", String::new())));
            }
        }
        observations
    }

    fn observe(&self, offer: &Offer, address: SocketAddr) -> io::Result<Observation> {
        const END: &[u8] = b"that is all";
        let mut client = offer.connect(address)?;
        let mut echoed = Vec::new();
        client.write_all(END)?;
        while !echoed.ends_with(END) {
            let mut byte = [0];
            client.read_exact(&mut byte)?;
            echoed.extend(byte);
        }
        // The ports differ from run to run, so the right ones are blanked.
        let from = client.socket.local_addr()?.port();
        let to = address.port();
        if echoed.get(24..28) == Some(&[from.to_be_bytes(), to.to_be_bytes()].concat()) {
            echoed[24..28].fill(0);
        }
        let header = echoed[..echoed.len() - END.len()].escape_ascii().to_string();
        // hitch passes the name on as it came, and Ringbolt in lower case.
        let header = header.replace(&offer.name, &offer.name.to_ascii_lowercase());
        let (file, _) = self.certificates.iter().find(|(_, der)| *der == client.certificate()).unwrap();
        Ok((file, header.replace(&format!(" {from} {to}"), " FROM TO")))
    }
}

struct Original(Child);

impl Drop for Original {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
        let _ = self.0.wait();
    }
}

fn hitch_file(text: &str) -> String {
    let user = if geteuid().is_root() { r#"user = "root""# } else { "" };
    let text = text.replace("FRONTEND", r#"frontend = { host = "127.0.0.1" port = "FRONT""#);
    format!("{text}\nbackend = \"[127.0.0.1]:BACK\"\nocsp-dir = \"\"\n{user}\n")
}

/// Those that a client with no certificate got.
fn certificates(observations: &[Observation]) -> String {
    observations[..NAMES.len()].iter().map(|(file, _)| *file).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_alike(ours: &[Observation], theirs: &[Observation], file: &str) {
    for (at, (ours, theirs)) in ours.iter().zip(theirs).enumerate() {
        assert_eq!(ours, theirs, "round {} for {} with\n{file}", at / NAMES.len(), NAMES[at % NAMES.len()]);
    }
}

#[test]
#[ignore = "needs hitch"]
fn hitch_chooses_the_same_certificate_and_sends_the_same_header() {
    let site = Site::new();
    // Before 1.8, hitch has no client-verify in a pem-file block.
    for (file, _) in HITCH_FILES.into_iter().filter(|(file, _)| !file.contains("pem-file = {")) {
        let file = hitch_file(file);
        // The worker opens the port, at times after the master has said that it is ready.
        let theirs = site.survey_original(&["hitch", "--config", "conf"], &file, "Process 0 online");
        assert_alike(&site.observe_all(site.in_place_of("hitch", &file).address()), &theirs, &file);
    }
}

#[test]
fn a_converted_hitch_file_behaves_the_same() {
    let site = Site::new();
    for (file, expected) in HITCH_FILES {
        let file = hitch_file(file);
        let direct = site.observe_all(site.in_place_of("hitch", &file).address());
        assert_eq!(certificates(&direct), expected, "{file}");
        if file.contains("pem-file = {") && !file.contains("write-proxy-v2") {
            // Any other name reaches the guarded backend, which the native file does not allow.
            let output = site.folder.command("convert hitch conf").output().unwrap();
            assert!(output.status.code() == Some(1) && !output.stdout.is_empty(), "{output:?}");
            assert!(String::from_utf8_lossy(&output.stderr).contains("will not load until"), "{output:?}");
        } else {
            assert_alike(&site.observe_all(site.converted("hitch", &file).address()), &direct, &file);
        }
    }
}

#[test]
fn a_converted_stud_file_behaves_the_same() {
    const FILE: &str = "\u{feff}frontend = \"127.0.0.1,FRONT\"\r\nbackend=[127.0.0.1]:BACK\r\n\
                        pem-file = 'www'\r\n\tpem-file = a \r\nwrite-proxy = on\r\nciphers = HIGH\r\n";
    let site = Site::new();
    let direct = site.observe_all(site.in_place_of("stud", FILE).address());
    assert_eq!(certificates(&direct), "a a a a a a www a a");
    assert_eq!(direct[0].1, r"PROXY TCP4 127.0.0.1 127.0.0.1 FROM TO\r\n");
    assert_alike(&site.observe_all(site.converted("stud", FILE).address()), &direct, FILE);
}

#[test]
fn a_converted_stunnel_file_routes_and_verifies() {
    let site = Site::new();
    let observations = site.observe_all(site.converted("stunnel", STUNNEL_FILE).address());
    assert_eq!(certificates(&observations), "a a a twice1 a a - a a");
    assert_eq!(certificates(&observations[2 * NAMES.len()..]), "a a a twice1 a a www a a");
    assert_eq!(observations[0].1, r"PROXY TCP4 127.0.0.1 127.0.0.1 FROM TO\r\n");
}

#[test]
fn a_converted_stunnel_client_fails_over_and_checks_the_name() {
    let site = Site::new();
    let far = site.in_place_of("hitch", &hitch_file(r#"FRONTEND } pem-file = "a""#));
    // Bound but not listening, so that it refuses.
    let down = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    down.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let first = down.local_addr().unwrap().as_socket().unwrap();
    let second = far.address();
    for (name, is_served) in [("a.test", true), ("other.test", false)] {
        let file = format!(
            "foreground = yes\nsyslog = no\n[out]\nclient = yes\naccept = 127.0.0.1:FRONT\nfailover = prio\n\
             connect = {first}\nconnect = {second}\nverifyChain = yes\nCAfile = a\ncheckHost = {name}\n"
        );
        let near = site.converted("stunnel", &file);
        let mut socket = TcpStream::connect(near.address()).unwrap();
        socket.set_read_timeout(Some(wait_limit())).unwrap();
        let echoed = socket.write_all(b"hello").and_then(|()| socket.read_exact(&mut [0; 5]));
        assert_eq!(echoed.is_ok(), is_served, "{name}\n{}", near.log());
    }
}

#[test]
#[ignore = "needs stunnel"]
fn stunnel_behaves_like_its_converted_file() {
    let site = Site::new();
    let file = format!("debug = info\n{STUNNEL_FILE}");
    let theirs = site.survey_original(&["stunnel4", "conf"], &file, "Accepting new connections");
    assert_alike(&site.observe_all(site.converted("stunnel", &file).address()), &theirs, &file);
}

#[test]
fn what_is_not_carried_over_gets_a_comment() {
    const SHARED_KEYS: &str = "cert = site.pem\n[open]\naccept = 1\nconnect = 2\n\
                          [shared]\naccept = 3\nconnect = 4\nPSKsecrets = a\n";
    let folder = Folder::new();
    for (program, file, comment) in [
        ("hitch", "pem-file = \"site.pem\"\nssl-engine = \"rdrand\"", "# conf:2: ssl-engine: dropped"),
        ("hitch", "pem-file = \"site.pem\"", "# the file names no user"),
        ("stud", "pem-file = site.pem\nshared-cache-peer = 192.0.2.1,1", "# conf:2: shared-cache-peer: dropped"),
        ("stunnel", SHARED_KEYS, "so the service [shared] is LEFT OUT"),
    ] {
        folder.write("conf", file);
        let output = folder.command(&format!("convert {program} conf")).output().unwrap();
        assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains(comment), "{output:?}");
    }
}

#[test]
fn a_mistake_gives_its_line_and_no_output() {
    let folder = Folder::new();
    for (program, file) in [("hitch", "\nworkers = x"), ("stud", "\nworkers = x"), ("stunnel", "\nforeground = x")] {
        folder.write("conf", file);
        let output = folder.command(&format!("convert {program} conf")).output().unwrap();
        assert!(output.status.code() == Some(1) && output.stdout.is_empty(), "{output:?}");
        assert!(output.stderr.starts_with(b"ringbolt: conf:2: "), "{output:?}");
    }
}
