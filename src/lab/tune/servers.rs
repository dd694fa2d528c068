//! Lists the servers that can be measured, and writes a configuration that is fair to each.
//!
//! All get the same certificate, number of workers, CPUs and backend, a long accept queue, session
//! resumption across workers, and no access log.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use super::merge::merge;
use super::settings::{Mode, Settings, Workload};
use super::{fixtures, host};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ServerKind {
    Ringbolt,
    Haproxy,
    Hitch,
    Nginx,
    Stunnel,
    /// This is HAProxy without TLS, which shows what the same work costs without encryption.
    Plain,
}

impl ServerKind {
    pub fn name(self) -> &'static str {
        ["ringbolt", "haproxy", "hitch", "nginx", "stunnel", "plain"][self as usize]
    }

    /// Returns the reason why this server cannot run with these settings, if there is one.
    pub fn unsupported_reason(self, program: &Program, settings: &Settings) -> Option<&'static str> {
        if settings.target == Workload::Files && !matches!(self, Self::Ringbolt | Self::Nginx) {
            return Some("it does not serve files");
        }
        if settings.mode == Mode::Http && matches!(self, Self::Hitch | Self::Stunnel) {
            return Some("it has no HTTP mode");
        }
        let lacks = |module| self == Self::Nginx && !program.banner.contains(module);
        match (settings.mode, settings.target) {
            (Mode::Http, _) if lacks("--with-http_v2_module") => return Some("it was built without http_v2_module"),
            (Mode::Relay, Workload::Relay) if lacks("--with-stream_ssl_module") => {
                return Some("it was built without stream_ssl_module, so it cannot relay");
            }
            _ => {}
        }
        let reads_folders = matches!(self, Self::Ringbolt | Self::Haproxy | Self::Hitch);
        (settings.certificates.get() > 1 && !reads_folders).then_some("it cannot load a folder of certificates")
    }
}

#[derive(Serialize)]
pub struct Program {
    pub path: PathBuf,
    pub version: String,
    build: String,
    /// The banner is the whole output of the program's version flag.
    #[serde(skip)]
    banner: String,
}

impl Program {
    pub fn find(kind: ServerKind, chosen: &BTreeMap<ServerKind, PathBuf>) -> Result<Self, String> {
        let is_plain = kind == ServerKind::Plain;
        let (kind, names, flag): (_, &[&str], _) = match kind {
            ServerKind::Ringbolt => (kind, &[], "--version"),
            ServerKind::Haproxy | ServerKind::Plain => (ServerKind::Haproxy, &["haproxy"], "-vv"),
            ServerKind::Hitch => (kind, &["hitch"], "--version"),
            ServerKind::Nginx => (kind, &["nginx"], "-V"),
            ServerKind::Stunnel => (kind, &["stunnel4", "stunnel"], "-version"),
        };
        let path = match chosen.get(&kind) {
            Some(path) => std::path::absolute(path).ok(),
            None if kind == ServerKind::Ringbolt => env::current_exe().ok(),
            None => names.iter().find_map(|name| search(name)),
        };
        let path = path.ok_or(format!("{0} is not installed: install it, or pass --program {0}=PATH", kind.name()))?;
        let output = Command::new(&path).arg(flag).stdin(Stdio::null()).output();
        let output = output.map_err(|error| format!("cannot run {}: {error}", path.display()))?;
        let banner = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let version = if is_plain { "haproxy without TLS".into() } else { version_in(&banner, kind) };
        Ok(Self { version, build: host::build_of(&path), path, banner })
    }

    pub fn is_unchanged(&self) -> bool {
        host::build_of(&self.path) == self.build
    }
}

fn search(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(["/usr/local/sbin".into(), "/usr/sbin".into()]);
    folders.map(|folder| folder.join(name)).find(|program| program.is_file())
}

/// Returns the program's version, and that of its TLS library if the banner has it.
fn version_in(banner: &str, kind: ServerKind) -> String {
    let line_with = |words: &str| banner.lines().find(|line| line.to_lowercase().contains(words));
    let number = |line: &str| {
        let is_version = |word: &&str| word.starts_with(|first: char| first.is_ascii_digit()) && word.contains('.');
        line.split([' ', '/']).find(is_version).map(str::to_owned)
    };
    let own = line_with(kind.name()).and_then(number).unwrap_or("unknown".into());
    let running =
        banner.lines().find_map(|line| Some(line.split_once("unning ")?.1).filter(|rest| rest.contains("SSL")));
    let library = running.or(line_with("built with openssl")).and_then(|line| {
        let name =
            ["AWS-LC", "BoringSSL", "LibreSSL", "wolfSSL", "OpenSSL"].into_iter().find(|name| line.contains(name))?;
        Some(format!(", {name} {}", number(line)?))
    });
    own + &library.unwrap_or_default()
}

