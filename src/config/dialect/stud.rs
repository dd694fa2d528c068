//! Reads stud's flags and file by translating them into hitch's settings, which are a superset.

use std::path::Path;

use anyhow::Result;

use super::getopt::Takes::{Nothing, Value};
use super::getopt::{CommandLine, Flag};
use super::hitch::{Program, SHARED_FLAGS, Settings};
use super::{MAX_NUMBER, Notes, Setting, read_text};
use crate::config::{Loaded, Source};
use crate::sys::disk::Disk;

pub const FLAGS: &[&[Flag]] = &[OWN_FLAGS, SHARED_FLAGS];

const OWN_FLAGS: &[Flag] = &[
    Flag::new('f', "frontend", Value("HOST,PORT"), "Listen here (*,8443)"),
    Flag::new('b', "backend", Value("HOST,PORT"), "Relay to here (127.0.0.1,8000)"),
    Flag::long("default-config", Nothing, "Print a file to start from"),
    Flag::long("write-proxy", Nothing, "Send the backend a PROXY v1 line"),
];

const SWITCHES: &str = "tls ssl prefer-server-ciphers quiet syslog daemon write-ip write-proxy proxy-proxy";
const OTHER_KEYS: &str = "frontend backend pem-file ciphers ssl-engine workers backlog keepalive chroot user group \
                          syslog-facility shared-cache shared-cache-listen shared-cache-peer shared-cache-if";

pub const DEFAULT_CONFIG: &str = r#"# Ringbolt's defaults, in stud's syntax. An empty value leaves a key unset.

frontend = "[*]:8443"
backend = "[127.0.0.1]:8000"

# A certificate, its chain and its key. Repeat the line for more; the last is the default.
pem-file = ""
ciphers = ""
prefer-server-ciphers = off

workers = 1
backlog = 100
keepalive = 3600

chroot = ""
user = ""
group = ""
daemon = off

quiet = off
syslog = off
syslog-facility = "daemon"

# How the backend learns the client's address. At most one may be on.
write-ip = off
write-proxy = off
proxy-proxy = off
"#;

pub struct Stud<'a>(pub &'a CommandLine, pub super::hitch::ReadClaims);

impl Source for Stud<'_> {
    fn load(&self, disk: &dyn Disk) -> Result<Loaded> {
        let mut settings = Settings::new(Program::Stud, disk, self.1);
        let mut given = Vec::new();
        for flag in &self.0.flags {
            match flag.path().filter(|_| flag.key == "config") {
                Some(path) => given.extend(parse(&read_text(&path, disk)?, &path, &mut settings.notes)?),
                None => given.push(flag.clone()),
            }
        }
        if let (Some(_), Some(ssl)) = (self.0.path("tls"), self.0.flags.iter().find(|flag| flag.key == "ssl")) {
            return Err(ssl.error("this and --tls exclude each other: keep one"));
        }
        for setting in &given {
            apply(setting, &mut settings)?;
        }
        if let Some(daemon) = given.iter().rfind(|setting| setting.key == "daemon")
            && daemon.switch()?
        {
            settings.apply(&daemon.restated("syslog", "on"))?;
            settings.apply(&daemon.restated("quiet", "on"))?;
        }
        settings.finish(self.0)
    }
}

fn apply(setting: &Setting, settings: &mut Settings) -> Result<()> {
    match setting.key.as_str() {
        "tls" => {}
        "ssl" => settings.notes.add(setting, "dropped SSLv3, TLSv1.0, TLSv1.1; clients use TLSv1.3 or TLSv1.2 instead"),
        "write-proxy" => settings.apply(&setting.restated("write-proxy-v1", &setting.value))?,
        "workers" | "keepalive" if setting.text() != "auto" => {
            setting.number(1..=MAX_NUMBER)?;
            settings.apply(setting)?;
        }
        _ => settings.apply_flag(setting)?,
    }
    Ok(())
}

/// Parses one `key = value` from each line.
fn parse(text: &str, path: &Path, notes: &mut Notes) -> Result<Vec<Setting>> {
    let mut settings = Vec::new();
    for (line, number) in text.lines().map(str::trim).zip(1..) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let Some((key, rest)) = line.split_once('=') else {
            notes.push(format!("{}:{number}: skipped, since it is not key = value", path.display()));
            continue;
        };
        let setting = Setting::in_file(key.trim(), value(rest.trim()), path, number);
        let is_among = |keys: &str| keys.split_whitespace().any(|key| key == setting.key);
        if is_among(SWITCHES) {
            // stud has no way to turn a switch off again.
            match setting.switch() {
                Ok(on) => settings.extend(on.then_some(setting)),
                Err(_) => notes.add(&setting, "skipped, since the value is neither on nor off"),
            }
        } else if is_among(OTHER_KEYS) {
            settings.push(setting);
        } else if is_among("client-verify client-verify-ca tls-protos ciphersuites sni-nomatch-abort") {
            return Err(setting.error("stud has no such key, and it is not safe to skip: use `ringbolt hitch`"));
        } else {
            notes.add(&setting, "skipped, since stud has no such key");
        }
    }
    Ok(settings)
}

