//! Turns the `[acme]` table into [`Acme`], once the listeners have been read.

use std::ffi::OsString;
use std::path::Path;

use toml::Spanned;

use super::error::ConfigError;
use crate::config::schema::process::AcmeTable;
use crate::config::{Acme, AcmeChallenge, Config, ExternalAccount};

const TERMS: &str = "ordering certificates needs your agreement to the CA's terms: add accept_terms = true to [acme]";

/// Returns `None` if no listener or route has a name to order.
pub fn read(table: Option<Spanned<AcmeTable>>, config: &Config, folder: &Path) -> Result<Option<Acme>, ConfigError> {
    if config.acme_names().is_empty() {
        return Ok(None);
    }
    let table = table.ok_or_else(|| ConfigError { span: None, cause: TERMS.into() })?;
    let at = ConfigError::at(table.span());
    settings(table.into_inner(), config, folder).map(Some).map_err(at)
}

fn settings(table: AcmeTable, config: &Config, folder: &Path) -> Result<Acme, String> {
    if table.accept_terms != Some(true) {
        return Err(TERMS.into());
    }
    if table.challenge == Some(AcmeChallenge::Http) && !config.has_plain_redirect() {
        return Err("http-01 needs a listener on port 80 with tls = false and redirect = \"https\": add one".into());
    }
    let external_account = match (table.eab_key_id, table.eab_key_file) {
        (Some(key_id), Some(file)) => Some(ExternalAccount { key_id, key_file: folder.join(file) }),
        (None, None) => None,
        _ => return Err("eab_key_id and eab_key_file belong together: set both".into()),
    };
    if table.dns_command.as_ref().map_or(table.challenge == Some(AcmeChallenge::Dns), Vec::is_empty) {
        return Err(
            "dns-01 needs a program that publishes the record: set dns_command = [\"/usr/local/bin/set-txt\"]".into()
        );
    }
    let mut dns_command: Vec<OsString> = table.dns_command.into_iter().flatten().map(Into::into).collect();
    if let Some(program) = dns_command.first_mut() {
        // A bare name is a file beside this one, as any path is, and is not looked for in PATH.
        *program = Path::new(".").join(folder).join(&program).into();
    }
    let default = Acme::default();
    let acme = Acme {
        dns_command,
        directory: table.directory.map_or(default.directory, |directory| directory.0),
        email: table.email.map(|email| email.0.0),
        ca: table.ca.map(|path| folder.join(path)),
        storage: table.storage.map_or(default.storage, |path| folder.join(path)),
        profile: table.profile.map(|profile| profile.0.0),
        challenge: table.challenge,
        external_account,
    };
    acme.check_wildcards(&config.acme_names())?;
    Ok(acme)
}