/// A server's configuration is written from these inputs.
pub struct Setup<'a> {
    pub settings: &'a Settings,
    pub address: SocketAddr,
    pub backend: SocketAddr,
    /// The root is set if the server serves files instead of relaying.
    pub root: Option<PathBuf>,
    pub certificates: PathBuf,
    pub scratch: &'a Path,
    pub descriptors: u64,
}

impl Setup<'_> {
    /// Writes the configuration, and returns the command that runs the server in the foreground.
    pub fn command(&self, kind: ServerKind, program: &Program) -> anyhow::Result<Command> {
        let (text, flags): (_, &[&str]) = match kind {
            ServerKind::Ringbolt => (self.ringbolt()?, &["serve", "--config"]),
            ServerKind::Haproxy => {
                let alpn = if self.is_http() { "alpn h2,http/1.1" } else { "" };
                (self.haproxy(&format!("ssl crt \"{}\" {alpn}", self.certificates.display())), &["-db", "-f"])
            }
            ServerKind::Plain => (self.haproxy(""), &["-db", "-f"]),
            ServerKind::Hitch => (self.hitch(), &["--config"]),
            ServerKind::Nginx => (self.nginx(program), &["-e", "stderr", "-c"]),
            ServerKind::Stunnel => (self.stunnel(), &[]),
        };
        let config = self.scratch.join(format!("{}.conf", kind.name()));
        fs::write(&config, text).with_context(|| format!("cannot write {}", config.display()))?;
        let mut command = Command::new(&program.path);
        command.args(flags).arg(config);
        Ok(command)
    }

    fn ringbolt(&self) -> anyhow::Result<String> {
        let mut listener = Table::new();
        listener.insert("address".into(), self.address.to_string().into());
        listener.insert("certs".into(), Value::try_from([&self.certificates])?);
        // A relay names no mode, so that releases without that key can be measured too.
        if self.is_http() {
            listener.insert("mode".into(), "http".into());
        }
        match &self.root {
            Some(root) => listener.insert("root".into(), Value::try_from(root)?),
            None => listener.insert("backends".into(), vec![self.backend.to_string()].into()),
        };
        let shards = Value::try_from(self.settings.shards)?;
        let mut config = Table::from_iter([("shards".into(), shards), ("listener".into(), listener.into())]);
        merge(&mut config, self.settings.ringbolt.clone());
        config["listener"] = vec![config["listener"].clone()].into();
        Ok(toml::to_string(&config)?)
    }

    fn haproxy(&self, tls: &str) -> String {
        let Self { address, backend, settings: Settings { shards, .. }, .. } = self;
        let buffers = self.for_bulk("tune.bufsize 262144");
        // Ringbolt's HTTP mode shares backend connections among clients, and tells the backend who the client is.
        let mode = if self.is_http() { "http\n http-reuse always\n option forwardfor" } else { "tcp" };
        // By default HAProxy sizes its tables for the descriptor limit, which can be a billion.
        let max_connections = self.descriptor_budget() / 2 - 100;
        format!(
            "global\n nbthread {shards}\n maxconn {max_connections}\n {buffers}\n\
             defaults\n mode {mode}\n timeout connect 5s\n timeout client 10m\n timeout server 10m\n\
             listen main\n bind {address} {tls}\n server origin {backend}\n"
        )
    }

    fn hitch(&self) -> String {
        let bracketed = |address: SocketAddr| format!("[{}]:{}", address.ip(), address.port());
        let frontend = bracketed(self.address);
        let backend = bracketed(self.backend);
        let shards = self.settings.shards;
        let folder = self.certificates.display();
        let user = if is_root() { "user = \"nobody\"" } else { "" };
        format!(
            "frontend = \"{frontend}\"\nbackend = \"{backend}\"\nworkers = {shards}\nbacklog = 4096\n\
             ocsp-dir = \"\"\nlog-level = 1\npem-dir = \"{folder}\"\n{user}\n"
        )
    }

    fn nginx(&self, Program { banner, version, .. }: &Program) -> String {
        let Self { address, backend, settings: Settings { shards, .. }, .. } = self;
        let pem = self.first_certificate();
        let scratch = self.scratch.display();
        // nginx 1.25.1 replaced the `http2` parameter of `listen` with a directive.
        let numbers: Vec<u32> = version.split(['.', ',']).map_while(|number| number.parse().ok()).collect();
        let http2 = match self.is_http() {
            true if numbers[..] >= [1, 25, 1][..] => "; http2 on",
            true => " http2",
            false => "",
        };
        let tls = format!(
            "listen {address} ssl reuseport backlog=4096{http2}; ssl_protocols TLSv1.2 TLSv1.3;\n\
             ssl_session_cache shared:sessions:10m; ssl_certificate \"{pem}\"; ssl_certificate_key \"{pem}\";"
        );
        let mut preamble = String::from(if is_root() { "user root;\n" } else { "" });
        let service = if self.root.is_some() || self.is_http() {
            // Ringbolt uses kernel TLS where there is any, and so should nginx.
            let has_ktls = host::kernel_tls_connections().is_some() && banner.contains("OpenSSL 3");
            let ktls = if has_ktls { "ssl_conf_command Options KTLS;" } else { "" };
            let unused = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
            let unused = unused.map(|kind| format!("{kind}_temp_path \"{scratch}/{kind}\";\n")).concat();
            format!(
                "http {{ access_log off; keepalive_requests 1000000000; keepalive_timeout 10m; send_timeout 10m;\n\
                 upstream origin {{ server {backend}; keepalive 1024; keepalive_requests 1000000000; }}\n\
                 {unused}server {{ {tls} {ktls}\n{} }} }}",
                self.nginx_content()
            )
        } else {
            if banner.contains("--with-stream=dynamic") {
                // The path is given in full, because a build that was moved to another prefix cannot resolve it.
                let option = |name| banner.split_whitespace().find_map(|flag| flag.strip_prefix(name));
                let prefix = Path::new(option("--prefix=").unwrap_or_default());
                let module = prefix.join(option("--modules-path=").unwrap_or("modules")).join("ngx_stream_module.so");
                preamble.insert_str(0, &format!("load_module {};\n", module.display()));
            }
            let buffers = self.for_bulk("proxy_buffer_size 256k;");
            format!("stream {{ server {{ {tls} proxy_pass {backend}; {buffers} }} }}")
        };
        // nginx starts to close idle connections when only a sixteenth of `worker_connections` is free.
        let max_connections = self.descriptor_budget() - 100;
        format!(
            "{preamble}daemon off; pid \"{scratch}/nginx.pid\"; error_log stderr; worker_processes {shards};\n\
             events {{ worker_connections {max_connections}; }}\n{service}\n"
        )
    }

    fn nginx_content(&self) -> String {
        if let Some(root) = &self.root {
            let buffers = self.for_bulk("output_buffers 1 256k;");
            return format!("root \"{}\"; sendfile on; open_file_cache max=1000; {buffers}", root.display());
        }
        // Like the other servers, nginx reuses backend connections here, and writes no body to a file.
        let buffers = self.for_bulk(
            "proxy_buffering off; proxy_buffer_size 256k; proxy_buffers 4 256k; client_body_buffer_size 256k;",
        );
        format!(
            "client_max_body_size 0; location / {{ proxy_pass http://origin; proxy_http_version 1.1;\n\
             proxy_set_header Connection \"\"; proxy_set_header Host $host;\n\
             proxy_set_header X-Forwarded-For $remote_addr;\n\
             proxy_request_buffering off; proxy_max_temp_file_size 0; {buffers} }}"
        )
    }

    /// stunnel starts a thread for each connection, so `shards` sets only its CPUs.
    fn stunnel(&self) -> String {
        let Self { address, backend, .. } = self;
        let pem = self.first_certificate();
        format!(
            "foreground = yes\nsyslog = no\ndebug = 3\n[main]\naccept = {address}\nconnect = {backend}\ncert = {pem}\n"
        )
    }

    fn is_http(&self) -> bool {
        self.settings.mode == Mode::Http
    }

    fn first_certificate(&self) -> String {
        fixtures::certificate(&self.certificates, 0).display().to_string()
    }

    fn for_bulk(&self, setting: &'static str) -> &'static str {
        if self.settings.large_buffers { setting } else { "" }
    }

    /// Returns enough descriptors for the cell, within the limit.
    fn descriptor_budget(&self) -> u64 {
        let needed = 3 * (self.settings.held() + self.settings.clients()) as u64;
        needed.max(20_000).min(self.descriptors).max(256)
    }
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}
