//! Turns [`Settings`] into a [`Config`]. Every file and flag must have been applied.

use anyhow::{Result, bail};

use super::certs::GlobalCerts;
use super::settings::{Frontend, Pem, Program, Settings, Verify, VerifyMode};
use crate::config::dialect::Setting;
use crate::config::dialect::getopt::CommandLine;
use crate::config::*;
use crate::sys::disk::Kind;

impl Settings<'_> {
    pub fn finish(mut self, line: &CommandLine) -> Result<Loaded> {
        for pem in &line.operands {
            self.global.add_pem(&Setting::new("pem-file", pem, "PEM".into()))?;
        }
        if self.frontends.is_empty() {
            self.add_frontend(&Setting::new("frontend", "[*]:8443", "the default frontend".into()))?;
        }
        self.choose_preamble()?;
        let global = GlobalCerts::gather(&mut self)?;
        for frontend in std::mem::take(&mut self.frontends) {
            let listener = self.listener(&frontend, &global)?;
            for &address in &frontend.addresses {
                let ipv6_only = address.is_ipv6() && self.program == Program::Hitch;
                let socket = SocketOptions { ipv6_only, ..self.socket };
                self.config.listeners.push(Listener { address, socket, ..listener.clone() });
            }
        }
        self.config.log.syslog = self.syslog.then_some(self.facility);
        self.choose_stapling();
        Ok(Loaded { config: self.config, warnings: self.notes.0, faults: Vec::new() })
    }

    fn choose_preamble(&mut self) -> Result<()> {
        match &self.preambles[..] {
            [] => {}
            [(_, setting)] if self.client => return Err(setting.error("this does not work with --client: remove it")),
            [(kind, _)] => self.backends.send_proxy = Some(*kind),
            [(_, one), (_, other), ..] => bail!("{} and {} exclude each other: keep one", one.place, other.place),
        }
        if self.backends.send_proxy != Some(SendProxy::V2) {
            self.backends.proxy_fields = Backends::new([]).proxy_fields;
        }
        Ok(())
    }

    fn choose_stapling(&mut self) {
        match &self.ocsp_dir {
            Some(folder) if !self.client => {
                self.config.ocsp.fetch = self.disk.stamp(folder).is_ok_and(|stamp| stamp.kind == Kind::Folder);
                if !self.config.ocsp.fetch {
                    self.notes.push(format!(
                        "no OCSP staples are fetched, since ocsp-dir {} is no folder: create it, or set ocsp-dir = \"\"",
                        folder.display()
                    ));
                }
            }
            _ => {}
        }
        if !self.config.ocsp.fetch {
            self.config.ocsp = Ocsp::default();
        }
    }

    fn listener(&mut self, frontend: &Frontend, global: &GlobalCerts) -> Result<Listener> {
        let usual = match self.program {
            Program::Hitch => "EECDH+AESGCM",
            Program::Stud => "DEFAULT",
        };
        let own = &frontend.scope;
        let wider = &self.global;
        let algorithms = own.algorithms.or(&wider.algorithms).resolve(usual, &mut self.notes)?;
        let tls = Tls {
            versions: algorithms.versions,
            ciphers: algorithms.ciphers,
            groups: algorithms.groups,
            prefer_server_ciphers: own.prefer_server_ciphers.or(wider.prefer_server_ciphers).unwrap_or(false),
            refuse_unknown_names: own.refuse_unknown_names.or(wider.refuse_unknown_names).unwrap_or(false),
        };
        let address = frontend.addresses[0];
        if self.client {
            let service = self.client_service(frontend, global, tls)?;
            return Ok(Listener { tls: None, ..Listener::new(address, service) });
        }
        let (service, routes) = self.services(frontend, global)?;
        let accept_proxy = self.backends.send_proxy == Some(SendProxy::Forward);
        let mut listener = Listener { tls: Some(tls), accept_proxy, routes, ..Listener::new(address, service) };
        if accept_proxy {
            // hitch and stud accept a PROXY header from any address.
            listener.trusted_proxies = crate::config::all_networks();
        }
        Ok(listener)
    }

    /// In client mode no certificate is shown, and `client-verify` is about the backend's.
    fn client_service(&mut self, frontend: &Frontend, global: &GlobalCerts, tls: Tls) -> Result<Service> {
        let pem = frontend.scope.pems.last().or(global.default.as_ref());
        let unset = Verify::default();
        let check = client_auth([pem.map_or(&unset, |pem| &pem.verify), &frontend.scope.verify, &self.global.verify])?;
        if check.is_none() {
            let note = "--client does not verify the backend: for that, use backend_tls in the native configuration";
            self.notes.push(note.into());
        }
        if let Some(curves) = &self.global.algorithms.curves {
            self.notes.add(curves, "dropped: a backend is offered every curve that Ringbolt has");
        }
        let tls = BackendTls {
            verify: check.is_some(),
            ca: check.and_then(|check| check.ca),
            versions: tls.versions,
            ciphers: tls.ciphers,
            ..BackendTls::default()
        };
        Ok(Service::new(Vec::new(), Target::Backends(Backends { tls: Some(tls), ..self.backends.clone() })))
    }

    /// Returns the service of the default certificate, and routes if one list of certificates cannot express the
    /// settings.
    fn services(&self, frontend: &Frontend, global: &GlobalCerts) -> Result<(Service, Vec<Route>)> {
        let own = &frontend.scope;
        let service = |pem: &Pem, middle: &Verify| -> Result<Service> {
            Ok(Service {
                alpn: self.alpn.clone(),
                client_auth: client_auth([&pem.verify, middle, &self.global.verify])?,
                ..Service::new(vec![pem.source.clone()], Target::Backends(self.backends.clone()))
            })
        };
        let mut ranked = own.pems.iter().rev().map(|pem| service(pem, &own.verify)).collect::<Result<Vec<_>>>()?;
        let mut default = ranked.first().cloned();
        if frontend.match_global_certs.unwrap_or(own.pems.is_empty()) {
            // hitch leaves a global certificate under the global rule. A frontend may tighten that, never loosen it.
            let level = |verify: &Verify| verify.demand.as_ref().map(|(demand, _)| *demand);
            let loosens = level(&own.verify).is_some() && level(&own.verify) < level(&self.global.verify);
            let middle = if loosens { &self.global.verify } else { &own.verify };
            for pem in &global.ranked {
                ranked.push(service(pem, middle)?);
            }
            if default.is_none() {
                default = global.default.as_ref().map(|pem| service(pem, middle)).transpose()?;
            }
        }
        let Some(mut default) = default else {
            return Err(frontend.setting.error("there is no certificate: add a pem-file, or name one after the flags"));
        };
        let outranked = own.pems.is_empty() && global.default_is_outranked;
        if !outranked && ranked.iter().all(|other| other.client_auth == default.client_auth) {
            let others = ranked.into_iter().flat_map(|other| other.certs).filter(|cert| *cert != default.certs[0]);
            let others: Vec<_> = others.collect();
            default.certs.extend(others);
            return Ok((default, Vec::new()));
        }
        // The default certificate is in a route too: else another route's wildcard would capture its exact names.
        let routes = ranked.chunk_by(|one, next| one.client_auth == next.client_auth).map(|alike| {
            let certs = alike.iter().flat_map(|service| service.certs.clone()).collect();
            Route::new(Vec::new(), Service { certs, ..alike[0].clone() })
        });
        Ok((default, routes.collect()))
    }
}

/// The narrowest scope comes first, and wins.
fn client_auth(scopes: [&Verify; 3]) -> Result<Option<ClientAuth>> {
    let Some((demand, setting)) = scopes.iter().find_map(|scope| scope.demand.as_ref()) else {
        return Ok(None);
    };
    match scopes.iter().find_map(|scope| scope.ca.clone()) {
        _ if *demand == VerifyMode::None => Ok(None),
        Some(ca) => Ok(Some(ClientAuth {
            ca: Some(ca),
            crl: None,
            pins: None,
            names: Vec::new(),
            required: *demand == VerifyMode::Required,
        })),
        None => Err(setting.error("this needs a CA: add client-verify-ca = \"clients.pem\"")),
    }
}
