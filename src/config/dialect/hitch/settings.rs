//! Applies each of hitch's keys. Settings arrive in order, and a later one overrides an earlier.

use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use super::claim::ReadClaims;
use crate::config::dialect::openssl::Choices;
use crate::config::dialect::{MAX_NUMBER, Notes, Setting, UNLIMITED, address};
use crate::config::*;
use crate::sys::disk::Disk;

#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    Hitch,
    Stud,
}

/// Everything read so far. Most of it can become listeners only at the end, since keys come in any order.
pub struct Settings<'a> {
    pub notes: Notes,
    pub(super) program: Program,
    pub(super) disk: &'a dyn Disk,
    pub(super) read_claims: ReadClaims,
    pub(super) config: Config,
    pub(super) socket: SocketOptions,
    pub(super) backends: Backends,
    pub(super) global: Scope,
    pub(super) frontends: Vec<Frontend>,
    pub(super) pem_dir: Option<Setting>,
    pub(super) pem_dir_glob: Option<glob::Pattern>,
    pub(super) alpn: Vec<String>,
    pub(super) client: bool,
    /// These PROXY options are switched on. More than one is an error.
    pub(super) preambles: Vec<(SendProxy, Setting)>,
    pub(super) syslog: bool,
    pub(super) facility: Facility,
    pub(super) ocsp_dir: Option<PathBuf>,
}

/// The settings that can be given at the top level and again in a frontend.
#[derive(Default)]
pub(super) struct Scope {
    pub algorithms: Choices,
    pub prefer_server_ciphers: Option<bool>,
    pub refuse_unknown_names: Option<bool>,
    pub verify: Verify,
    pub pems: Vec<Pem>,
}

pub(super) struct Frontend {
    pub setting: Setting,
    pub addresses: Vec<SocketAddr>,
    pub match_global_certs: Option<bool>,
    pub scope: Scope,
}

#[derive(Clone)]
pub(super) struct Pem {
    pub source: CertSource,
    pub verify: Verify,
}

#[derive(Clone, Default)]
pub(super) struct Verify {
    pub demand: Option<(VerifyMode, Setting)>,
    pub ca: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum VerifyMode {
    None,
    Optional,
    Required,
}

impl<'a> Settings<'a> {
    pub fn new(program: Program, disk: &'a dyn Disk, read_claims: ReadClaims) -> Self {
        const TIMEOUT: Duration = Duration::from_secs(30);
        let timeouts = Timeouts { handshake: TIMEOUT, connect: TIMEOUT, idle: UNLIMITED, ..Timeouts::default() };
        let ocsp = Ocsp { refresh: Duration::from_secs(1800), ..Ocsp::default() };
        let mut backends = Backends::new([BackendAddress::Ip(([127, 0, 0, 1], 8000).into())]);
        backends.resolve_every = None;
        backends.proxy_fields = vec![ProxyField::Alpn, ProxyField::Sni, ProxyField::Tls];
        Self {
            notes: Notes::default(),
            program,
            disk,
            read_claims,
            config: Config { shards: Some(1), timeouts, ocsp, ..Config::default() },
            socket: SocketOptions { backlog: 100, keepalive: Some(Duration::from_secs(3600)), ..Default::default() },
            backends,
            global: Scope::default(),
            frontends: Vec::new(),
            pem_dir: None,
            pem_dir_glob: None,
            alpn: Vec::new(),
            client: false,
            preambles: Vec::new(),
            syslog: false,
            facility: Facility { name: "daemon", code: 3 },
            ocsp_dir: (program == Program::Hitch).then(|| "/var/lib/hitch/".into()),
        }
    }

    /// Works like [`Self::apply`], and also takes the options that only a command line has.
    pub fn apply_flag(&mut self, flag: &Setting) -> Result<()> {
        match flag.key.as_str() {
            "config" | "test" | "dbg-listen" => {}
            "client" => self.client = true,
            "tls-protos" => self.global.algorithms.versions = Some(versions(flag, &mut self.notes)?),
            "shared-cache" => self.apply(&flag.restated("session-cache", &flag.value))?,
            "enable-tcp-fastopen" => self.apply(&flag.restated("tcp-fastopen", &flag.value))?,
            _ => self.apply(flag)?,
        }
        Ok(())
    }

