//! Real clients ask for TLS after beginning in the clear.

mod support;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};
use std::sync::{Arc, Mutex};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use support::{EchoBackend, Folder, Offer, Process, Ringbolt, eventually, free_port, wait_limit};

const SSL_REQUEST: &[u8] = b"\0\0\0\x08\x04\xd2\x16\x2f";

/// Returns Ringbolt before a small mail server, and all that has reached that server.
fn mail_server(protocol: &'static str) -> (Ringbolt, Arc<Mutex<String>>) {
    let (listener, heard) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(String::new())));
    let server =
        Ringbolt::start("", &format!("starttls = '{protocol}'\nbackends = ['{}']", listener.local_addr().unwrap()));
    let log = heard.clone();
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            let greeting = match protocol {
                "smtp" => "220-backend\r\n220 backend",
                "imap" => "* OK backend",
                _ => "+OK backend",
            };
            let _ = write!(socket, "{greeting}\r\n");
            for line in BufReader::new(&socket).lines().map_while(Result::ok) {
                log.lock().unwrap().push_str(&format!("{line}\n"));
                let _ = write!(&socket, "{}\r\n", answer(protocol, &line));
                if line == "QUIT" || line.ends_with("LOGOUT") {
                    break;
                }
            }
        }
    });
    (server, heard)
}

fn answer(protocol: &str, line: &str) -> String {
    let first = line.split(' ').next().unwrap();
    match (protocol, first) {
        ("smtp", "EHLO") => "250-own\r\n250 SIZE 9".into(),
        ("smtp", _) => "250 marker".into(),
        ("imap", _) if line.ends_with("CAPABILITY") => {
            format!("* CAPABILITY IMAP4rev1 SASL-IR AUTH=PLAIN\r\n{first} OK")
        }
        ("imap", _) if line.contains("LIST") => format!("* LIST () \"/\" marker\r\n{first} OK done"),
        ("imap", _) => format!("{first} OK marker"),
        (_, "CAPA") => "+OK\r\nUSER\r\n.".into(),
        (_, "LIST") => "+OK\r\n1 marker\r\n.".into(),
        _ => "+OK marker".into(),
    }
}

fn printed(output: Output) -> String {
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
}

fn plain(server: &Ringbolt) -> TcpStream {
    let socket = TcpStream::connect(server.address()).unwrap();
    socket.set_read_timeout(Some(wait_limit())).unwrap();
    socket
}

#[test]
#[ignore = "needs curl and openssl"]
fn curl_and_openssl_reach_a_mail_server_only_through_tls() {
    for (protocol, last) in [("smtp", "QUIT"), ("imap", "a LOGOUT"), ("pop3", "QUIT")] {
        let (server, heard) = mail_server(protocol);
        let curl = |more: &str| {
            let user = if protocol == "smtp" { "" } else { "-u member:secret" };
            let arguments = format!("-ksS -m 60 --noproxy * {user} {more} {protocol}://{}/", server.address());
            server.folder.command_of("curl", &arguments).output().unwrap()
        };
        assert!(!curl("").status.success() && heard.lock().unwrap().is_empty(), "{protocol}");
        let output = curl("--ssl-reqd");
        assert!(output.status.success() && printed(output.clone()).contains("marker"), "{protocol}: {output:?}");

        let input = std::fs::File::open(server.folder.write("input", format!("{last}\r\n"))).unwrap();
        let arguments = format!("s_client -quiet -starttls {protocol} -connect {}", server.address());
        let text = printed(server.folder.command_of("openssl", &arguments).stdin(input).output().unwrap());
        assert!(text.contains("marker") && !text.contains("backend"), "{protocol}: {text}");
    }
}

#[test]
fn bytes_after_the_request_for_tls_end_the_connection() {
    let (server, heard) = mail_server("smtp");
    let (mut socket, mut text) = (plain(&server), String::new());
    socket.write_all(b"AUTH PLAIN secret\r\nSTARTTLS\r\nMAIL FROM:<a@b>\r\n").unwrap();
    socket.read_to_string(&mut text).unwrap();
    assert!(text.ends_with("STARTTLS command first\r\n") && heard.lock().unwrap().is_empty(), "{text}");
    server.wait_for_log("it sent more after asking for TLS");
}

