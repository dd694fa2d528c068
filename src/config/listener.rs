//! Defines the types that the settings of a listener and its routes are made of. `schema` declares their keys.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::acme::AcmeName;
use super::algorithms::{Cipher, Group, Version};
use super::shared_list::SharedList;

/// Loopback, and the private ranges of RFC 1918 and RFC 4193.
pub fn private_networks() -> Vec<IpNet> {
    networks(&["127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "::1/128", "fc00::/7"])
}

pub fn all_networks() -> Vec<IpNet> {
    networks(&["0.0.0.0/0", "::/0"])
}

fn networks(texts: &[&str]) -> Vec<IpNet> {
    texts.iter().map(|text| text.parse().expect("the networks above are well formed")).collect()
}

/// The options of a listening socket, which accepted sockets inherit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SocketOptions {
    /// Unless set, `[::]` takes IPv4 too, if no other listener has the same port on IPv4.
    pub ipv6_only: bool,
    /// The kernel lowers this to `net.core.somaxconn`.
    pub backlog: u32,
    /// Silence before TCP keepalive probes start; `None` sends none.
    pub keepalive: Option<Duration>,
    pub receive_buffer: Option<usize>,
    pub send_buffer: Option<usize>,
    pub fast_open: bool,
}

impl Default for SocketOptions {
    fn default() -> Self {
        Self {
            ipv6_only: false,
            backlog: 65_535,
            keepalive: None,
            receive_buffer: None,
            send_buffer: None,
            fast_open: false,
        }
    }
}

/// The TLS settings that all of a listener's routes share.
#[derive(Clone, Debug, PartialEq)]
pub struct Tls {
    pub versions: Vec<Version>,
    /// In order of preference, for both versions. A version with no cipher here is not spoken.
    pub ciphers: Vec<Cipher>,
    pub groups: Vec<Group>,
    pub prefer_server_ciphers: bool,
    /// Refuse a name that no certificate has. A client that sends no name is still served.
    pub refuse_unknown_names: bool,
}

impl Default for Tls {
    fn default() -> Self {
        Self {
            versions: Version::ALL.to_vec(),
            ciphers: Cipher::ALL.to_vec(),
            groups: Group::ALL.to_vec(),
            prefer_server_ciphers: false,
            refuse_unknown_names: false,
        }
    }
}

/// When a connection to an HTTP backend may carry another request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendReuse {
    /// Clients share a connection only while nothing that it carried can have put it out of step.
    #[default]
    Safe,
    Always,
    Never,
}

/// The version of HTTP that is spoken to backends in the HTTP mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub enum BackendProtocol {
    #[default]
    #[serde(rename = "http/1.1")]
    Http1,
    #[serde(rename = "h2")]
    Http2,
}

/// Names and values. Each replaces the fields of its name, and an empty value only removes them.
pub type HeaderRules = Vec<(String, String)>;

/// How much of a connection Ringbolt reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Decrypt, and pass the bytes on
    #[default]
    Relay,
    /// Speak HTTP/2 and HTTP/1.x to clients, and pass requests on to backends
    Http,
    /// The backend does its own TLS. Only a route can have this.
    #[value(skip)]
    Passthrough,
}

/// A protocol that begins in the clear, and then asks for TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Starttls {
    Postgres,
    Smtp,
    Imap,
    Pop3,
}

/// Where a certificate and the files that belong to it are.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CertSource {
    /// A file, a pipe or a folder.
    pub cert: PathBuf,
    /// Unless set, the key is looked for in the certificate's file and then beside it.
    pub key: Option<KeySource>,
    pub passphrase_file: Option<PathBuf>,
    pub ocsp_file: Option<PathBuf>,
    /// Then `cert` is no path, but the host name to order a certificate for.
    pub is_acme: bool,
}

impl CertSource {
    pub fn new(cert: PathBuf) -> Self {
        Self { cert, key: None, passphrase_file: None, ocsp_file: None, is_acme: false }
    }

    pub fn acme(name: &AcmeName) -> Self {
        Self { is_acme: true, ..Self::new(name.0.clone().into()) }
    }

    pub fn acme_name(&self) -> Option<&str> {
        self.cert.to_str().filter(|_| self.is_acme)
    }
}

/// Where a private key is, if it is not with its certificate.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum KeySource {
    File(PathBuf),
    /// An RFC 7512 URI. `pin_file` is its `pin-source`, as a path that can be opened.
    Token {
        uri: String,
        pin_file: Option<PathBuf>,
    },
}

impl KeySource {
    /// Reads a path or a `pkcs11:` URI. Relative paths start at `folder`.
    pub fn parse(text: &str, folder: &std::path::Path) -> Self {
        if !text.get(..7).is_some_and(|scheme| scheme.eq_ignore_ascii_case("pkcs11:")) {
            return Self::File(folder.join(text));
        }
        let pin_file = super::pkcs11::value(text, "pin-source").map(|source| {
            let source = percent_encoding::percent_decode_str(source).decode_utf8_lossy();
            folder.join(source.strip_prefix("file://").or(source.strip_prefix("file:")).unwrap_or(&source))
        });
        Self::Token { uri: text.to_owned(), pin_file }
    }
}

/// A URI can carry a PIN, so it is never shown.
impl fmt::Debug for KeySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.fmt(f),
            Self::Token { .. } => f.write_str("a PKCS#11 key"),
        }
    }
}