/// Returns the text in quotes, or else the first word.
fn value(text: &str) -> &str {
    let quoted = ['"', '\''].into_iter().find_map(|quote| Some(text.strip_prefix(quote)?.split_once(quote)?.0));
    quoted.unwrap_or_else(|| text.split_whitespace().next().unwrap_or("").trim_matches(['"', '\'']))
}

#[cfg(test)]
mod tests {
    use super::super::testing::*;
    use super::*;
    use crate::config::*;
    use crate::sys::disk::LocalDisk;

    const SAMPLE: &str = "# A comment\nfrontend = \"*,443\"\nbackend = '[::1]:80' after\npem-file = a.pem\n\
                          pem-file = b.pem\nworkers = 3\nwrite-proxy = 1\nsyslog-facility = \"local3\"\n";

    fn load(file: impl AsRef<[u8]>, args: &str) -> Result<Loaded> {
        let folder = Folder::new();
        let path = folder.write("stud.conf", file);
        let args = args.split_whitespace().map(|arg| if arg == "FILE" { path.clone().into() } else { arg.into() });
        Stud(&CommandLine::parse(FLAGS, args.collect())?, crate::pki::certs::claims)
            .load(&LocalDisk)
            .map_err(|e| anyhow::anyhow!(folder.shorten(e)))
    }

    #[test]
    fn a_file_applies_where_it_is_named() {
        let Loaded { config, warnings, .. } =
            load(SAMPLE, "-n 9 -f 127.0.0.1,1 --config FILE -B 7 --tls --daemon").unwrap();
        assert_eq!(warnings, [""; 0]);
        let [listener] = &config.listeners[..] else { panic!() };
        assert_eq!(listener.address.to_string(), "0.0.0.0:443");
        assert_eq!((config.shards, listener.socket.backlog), (Some(3), 7));
        assert_eq!(listener.tls.as_ref().unwrap().versions, Version::ALL);
        assert_eq!(cert_names(&listener.service), ["b.pem", "a.pem"]);
        assert_eq!(backends(&listener.service).send_proxy, Some(SendProxy::V1));
        assert_eq!(backends(&listener.service).members[0].address.to_string(), "[::1]:80");
        assert_eq!((config.log.level, config.log.syslog.unwrap().name), (LogLevel::Warn, "local3"));
    }

    #[test]
    fn the_default_config_holds_the_defaults() {
        assert_eq!(load(DEFAULT_CONFIG, "--config FILE a.pem").unwrap().config, load("", "a.pem").unwrap().config);
    }

    #[test]
    fn unknown_keys_are_skipped_unless_they_protect() {
        let warnings = load("colour = red\n", "--config FILE a.pem").unwrap().warnings;
        assert!(warnings[0].ends_with("stud.conf:1: colour: skipped, since stud has no such key"), "{warnings:?}");
        for (file, args, expected) in [
            ("\nclient-verify = required", "--config FILE", "stud.conf:2: client-verify: stud has no such key"),
            ("", "-k 0 a.pem", "--keepalive: expected a whole number from 1"),
            ("", "--tls --ssl a.pem", "--ssl: this and --tls exclude each other"),
            ("", "-f 443 a.pem", "--frontend: write \"443\" as [HOST]:PORT or HOST,PORT"),
            ("", "", "the default frontend: there is no certificate"),
        ] {
            let message = load(file, args).unwrap_err().to_string();
            assert!(message.starts_with(expected), "{message}");
        }
    }

    #[test]
    fn resaved_files_read_the_same() {
        for file in resaved(SAMPLE) {
            assert_eq!(load(file, "--config FILE").unwrap().config, load(SAMPLE, "--config FILE").unwrap().config);
        }
    }

    #[test]
    fn damaged_files_give_their_line() {
        // A damaged host would be looked up.
        with_damaged(&SAMPLE.replace("frontend = \"*,443\"", ""), |file| {
            if let Err(error) = load(&file, "--config FILE c.pem") {
                assert!(error.to_string().starts_with("stud.conf:"), "{error}");
            }
        });
    }
}