    pub fn apply(&mut self, setting: &Setting) -> Result<()> {
        let config = &mut self.config;
        let text = setting.text();
        match setting.key.as_str() {
            "ocsp-dir" => self.ocsp_dir = setting.path(),
            "pem-dir" => self.pem_dir = setting.path().map(|_| setting.clone()),
            "frontend"
            | "backend"
            | "user"
            | "group"
            | "chroot"
            | "log-filename"
            | "pidfile"
            | "syslog-facility"
            | "alpn-protos"
            | "ecdh-curve"
            | "pem-dir-glob"
            | "ssl-engine"
            | "shared-cache-listen"
            | "shared-cache-peer"
            | "shared-cache-if"
                if text.is_empty() && setting.block.is_empty() => {}
            "frontend" => self.add_frontend(setting)?,
            "backend" => self.backends.members[0].address = self.backend(setting)?,
            "backend-refresh" => self.backends.resolve_every = setting.seconds()?,
            "backend-connect-timeout" => config.timeouts.connect = setting.seconds()?.unwrap_or(UNLIMITED),
            "ssl-handshake-timeout" => config.timeouts.handshake = setting.seconds()?.unwrap_or(UNLIMITED),
            "workers" if text == "auto" => config.shards = None,
            "workers" => config.shards = Some(setting.number(0..=4096)? as usize).filter(|&count| count > 0),
            // Setting the user also sets the group, even if one was named earlier.
            "user" => (config.user, config.group) = (Some(text.into()), None),
            "group" => config.group = Some(text.into()),
            "chroot" => config.chroot = setting.path(),
            "pidfile" => config.pidfile = setting.path(),
            "daemon" => config.daemon = setting.switch()?,
            "quiet" => config.log.level = if setting.switch()? { LogLevel::Warn } else { LogLevel::Info },
            "log-level" => {
                config.log.level = match setting.count()? {
                    None => LogLevel::Error,
                    Some(1) => LogLevel::Info,
                    Some(_) => LogLevel::Debug,
                }
            }
            "log-filename" => config.log.file = setting.path(),
            "syslog" => self.syslog = setting.switch()?,
            "syslog-facility" => self.facility = text.parse().map_err(|cause| setting.error(cause))?,
            "backlog" => {
                let length = setting.number(-MAX_NUMBER..=MAX_NUMBER)?;
                // listen(2) takes a negative length as the longest.
                self.socket.backlog = u32::try_from(length).map_or(SocketOptions::default().backlog, |n| n.max(1));
            }
            // TCP_KEEPIDLE accepts no larger value.
            "keepalive" => self.socket.keepalive = setting.seconds()?.map(|idle| idle.min(Duration::from_secs(32_767))),
            "recv-bufsize" => self.socket.receive_buffer = buffer_size(setting)?,
            "send-bufsize" => self.socket.send_buffer = buffer_size(setting)?,
            "tcp-fastopen" => self.socket.fast_open = setting.switch()?,
            "write-ip" => self.set_preamble(SendProxy::Address, setting)?,
            "write-proxy-v1" => self.set_preamble(SendProxy::V1, setting)?,
            "write-proxy" | "write-proxy-v2" => self.set_preamble(SendProxy::V2, setting)?,
            "proxy-proxy" => self.set_preamble(SendProxy::Forward, setting)?,
            "proxy-tlv" => self.set_proxy_field(ProxyField::Tls, setting)?,
            "proxy-authority" => self.set_proxy_field(ProxyField::Sni, setting)?,
            "proxy-client-cert" => self.set_proxy_field(ProxyField::ClientCert, setting)?,
            "alpn-protos" => self.alpn = protocols(setting)?,
            "ecdh-curve" => self.global.algorithms.curves = Some(setting.clone()),
            "pem-dir-glob" => self.pem_dir_glob = Some(text.parse().map_err(|cause| setting.error(cause))?),
            "ocsp-resp-tmo" => config.ocsp.timeout = setting.seconds()?.unwrap_or(config.ocsp.timeout),
            "ocsp-refresh-interval" => config.ocsp.refresh = setting.seconds()?.unwrap_or(config.ocsp.refresh),
            "ocsp-connect-tmo" => self.notes.add(setting, "dropped: ocsp-resp-tmo covers the whole fetch"),
            // Every staple is verified anyway.
            "ocsp-verify-staple" => _ = setting.switch()?,
            "session-cache" => config.sessions.cache_size = setting.count()?.unwrap_or(config.sessions.cache_size),
            "ssl-engine" => self.notes.add(setting, "dropped: for a key in hardware, use a pkcs11: URI as the key"),
            "shared-cache-listen" | "shared-cache-peer" | "shared-cache-if" => self.notes.add(
                setting,
                "dropped: to resume sessions across machines, use ticket_key_file in the native configuration",
            ),
            _ => self.global.apply(setting, "at the top level", &mut self.notes)?,
        }
        Ok(())
    }

