//! Finds what a path names below a root. This waits for the disk, so no shard calls it.

use std::ffi::OsStr;

use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustix::io::Errno;

use super::confine::Root;
use super::secrets::Secrets;
use super::version::FileVersion;
use super::watch::WatchedFile;
use crate::config::Files;
use crate::http::{Fields, StatusCode};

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
    Nothing(StatusCode),
    /// Our own fault, which the operator should hear of.
    Trouble(StatusCode, String),
}

pub struct Variant {
    pub coding: Option<&'static str>,
    pub size: u64,
    /// This is in whole seconds, and never in the future.
    pub modified: SystemTime,
    pub etag: String,
    /// The fields for every reply, 304 included.
    pub validators: Fields,
    /// The fields for a reply that stands for the content.
    pub description: Fields,
    pub content: Content,
}

pub enum Content {
    Memory(Arc<[u8]>),
    Disk { file: Arc<WatchedFile>, version: FileVersion, path: Arc<Path> },
}

pub fn lookup(site: &Files, secrets: &Secrets, path: &[u8]) -> Found {
    let root = match Root::open(&site.root, secrets) {
        Ok(root) => root,
        Err(error) => {
            return Found::Trouble(
                StatusCode::SERVICE_UNAVAILABLE,
                format!("cannot open {}: {error}", site.root.display()),
            );
        }
    };
    let is_index = path.is_empty() || path.ends_with(b"/");
    let name = [path, if is_index { b"index.html" } else { b"" }].concat();
    let plain_name = Path::new(OsStr::from_bytes(&name));
    let kind = content_type(plain_name);
    let variant = |coding, suffix: &str| {
        let (file, path) = root.open_file(OsStr::from_bytes(&[&name, suffix.as_bytes()].concat()).as_ref())?;
        Variant::read(file, path, coding, &kind, site)
    };
    // Browsers show a compressed SVG only if it is labelled so.
    let own_coding = plain_name.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("svgz")).then_some("gzip");
    match variant(own_coding, "") {
        Ok((plain, modified)) => {
            let siblings = CODINGS.iter().filter(|_| site.precompressed && own_coding.is_none());
            let siblings = siblings.filter_map(|&(coding, suffix)| variant(Some(coding), suffix).ok());
            // An older sibling was made from what the file used to hold.
            let current = siblings.filter(|(_, time)| *time >= modified).map(|(sibling, _)| sibling);
            Found::File(std::iter::once(plain).chain(current).collect())
        }
        Err(error) => match Errno::from_io_error(&error).unwrap_or(Errno::IO) {
            Errno::ISDIR if !is_index => Found::Folder,
            Errno::ACCESS | Errno::PERM => Found::Nothing(StatusCode::FORBIDDEN),
            // XDEV is a link that leaves the root; NXIO, whatever is not a regular file.
            Errno::NOENT
            | Errno::NOTDIR
            | Errno::ISDIR
            | Errno::XDEV
            | Errno::LOOP
            | Errno::NXIO
            | Errno::NAMETOOLONG => Found::Nothing(StatusCode::NOT_FOUND),
            errno => {
                let is_passing = matches!(errno, Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::AGAIN);
                let status =
                    if is_passing { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::INTERNAL_SERVER_ERROR };
                Found::Trouble(
                    status,
                    format!("cannot read {:?} in {}: {error}", OsStr::from_bytes(&name), site.root.display()),
                )
            }
        },
    }
}

pub fn content_type(name: &Path) -> String {
    let own = TYPES.iter().find(|(known, _)| name.extension().is_some_and(|ending| ending.eq_ignore_ascii_case(known)));
    match own
        .map(|(_, kind)| *kind)
        .or_else(|| mime_guess::from_path(name).first_raw())
        .unwrap_or("application/octet-stream")
    {
        // These can declare their own character set, which a header would overrule.
        kind @ ("text/html" | "text/css") => kind.to_owned(),
        "text/xml" => "application/xml".to_owned(),
        kind if kind.starts_with("text/") => format!("{kind}; charset=utf-8"),
        kind => kind.to_owned(),
    }
}

impl Variant {
    /// Also returns the exact time of the last modification.
    fn read(
        file: File,
        path: PathBuf,
        coding: Option<&'static str>,
        kind: &str,
        site: &Files,
    ) -> io::Result<(Self, (i64, u32))> {
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(if metadata.is_dir() { Errno::ISDIR } else { Errno::NXIO }.into());
        }
        let file = WatchedFile::new(file);
        if metadata.len() > SMALL_FILE {
            file.watch(&path);
        }
        let (version, bytes) = read_one_version(&file)?;
        let size = version.size;
        let (seconds, nanoseconds) = version.modified;
        let content = match bytes {
            Some(bytes) => Content::Memory(bytes.into()),
            None => Content::Disk { file: Arc::new(file), version, path: path.into() },
        };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let modified = SystemTime::UNIX_EPOCH + Duration::from_secs(now.min(seconds.max(0) as u64));
        // No inode in it, so that every node of a mirror gives the same tag.
        let etag = format!("\"{seconds:x}.{nanoseconds:x}-{size:x}{}\"", coding.unwrap_or(""));
        let mut validators = Fields::default();
        validators.push("ETag", &etag);
        validators.push("Last-Modified", httpdate::fmt_http_date(modified));
        if let Some(value) = &site.cache_control {
            validators.push("Cache-Control", value);
        }
        if site.precompressed {
            validators.push("Vary", "Accept-Encoding");
        }
        let mut description = Fields::default();
        description.push("Content-Type", kind);
        description.push("Accept-Ranges", "bytes");
        if let Some(coding) = coding {
            description.push("Content-Encoding", coding);
        }
        Ok((Self { coding, size, modified, etag, validators, description, content }, version.modified))
    }
}

/// Returns the contents too if the file is small. A file that is being written is tried a few times.
fn read_one_version(file: &File) -> io::Result<(FileVersion, Option<Vec<u8>>)> {
    let read = |version: &FileVersion| {
        let mut bytes = (version.size <= SMALL_FILE).then(|| vec![0; version.size as usize])?;
        file.read_exact_at(&mut bytes, 0).ok().map(|()| bytes)
    };
    let mut version = FileVersion::of(file)?;
    for _ in 0..5 {
        version.settle();
        let bytes = read(&version);
        let before = std::mem::replace(&mut version, FileVersion::of(file)?);
        if before == version {
            return Ok((version, bytes));
        }
    }
    // It is left to the download, which is cut off if the file changes again.
    Ok((version, None))
}

impl Found {
    pub fn open_files(&self) -> impl Iterator<Item = &Arc<WatchedFile>> {
        let variants = if let Self::File(variants) = self { &variants[..] } else { &[] };
        variants.iter().filter_map(|variant| match &variant.content {
            Content::Disk { file, .. } => Some(file),
            Content::Memory(_) => None,
        })
    }

    /// Whether a file that is held open has been written to since the lookup.
    pub fn is_stale(&self) -> bool {
        let Self::File(variants) = self else { return false };
        variants.iter().any(|variant| match &variant.content {
            Content::Disk { file, version, .. } => FileVersion::of(file).as_ref() != Ok(version),
            Content::Memory(_) => false,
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
            validators: [("Cache-Control", "no-store")].into_iter().collect(),
            description: [("Content-Type", "text/html; charset=utf-8")].into_iter().collect(),
            content: Content::Memory(PAGE.as_bytes().into()),
        }])
    }
}
