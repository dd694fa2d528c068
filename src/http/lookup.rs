//! Finds what a path names below a root. This waits for the disk, so no shard calls it.

use std::ffi::OsStr;
use std::fmt::Write as _;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::Status;
use crate::config::Files;

/// A file that fits in one record with its head is kept in memory.
const SMALL_FILE: u64 = 15 << 10;
/// In order of preference.
const CODINGS: [(&str, &str); 3] = [("br", ".br"), ("zstd", ".zst"), ("gzip", ".gz")];
/// What mirrors and video origins serve, where mime_guess has no type or an obsolete one.
const TYPES: [(&str, &str); 5] = [
    ("m3u8", "application/vnd.apple.mpegurl"),
    ("m4s", "video/iso.segment"),
    ("mpd", "application/dash+xml"),
    ("rpm", "application/x-rpm"),
    ("ts", "video/mp2t"),
];

pub enum Found {
    /// The file itself, then its precompressed siblings.
    File(Vec<Variant>),
    /// Asked for without its final slash.
    Folder,
    Nothing(Status),
    /// Our own fault, which the operator should hear of.
    Trouble(Status, String),
}

pub struct Variant {
    pub coding: Option<&'static str>,
    pub size: u64,
    /// In whole seconds, and never in the future.
    pub modified: SystemTime,
    pub etag: String,
    /// Header lines for every reply, 304 included.
    pub validators: String,
    /// Header lines for a reply that stands for the content.
    pub description: String,
    pub content: Content,
}

pub enum Content {
    Memory(Arc<[u8]>),
    Disk { file: Arc<File>, identity: (u64, u64) },
}

pub fn lookup(site: &Files, path: &[u8]) -> Found {
    // Opened each time, so that a root which is a link follows a deployment that swaps it.
    let root = match rustix::fs::open(&site.root, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()) {
        Ok(root) => root,
        Err(error) => {
            return Found::Trouble(Status::UNAVAILABLE, format!("cannot open {}: {error}", site.root.display()));
        }
    };
    let is_index = path.is_empty() || path.ends_with(b"/");
    let name = [path, if is_index { b"index.html" } else { b"" }].concat();
    let kind = content_type(Path::new(OsStr::from_bytes(&name)));
    let variant = |coding, suffix: &str| {
        let file = open_beneath(&root, &[&name, suffix.as_bytes()].concat())?;
        Variant::read(file, coding, &kind, site)
    };
    match variant(None, "") {
        Ok(plain) => {
            let siblings = CODINGS.iter().filter(|_| site.precompressed);
            let siblings = siblings.filter_map(|&(coding, suffix)| variant(Some(coding), suffix).ok());
            // An older one was made from what the file used to hold.
            let modified = plain.modified;
            Found::File(std::iter::once(plain).chain(siblings.filter(|sibling| sibling.modified >= modified)).collect())
        }
        Err(error) => match Errno::from_io_error(&error).unwrap_or(Errno::IO) {
            Errno::ISDIR if !is_index => Found::Folder,
            Errno::ACCESS | Errno::PERM => Found::Nothing(Status::FORBIDDEN),
            // XDEV is a link that leaves the root; NXIO, whatever is not a regular file.
            Errno::NOENT
            | Errno::NOTDIR
            | Errno::ISDIR
            | Errno::XDEV
            | Errno::LOOP
            | Errno::NXIO
            | Errno::NAMETOOLONG => Found::Nothing(Status::NOT_FOUND),
            errno => {
                let is_passing = matches!(errno, Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::AGAIN);
                let status = if is_passing { Status::UNAVAILABLE } else { Status::SERVER_ERROR };
                Found::Trouble(
                    status,
                    format!("cannot read {:?} in {}: {error}", OsStr::from_bytes(&name), site.root.display()),
                )
            }
        },
    }
}

/// The kernel confines the lookup to the root, symbolic links included. Without NONBLOCK a FIFO would hang us.
fn open_beneath(root: &OwnedFd, name: &[u8]) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let open =
        || rustix::fs::openat2(root, name, flags, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS);
    // EAGAIN means that a rename raced with a link's `..`.
    let opened = (0..8).map(|_| open()).find(|opened| !matches!(opened, Err(Errno::AGAIN)));
    Ok(opened.unwrap_or(Err(Errno::AGAIN))?.into())
}

fn content_type(name: &Path) -> String {
    let own = TYPES.iter().find(|(known, _)| name.extension().is_some_and(|ending| ending.eq_ignore_ascii_case(known)));
    match own
        .map(|(_, kind)| *kind)
        .or_else(|| mime_guess::from_path(name).first_raw())
        .unwrap_or("application/octet-stream")
    {
        // An HTML page can declare its own character set, which a header would overrule.
        kind if kind.starts_with("text/") && kind != "text/html" => format!("{kind}; charset=utf-8"),
        kind => kind.to_owned(),
    }
}

impl Variant {
    fn read(file: File, coding: Option<&'static str>, kind: &str, site: &Files) -> io::Result<Self> {
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(if metadata.is_dir() { Errno::ISDIR } else { Errno::NXIO }.into());
        }
        let size = metadata.len();
        let mut bytes = vec![0; if size <= SMALL_FILE { size as usize } else { 0 }];
        let content = if size <= SMALL_FILE && file.read_exact_at(&mut bytes, 0).is_ok() {
            Content::Memory(bytes.into())
        } else {
            Content::Disk { file: Arc::new(file), identity: (metadata.dev(), metadata.ino()) }
        };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let modified = SystemTime::UNIX_EPOCH + Duration::from_secs(now.min(metadata.mtime().max(0) as u64));
        // No inode in it, so that every node of a mirror gives the same tag.
        let etag = format!("\"{:x}.{:x}-{size:x}{}\"", metadata.mtime(), metadata.mtime_nsec(), coding.unwrap_or(""));
        let mut validators = format!("ETag: {etag}\r\nLast-Modified: {}\r\n", httpdate::fmt_http_date(modified));
        let mut description = format!("Content-Type: {kind}\r\nAccept-Ranges: bytes\r\n");
        if let Some(value) = &site.cache_control {
            let _ = write!(validators, "Cache-Control: {value}\r\n");
        }
        if site.precompressed {
            validators.push_str("Vary: Accept-Encoding\r\n");
        }
        if let Some(coding) = coding {
            let _ = write!(description, "Content-Encoding: {coding}\r\n");
        }
        Ok(Self { coding, size, modified, etag, validators, description, content })
    }
}

impl Found {
    pub fn open_files(&self) -> impl Iterator<Item = &Arc<File>> {
        let variants = if let Self::File(variants) = self { &variants[..] } else { &[] };
        variants.iter().filter_map(|variant| match &variant.content {
            Content::Disk { file, .. } => Some(file),
            Content::Memory(_) => None,
        })
    }

    /// What a bare `ringbolt serve` answers with.
    pub fn welcome() -> Self {
        const PAGE: &str = include_str!("welcome.html");
        Self::File(vec![Variant {
            coding: None,
            size: PAGE.len() as u64,
            modified: SystemTime::UNIX_EPOCH,
            etag: String::new(),
            validators: "Cache-Control: no-store\r\n".into(),
            description: "Content-Type: text/html; charset=utf-8\r\n".into(),
            content: Content::Memory(PAGE.as_bytes().into()),
        }])
    }
}
