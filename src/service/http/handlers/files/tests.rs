use std::os::unix::fs::symlink;

use super::reply::{self, Body};
use crate::config::Files;
use crate::file_store::{Found, lookup};
use crate::http::http1::{self, Head, RequestHead};
use crate::http::path::FilePath;
use crate::http::{Request, StatusCode};

struct Site {
    _folder: tempfile::TempDir,
    files: Files,
}

fn site() -> Site {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().join("www");
    for name in [
        "a.txt",
        "a.txt.gz",
        "a.txt.br",
        "d\\ é/index.html",
        ".well-known/x",
        ".git/config",
        "../secret",
        "..data/page",
    ] {
        std::fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
        std::fs::write(root.join(name), "0123456789").unwrap();
    }
    symlink("a.txt", root.join("inside")).unwrap();
    symlink(root.join("a.txt"), root.join("absolute-inside")).unwrap();
    symlink(".git", root.join("uncovers")).unwrap();
    symlink("..data/page", root.join("mounted")).unwrap();
    symlink("../secret", root.join("up")).unwrap();
    symlink(folder.path().join("secret"), root.join("absolute")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, root.join("fifo"), rustix::fs::Mode::RWXU).unwrap();
    Site { _folder: folder, files: Files { root, cache_control: None, precompressed: true, fallback: None } }
}

/// Returns the status, the range of the file that follows the head, and the head.
fn get(site: &Site, target: &str, headers: &str) -> (u16, Option<std::ops::Range<u64>>, String) {
    let parsed = RequestHead::parse(format!("GET {target} HTTP/1.1\r\nHost: x\r\n{headers}\r\n\r\n").as_bytes());
    let found = parsed.map(Option::unwrap).and_then(|(RequestHead { request, .. }, _)| {
        Ok((lookup(&site.files, &Default::default(), FilePath::parse(&request.target)?.relative()), request))
    });
    let (found, request) = found.unwrap_or_else(|status| (Found::Nothing(status), Request::default()));
    let (response, body) = reply::answer(&request, &request.target, &found);
    let mut head = Vec::new();
    http1::write_response(&response, request.version, true, &mut head);
    (
        response.status.as_u16(),
        if let Body::File(_, range) = body { Some(range) } else { None },
        String::from_utf8(head).unwrap(),
    )
}

#[test]
fn only_visible_regular_files_below_the_root_are_found() {
    let site = site();
    for (code, targets) in [
        (200, "/a.txt //a.txt?x /./inside /absolute-inside /mounted https://h/a.txt /.well-known/x /d%5C%20%C3%A9/"),
        (404, "/ /uncovers/config /..data/page /up /absolute /fifo /.git/config /%2egit/config /a.txt/ /nothing"),
        (400, "/../secret /%2e%2e%2fsecret /a.txt%00 *"),
    ] {
        for target in targets.split(' ') {
            assert_eq!(get(&site, target, "").0, code, "{target}");
        }
    }
    assert!(matches!(lookup(&site.files, &Default::default(), b"../secret"), Found::Nothing(StatusCode::NOT_FOUND)));
}

#[test]
fn a_redirect_stays_on_this_host_and_in_its_header() {
    let head = get(&site(), "//d\\%20é?a=%0d%0a\"", "").2;
    assert!(head.contains("\r\nLocation: /d%5C%20%C3%A9/?a=%0d%0a%22\r\n"), "{head}");
}

#[test]
fn conditions_and_ranges_follow_the_rfc() {
    let site = site();
    let head = get(&site, "/a.txt", "").2;
    let header = |name: &str| head.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    let (tag, date, long_ago) = (header("ETag: "), header("Last-Modified: "), "Sat, 01 Jan 2000 00:00:00 GMT");
    for (headers, code, part) in [
        (format!("If-None-Match: \"x\", W/{tag}"), 304, None),
        (format!("If-None-Match: \"x\"\r\nIf-Modified-Since: {date}"), 200, Some(0..10)),
        (format!("If-Modified-Since: {long_ago}"), 200, Some(0..10)),
        (format!("If-Match: W/{tag}"), 412, None),
        (format!("If-Match: {tag}\r\nIf-Match: \"x\""), 200, Some(0..10)),
        (format!("If-None-Match: {tag}\r\nIf-None-Match: \"x\""), 304, None),
        (format!("If-Unmodified-Since: {long_ago}"), 412, None),
        (format!("Range: bytes=2-3\r\nIf-Range: {tag}"), 206, Some(2..4)),
        (format!("Range: bytes=-99\r\nIf-Range: {date}"), 206, Some(0..10)),
        (format!("Range: bytes=2-3\r\nIf-Range: {long_ago}"), 200, Some(0..10)),
        ("Range: bytes=0-1,4-5".into(), 200, Some(0..10)),
        ("Range: bytes=10-".into(), 416, None),
    ] {
        let (status, range, _) = get(&site, "/a.txt", &headers);
        assert_eq!((status, range), (code, part), "{headers}");
    }
}

#[test]
fn the_best_accepted_sibling_is_chosen() {
    let site = site();
    for (accepted, coding) in [
        ("gzip, br", Some("br")),
        ("GZIP, br;q=0.5", Some("gzip")),
        ("*, br;q=0", Some("gzip")),
        ("zstd", None),
        ("identity, gzip;q=0.1", None),
    ] {
        let head = get(&site, "/a.txt", &format!("Accept-Encoding: {accepted}")).2;
        assert_eq!(head.lines().find_map(|line| line.strip_prefix("Content-Encoding: ")), coding, "{accepted}");
        assert!(head.contains("Vary: Accept-Encoding") && head.contains("Content-Type: text/plain"));
    }
}

#[test]
fn a_sibling_older_than_its_file_is_not_served() {
    let site = site();
    for (name, milliseconds) in [("a.txt", 1500), ("a.txt.br", 1499), ("a.txt.gz", 1500)] {
        let time = std::time::SystemTime::UNIX_EPOCH + std::time::Duration::from_millis(milliseconds);
        std::fs::File::open(site.files.root.join(name)).unwrap().set_modified(time).unwrap();
    }
    assert!(get(&site, "/a.txt", "Accept-Encoding: br, gzip").2.contains("Content-Encoding: gzip"));
}

#[test]
fn packages_and_video_segments_have_their_present_types() {
    let site = site();
    for (name, kind) in [
        ("a.RPM", "application/x-rpm"),
        ("a.ts", "video/mp2t"),
        ("a.mp4", "video/mp4"),
        ("a.xml", "application/xml"),
        ("a.svgz", "image/svg+xml"),
    ] {
        std::fs::write(site.files.root.join(name), "x").unwrap();
        assert!(get(&site, &format!("/{name}"), "").2.contains(&format!("Content-Type: {kind}\r\n")), "{name}");
    }
    assert!(get(&site, "/a.svgz", "").2.contains("Content-Encoding: gzip"));
}
