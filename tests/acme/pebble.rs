//! Runs pebble, a real ACME server, with a DNS server that leads every name to 127.0.0.1.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::support::{Folder, Process, eventually, free_port};

pub const EXTERNAL_KEY: &str = "c2l4dGVlbiBieXRlcyBhcmUgbm90IGVub3VnaCBoZXJl";

pub struct Pebble {
    pub folder: Folder,
    /// Validation goes to these two ports.
    pub tls_port: u16,
    pub http_port: u16,
    pub directory: String,
    pub lifetime: u32,
    pub bad_nonces: u32,
    pub needs_external_account: bool,
    port: u16,
    processes: Vec<Process>,
}

impl Pebble {
    pub fn new() -> Self {
        let folder = Folder::new();
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        folder.write("api.crt", identity.cert.pem());
        folder.write("api.key", identity.signing_key.serialize_pem());
        let port = free_port();
        Self {
            folder,
            tls_port: free_port(),
            http_port: free_port(),
            directory: format!("https://127.0.0.1:{port}/dir"),
            lifetime: 86_400,
            bad_nonces: 0,
            needs_external_account: false,
            port,
            processes: Vec::new(),
        }
    }

    pub fn started() -> Self {
        let mut pebble = Self::new();
        pebble.start();
        pebble
    }

    pub fn start(&mut self) {
        let dns_port = free_port();
        let dns = format!("127.0.0.1:{dns_port}");
        let mut resolver = Command::new("pebble-challtestsrv");
        resolver.args(["-dns01", &dns, "-management", &format!("127.0.0.1:{}", free_port())]);
        resolver.args(["-http01", "", "-https01", "", "-tlsalpn01", "", "-defaultIPv6", ""]);
        self.spawn(resolver, "dns.log", dns_port);
        let config = json!({ "pebble": {
            "listenAddress": format!("127.0.0.1:{}", self.port),
            "certificate": "api.crt",
            "privateKey": "api.key",
            "httpPort": self.http_port,
            "tlsPort": self.tls_port,
            "certificateValidityPeriod": self.lifetime,
            "externalAccountBindingRequired": self.needs_external_account,
            "externalAccountMACKeys": { "customer": EXTERNAL_KEY },
            "domainBlocklist": ["blocked.test"],
        }});
        self.folder.write("pebble.json", config.to_string());
        let mut pebble = self.folder.command_of("pebble", &format!("-config pebble.json -dnsserver {dns}"));
        pebble.env("PEBBLE_VA_NOSLEEP", "1").env("PEBBLE_AUTHZREUSE", "0");
        pebble.env("PEBBLE_WFE_NONCEREJECT", self.bad_nonces.to_string());
        self.spawn(pebble, "pebble.log", self.port);
    }

    fn spawn(&mut self, mut command: Command, log: &str, port: u16) {
        let file = File::create(self.folder.path(log)).unwrap();
        let child = command.stdout(file.try_clone().unwrap()).stderr(file).spawn().expect("needs pebble");
        self.processes.push(Process(child));
        assert!(eventually(|| TcpStream::connect(("127.0.0.1", port)).is_ok()), "{}", self.folder.read(log));
    }

    pub fn stop(&mut self) {
        self.processes.clear();
    }

    pub fn orders(&self) -> usize {
        self.folder.read("pebble.log").matches("Added order").count()
    }

    /// Returns the `[acme]` table for this CA. Every server that is given it shares one storage.
    pub fn table(&self) -> String {
        let ca = self.folder.path("api.crt");
        let storage = self.folder.path("storage");
        format!("[acme]\naccept_terms = true\ndirectory = {:?}\nca = {ca:?}\nstorage = {storage:?}\n", self.directory)
    }

    /// Puts a directory in front that adds what this pebble lacks.
    pub fn add_front(&mut self) -> Arc<Mutex<Front>> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let base = format!("http://{}", listener.local_addr().unwrap());
        let real = format!("https://127.0.0.1:{}", self.port);
        self.directory = format!("{base}/dir");
        let front = Arc::new(Mutex::new(Front::default()));
        let shared = front.clone();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let _ = shared.lock().unwrap().answer(&socket, &base, &real);
            }
        });
        front
    }
}

/// A directory that suggests renewing at once, and then takes the renewal's order itself, to refuse it for an hour.
#[derive(Default)]
pub struct Front {
    pub asked_about: Vec<String>,
    pub orders: Vec<Value>,
}

impl Front {
    fn answer(&mut self, mut socket: &TcpStream, base: &str, real: &str) -> Option<()> {
        use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
        let mut reader = BufReader::new(socket);
        let head: Vec<String> = (&mut reader).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
        let path = head.first()?.split(' ').nth(1)?;
        let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        reader.read_exact(&mut body).ok()?;
        let (status, reply) = if let Some(id) = path.strip_prefix("/renewal/") {
            self.asked_about.push(id.into());
            ("200 OK", json!({ "suggestedWindow": { "start": "2020-01-01T00:00:00Z", "end": "2020-01-02T00:00:00Z" } }))
        } else if path == "/order" {
            let signed: Value = serde_json::from_slice(&body).ok()?;
            let payload = BASE64_URL_SAFE_NO_PAD.decode(signed["payload"].as_str()?).ok()?;
            self.orders.push(serde_json::from_slice(&payload).ok()?);
            let problem = json!({ "type": "urn:ietf:params:acme:error:rateLimited", "detail": "too many" });
            ("429 Too Many Requests\r\nRetry-After: 3600", problem)
        } else {
            let orders =
                if self.asked_about.is_empty() { format!("{real}/order-plz") } else { format!("{base}/order") };
            let directory = json!({
                "newNonce": format!("{real}/nonce-plz"),
                "newAccount": format!("{real}/sign-me-up"),
                "newOrder": orders,
                "renewalInfo": format!("{base}/renewal"),
            });
            ("200 OK", directory)
        };
        let reply = reply.to_string();
        write!(socket, "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{reply}", reply.len()).ok()
    }
}
