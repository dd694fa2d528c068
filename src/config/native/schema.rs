//! Declares the tables and keys of the native file. Defaults and checks across keys are applied afterwards.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;

use serde::Deserialize;
use toml::Spanned;

use super::values::*;
use crate::config::{
    AccessFormat, AcmeChallenge, AcmeDirectory, AcmeName, BackendAddress, BackendReuse, Balance, Cipher, Facility,
    Group, Ktls, KtlsMode, LogLevel, Mode, ProxyField, Version,
};

/// The top level of the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    pub shards: Option<Count<1, 4096>>,
    pub pidfile: Option<PathBuf>,
    pub user: Option<String>,
    pub group: Option<String>,
    pub chroot: Option<PathBuf>,
    pub daemon: Option<bool>,
    pub ktls: Option<KtlsMode>,
    pub ktls_threshold: Option<Bytes>,
    pub ktls_without_rekey: Option<bool>,
    pub ktls_records_per_key: Option<Count<256, { Ktls::MAX_RECORDS_PER_KEY as usize }>>,
    #[serde(default)]
    pub admin: Admin,
    #[serde(default)]
    pub timeouts: Timeouts,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub sessions: Sessions,
    #[serde(default)]
    pub log: Log,
    #[serde(default)]
    pub ocsp: Ocsp,
    pub acme: Option<Spanned<Acme>>,
    #[serde(default)]
    pub listener: Vec<Spanned<Listener>>,
}

/// The `[admin]` table.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Admin {
    pub listen: Option<Parsed<ListenAddress>>,
    pub socket: Option<PathBuf>,
}

/// The `[timeouts]` table.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Timeouts {
    pub handshake: Option<Period>,
    pub connect: Option<Period>,
    pub idle: Option<Period>,
    pub request: Option<Period>,
    pub response: Option<Period>,
    pub drain: Option<Delay>,
    pub drain_delay: Option<Delay>,
    pub upgrade_drain: Option<Delay>,
}

/// The `[limits]` table.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    pub connections: Option<Count<1>>,
    pub connections_per_client: Option<Count<1>>,
    pub handshakes: Option<Count<1>>,
    pub cached_files: Option<Count<0>>,
}

/// The `[sessions]` table.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sessions {
    pub cache_size: Option<Count<0>>,
    pub tickets: Option<bool>,
    pub rotate: Option<Spanned<Period>>,
    pub lifetime: Option<Spanned<Period>>,
    pub ticket_key_file: Option<PathBuf>,
}

/// The `[log]` table.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Log {
    pub level: Option<LogLevel>,
    pub file: Option<PathBuf>,
    pub syslog: Option<Parsed<Facility>>,
    pub access: Option<PathBuf>,
    pub access_format: Option<AccessFormat>,
}

/// The `[ocsp]` table.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ocsp {
    pub fetch: Option<bool>,
    pub refresh: Option<Period>,
    pub timeout: Option<Period>,
}

/// The `[acme]` table.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Acme {
    pub accept_terms: Option<bool>,
    pub email: Option<Parsed<WireText>>,
    pub directory: Option<Parsed<AcmeDirectory>>,
    pub ca: Option<PathBuf>,
    pub storage: Option<PathBuf>,
    pub profile: Option<Parsed<WireText>>,
    pub challenge: Option<AcmeChallenge>,
    pub eab_key_id: Option<String>,
    pub eab_key_file: Option<PathBuf>,
}

/// Declares a table with its own keys and the keys of a service. serde's `flatten` would do this,
/// but it loses line numbers and lets unknown keys pass.
macro_rules! service_tables {
    ($shared:tt $(pub struct $table:ident $own:tt)*) => {
        service_tables!(@keys $shared);
        $(service_tables!(@table $table $own $shared);)*
    };
    (@keys { $($key:ident: $kind:ty,)* }) => {
        /// The keys that a route inherits from its listener.
        #[derive(Clone)]
        pub struct ServiceKeys {
            $(pub $key: Option<$kind>,)*
        }

        impl ServiceKeys {
            pub fn or(self, parent: Self) -> Self {
                Self { $($key: self.$key.or(parent.$key),)* }
            }
        }
    };
    (@table $table:ident { $($own:ident: $own_kind:ty,)* } { $($key:ident: $kind:ty,)* }) => {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct $table {
            $(pub $own: $own_kind,)*
            $($key: Option<$kind>,)*
        }

        impl $table {
            pub fn service_keys(&self) -> ServiceKeys {
                ServiceKeys { $($key: self.$key.clone(),)* }
            }
        }
    };
}

