//! Reads hitch's flags and file. stud, from which hitch was forked, is read into the same [`Settings`].

mod certs;
mod claim;
mod grammar;
mod listeners;
mod settings;
#[cfg(test)]
mod tests;

use anyhow::Result;
pub use claim::{Claim, KeyFamily, ReadClaims};
pub(super) use settings::{Program, Settings};

use super::getopt::Takes::{Nothing, Switch, Value};
use super::getopt::{CommandLine, Flag};
use super::{Setting, read_text};
use crate::config::{Loaded, Source};
use crate::sys::disk::Disk;

pub const FLAGS: &[&[Flag]] = &[OWN_FLAGS, SHARED_FLAGS];

const OWN_FLAGS: &[Flag] = &[
    Flag::new('f', "frontend", Value("[HOST]:PORT[+PEM]"), "Listen here; may be repeated ([*]:8443)"),
    Flag::new('b', "backend", Value("[HOST]:PORT|/PATH"), "Relay to here ([127.0.0.1]:8000)"),
    Flag::new('R', "backend-refresh", Value("SECONDS"), "Look the backend up again (0: never)").or("backendrefresh"),
    Flag::long("backend-connect-timeout", Value("SECONDS"), "Time to reach the backend (30)"),
    Flag::long("ssl-handshake-timeout", Value("SECONDS"), "Time for a handshake (30)"),
    Flag::long("recv-bufsize", Value("BYTES"), "Receive buffer of a client's socket"),
    Flag::long("send-bufsize", Value("BYTES"), "Send buffer of a client's socket"),
    Flag::long("enable-tcp-fastopen", Switch, "Accept TCP Fast Open"),
    Flag::long("tls-protos", Value("LIST"), "TLS versions (\"TLSv1.2 TLSv1.3\")"),
    Flag::long("alpn-protos", Value("LIST"), "ALPN protocols, such as h2,http/1.1"),
    Flag::long("sni-nomatch-abort", Switch, "Refuse a name that no certificate has"),
    Flag::new('o', "ocsp-dir", Value("FOLDER"), "Fetch staples if it exists (/var/lib/hitch/)"),
    Flag::long("write-proxy", Switch, "The same as --write-proxy-v2"),
    Flag::long("write-proxy-v1", Switch, "Send the backend a PROXY v1 line"),
    Flag::long("write-proxy-v2", Switch, "Send the backend a PROXY v2 header"),
    Flag::new('L', "log-level", Value("NUMBER"), "0: errors, 1: events, 2: debug (1)"),
    Flag::new('l', "log-filename", Value("FILE"), "Log here instead of to standard error"),
    Flag::new('p', "pidfile", Value("FILE"), "Write the process id here"),
    Flag::long("dbg-listen", Value("FILE"), "Write the IPv4 addresses that were bound here"),
];

/// stud has these flags too, with the same meaning.
pub(super) const SHARED_FLAGS: &[Flag] = &[
    Flag::long("write-ip", Switch, "Send the backend the client's family and address"),
    Flag::long("proxy-proxy", Switch, "Read a PROXY header before TLS, and pass it on"),
    Flag::long("client", Nothing, "Take plain TCP, and speak TLS to the backend"),
    Flag::long("tls", Nothing, "Speak TLS 1.2 and 1.3"),
    Flag::long("ssl", Nothing, "The same: Ringbolt has no SSLv3"),
    Flag::new('c', "ciphers", Value("STRING"), "TLS 1.2 ciphers, as an OpenSSL cipher string"),
    Flag::new('O', "prefer-server-ciphers", Switch, "Let the server's order win"),
    Flag::new('e', "ssl-engine", Value("NAME"), "Dropped with a warning"),
    Flag::new('n', "workers", Value("NUMBER|auto"), "Threads that serve connections (1)"),
    Flag::new('B', "backlog", Value("NUMBER"), "Length of the listen queue (100)"),
    Flag::new('k', "keepalive", Value("SECONDS"), "Silence before TCP keepalive probes (3600)"),
    Flag::new('C', "shared-cache", Value("NUMBER"), "Entries in the session cache").or("session-cache"),
    Flag::new('U', "shared-cache-listen", Value("ADDRESS"), "Dropped with a warning"),
    Flag::new('P', "shared-cache-peer", Value("ADDRESS"), "Dropped with a warning"),
    Flag::new('M', "shared-cache-if", Value("INTERFACE"), "Dropped with a warning"),
    Flag::new('r', "chroot", Value("FOLDER"), "Change root after binding"),
    Flag::new('u', "user", Value("NAME"), "Become this user, and its group, after binding"),
    Flag::new('g', "group", Value("NAME"), "Become this group after binding"),
    Flag::new('q', "quiet", Switch, "Log only warnings and errors"),
    Flag::new('s', "syslog", Switch, "Also log to syslog"),
    Flag::long("syslog-facility", Value("NAME"), "The facility to log under (daemon)"),
    Flag::long("daemon", Switch, "Detach, and return once serving"),
    Flag::long("config", Value("FILE"), "Read settings from a file; - is standard input"),
    Flag::new('t', "test", Nothing, "Load everything, bind nothing, and exit"),
    Flag::new('V', "version", Nothing, "Print the version"),
    Flag::new('h', "help", Nothing, "Print this help"),
];

pub struct Hitch<'a>(pub &'a CommandLine, pub ReadClaims);

impl Source for Hitch<'_> {
    fn load(&self, disk: &dyn Disk) -> Result<Loaded> {
        let mut settings = Settings::new(Program::Hitch, disk, self.1);
        // Files come first wherever they are named, so that flags override them.
        for path in self.0.flags.iter().filter(|flag| flag.key == "config").filter_map(Setting::path) {
            for setting in grammar::parse(&read_text(&path, disk)?, &path, &mut settings.notes)? {
                settings.apply(&setting)?;
            }
        }
        for (at, flag) in self.0.flags.iter().enumerate() {
            // A preset may be repeated on the command line, though not in a file.
            if !(matches!(flag.key.as_str(), "tls" | "ssl") && self.0.flags[..at].contains(flag)) {
                settings.apply_flag(flag)?;
            }
        }
        settings.finish(self.0)
    }
}
