//! Gives up root. Names are looked up at start, because a chroot hides the user database.

use std::ffi::CString;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use nix::unistd::{self, Gid, Group, Uid, User};

use crate::config::Config;
use crate::sys::process;

/// The user, groups and chroot that the serving process changes to.
pub struct Identity {
    user: Option<Uid>,
    /// The primary group comes first.
    groups: Vec<Gid>,
    chroot: Option<PathBuf>,
}

impl Identity {
    pub fn look_up(config: &Config) -> Result<Self> {
        let mut user = None;
        let mut groups = Vec::new();
        if let Some(name) = &config.group {
            let group = Group::from_name(name)?.map(|group| group.gid).or(name.parse().ok().map(Gid::from_raw));
            groups.push(group.with_context(|| format!("there is no group {name:?}: create it, or name another"))?);
        }
        if let Some(name) = &config.user {
            let by_number = || name.parse().ok().and_then(|id| User::from_uid(Uid::from_raw(id)).ok()?);
            let found = User::from_name(name)?.or_else(by_number);
            let found = found.with_context(|| format!("there is no user {name:?}: create it, or name another"))?;
            let main = *groups.first().unwrap_or(&found.gid);
            groups = [vec![main], unistd::getgrouplist(&CString::new(found.name)?, main)?].concat();
            user = Some(found.uid);
        }
        if let Some(folder) = &config.chroot {
            ensure!(folder.is_dir(), "chroot: {} is not a folder: create it, or remove the setting", folder.display());
        }
        Ok(Self { user, groups, chroot: config.chroot.clone() })
    }

    /// Returns the user and the primary group, where they are set.
    pub fn ids(&self) -> (Option<u32>, Option<u32>) {
        (self.user.map(Uid::as_raw), self.groups.first().map(|group| group.as_raw()))
    }

    /// Whether [`Self::apply`] takes away what a reload or upgrade needs.
    pub fn drops_privileges(&self) -> bool {
        self.chroot.is_some() || self.user.is_some_and(|user| user != unistd::geteuid())
    }

    /// The C library carries the change to every thread.
    pub fn apply(&self) -> Result<()> {
        const HINT: &str = "start as root, or remove user, group and chroot";
        if let Some(folder) = &self.chroot {
            let entered = std::os::unix::fs::chroot(folder).and_then(|()| std::env::set_current_dir("/"));
            entered.with_context(|| format!("cannot change root to {} ({HINT})", folder.display()))?;
        }
        if let Some(&group) =
            self.groups.first().filter(|&&group| unistd::geteuid().is_root() || group != unistd::getegid())
        {
            let changed = unistd::setgroups(&self.groups).and_then(|()| unistd::setresgid(group, group, group));
            changed.with_context(|| format!("cannot change to group {group} ({HINT})"))?;
        }
        if let Some(user) = self.user {
            unistd::setresuid(user, user, user).with_context(|| format!("cannot change to user {user} ({HINT})"))?;
        }
        // A change of user resets this.
        Ok(process::forbid_core_dumps()?)
    }
}