service_tables! {
    {
        certs: Vec<TextOrTable<Cert>>,
        acme: Vec<Parsed<AcmeName>>,
        alpn: Vec<Parsed<WireText>>,
        client_ca: PathBuf,
        client_crl: PathBuf,
        client_pins: PathBuf,
        client_names: Vec<String>,
        client_verify: ClientVerify,
        backends: Vec<TextOrTable<Backend>>,
        balance: Balance,
        resolve_every: Delay,
        health_check: Switch<HealthCheck>,
        send_proxy: SendProxy,
        proxy_fields: Vec<ProxyField>,
        backend_tls: Switch<BackendTls>,
        root: PathBuf,
        cache_control: Parsed<WireText>,
        precompressed: bool,
        mode: Mode,
        redirect: Parsed<Redirect>,
        request_headers: BTreeMap<String, String>,
        response_headers: BTreeMap<String, String>,
        pass_headers: Vec<Parsed<PassedHeader>>,
        backend_reuse: BackendReuse,
        shared_backend: bool,
    }

    pub struct Listener {
        address: Parsed<ListenAddress>,
        ipv6_only: Option<bool>,
        backlog: Option<Count<1>>,
        keepalive: Option<Delay>,
        receive_buffer: Option<Bytes>,
        send_buffer: Option<Bytes>,
        fast_open: Option<bool>,
        tls: Option<bool>,
        versions: Option<Vec<Parsed<Version>>>,
        ciphers: Option<Vec<Parsed<Cipher>>>,
        groups: Option<Vec<Parsed<Group>>>,
        prefer_server_ciphers: Option<bool>,
        refuse_unknown_names: Option<bool>,
        accept_proxy: Option<bool>,
        trusted_proxies: Option<Vec<Parsed<Network>>>,
        trusted_forwarders: Option<Vec<Parsed<Network>>>,
        route: Option<Vec<Spanned<Route>>>,
    }

    pub struct Route {
        names: Option<Vec<Parsed<RouteName>>>,
        paths: Option<Vec<Parsed<RoutePath>>>,
        strip_path: Option<bool>,
    }
}

/// The values of `client_verify`.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ClientVerify {
    Required,
    Optional,
    None,
}

/// The values of `send_proxy`.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SendProxy {
    V1,
    V2,
    Forward,
    Address,
    None,
}

/// One entry of `certs`.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cert {
    pub cert: PathBuf,
    pub key: Option<String>,
    pub passphrase_file: Option<PathBuf>,
    pub ocsp_file: Option<PathBuf>,
}

impl FromStr for Cert {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            return Err("the path is empty: name a certificate file or a folder".into());
        }
        Ok(Self { cert: text.into(), key: None, passphrase_file: None, ocsp_file: None })
    }
}

/// One entry of `backends`.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Backend {
    pub address: Parsed<BackendAddress>,
    pub weight: Option<Count<1, 1000>>,
    pub backup: Option<bool>,
}

impl FromStr for Backend {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self { address: Parsed(text.parse()?), weight: None, backup: None })
    }
}

/// The `health_check` table.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HealthCheck {
    pub path: Option<Parsed<WireText>>,
    pub host: Option<Parsed<WireText>>,
    pub interval: Option<Period>,
    pub timeout: Option<Period>,
}

/// The `backend_tls` table.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BackendTls {
    pub verify: Option<bool>,
    pub ca: Option<PathBuf>,
    pub crl: Option<PathBuf>,
    pub pins: Option<PathBuf>,
    pub name: Option<Parsed<WireText>>,
    pub cert: Option<TextOrTable<Cert>>,
    pub alpn: Option<Vec<Parsed<WireText>>>,
    pub versions: Option<Vec<Parsed<Version>>>,
    pub ciphers: Option<Vec<Parsed<Cipher>>>,
}
