//! The paths that a careless backend may take a request's path for. A guard holds for all of them.

use percent_encoding::percent_decode;

use super::path::{self, Ambiguous};

/// Each proxy in front of an application may decode a path once more.
const MAX_DECODINGS: usize = 3;
/// No real script lies below more folders with a dot in their names.
const MAX_SCRIPTS: usize = 16;

/// Returns `path` without what backends overlook: letter case, a final slash, and dots and blanks around a segment.
///
/// `path` has its escapes decoded. The root becomes empty.
pub fn fold(path: &[u8]) -> String {
    let mut folded = String::with_capacity(path.len());
    for segment in path.split(|&byte| byte == b'/') {
        let is_blank =
            |letter: char| letter.is_whitespace() || letter.is_control() || matches!(letter, '\u{feff}' | '\u{fffd}');
        let text = String::from_utf8_lossy(segment);
        let text = text.trim_start_matches(is_blank).trim_end_matches(|letter| letter == '.' || is_blank(letter));
        if text.is_empty() {
            continue;
        }
        folded.push('/');
        if text.is_ascii() {
            folded.extend(text.chars().map(|letter| letter.to_ascii_lowercase()));
        } else {
            // Upper case comes first, since it maps the long s and the dotless i to ASCII.
            folded.extend(text.chars().flat_map(char::to_uppercase).filter_map(|letter| letter.to_lowercase().next()));
        }
    }
    folded
}

/// Returns each whole path that `path` may be read as, folded.
pub fn of(path: &str) -> Result<Vec<String>, Ambiguous> {
    if path::is_plain(path) {
        return Ok(vec![fold(path.as_bytes())]);
    }
    // A URL parser takes what follows two slashes for a host.
    let separators = ['/', '\\'];
    let after_host = path.get(1..).and_then(|rest| rest.strip_prefix(separators)).map(|rest| {
        let rest = rest.trim_start_matches(separators);
        &rest[rest.find(separators).unwrap_or(rest.len())..]
    });
    let mut spellings = Vec::new();
    for mut reading in
        path::readings(path)?.into_iter().chain(after_host.map(path::readings).transpose()?.into_iter().flatten())
    {
        for decodings in 1.. {
            // A backend that decodes before it splits the target takes these for the start of the query.
            let before_query = reading.split(|byte| b"?#".contains(byte)).next().unwrap_or_default();
            spellings.extend([fold(&reading), fold(before_query)]);
            if has_parent_segment(&reading) {
                return Err(Ambiguous);
            }
            if percent_decode(&reading).count() == reading.len() {
                break;
            }
            if decodings > MAX_DECODINGS {
                return Err(Ambiguous);
            }
            reading = path::lenient_reading(&reading)?;
        }
    }
    spellings.sort_unstable();
    spellings.dedup();
    Ok(spellings)
}

/// Windows reads two dots with a blank after them as the parent folder.
fn has_parent_segment(path: &[u8]) -> bool {
    path.split(|byte| b"/?#".contains(byte)).any(|segment| segment.trim_ascii() == b"..")
}

/// Returns the shorter paths that a backend may serve for a folded one.
///
/// These are a script that the path goes on after, the path without a format such as `.json`, and an index's folder.
pub fn stems(path: &str) -> impl Iterator<Item = &str> {
    let (folder, name) = path.rsplit_once('/').unwrap_or_default();
    let dots = [name.find('.'), name.rfind('.')].into_iter().flatten().filter(|&dot| dot > 0);
    let without_format = dots.map(|dot| &path[..folder.len() + 1 + dot]);
    scripts(path).chain(without_format).chain(name.starts_with("index.").then_some(folder))
}

/// Returns the beginnings of a folded path that look like a script, such as `/login.php` of `/login.php/x`.
pub fn scripts(path: &str) -> impl Iterator<Item = &str> {
    let beginnings = path.match_indices('/').map(|(end, _)| &path[..end]);
    let is_script = |beginning: &&str| {
        let name = beginning.rsplit('/').next().unwrap_or_default();
        name.rsplit_once('.').is_some_and(|(stem, ending)| !stem.is_empty() && !ending.starts_with(char::is_numeric))
    };
    beginnings.filter(is_script).take(MAX_SCRIPTS)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn may_be(path: &str, guarded: &str) -> bool {
        of(path).map_or(true, |all| all.iter().any(|path| path == guarded || stems(path).any(|stem| stem == guarded)))
    }

    #[test]
    fn a_path_is_found_in_each_of_its_spellings_and_no_other() {
        let same = "/ADMIN /admin/ /admin. /admin%20 /%20admin /admin%09 /admin%a0 /admin%c2%85 /%2561dmin /admin%3fx \
                    /admin%23x /admin;x /admin%253bx //admin /adm%C4%B1n /ADM%C4%B0N /admin.json /admin.tar.gz \
                    /admin/index.php /x/%252e%252e/admin /x/..%20/admin /%2525252561dmin /%5cadmin /admin%2500 //x/admin /\\x/admin";
        for path in same.split_whitespace() {
            assert!(may_be(path, "/admin"), "{path}");
        }
        for path in ["/administration", "/x/admin", "/.admin", "/admin-x.js", "/100%25", "/a...b/%2520"] {
            assert!(!may_be(path, "/admin"), "{path}");
        }
        assert!(may_be("/login.PHP/x.css", "/login.php"));
    }

    proptest! {
        #![proptest_config(crate::sys::testing::seeded(2000))]

        #[test]
        fn a_spelling_is_folded_for_good(path in "(/(a|B|é|\\.|%25|%2e|%2f|2e|%20|%ff|%3f|;){0,5}){1,4}") {
            for spelling in of(&path).unwrap_or_default() {
                prop_assert_eq!(&fold(spelling.as_bytes()), &spelling);
                prop_assert!(stems(&spelling).all(|stem| spelling.starts_with(stem)));
            }
        }
    }
}
