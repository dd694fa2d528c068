//! Lists the servers that can be measured, finds their programs, and says what each can do.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};

use super::host;
use super::settings::{Mode, Settings, Workload};
use crate::lab::load::HttpVersion;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ServerKind {
    Ringbolt,
    H2o,
    Haproxy,
    Hitch,
    Nginx,
    Stunnel,
    /// This is HAProxy without TLS, which shows what the same work costs without encryption.
    Plain,
}

impl ServerKind {
    pub fn name(self) -> &'static str {
        ["ringbolt", "h2o", "haproxy", "hitch", "nginx", "stunnel", "plain"][self as usize]
    }

    /// Returns the reason why this server cannot run with these settings, if there is one.
    pub fn unsupported_reason(self, program: &Program, settings: &Settings) -> Option<&'static str> {
        if settings.target == Workload::Files && !matches!(self, Self::Ringbolt | Self::H2o | Self::Nginx) {
            return Some("it does not serve files");
        }
        if settings.mode == Mode::Http && matches!(self, Self::Hitch | Self::Stunnel) {
            return Some("it has no HTTP mode");
        }
        if self == Self::H2o && (settings.mode, settings.target) == (Mode::Relay, Workload::Relay) {
            return Some("it cannot relay");
        }
        let speaks_http3 = match self {
            Self::Ringbolt => true,
            Self::H2o => program.is_at_least(&[2, 3]),
            Self::Haproxy => program.banner.contains("+QUIC "),
            Self::Nginx => program.banner.contains("--with-http_v3_module"),
            Self::Hitch | Self::Stunnel | Self::Plain => false,
        };
        if settings.http == HttpVersion::Http3 && !speaks_http3 {
            return Some("this build has no HTTP/3");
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
    pub(super) banner: String,
}

impl Program {
    pub fn find(kind: ServerKind, chosen: &BTreeMap<ServerKind, PathBuf>) -> Result<Self, String> {
        let is_plain = kind == ServerKind::Plain;
        let (kind, names, flag): (_, &[&str], _) = match kind {
            ServerKind::Ringbolt => (kind, &[], "--version"),
            ServerKind::Haproxy | ServerKind::Plain => (ServerKind::Haproxy, &["haproxy"], "-vv"),
            ServerKind::H2o => (kind, &["h2o"], "--version"),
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

    pub(super) fn is_at_least(&self, version: &[u32]) -> bool {
        let numbers = self.version.split(['.', ',', '-']).map_while(|number| number.parse::<u32>().ok());
        numbers.ge(version.iter().copied())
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
    let library = running.or(line_with("built with openssl")).or(line_with("openssl: ")).and_then(|line| {
        let name =
            ["AWS-LC", "BoringSSL", "LibreSSL", "wolfSSL", "OpenSSL"].into_iter().find(|name| line.contains(name))?;
        Some(format!(", {name} {}", number(line)?))
    });
    own + &library.unwrap_or_default()
}
