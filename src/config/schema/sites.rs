//! Declares the tables of the keys that guard a site or answer for it.

use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::backends::{BackendTable, BackendTlsTable};
use super::table::table;
use super::values::*;

/// The value of `redirect`. A string keeps the path.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct RedirectTable {
    pub to: Parsed<RedirectTarget>,
    pub status: Option<Count<301, 308>>,
    pub keep_path: Option<bool>,
}

impl FromStr for RedirectTable {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let to = text
            .trim()
            .parse::<RedirectTarget>()
            .ok()
            .filter(|to| !to.0.starts_with('/') && !to.0.contains(['?', '#']));
        let to = to.ok_or_else(|| {
            format!("{text:?} is no redirect: write \"https\", a URL such as \"https://example.com\", or {{ to = \"/page\" }}")
        })?;
        Ok(Self { to: Parsed(to), status: None, keep_path: Some(true) })
    }
}

impl Spelled for RedirectTable {
    fn text(&self) -> String {
        self.to.0.text()
    }
}

table! {
    /// The `respond` table.
    pub struct RespondTable {
        status: Count<200, 599>,
        file: PathBuf,
        text: String,
        content_type: Parsed<WireText>,
    }
}

table! {
    /// The `timeouts` of a listener or a route.
    pub struct RouteTimeoutsTable {
        connect: Period,
        response: Period,
        idle: Period,
    }
}

table! {
    /// The `forward_auth` table.
    pub struct ForwardAuthTable {
        backends: Vec<TextOrTable<BackendTable>>,
        backend_tls: Switch<BackendTlsTable>,
        path: Parsed<WireText>,
        copy_headers: Vec<String>,
    }
}

/// The value of `rate_limit`.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct RateLimitTable {
    pub rate: Parsed<Rate>,
    pub burst: Option<Count<1, 1_000_000_000>>,
}

impl FromStr for RateLimitTable {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self { rate: Parsed(text.parse()?), burst: None })
    }
}

impl Spelled for RateLimitTable {
    fn text(&self) -> String {
        self.rate.0.text()
    }
}
