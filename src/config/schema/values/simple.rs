//! Flags, words from a fixed list, and paths.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::forms::Value;
use crate::config::listener::{BackendReuse, SendProxy, Starttls};
use crate::config::process::{AccessFormat, LogLevel};

/// For settings that serde reads and writes as they are.
macro_rules! verbatim {
    ($($setting:ty),*) => {$(
        impl Value for $setting {
            type Setting = Self;

            fn read(&self, _: &Path) -> Self {
                self.clone()
            }

            fn write(setting: &Self) -> Result<Self> {
                Ok(setting.clone())
            }
        }
    )*};
}

verbatim!(bool, String, LogLevel, AccessFormat, BackendReuse, BTreeMap<String, String>);

impl Value for PathBuf {
    type Setting = Self;

    fn read(&self, folder: &Path) -> Self {
        folder.join(self)
    }

    fn write(path: &Self) -> Result<Self> {
        let whole = std::path::absolute(path).with_context(|| format!("cannot tell where {path:?} is"))?;
        ensure!(whole.to_str().is_some(), "TOML cannot hold the path {whole:?}: rename it in UTF-8");
        Ok(whole)
    }
}

/// A path, or `-` for standard output.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(transparent)]
pub struct PathOrDash(PathBuf);

impl Value for PathOrDash {
    type Setting = PathBuf;

    fn read(&self, folder: &Path) -> PathBuf {
        if self.0 == Path::new("-") { self.0.clone() } else { self.0.read(folder) }
    }

    fn write(path: &PathBuf) -> Result<Self> {
        Ok(Self(if path == Path::new("-") { path.clone() } else { PathBuf::write(path)? }))
    }
}

/// The value of `starttls`, which has no word for being off.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(transparent)]
pub struct StarttlsValue(Option<Starttls>);

impl Value for StarttlsValue {
    type Setting = Option<Starttls>;

    fn read(&self, _: &Path) -> Option<Starttls> {
        self.0
    }

    fn write(setting: &Option<Starttls>) -> Result<Self> {
        Ok(Self(*setting))
    }
}

/// The values of `send_proxy`.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SendProxyValue {
    V1,
    V2,
    Forward,
    Address,
    None,
}

impl Value for SendProxyValue {
    type Setting = Option<SendProxy>;

    fn read(&self, _: &Path) -> Option<SendProxy> {
        match self {
            Self::V1 => Some(SendProxy::V1),
            Self::V2 => Some(SendProxy::V2),
            Self::Forward => Some(SendProxy::Forward),
            Self::Address => Some(SendProxy::Address),
            Self::None => None,
        }
    }

    fn write(setting: &Option<SendProxy>) -> Result<Self> {
        Ok(match setting {
            Some(SendProxy::V1) => Self::V1,
            Some(SendProxy::V2) => Self::V2,
            Some(SendProxy::Forward) => Self::Forward,
            Some(SendProxy::Address) => Self::Address,
            None => Self::None,
        })
    }
}
