//! Turns the `client_` keys into a [`ClientAuth`]. No mistake in them may leave a service open.

use std::path::PathBuf;

use super::folders::Folders;
use crate::config::ClientAuth;
use crate::config::schema::listener::{ClientVerify, ServiceKeys};

/// Says whether `keys` ask for something of a client's certificate.
pub fn restricts(keys: &ServiceKeys) -> bool {
    keys.client_ca.is_some() || keys.client_pins.is_some() || keys.client_names.is_some()
}

pub fn read(keys: &ServiceKeys, folders: Folders<'_>) -> Result<Option<ClientAuth>, String> {
    let is_unset = !restricts(keys) && keys.client_crl.is_none() && keys.client_verify.is_none();
    if is_unset || keys.client_verify == Some(ClientVerify::None) {
        return Ok(None);
    }
    // With an empty path, a route drops a file of its listener's.
    let file = |key, path: &Option<PathBuf>| {
        path.as_ref().filter(|it| !it.as_os_str().is_empty()).map(|it| folders.of(key).join(it))
    };
    let auth = ClientAuth {
        ca: file("client_ca", &keys.client_ca),
        crl: file("client_crl", &keys.client_crl),
        pins: file("client_pins", &keys.client_pins),
        names: keys.client_names.clone().unwrap_or_default(),
        required: keys.client_verify != Some(ClientVerify::Optional),
    };
    if auth.ca.is_none() && (auth.pins.is_none() || auth.crl.is_some()) {
        let keys = if auth.names.is_empty() { "client_verify and client_crl need" } else { "client_names needs" };
        return Err(format!("{keys} a CA: add client_ca = \"clients.pem\""));
    }
    if keys.client_names.as_ref().is_some_and(Vec::is_empty) {
        return Err(
            "client_names is empty: name at least one client. Without the key, every client of client_ca is admitted"
                .into(),
        );
    }
    if !auth.names.is_empty() && !auth.required {
        return Err("client_verify = \"optional\" would admit clients without any of client_names: remove one".into());
    }
    let is_wrong = |name: &&String| name.is_empty() || name.strip_prefix("*.").unwrap_or(name).contains('*');
    if let Some(name) = auth.names.iter().find(is_wrong) {
        return Err(format!("{name:?} in client_names matches no one: write a whole name, or *. and a domain"));
    }
    Ok(Some(auth))
}
