//! Opens the log files, and opens them again when they have been rotated.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;

use crate::config::Log;
use crate::privsep::{PrivilegedClient, Request};
use crate::sys::disk::{Disk, Stamp};
use crate::telemetry::access;
use crate::telemetry::log;
use crate::telemetry::log::LogFileError;

/// The open main and access log files, with the settings that name them.
pub struct Logs {
    settings: Log,
    main: Option<Arc<File>>,
    access: Option<Arc<File>>,
}

impl Logs {
    pub fn open(settings: &Log, privileged: &PrivilegedClient) -> Result<Self> {
        let open = |path: &PathBuf| {
            let opened = if is_stdout(path) {
                io::stdout().as_fd().try_clone_to_owned()
            } else {
                privileged.descriptor(Request::OpenLog(path.into()))
            };
            opened.map(|file| Arc::new(file.into())).map_err(|cause| LogFileError { path: path.clone(), cause })
        };
        Ok(Self {
            settings: settings.clone(),
            main: settings.file.as_ref().map(open).transpose()?,
            access: settings.access.as_ref().map(open).transpose()?,
        })
    }

    pub fn install(&self) {
        log::set_level(self.settings.level);
        log::set_file(self.main.clone());
        log::set_syslog(self.settings.syslog);
        if let Err(error) = access::set_file(self.access.clone()) {
            ::log::error!("cannot start the access log: {error}");
        }
    }

    pub fn follow_rotation(&mut self, privileged: &PrivilegedClient) {
        let has_moved = |(path, file): (&Option<PathBuf>, &Option<Arc<File>>)| {
            let Some((path, Ok(held))) =
                path.as_ref().filter(|path| !is_stdout(path)).zip(file.as_ref().map(|file| file.metadata()))
            else {
                return false;
            };
            held.is_file() && !privileged.stamp(path).is_ok_and(|stamp| stamp.is_same_file(&Stamp::from(&held)))
        };
        if [(&self.settings.file, &self.main), (&self.settings.access, &self.access)].into_iter().any(has_moved)
            && let Ok(reopened) = Self::open(&self.settings, privileged)
        {
            *self = reopened;
            self.install();
        }
    }
}

/// Checks that the logs' folders exist, without creating a file.
pub fn check(settings: &Log) -> Result<(), LogFileError> {
    for path in [&settings.file, &settings.access].into_iter().flatten().filter(|path| !is_stdout(path)) {
        let folder = path.parent().unwrap_or(path).join(".");
        folder.metadata().map_err(|cause| LogFileError { path: path.clone(), cause })?;
    }
    Ok(())
}

fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}