/// Which client certificates a service asks for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ClientAuth {
    /// At least one of `ca` and `pins` is set.
    pub ca: Option<PathBuf>,
    pub crl: Option<PathBuf>,
    /// A file of the only certificates that are admitted.
    pub pins: Option<PathBuf>,
    /// If there are any, a client must have one of these names.
    pub names: Vec<String>,
    /// Otherwise a client may show no certificate; one that it does show must still be good.
    pub required: bool,
}

/// What answers a connection after its handshake.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(clippy::large_enum_variant, reason = "there is one for each route, and no connection holds it")]
pub enum Target {
    Backends(Backends),
    Files(Files),
    Redirect(Redirect),
    Respond(Respond),
    /// The built-in page of a bare `ringbolt serve`.
    Welcome,
    /// For a listener whose routes do all the work: a client that none of them claims is turned away.
    Refuse,
}

impl Target {
    /// Whether both lead to the same backends or root, whatever their other settings.
    pub fn is_same_place(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Backends(one), Self::Backends(other)) => one.members == other.members,
            (Self::Files(one), Self::Files(other)) => one.root == other.root,
            _ => self == other,
        }
    }

    /// Returns the backends, also where they stand behind a root.
    pub fn backends(&self) -> Option<&Backends> {
        match self {
            Self::Backends(backends) => Some(backends),
            Self::Files(Files { fallback: Some(Fallback::Backends(backends)), .. }) => Some(backends),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Redirect {
    /// This is a URL or a path, in which `{host}` stands for the request's host.
    pub to: String,
    pub status: u16,
    pub keep_path: bool,
}

impl Redirect {
    pub const HTTPS: &str = "https://{host}";
}

/// A reply that is the same for every request.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Respond {
    pub status: u16,
    pub body: Option<PageBody>,
    pub content_type: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum PageBody {
    File(PathBuf),
    Text(String),
}

/// The timeouts that a listener or a route sets in place of the process's.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct OwnTimeouts {
    pub connect: Option<Duration>,
    pub response: Option<Duration>,
    pub idle: Option<Duration>,
}

/// What answers a request that no file does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Fallback {
    /// This path is below the root, and has no leading slash.
    File(String),
    Backends(Arc<Backends>),
}

/// A folder that is served over HTTP.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Files {
    pub root: PathBuf,
    pub cache_control: Option<String>,
    pub precompressed: bool,
    pub fallback: Option<Fallback>,
}

/// A pool of backends, and how connections to them are made.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Backends {
    pub members: SharedList<Backend>,
    pub balance: Balance,
    /// How often host names are looked up again; `None` for only at start and on reload.
    pub resolve_every: Option<Duration>,
    pub health_check: Option<HealthCheck>,
    pub send_proxy: Option<SendProxy>,
    pub proxy_fields: Vec<ProxyField>,
    pub tls: Option<BackendTls>,
    pub protocol: BackendProtocol,
}

impl Backends {
    pub fn new(addresses: impl IntoIterator<Item = BackendAddress>) -> Self {
        Self {
            members: addresses.into_iter().map(|address| Backend { address, weight: 1, backup: false }).collect(),
            balance: Balance::RoundRobin,
            resolve_every: Some(Duration::from_secs(30)),
            health_check: None,
            send_proxy: None,
            proxy_fields: vec![ProxyField::Alpn, ProxyField::Sni, ProxyField::Tls, ProxyField::ClientCn],
            tls: None,
            protocol: BackendProtocol::default(),
        }
    }
}

/// One member of a pool.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Backend {
    pub address: BackendAddress,
    pub weight: u32,
    pub backup: bool,
}

/// Where a backend listens. A name may stand for several addresses.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum BackendAddress {
    Ip(SocketAddr),
    Unix(PathBuf),
    Name { host: String, port: u16 },
}

impl fmt::Display for BackendAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Name { host, port } => write!(f, "{host}:{port}"),
        }
    }
}

/// How a pool chooses a backend for a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Balance {
    RoundRobin,
    LeastConnections,
    ClientHash,
}

/// How the backends of a pool are probed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HealthCheck {
    /// An HTTP `GET` of this path must get 2xx or 3xx. With none, connecting is enough.
    pub path: Option<String>,
    pub host: Option<String>,
    pub interval: Duration,
    pub timeout: Duration,
}

/// What a backend is told about the client, ahead of the client's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SendProxy {
    V1,
    V2,
    /// The PROXY header that came in, byte for byte.
    Forward,
    /// One byte of address family, then the client's address.
    Address,
}

/// An optional part of a PROXY v2 header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ProxyField {
    Alpn,
    Sni,
    /// Version, cipher and the state of the client's certificate.
    Tls,
    ClientCn,
    /// The whole client certificate, as PEM.
    ClientCert,
}

/// The settings of TLS towards a pool's backends.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BackendTls {
    pub verify: bool,
    /// The system's roots unless this or `pins` is set.
    pub ca: Option<PathBuf>,
    pub crl: Option<PathBuf>,
    /// A file of the only certificates that are accepted.
    pub pins: Option<PathBuf>,
    /// The name to send and verify; the backend's host name or address unless set.
    pub name: Option<String>,
    pub cert: Option<CertSource>,
    pub alpn: Vec<String>,
    pub versions: Vec<Version>,
    pub ciphers: Vec<Cipher>,
}

impl Default for BackendTls {
    fn default() -> Self {
        let Tls { versions, ciphers, .. } = Tls::default();
        Self {
            verify: true,
            ca: None,
            crl: None,
            pins: None,
            name: None,
            cert: None,
            alpn: Vec::new(),
            versions,
            ciphers,
        }
    }
}