    pub(super) fn add_frontend(&mut self, setting: &Setting) -> Result<()> {
        let mut scope = Scope::default();
        let mut match_global_certs = None;
        let mut host = String::from("*");
        let mut port = String::new();
        if setting.block.is_empty() {
            // A path may hold any bytes, and neither a host nor a port holds a plus.
            let mut halves = setting.value.as_bytes().splitn(2, |&byte| byte == b'+');
            (host, port) = self.host_and_port(&String::from_utf8_lossy(halves.next().unwrap_or_default()), setting)?;
            if let Some(pem) = halves.next() {
                scope.add_pem(&setting.restated("pem-file", std::ffi::OsStr::from_bytes(pem)))?;
            }
        }
        for inner in &setting.block {
            match inner.key.as_str() {
                "host" => host = inner.text().into(),
                "port" => port = inner.text().into(),
                "match-global-certs" => match_global_certs = Some(inner.switch()?),
                _ => scope.apply(inner, "in a frontend block", &mut self.notes)?,
            }
        }
        if port.is_empty() {
            return Err(setting.error("the port is missing: add one, such as port = \"443\""));
        }
        let mut addresses = address::listen(&host, &port, setting, self.disk)?;
        if self.program == Program::Stud {
            self.frontends.clear();
            addresses.truncate(1);
        }
        let is_taken = |address: &&SocketAddr| self.frontends.iter().any(|other| other.addresses.contains(address));
        if let Some(address) = addresses.iter().find(is_taken) {
            return Err(setting.error(format!("an earlier frontend has {address} too: remove one of them")));
        }
        self.frontends.push(Frontend { setting: setting.clone(), addresses, match_global_certs, scope });
        Ok(())
    }

    fn backend(&self, setting: &Setting) -> Result<BackendAddress> {
        if setting.text().starts_with('/') {
            return Ok(BackendAddress::Unix(setting.value.clone().into()));
        }
        let (host, port) = self.host_and_port(&setting.text(), setting)?;
        address::backend(&host, &port, setting, self.disk)
    }

    fn host_and_port(&self, text: &str, setting: &Setting) -> Result<(String, String)> {
        let bracketed = text.trim().strip_prefix('[').and_then(|rest| rest.split_once("]:"));
        let (halves, forms) = match self.program {
            Program::Hitch => (bracketed, "[HOST]:PORT, with the brackets"),
            Program::Stud => (bracketed.or(text.split_once(',')), "[HOST]:PORT or HOST,PORT"),
        };
        let (host, port) = halves.ok_or_else(|| setting.error(format!("write {text:?} as {forms}")))?;
        Ok((host.trim().into(), port.trim().into()))
    }

    fn set_preamble(&mut self, kind: SendProxy, setting: &Setting) -> Result<()> {
        self.preambles.retain(|(other, _)| *other != kind);
        self.preambles.extend(setting.switch()?.then(|| (kind, setting.clone())));
        Ok(())
    }

    fn set_proxy_field(&mut self, field: ProxyField, setting: &Setting) -> Result<()> {
        self.backends.proxy_fields.retain(|other| *other != field);
        self.backends.proxy_fields.extend(setting.switch()?.then_some(field));
        Ok(())
    }
}

impl Scope {
    fn apply(&mut self, setting: &Setting, level: &str, notes: &mut Notes) -> Result<()> {
        match setting.key.as_str() {
            "pem-file" => self.add_pem(setting)?,
            "ciphers" | "ciphersuites" if setting.value.is_empty() => {}
            "ciphers" => self.algorithms.ciphers = Some(setting.clone()),
            "ciphersuites" => self.algorithms.ciphersuites = Some(setting.clone()),
            "prefer-server-ciphers" => self.prefer_server_ciphers = Some(setting.switch()?),
            "sni-nomatch-abort" => self.refuse_unknown_names = Some(setting.switch()?),
            "tls" | "ssl" if !setting.switch()? => notes.add(setting, "off has no effect: use tls-protos"),
            "tls" | "ssl" | "tls-protos" if self.algorithms.versions.is_some() => {
                return Err(setting.error("the versions are chosen already: keep one of tls, ssl and tls-protos"));
            }
            "tls" | "ssl" | "tls-protos" => self.algorithms.versions = Some(versions(setting, notes)?),
            _ => self.verify.apply(setting, level)?,
        }
        Ok(())
    }

