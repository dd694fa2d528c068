//! The settings that decide who gets in.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

use super::listener::Backends;
use super::shared_list::SharedList;

/// The keys of the guards, in the order in which a request meets them: the cheap ones first.
pub const GUARD_KEYS: [&str; 6] = ["deny", "allow", "rate_limit", "max_body", "password_file", "forward_auth"];

/// A place for each of [`GUARD_KEYS`], which is `None` where the key is not set.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Guards<G = Guard>(pub [Option<G>; GUARD_KEYS.len()]);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Guard {
    Deny(SharedList<IpNet>),
    Allow(SharedList<IpNet>),
    RateLimit(RateLimit),
    MaxBody(u64),
    Password(PathBuf),
    ForwardAuth(Arc<ForwardAuth>),
    /// The key is set so as to lift a guard that would be inherited.
    Off,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RateLimit {
    /// A client earns one request in this time.
    pub interval: Duration,
    pub burst: u32,
    /// This names the table that sets it. All that inherit it share one budget.
    pub owner: Arc<str>,
}

/// A service that is asked about each request.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ForwardAuth {
    pub backends: Backends,
    pub path: String,
    pub copy_headers: Vec<String>,
}

impl<G> Default for Guards<G> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<G> Guards<G> {
    pub fn iter(&self) -> impl Iterator<Item = &G> {
        self.0.iter().flatten()
    }

    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }
}

impl Guards {
    /// Takes the keys that are not set from `other`.
    pub fn or(mut self, other: &Self) -> Self {
        for (own, other) in self.0.iter_mut().zip(&other.0).filter(|(own, _)| own.is_none()) {
            own.clone_from(other);
        }
        self
    }

    pub fn forward_auth(&self) -> Option<&ForwardAuth> {
        self.iter().find_map(|guard| if let Guard::ForwardAuth(auth) = guard { Some(&**auth) } else { None })
    }
}

impl Guard {
    /// Whether some clients never pass it.
    pub fn keeps_out(&self) -> bool {
        matches!(self, Self::Deny(_) | Self::Allow(_) | Self::Password(_) | Self::ForwardAuth(_))
    }
}
