//! Runs pebble, a real ACME server.

use std::fs::File;
use std::net::{SocketAddr, TcpStream};

use serde_json::json;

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
    /// Without this, every name leads to 127.0.0.1.
    pub dns: Option<SocketAddr>,
    port: u16,
    process: Option<Process>,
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
            dns: None,
            port,
            process: None,
        }
    }

    pub fn started() -> Self {
        let mut pebble = Self::new();
        pebble.start();
        pebble
    }

    pub fn start(&mut self) {
        let dns = self.dns.unwrap_or_else(crate::dns::start);
        let config = json!({ "pebble": {
            "listenAddress": self.address().to_string(),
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
        let log = File::create(self.folder.path("pebble.log")).unwrap();
        let child = pebble.stdout(log.try_clone().unwrap()).stderr(log).spawn().expect("needs pebble");
        self.process = Some(Process(child));
        assert!(eventually(|| TcpStream::connect(self.address()).is_ok()), "{}", self.folder.read("pebble.log"));
    }

    pub fn address(&self) -> SocketAddr {
        ([127, 0, 0, 1], self.port).into()
    }

    pub fn stop(&mut self) {
        self.process = None;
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
}