#[test]
fn a_silent_client_is_closed_and_a_silent_backend_is_reported() {
    let backend = EchoBackend::new();
    let listener = format!("starttls = 'pop3'\n{}", backend.setting());
    let server = Ringbolt::start("timeouts.handshake = '200ms'", &listener);
    let _ = plain(&server).read_to_end(&mut Vec::new());
    server.wait_for_log("within timeouts.handshake");

    let server = Ringbolt::start("timeouts.response = '200ms'", &listener);
    let mut socket = plain(&server);
    socket.write_all(b"STLS\r\n").unwrap();
    socket.read_exact(&mut [0; b"+OK Ready\r\n+OK Begin TLS now\r\n".len()]).unwrap();
    let _client = Offer::new().over(socket).handshake().unwrap();
    server.wait_for_log("it sent no greeting");
}

#[test]
fn postgres_takes_routes_and_direct_tls_and_its_connections_move() {
    let (other, named) = (EchoBackend::new(), EchoBackend::new());
    let route = format!("[[listener.route]]\nnames = ['localhost']\n{}", named.setting());
    let mut server = Ringbolt::start("", &format!("starttls = 'postgres'\n{}\n{route}", other.setting()));
    let mut socket = plain(&server);
    socket.write_all(SSL_REQUEST).unwrap();
    socket.read_exact(&mut [0]).unwrap();
    let asked = Offer::new().over(socket).handshake().unwrap();
    let mut clients = [asked, Offer::new().alpn(&["postgresql"]).connect(server.address()).unwrap()];
    clients.iter_mut().for_each(|client| _ = client.echo(b"before"));
    assert!(server.upgrade() && server.exit_status().success());
    clients.iter_mut().for_each(|client| _ = client.echo(b"after"));
    assert_eq!((other.accepted(), named.accepted()), (0, 2));
}

#[test]
fn starttls_is_only_for_relays() {
    let folder = Folder::new();
    for more in ["mode = 'http'", "[[listener.route]]\nnames = ['localhost']\nroot = '.'"] {
        folder.configure("", &format!("starttls = 'smtp'\nbackends = ['127.0.0.1:1']\n{more}"));
        let text = printed(folder.command("check -c ringbolt.toml").output().unwrap());
        assert!(text.contains("starttls only relays"), "{text}");
    }
}

/// Returns a command for one of PostgreSQL's programs, which refuse to run as root.
fn postgres(folder: &Folder, program: &str, arguments: &str) -> Command {
    let version = std::fs::read_dir("/usr/lib/postgresql").expect("needs postgresql").flatten().last().unwrap();
    let mut command = folder.command_of(&format!("{}/bin/{program}", version.path().display()), arguments);
    if geteuid().is_root() {
        command.uid(65534).gid(65534);
    }
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).env("HOME", folder.path(""));
    command
}

#[test]
#[ignore = "needs postgresql"]
fn psql_queries_a_real_postgresql_and_cancels_a_query() {
    let (folder, port) = (Folder::new(), free_port());
    std::fs::set_permissions(folder.path(""), std::fs::Permissions::from_mode(0o777)).unwrap();
    let output = postgres(&folder, "initdb", "-D data -U member -A trust --no-sync").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let mut database =
        postgres(&folder, "postgres", &format!("-D data -h 127.0.0.1 -p {port} -c unix_socket_directories="));
    let mut database = Process(database.stderr(Stdio::null()).spawn().unwrap());
    assert!(eventually(|| postgres(&folder, "pg_isready", &format!("-h 127.0.0.1 -p {port}"))
        .output()
        .unwrap()
        .status
        .success()));

    let route = format!("[[listener.route]]\nnames = ['localhost']\nbackends = ['127.0.0.1:{port}']");
    let server = Ringbolt::start("", &format!("starttls = 'postgres'\nbackends = ['127.0.0.1:1']\n{route}"));
    let psql = |mode: &str, query: &str| {
        let target = format!("host=localhost hostaddr=127.0.0.1 port={} sslmode={mode}", server.address().port());
        postgres(&folder, "psql", "-At -U member -d")
            .arg(format!("{target} dbname=postgres"))
            .args(["-c", query])
            .spawn()
            .unwrap()
    };
    let run = |mode, query| printed(psql(mode, query).wait_with_output().unwrap());
    assert_eq!(run("prefer", "select 6 * 7"), "42\n");
    assert!(run("disable", "select 1").contains("this server needs TLS"));

    let slow = psql("require", "select pg_sleep(120)");
    assert!(eventually(
        || run("require", "select count(*) from pg_stat_activity where wait_event = 'PgSleep'") == "1\n"
    ));
    kill_process(Pid::from_child(&slow), Signal::INT).unwrap();
    assert!(printed(slow.wait_with_output().unwrap()).contains("canceling statement due to user request"));
    kill_process(Pid::from_child(&database.0), Signal::INT).unwrap();
    database.0.wait().unwrap();
}