    pub fn add_pem(&mut self, setting: &Setting) -> Result<()> {
        let mut cert = setting.path();
        let mut key = None;
        let mut ocsp_file = None;
        let mut verify = Verify::default();
        for inner in &setting.block {
            match inner.key.as_str() {
                "cert" => cert = inner.path(),
                "private-key" => key = inner.path().map(|_| KeySource::parse(&inner.text(), "".as_ref())),
                "ocsp-resp-file" => ocsp_file = inner.path(),
                "ocsp-verify-staple" => _ = inner.switch()?,
                _ => verify.apply(inner, "in a pem-file block")?,
            }
        }
        match cert {
            Some(cert) => {
                self.pems.push(Pem { source: CertSource { key, ocsp_file, ..CertSource::new(cert) }, verify })
            }
            None if setting.block.is_empty() => {}
            None => return Err(setting.error("this block has no certificate: add cert = \"site.pem\"")),
        }
        Ok(())
    }
}

impl Verify {
    fn apply(&mut self, setting: &Setting, level: &str) -> Result<()> {
        match setting.key.as_str() {
            "client-verify-ca" => self.ca = setting.path(),
            "client-verify" => {
                let demand = match setting.text().to_ascii_lowercase().as_str() {
                    "none" => VerifyMode::None,
                    "optional" => VerifyMode::Optional,
                    "required" => VerifyMode::Required,
                    other => return Err(setting.error(format!("expected none, optional or required, not {other:?}"))),
                };
                self.demand = Some((demand, setting.clone()));
            }
            _ => return Err(setting.error(format!("hitch has no such key {level}: correct or remove it"))),
        }
        Ok(())
    }
}

fn versions(setting: &Setting, notes: &mut Notes) -> Result<Vec<Version>> {
    const OLD: [&str; 3] = ["SSLv3", "TLSv1.0", "TLSv1.1"];
    let list = match setting.key.as_str() {
        "tls" => "tlsv1.0 tlsv1.1 tlsv1.2 tlsv1.3".into(),
        "ssl" => "sslv3 tlsv1.0 tlsv1.1 tlsv1.2 tlsv1.3".into(),
        _ => setting.text().to_ascii_lowercase(),
    };
    let is_listed = |name: &str| list.contains(&name.to_ascii_lowercase());
    let is_known = |word: &str| {
        OLD.into_iter().chain(Version::ALL.map(Version::name)).any(|name| word.contains(&name.to_ascii_lowercase()))
    };
    let versions: Vec<_> = Version::ALL.into_iter().filter(|version| is_listed(version.name())).collect();
    if versions.is_empty() {
        return Err(setting.error("this leaves no version that Ringbolt speaks: use TLSv1.2 TLSv1.3"));
    }
    if let Some(word) = list.split([' ', ',']).find(|word| !word.is_empty() && !is_known(word)) {
        return Err(setting.error(format!("{word:?} is not a version: use TLSv1.2 TLSv1.3")));
    }
    let dropped: Vec<_> = OLD.into_iter().filter(|name| is_listed(name)).collect();
    if !dropped.is_empty() {
        let kept: Vec<_> = versions.iter().map(|version| version.name()).collect();
        notes.add(setting, format!("dropped {}; clients use {} instead", dropped.join(", "), kept.join(" or ")));
    }
    Ok(versions)
}

fn protocols(setting: &Setting) -> Result<Vec<String>> {
    let list: String = setting.text().split_whitespace().collect();
    let is_name = |name: &str| (1..=255).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_graphic());
    if !list.split_terminator(',').all(is_name) {
        return Err(setting.error("expected names of 1 to 255 ASCII characters, such as \"h2, http/1.1\""));
    }
    Ok(list.split_terminator(',').map(String::from).collect())
}

/// -1 and 0 leave the size to the system.
fn buffer_size(setting: &Setting) -> Result<Option<usize>> {
    Ok(Some(setting.number(-1..=MAX_NUMBER)?).filter(|&bytes| bytes > 0).map(|bytes| bytes.min(1 << 30) as usize))
}
