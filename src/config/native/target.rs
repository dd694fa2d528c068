//! Works out what answers a service's clients: backends, a root, a redirect or a fixed reply.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::backends;
use super::folders::Folders;
use crate::config::schema::listener::ServiceKeys;
use crate::config::schema::sites::{RedirectTable, RespondTable};
use crate::config::*;

/// Whether `keys` name a destination of their own.
pub fn is_named(keys: &ServiceKeys) -> bool {
    keys.root.is_some() || keys.backends.is_some() || keys.redirect.is_some() || keys.respond.is_some()
}

/// A route shares the backends of its `parent`, unless `keys` has its own.
pub fn read(keys: &ServiceKeys, parent: Option<&Service>, folders: Folders<'_>) -> Result<Target, String> {
    let fallback = keys.fallback.as_deref().map(str::trim).filter(|text| !text.is_empty());
    let has_both = keys.root.is_some() && fallback == Some("backends");
    let members = match &keys.backends {
        Some(tables) => Some(backends::members(tables, folders.own)),
        None if has_both || !is_named(keys) => {
            parent.and_then(|parent| Some(parent.target.backends()?.members.clone()))
        }
        None => None,
    };
    let pool = members.map(|members| backends::read(members, keys, folders.of("backend_tls"))).transpose()?;
    Ok(match (pool, &keys.root, &keys.redirect, &keys.respond) {
        (None, None, None, None) => Target::Refuse,
        (Some(pool), None, None, None) => Target::Backends(pool),
        (None, None, Some(table), None) => Target::Redirect(redirect(&table.0)?),
        (None, None, None, Some(table)) => Target::Respond(respond(table, folders.of("respond"))?),
        (pool, Some(root), None, None) => Target::Files(Files {
            root: folders.of("root").join(root),
            cache_control: keys.cache_control.as_ref().map(|text| text.0.0.clone()),
            precompressed: keys.precompressed.unwrap_or(false),
            fallback: read_fallback(fallback, pool)?,
        }),
        (.., None) => {
            return Err("redirect cannot stand beside backends or root: keep one, or give each a route".into());
        }
        _ => {
            return Err("respond cannot stand beside backends, root or redirect: keep one, or give each a route".into());
        }
    })
}

fn read_fallback(text: Option<&str>, pool: Option<Backends>) -> Result<Option<Fallback>, String> {
    let is_file = |path: &str| path.starts_with('/') && !path.split('/').any(|segment| segment.starts_with('.'));
    match (text, pool) {
        (Some("backends"), Some(pool)) => Ok(Some(Fallback::Backends(pool.into()))),
        (Some("backends"), None) => Err("fallback = \"backends\" needs backends: add them, or remove the key".into()),
        (_, Some(_)) => {
            Err("both backends and root are set: keep one, give each a route, or add fallback = \"backends\"".into())
        }
        (Some(path), None) if is_file(path) => Ok(Some(Fallback::File(path.trim_start_matches('/').into()))),
        (Some(text), None) => Err(format!("{text:?} is no fallback: write \"/index.html\" or \"backends\"")),
        (None, None) => Ok(None),
    }
}

fn redirect(table: &RedirectTable) -> Result<Redirect, String> {
    let status = table.status.map_or(308, |status| status.0 as u16);
    if (304..=306).contains(&status) {
        return Err(format!("{status} is no redirect: write 301, 302, 303, 307 or 308"));
    }
    Ok(Redirect { to: table.to.0.0.clone(), status, keep_path: table.keep_path.unwrap_or(false) })
}

fn respond(table: &RespondTable, folder: &Path) -> Result<Respond, String> {
    let status = table.status.map_or(200, |status| status.0 as u16);
    if status == 444 {
        return Err("444 closes the connection only in nginx: write 404, or allow = [] to refuse everyone".into());
    }
    let body = match (&table.file, &table.text) {
        (Some(_), Some(_)) => return Err("respond has both file and text: keep one".into()),
        (None, None) => None,
        _ if matches!(status, 204 | 205 | 304) => {
            return Err(format!("a {status} has no body: remove it from respond"));
        }
        (Some(file), None) => Some(PageBody::File(folder.join(file))),
        (None, Some(text)) => Some(PageBody::Text(text.clone())),
    };
    Ok(Respond { status, body, content_type: table.content_type.as_ref().map(|text| text.0.0.clone()) })
}

/// A route's pages are added to those of its listener.
pub fn error_pages(
    keys: &ServiceKeys,
    parent: Option<&Service>,
    folder: &Path,
) -> Result<BTreeMap<u16, PathBuf>, String> {
    let mut pages = parent.map(|parent| parent.error_pages.clone()).unwrap_or_default();
    for (status, file) in keys.error_pages.iter().flatten() {
        let number = status.parse().ok().filter(|status| (400..600).contains(status));
        let number = number.ok_or_else(|| format!("error_pages has {status:?}: write a status from 400 to 599"))?;
        match file.as_os_str().is_empty() {
            true => pages.remove(&number),
            false => pages.insert(number, folder.join(file)),
        };
    }
    Ok(pages)
}
