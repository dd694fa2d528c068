//! Writes a configuration that is fair to each server.
//!
//! All get the same certificate, number of workers, CPUs and backend, a long accept queue, session
//! resumption across workers, and no access log.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Context;
use serde_json::json;
use toml::{Table, Value};

use super::merge::merge;
use super::servers::{Program, ServerKind};
use super::settings::{Mode, Settings};
use super::{fixtures, host};
use crate::lab::load::HttpVersion;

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
                let alpn = match self.is_http() {
                    true if self.is_http3() => "alpn h3",
                    true => "alpn h2,http/1.1",
                    false => "",
                };
                (self.haproxy(&format!("ssl crt \"{}\" {alpn}", self.certificates.display())), &["-db", "-f"])
            }
            ServerKind::Plain => (self.haproxy(""), &["-db", "-f"]),
            ServerKind::H2o => (self.h2o(), &["-c"]),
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
        if self.is_http3() {
            listener.insert("http3".into(), true.into());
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
        let transport = if self.is_http3() { "quic4@" } else { "" };
        // By default HAProxy sizes its tables for the descriptor limit, which can be a billion.
        let max_connections = self.descriptor_budget() / 2 - 100;
        format!(
            "global\n nbthread {shards}\n maxconn {max_connections}\n {buffers}\n\
             defaults\n mode {mode}\n timeout connect 5s\n timeout client 10m\n timeout server 10m\n\
             listen main\n bind {transport}{address} {tls}\n server origin {backend}\n"
        )
    }

    /// h2o reads YAML, of which JSON is a part.
    fn h2o(&self) -> String {
        let pem = self.first_certificate();
        let handler = match &self.root {
            Some(root) => json!({ "file.dir": root }),
            None => {
                json!({ "proxy.reverse.url": format!("http://{}/", self.backend), "proxy.timeout.keepalive": 600_000 })
            }
        };
        let mut config = json!({
            "num-threads": self.settings.shards,
            "max-connections": self.descriptor_budget() - 100,
            "http1-request-timeout": 600,
            "http2-idle-timeout": 600,
            "listen": {
                "host": self.address.ip(),
                "port": self.address.port(),
                "type": if self.is_http3() { "quic" } else { "tcp" },
                "ssl": { "certificate-file": pem, "key-file": pem, "ocsp-update-interval": 0 },
            },
            "hosts": { "default": { "paths": { "/": handler } } },
        });
        if is_root() {
            config["user"] = "root".into();
        }
        config.to_string()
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

    fn nginx(&self, program @ Program { banner, .. }: &Program) -> String {
        let Self { address, backend, settings: Settings { shards, .. }, .. } = self;
        let pem = self.first_certificate();
        let scratch = self.scratch.display();
        // nginx 1.25.1 replaced the `http2` parameter of `listen` with a directive.
        let http2 = match self.is_http() {
            true if program.is_at_least(&[1, 25, 1]) => "; http2 on",
            true => " http2",
            false => "",
        };
        let transport = match self.is_http3() {
            true => format!("quic reuseport; {} quic_gso on", self.for_bulk("http3_stream_buffer_size 1m;")),
            false => format!("ssl reuseport backlog=4096{http2}"),
        };
        let tls = format!(
            "listen {address} {transport}; ssl_protocols TLSv1.2 TLSv1.3;\n\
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

    fn is_http3(&self) -> bool {
        self.settings.http == HttpVersion::Http3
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
