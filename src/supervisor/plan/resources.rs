//! The backends and roots that a service leads to, in the one form that all their spellings share.

use std::path::{Path, PathBuf};

use super::addresses::{self, Destination};
use crate::config::{Config, Target};
use crate::http::path::is_hidden;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Resource {
    Backend(Destination),
    Root(PathBuf),
}

pub fn of(target: &Target, config: &Config) -> Vec<Resource> {
    let members = target.backends().into_iter().flat_map(|backends| backends.members.iter());
    let backends = members.flat_map(|member| addresses::destinations(&member.address)).map(Resource::Backend);
    let root = if let Target::Files(files) = target { Some(config.outside_chroot(&files.root)) } else { None };
    backends.chain(root.map(|root| Resource::Root(addresses::resolved(&root)))).collect()
}

impl Resource {
    /// Returns each resource that may have what this one has at `path`, with the path there.
    ///
    /// A root is also served by each root above it, unless a hidden folder lies between them.
    pub fn with_enclosing(&self, path: &str) -> Vec<(Self, String)> {
        let Self::Root(root) = self else { return vec![(self.clone(), path.to_owned())] };
        let file = root.join(path.trim_start_matches('/'));
        let is_served = |below: &&Path| !below.iter().any(|name| is_hidden(name.as_encoded_bytes()));
        let at = |folder: &Path| {
            let below = file.strip_prefix(folder).ok().filter(is_served)?;
            Some((Self::Root(folder.into()), format!("/{}", below.display())))
        };
        file.ancestors().filter_map(at).collect()
    }
}
