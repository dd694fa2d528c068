//! Applies the keys of one stunnel service. The file's defaults must be applied before the service's own keys.

use std::path::Path;

use anyhow::Result;

use super::grammar::{key, split_address};
use crate::config::dialect::openssl::{Choices, LEVEL_TOO_HIGH, MAX_SECURITY_LEVEL};
use crate::config::dialect::{Notes, Setting, address};
use crate::config::*;
use crate::sys::disk::Disk;

/// The versions are listed oldest first, as `sslVersion` spells them.
const VERSIONS: [&str; 6] = ["sslv2", "sslv3", "tlsv1", "tlsv1.1", "tlsv1.2", "tlsv1.3"];
const STARTTLS: [(&str, Starttls); 4] =
    [("pgsql", Starttls::Postgres), ("smtp", Starttls::Smtp), ("imap", Starttls::Imap), ("pop3", Starttls::Pop3)];
const SYSTEM_ROOTS: &str = "/etc/ssl/certs";

pub struct Options<'a> {
    pub header: &'a Setting,
    pub accept: Option<&'a Setting>,
    pub client: bool,
    /// Timeouts and the session cache, which Ringbolt has once for all services.
    pub shared: Vec<Setting>,
    pub tickets: bool,
    pub resumes: bool,
    backends: Backends,
    round_robin: bool,
    proxy: Option<&'a Setting>,
    pub starttls: Option<(Starttls, &'a Setting)>,
    cert: Option<&'a Setting>,
    key: Option<&'a Setting>,
    sni: Vec<&'a Setting>,
    algorithms: Choices,
    prefer_server_ciphers: bool,
    /// The versions are held as positions in [`VERSIONS`].
    oldest: Option<(usize, &'a Setting)>,
    newest: Option<(usize, &'a Setting)>,
    banned: Vec<(Version, &'a Setting)>,
    verify_chain: Option<&'a Setting>,
    verify_peer: Option<&'a Setting>,
    require_cert: Option<&'a Setting>,
    /// The keys that say how to verify a peer. They do nothing unless verification is on.
    checks: Vec<&'a Setting>,
    unsupported: Vec<(&'a Setting, &'static str)>,
}

impl<'a> Options<'a> {
    pub fn read(
        header: &'a Setting,
        settings: impl Iterator<Item = &'a Setting>,
        disk: &dyn Disk,
        notes: &mut Notes,
    ) -> Result<Self> {
        let mut options = Self {
            header,
            accept: None,
            client: false,
            shared: Vec::new(),
            tickets: true,
            resumes: true,
            backends: Backends { resolve_every: None, ..Backends::new([]) },
            round_robin: false,
            proxy: None,
            starttls: None,
            cert: None,
            key: None,
            sni: Vec::new(),
            algorithms: Choices::default(),
            prefer_server_ciphers: false,
            oldest: None,
            newest: None,
            banned: Vec::new(),
            verify_chain: None,
            verify_peer: None,
            require_cert: None,
            checks: Vec::new(),
            unsupported: Vec::new(),
        };
        for setting in settings {
            options.apply(setting, disk, notes)?;
        }
        Ok(options)
    }

    fn apply(&mut self, setting: &'a Setting, disk: &dyn Disk, notes: &mut Notes) -> Result<()> {
        let word = setting.text().to_ascii_lowercase();
        let if_on = || Ok::<_, anyhow::Error>(setting.switch()?.then_some(setting));
        // A service overrides its defaults, also with a harmless value.
        self.unsupported.retain(|(earlier, _)| key(earlier) != key(setting) || key(setting) == "socket");
        let mut lacks = |cause| self.unsupported.push((setting, cause));
        match key(setting).as_str() {
            "accept" if word.starts_with('/') => lacks("Ringbolt cannot listen on a Unix socket"),
            "accept" => self.accept = Some(setting),
            "connect" => self.add_backend(setting, disk)?,
            "client" => self.client = setting.switch()?,
            "cert" if word.starts_with("pkcs11:") => lacks("the certificate must be in a file"),
            "cert" => self.cert = Some(setting).filter(|_| !word.is_empty()),
            "key" => self.key = Some(setting).filter(|_| !word.is_empty()),
            "sni" => self.sni.push(setting),
            "failover" if word == "rr" || word == "prio" => self.round_robin = word == "rr",
            "failover" => return Err(setting.error("expected rr or prio")),
            "delay" => self.backends.resolve_every = if_on()?.and(Backends::new([]).resolve_every),
            "protocol" => {
                self.proxy = (word == "proxy").then_some(setting);
                self.starttls =
                    STARTTLS.iter().find(|(name, _)| *name == word).map(|(_, protocol)| (*protocol, setting));
                if self.proxy.is_none() && self.starttls.is_none() {
                    lacks("Ringbolt has only the protocols proxy, pgsql, smtp, imap and pop3");
                }
            }
            "verifychain" => {
                self.verify_chain = if_on()?;
                self.require_cert =
                    self.verify_chain.or(self.require_cert.filter(|by| key(by) != "verifychain")).or(self.verify_peer);
            }
            "verifypeer" => {
                self.verify_peer = if_on()?;
                self.require_cert = self.require_cert.filter(|by| key(by) != "verifypeer").or(self.verify_peer);
            }
            "requirecert" => self.require_cert = if_on()?,
            "verify" => {
                let level = setting.number(0..=4)?;
                self.verify_chain = (1..=3).contains(&level).then_some(setting);
                self.require_cert = (level >= 2).then_some(setting);
                self.verify_peer = (level >= 3).then_some(setting);
            }
            "ocspaia" => {
                self.checks.retain(|earlier| key(earlier) != "ocspaia");
                self.checks.extend(if_on()?);
            }
            "cafile" | "capath" | "caengine" | "crlfile" | "crlpath" | "checkhost" | "checkip" | "checkemail"
            | "ocsp" => {
                self.checks.push(setting);
            }
            "ciphers" => self.algorithms.ciphers = Some(setting.clone()),
            "ciphersuites" => self.algorithms.ciphersuites = Some(setting.clone()),
            "curve" | "curves" => self.algorithms.curves = Some(setting.clone()),
            "sslversion" => (self.oldest, self.newest) = (version(setting)?, version(setting)?),
            "sslversionmin" => self.oldest = version(setting)?,
            "sslversionmax" => self.newest = version(setting)?,
            "options" => self.apply_openssl_option(setting, notes),
            "securitylevel" if setting.number(0..=5)? > MAX_SECURITY_LEVEL => lacks(LEVEL_TOO_HIGH),
            "sessionresume" => self.resumes = setting.switch()?,
            "timeoutbusy" | "timeoutconnect" | "timeoutidle" | "sessioncachesize" | "sessioncachetimeout" => {
                self.shared.push(setting.clone());
            }
            "exec" => lacks("Ringbolt starts no programs"),
            "psksecrets" => lacks("Ringbolt has no pre-shared keys"),
            "ident" => lacks("Ringbolt asks no IDENT server"),
            "libwrap" if setting.switch()? => lacks("Ringbolt does not read hosts.allow and hosts.deny"),
            "config" => lacks("Ringbolt cannot tell what this OpenSSL command protects"),
            "transparent" if word != "none" && word != "no" => lacks("Ringbolt is no transparent proxy"),
            "socket" if word.contains("so_bindtodevice") => lacks("Ringbolt cannot bind to a device"),
            // Ringbolt always behaves as these settings ask.
            "socket" if word.ends_with("tcp_nodelay=1") || word.ends_with("tcp_nodelay=yes") => {}
            "renegotiation" if !setting.switch()? => {}
            "securitylevel" | "libwrap" | "transparent" => {}
            "ticketkeysecret" | "ticketmacsecret" | "sessiond" => {
                notes.add(setting, "dropped: to resume sessions across machines, set ticket_key_file in [sessions]");
            }
            "redirect" => notes.add(setting, "dropped: a client that fails verification is refused"),
            "timeoutclose" => notes.add(setting, "dropped: a half-closed connection ends at the idle timeout"),
            "debug"
            | "engineid"
            | "enginenum"
            | "execargs"
            | "local"
            | "logid"
            | "ocspflag"
            | "ocspnonce"
            | "ocsprequire"
            | "protocolauthentication"
            | "protocoldomain"
            | "protocolheader"
            | "protocolhost"
            | "protocolpassword"
            | "protocolusername"
            | "pskidentity"
            | "pty"
            | "renegotiation"
            | "reset"
            | "retry"
            | "service"
            | "session"
            | "setgid"
            | "setuid"
            | "socket"
            | "stack"
            | "timeoutocsp" => {
                notes.add(setting, "dropped: Ringbolt has no such setting for a service");
            }
            _ => return Err(setting.error("stunnel has no such key here: correct it, or move it above the services")),
        }
        Ok(())
    }

    fn add_backend(&mut self, setting: &Setting, disk: &dyn Disk) -> Result<()> {
        let text = setting.text();
        let address = if text.starts_with('/') {
            BackendAddress::Unix(setting.value.clone().into())
        } else {
            let (host, port) = split_address(&text, "localhost");
            address::backend(host, port, setting, disk)?
        };
        self.backends.members.push(Backend { address, weight: 1, backup: false });
        Ok(())
    }

    fn apply_openssl_option(&mut self, setting: &'a Setting, notes: &mut Notes) {
        let text = setting.text().to_ascii_uppercase().replace('.', "_");
        let on = !text.starts_with('-');
        let mut ban = |version| {
            self.banned.retain(|(other, _)| *other != version);
            self.banned.extend(on.then_some((version, setting)));
        };
        match text.trim_start_matches('-') {
            "NO_TLSV1_2" => ban(Version::Tls12),
            "NO_TLSV1_3" => ban(Version::Tls13),
            "CIPHER_SERVER_PREFERENCE" => self.prefer_server_ciphers = on,
            "NO_TICKET" => self.tickets = !on,
            // Ringbolt always behaves as these settings ask.
            "NO_SSLV2" | "NO_SSLV3" | "NO_TLSV1" | "NO_TLSV1_1" | "NO_COMPRESSION" | "NO_RENEGOTIATION"
            | "SINGLE_DH_USE" | "SINGLE_ECDH_USE"
                if on => {}
            _ => notes.add(setting, "dropped: Ringbolt has no such option"),
        }
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.header.text().eq_ignore_ascii_case(name)
    }

    /// Returns the service and the pattern of each `sni` line of a server.
    pub fn masters(&self) -> impl Iterator<Item = (&'a str, &'a str, &'a Setting)> {
        self.sni.iter().filter(|_| !self.client).map(|setting| {
            let (name, pattern) = setting.value.to_str().and_then(|text| text.split_once(':')).unwrap_or_default();
            (name.trim(), pattern.trim(), *setting)
        })
    }

    /// Returns the reasons why this service cannot be converted, if there are any.
    pub fn unsupported_settings(&self) -> Vec<(&'a Setting, &'static str)> {
        let mut unsupported_settings = self.unsupported.clone();
        unsupported_settings
            .extend(self.proxy.filter(|_| self.client).map(|by| (by, "only a server can send a PROXY header")));
        unsupported_settings.extend(
            self.starttls.filter(|_| self.client).map(|(_, by)| (by, "Ringbolt does not ask a backend to start TLS")),
        );
        for (_, pattern, setting) in self.masters() {
            if !is_host_name(pattern.strip_prefix("*.").unwrap_or(pattern)) {
                unsupported_settings.push((setting, "a route takes a whole name, or *. and a domain"));
            }
        }
        if self.verifies().is_none() {
            let unverified = self.require_cert.filter(|_| !self.client);
            unsupported_settings
                .extend(unverified.map(|by| (by, "Ringbolt cannot require a certificate and not verify it")));
            return unsupported_settings;
        }
        for &check in &self.checks {
            let cause = match key(check).as_str() {
                "capath"
                    if self.client
                        && self.verify_peer.is_none()
                        && Path::new(&check.value) == Path::new(SYSTEM_ROOTS) =>
                {
                    continue;
                }
                "capath" | "caengine" => "the CAs must be in one file, named by CAfile",
                "crlpath" => "the lists must be in one file, named by CRLfile",
                "ocsp" | "ocspaia" => "Ringbolt checks revocation only by CRLfile",
                "checkhost" | "checkip" if self.client => continue,
                "checkhost" if self.require_cert.is_some() && is_host_name(&check.text()) => continue,
                "checkhost" | "checkip" | "checkemail" => "Ringbolt cannot check this name in a peer's certificate",
                _ => continue,
            };
            unsupported_settings.push((check, cause));
        }
        unsupported_settings
    }

    /// Returns the service and the listener's TLS settings. A client has no TLS on its listener.
    pub fn service(&self, notes: &mut Notes) -> Result<(Service, Option<Tls>)> {
        let choices = Choices { versions: Some(self.versions(notes)?), ..self.algorithms.clone() };
        let algorithms = choices.resolve("HIGH", notes)?;
        let mut backends = self.ordered_backends(notes)?;
        let cert = self.cert.map(|cert| CertSource {
            key: self.key.map(|key| KeySource::parse(&key.text(), "".as_ref())),
            ..CertSource::new(cert.value.clone().into())
        });
        let ca = self.check("cafile").and_then(Setting::path);
        let crl = self.check("crlfile").and_then(Setting::path);
        match self.verifies() {
            Some(by) if ca.is_none() && self.check("capath").is_none() => {
                return Err(by.error("this needs a CA: add CAfile"));
            }
            Some(_) => {}
            None => {
                self.checks.iter().for_each(|check| notes.add(check, "dropped: it does nothing without verifyChain"))
            }
        }
        let pins = self.verify_peer.and(ca.clone());
        // A CRL can be checked only along a chain.
        let ca = ca.filter(|_| self.verify_chain.is_some() || crl.is_some());
        if let Some(by) = self.verify_peer {
            notes.add(by, "the whole certificate is pinned, not only its key: add a renewed one to the file");
        }
        if self.client {
            if let Some(curves) = &self.algorithms.curves {
                notes.add(curves, "dropped: a backend is offered every curve that Ringbolt has");
            }
            if let (Some(_), Some(folder)) = (&ca, self.check("capath")) {
                notes.add(folder, "dropped: only CAfile is trusted");
            }
            let verify = self.verifies().is_some();
            let name = self.backend_name(notes);
            let versions = algorithms.versions;
            let ciphers = algorithms.ciphers;
            backends.tls = Some(BackendTls { verify, ca, crl, pins, name, cert, alpn: Vec::new(), versions, ciphers });
            return Ok((Service::new(Vec::new(), Target::Backends(backends)), None));
        }
        let cert = cert.ok_or_else(|| self.header.error("this server has no certificate: add cert"))?;
        if let Some(check) = self.check("checkhost") {
            notes.add(
                check,
                "client_names also matches the common name of a certificate that has other names, and no wildcard",
            );
        }
        let client_auth = self.verifies().map(|_| ClientAuth {
            ca,
            crl,
            pins,
            names: self
                .checks
                .iter()
                .filter(|check| key(check) == "checkhost")
                .map(|check| check.text().to_string())
                .collect(),
            required: self.require_cert.is_some(),
        });
        let tls = Tls {
            versions: algorithms.versions,
            ciphers: algorithms.ciphers,
            groups: algorithms.groups,
            prefer_server_ciphers: self.prefer_server_ciphers,
            refuse_unknown_names: false,
        };
        Ok((Service { client_auth, ..Service::new(vec![cert], Target::Backends(backends)) }, Some(tls)))
    }

    /// Returns the setting that switches verification on.
    fn verifies(&self) -> Option<&'a Setting> {
        self.verify_chain.or(self.verify_peer)
    }

    /// Returns the last value of a verification key, if verification is on.
    fn check(&self, name: &str) -> Option<&'a Setting> {
        self.verifies().and(self.checks.iter().copied().rfind(|check| key(check) == name))
    }

    fn ordered_backends(&self, notes: &mut Notes) -> Result<Backends> {
        let mut backends = Backends { send_proxy: self.proxy.map(|_| SendProxy::V1), ..self.backends.clone() };
        if backends.members.is_empty() {
            return Err(self.header.error("this service has nowhere to relay to: add connect"));
        }
        if !self.round_robin {
            backends.members[1..].iter_mut().for_each(|member| member.backup = true);
            if backends.members.len() > 2 {
                notes.add(self.header, "when the first connect fails, the others share the load, in no order");
            }
        }
        Ok(backends)
    }

    /// Ringbolt sends and verifies one name, where stunnel has one setting for each.
    fn backend_name(&self, notes: &mut Notes) -> Option<String> {
        let is_name = |check: &&&Setting| self.verifies().is_some() && ["checkhost", "checkip"].contains(&&*key(check));
        let checked: Vec<_> = self.checks.iter().filter(is_name).collect();
        let names: Vec<_> = checked.iter().copied().chain(self.sni.last()).collect();
        let name = names.first().map(|setting| setting.text().into_owned()).filter(|name| !name.is_empty());
        for other in names.iter().filter(|other| Some(&*other.text()) != name.as_deref()) {
            notes.add(other, format!("dropped: the name sent is {}", name.as_deref().unwrap_or("the backend's own")));
        }
        if let Some(by) = self.verify_chain.filter(|_| checked.is_empty() && self.verify_peer.is_none()) {
            notes.add(by, "the backend's name is now verified too: if it differs, set name in backend_tls");
        }
        name
    }

    fn versions(&self, notes: &mut Notes) -> Result<Vec<Version>> {
        let range = self.oldest.map_or(0, |(at, _)| at)..=self.newest.map_or(VERSIONS.len(), |(at, _)| at);
        let is_spoken = |version: &Version| {
            let at = VERSIONS.iter().position(|name| name.eq_ignore_ascii_case(version.name()));
            at.is_some_and(|at| range.contains(&at)) && !self.banned.iter().any(|(banned, _)| banned == version)
        };
        let versions: Vec<_> = Version::ALL.into_iter().filter(is_spoken).collect();
        if versions.is_empty() {
            let by = self.newest.map(|(_, by)| by).or(self.banned.last().map(|(_, by)| *by)).unwrap_or(self.header);
            return Err(by.error("this leaves no version that Ringbolt speaks: allow TLSv1.2 or TLSv1.3"));
        }
        if let Some((_, by)) = self.oldest.filter(|(at, _)| VERSIONS[*at] < "tlsv1.2") {
            notes.add(by, "dropped the versions before TLSv1.2; peers use that or TLSv1.3 instead");
        }
        Ok(versions)
    }
}

/// Returns `None` for `all`.
fn version(setting: &Setting) -> Result<Option<(usize, &Setting)>> {
    let name = setting.text().to_ascii_lowercase();
    match VERSIONS.iter().position(|known| *known == name) {
        None if name != "all" => Err(setting.error("expected all, or a version such as TLSv1.2")),
        at => Ok(at.map(|at| (at, setting))),
    }
}

fn is_host_name(text: &str) -> bool {
    rustls::pki_types::DnsName::try_from(text).is_ok()
}
