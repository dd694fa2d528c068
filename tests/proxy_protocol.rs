//! The PROXY protocol, towards backends and from balancers.

mod support;

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command};
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use support::{
    Backend, Client, EchoBackend, Folder, Offer, Ringbolt, TLS12, TLS13, eventually, free_port, with_enough_time,
};

const V1: &[u8] = b"PROXY TCP4 192.0.2.7 198.51.100.1 4000 443\r\n";
const V1_SIX: &[u8] = b"PROXY TCP6 2001:db8::7 2001:db8::1 4000 443\r\n";
/// The ends of [`V1`], as version 2 has them.
const ENDS: [u8; 12] = [192, 0, 2, 7, 198, 51, 100, 1, 0x0f, 0xa0, 0x01, 0xbb];
const MUTUAL: &str = "alpn = ['h2', 'http/1.1']\nclient_ca = 'ca.pem'\nclient_verify = 'optional'";

fn v2(command: u8, family: u8, rest: &[u8]) -> Vec<u8> {
    [b"\r\n\r\n\0\r\nQUIT\n", &[0x20 | command, family][..], &(rest.len() as u16).to_be_bytes(), rest].concat()
}

fn behind_balancer(server: &Ringbolt, header: &[u8]) -> io::Result<Client> {
    let mut client = Offer::new().over(TcpStream::connect(server.address())?);
    client.socket.write_all(header)?;
    client.handshake()
}

fn v1_for(client: &Client) -> String {
    let from = client.socket.local_addr().unwrap();
    let to = client.socket.peer_addr().unwrap();
    let family = if from.is_ipv4() { 4 } else { 6 };
    format!("PROXY TCP{family} {} {} {} {}\r\n", from.ip(), to.ip(), from.port(), to.port())
}

/// What the backend gets ahead of the client's bytes.
#[track_caller]
fn header_of(mut client: Client, backend: &Backend) -> Vec<u8> {
    client.write_all(b"payload").unwrap();
    let mut socket = backend.accept();
    let mut bytes = Vec::new();
    while !bytes.ends_with(b"payload") {
        bytes.push(0);
        socket.read_exact(bytes.last_chunk_mut::<1>().unwrap()).unwrap();
    }
    bytes[..bytes.len() - "payload".len()].to_vec()
}

/// Of a version 2 header for IPv4. Those inside the TLS field join the others, and it keeps its first five bytes.
fn fields(header: &[u8]) -> BTreeMap<u8, Vec<u8>> {
    assert_eq!(header, v2(1, 0x11, &header[16..]));
    let mut fields = BTreeMap::new();
    let mut rest = &header[28..];
    while let [kind, high, low, tail @ ..] = rest {
        let length = if *kind == 0x20 { 5 } else { u16::from_be_bytes([*high, *low]).into() };
        fields.insert(*kind, tail[..length].to_vec());
        rest = &tail[length..];
    }
    fields
}

/// Has `ca.pem`, and `alice.pem` from that CA.
fn folder_with_clients() -> Folder {
    let named = |name: &str| {
        let mut params = rcgen::CertificateParams::default();
        params.distinguished_name.push(rcgen::DnType::CommonName, name);
        (params, rcgen::KeyPair::generate().unwrap())
    };
    let folder = Folder::new();
    let (mut ca, ca_key) = named("Test CA");
    let (alice, key) = named("alice");
    ca.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let ca = rcgen::CertifiedIssuer::self_signed(ca, ca_key).unwrap();
    folder.write("ca.pem", ca.pem());
    folder.write("alice.pem", alice.signed_by(&key, &ca).unwrap().pem() + &key.serialize_pem());
    folder
}

fn as_alice(mut offer: Offer, folder: &Folder) -> Offer {
    let pem = folder.path("alice.pem");
    let chain = vec![CertificateDer::from_pem_file(&pem).unwrap()];
    let key = PrivateKeyDer::from_pem_file(&pem).unwrap();
    let identity = CertifiedKey::from_der(chain, key, offer.config.crypto_provider()).unwrap();
    offer.config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
    offer
}

/// Another server, in one process that ends with the test.
struct Program(Child);

impl Program {
    fn start(folder: &Folder, name: &str, arguments: &str, port: u16) -> Self {
        let mut command = Command::new(name);
        command.env("PATH", std::env::var("PATH").unwrap() + ":/usr/sbin");
        let program = Self(command.args(arguments.split(' ')).current_dir(folder.path("")).spawn().unwrap());
        assert!(eventually(|| TcpStream::connect(("127.0.0.1", port)).is_ok()), "{name} did not start");
        program
    }

    fn haproxy(folder: &Folder, port: u16, bind: &str, rest: &str) -> Self {
        let start =
            "global\nmaxconn 50\nnbthread 1\ndefaults\ntimeout connect 1m\ntimeout client 1m\ntimeout server 1m";
        folder.write("haproxy.cfg", format!("{start}\nlisten test\nbind 127.0.0.1:{port} {bind}\n{rest}\n"));
        Self::start(folder, "haproxy", "-db -f haproxy.cfg", port)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// The backend on `port` answers HTTP with the two ends that it was told of, and then, for version 2, `extra`.
fn expect_both_versions_understood(folder: Folder, port: u16, extra: &str) {
    let route = "[[listener.route]]\nnames = ['two.test']\nsend_proxy = 'v2'";
    let fields = "proxy_fields = ['alpn', 'sni', 'tls', 'client_cn', 'client_cert']";
    let backend =
        format!("backends = ['127.0.0.1:{port}']\nhealth_check = {{ path = '/', interval = '50ms', timeout = '1m' }}");
    let server =
        folder.serve("", &format!("address = '[::]:0'\n{backend}\n{MUTUAL}\nsend_proxy = 'v1'\n{route}\n{fields}"));
    for (name, extra) in [("one.test", ""), ("two.test", extra)] {
        for ip in ["127.0.0.2", "::1"] {
            let to = SocketAddr::new(ip.parse().unwrap(), server.address().port());
            let mut client = as_alice(Offer::new().name(name).alpn(&["http/1.1"]), &server.folder).connect(to).unwrap();
            let from = client.socket.local_addr().unwrap();
            client.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
            let reply = String::from_utf8(client.read_rest().0).unwrap();
            let due = format!("\r\n\r\n{} {} {} {} {extra}", from.ip(), from.port(), to.ip(), to.port());
            assert!(reply.ends_with(&due), "{reply:?} should end with {due:?}");
        }
    }
    assert!(!server.log().contains("is down"), "{}", server.log());
}

#[test]
#[ignore = "needs nginx"]
fn nginx_understands_both_versions() {
    let folder = folder_with_clients();
    let port = free_port();
    let ends = "$proxy_protocol_addr $proxy_protocol_port $proxy_protocol_server_addr $proxy_protocol_server_port";
    let paths =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path temp;")).concat();
    let http =
        format!("access_log off; {paths} server {{ listen 127.0.0.1:{port} proxy_protocol; return 200 '{ends} '; }}");
    folder.write("nginx.conf", format!("daemon off; master_process off; pid nginx.pid; events {{}} http {{ {http} }}"));
    let _nginx = Program::start(&folder, "nginx", "-e stderr -p . -c nginx.conf", port);
    expect_both_versions_understood(folder, port, "");
}

#[test]
#[ignore = "needs haproxy"]
fn haproxy_understands_both_versions() {
    let folder = folder_with_clients();
    let port = free_port();
    let text = "%[src] %[src_port] %[dst] %[dst_port] %[fc_pp_authority]";
    let rule = format!("mode http\nhttp-request return content-type text/plain lf-string '{text}'");
    let _haproxy = Program::haproxy(&folder, port, "accept-proxy", &rule);
    expect_both_versions_understood(folder, port, "two.test");
}

/// Before 2.9 HAProxy can show none of the TLS fields that it receives, but it can write them.
#[test]
#[ignore = "needs haproxy"]
fn our_fields_are_those_that_haproxy_writes_for_the_same_client() {
    let folder = folder_with_clients();
    let backend = Backend::new();
    let port = free_port();
    let bind = "ssl crt site.pem ca-file ca.pem verify optional alpn h2,http/1.1";
    let line = format!("server test {} send-proxy-v2-ssl-cn proxy-v2-options authority,ssl-cipher", backend.address());
    let _haproxy = Program::haproxy(&folder, port, bind, &line);
    let server = folder.serve("", &format!("{}\nsend_proxy = 'v2'\n{MUTUAL}", backend.setting()));
    for suite in [TLS12, TLS13] {
        let [ours, theirs] = [server.address(), ([127, 0, 0, 1], port).into()].map(|address| {
            let offer = as_alice(Offer::of(suite).name("a.test").alpn(&["h2"]), &server.folder);
            fields(&header_of(offer.connect(address).unwrap(), &backend))
        });
        assert_eq!((ours.len(), ours), (6, theirs));
    }
}

#[test]
fn version_2_describes_the_session_and_the_client_certificate() {
    let backend = Backend::new();
    let route = "[[listener.route]]\nnames = ['whole.test']\nproxy_fields = ['client_cert']";
    let server =
        folder_with_clients().serve("", &format!("{}\nsend_proxy = 'v2'\n{MUTUAL}\n{route}", backend.setting()));
    let told = |offer: &Offer| fields(&header_of(offer.connect(server.address()).unwrap(), &backend));

    let alice = as_alice(Offer::of(TLS12).name("a.test").alpn(&["h2"]), &server.folder);
    // The second is resumed, so the certificate is the session's and not the connection's.
    for state in ["\x07\0\0\0\0", "\x05\0\0\0\0"] {
        let cipher = "ECDHE-ECDSA-AES128-GCM-SHA256";
        let due = [(1, "h2"), (2, "a.test"), (0x20, state), (0x21, "TLSv1.2"), (0x22, "alice"), (0x23, cipher)];
        assert_eq!(told(&alice), due.map(|(kind, text)| (kind, text.into())).into());
    }
    let due = [(2, "localhost"), (0x20, "\x01\0\0\0\x01"), (0x21, "TLSv1.3"), (0x23, "TLS_AES_128_GCM_SHA256")];
    assert_eq!(told(&Offer::new()), due.map(|(kind, text)| (kind, text.into())).into());

    let whole = told(&as_alice(Offer::new().name("whole.test"), &server.folder));
    let certificate = CertificateDer::from_pem_file(server.folder.path("alice.pem")).unwrap();
    assert_eq!((whole.len(), CertificateDer::from_pem_slice(&whole[&0xe0]).unwrap()), (1, certificate));
}

#[test]
fn a_wildcard_listener_tells_the_real_destination() {
    for (wildcard, destination) in [("0.0.0.0", "127.0.0.3"), ("[::]", "127.0.0.4"), ("[::]", "::1")] {
        let backend = Backend::new();
        let server =
            Ringbolt::start("", &format!("address = '{wildcard}:0'\n{}\nsend_proxy = 'v1'", backend.setting()));
        let client =
            Offer::new().connect(SocketAddr::new(destination.parse().unwrap(), server.address().port())).unwrap();
        assert_eq!(v1_for(&client).as_bytes(), header_of(client, &backend));
    }
}

#[test]
fn an_incoming_header_names_the_client_however_it_arrives() {
    let backend = Backend::new();
    let listener = format!("{}\naccept_proxy = true\nsend_proxy = 'v1'", backend.setting());
    let server = Ringbolt::start("log.access = 'access'", &listener);
    let ips = ["2001:db8::7", "2001:db8::1"].map(|ip| ip.parse::<std::net::Ipv6Addr>().unwrap().octets()).concat();
    let with_unknown_field = [&ENDS[..], &[0xee, 0, 3, 1, 2, 3]].concat();
    for (header, due) in [
        (V1.to_vec(), Some(V1)),
        (V1_SIX.to_vec(), Some(V1_SIX)),
        (v2(1, 0x11, &with_unknown_field), Some(V1)),
        (v2(1, 0x21, &[&ips, &ENDS[8..]].concat()), Some(V1_SIX)),
        (b"PROXY UNKNOWN\r\n".to_vec(), None),
        (v2(1, 0, &[]), None),
        (v2(0, 0, &[]), None),
        (v2(0, 0x11, &[]), None),
        (v2(0, 0x11, &ENDS), None),
    ] {
        for in_pieces in [true, false] {
            let mut client = Offer::new().over(TcpStream::connect(server.address()).unwrap());
            let mut bytes = header.clone();
            client.tls.write_tls(&mut bytes).unwrap();
            let (slow, rest) = bytes.split_at(if in_pieces { header.len() - 1 } else { 0 });
            for byte in slow {
                client.socket.write_all(&[*byte]).unwrap();
                // Nothing reports a part of a header. This only makes it likely that each byte is read alone.
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            client.socket.write_all(rest).unwrap();
            let due = due.map_or_else(|| v1_for(&client).into_bytes(), <[u8]>::to_vec);
            assert_eq!(header_of(client.handshake().unwrap(), &backend), due, "{}", header.escape_ascii());
        }
    }
    for client in ["client=192.0.2.7:4000 ", "client=[2001:db8::7]:4000 "] {
        server.wait_until("the clients are logged", || server.folder.read("access").matches(client).count() == 4);
    }
}

#[test]
fn a_large_header_is_forwarded_byte_for_byte() {
    let backend = Backend::new();
    let header = v2(1, 0x11, &[&ENDS[..], &[0xee, 0xff, 0], &[7; 0xff00]].concat());
    let server = Ringbolt::start("", &format!("{}\naccept_proxy = true\nsend_proxy = 'forward'", backend.setting()));
    assert!(header_of(behind_balancer(&server, &header).unwrap(), &backend) == header);
}

#[test]
fn a_missing_malformed_or_late_header_closes_the_connection() {
    with_enough_time(|factor| {
        let backend = EchoBackend::new();
        let server = Ringbolt::start(
            &format!("timeouts.handshake = '{}s'", 3 * factor),
            &(backend.setting() + "\naccept_proxy = true"),
        );
        let mut late = TcpStream::connect(server.address()).unwrap();
        late.write_all(&V1[..20]).unwrap();
        let short = v2(1, 0x11, &ENDS[..4]);
        let no_command = v2(7, 0x11, &ENDS);
        for header in [&b""[..], b"PROXY TCP4 192.0.2.7 nowhere 1 2\r\n", &V1[..V1.len() - 2], &short, &no_command] {
            assert!(behind_balancer(&server, header).is_err(), "{}", header.escape_ascii());
        }
        server.wait_for_metric("ringbolt_connections_ended_total proxy_header", 5);
        server.wait_for_metric("ringbolt_connections_ended_total preamble handshake_timeout", 1);
        assert_eq!(backend.accepted(), 0);
    });
}

#[test]
fn only_trusted_networks_may_send_a_header() {
    let backend = EchoBackend::new();
    let trust = "address = '[::]:0'\naccept_proxy = true\ntrusted_proxies = ['127.0.0.0/8']";
    let mut server = Ringbolt::start("", &format!("{trust}\n{}", backend.setting()));
    server.addresses[0].set_ip("127.0.0.1".parse().unwrap());
    behind_balancer(&server, V1).unwrap().echo(b"hello");
    server.addresses[0].set_ip("::1".parse().unwrap());
    assert!(behind_balancer(&server, b"PROXY TCP4 127.0.0.1 127.0.0.1 1 2\r\n").is_err());
    server.wait_for_metric("ringbolt_connections_ended_total proxy_untrusted", 1);
}

#[test]
fn limits_count_the_original_client() {
    let backend = EchoBackend::new();
    let server = Ringbolt::start("limits.connections_per_client = 1", &(backend.setting() + "\naccept_proxy = true"));
    let _held = [V1, V1_SIX].map(|header| behind_balancer(&server, header).unwrap());
    for header in [V1, b"PROXY TCP6 ::ffff:192.0.2.7 ::1 4001 443\r\n"] {
        assert!(behind_balancer(&server, header).is_err());
    }
    server.wait_for_metric("ringbolt_connections_ended_total client_limit", 2);
    server.wait_for_log("192.0.2.7:4000 on ");
}

#[test]
fn hashing_follows_the_original_client() {
    let a = EchoBackend::new();
    let b = EchoBackend::new();
    let pool = format!("backends = ['{}', '{}']\nbalance = 'client_hash'", a.address, b.address);
    let server = Ringbolt::start("", &(pool + "\naccept_proxy = true"));
    for client in 0..30 {
        for port in [1, 2] {
            let header = format!("PROXY TCP4 192.0.2.{client} 198.51.100.1 {port} 443\r\n");
            behind_balancer(&server, header.as_bytes()).unwrap().echo(b"hello");
        }
        assert_eq!(a.accepted() % 2, 0, "a client went to both");
    }
    assert!(a.accepted() > 0 && b.accepted() > 0);
}
