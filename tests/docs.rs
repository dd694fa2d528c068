//! The docs name every key, and only pages that exist.

mod support;

use std::fs;
use std::path::{Path, PathBuf};

use support::Folder;

fn files(folder: &Path, ending: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let found = entries.flat_map(|path| if path.is_dir() { files(&path, ending) } else { vec![path] });
    found.filter(|path| path.extension().is_some_and(|found| found == ending)).collect()
}

fn text_of(folder: &str, ending: &str) -> String {
    files(Path::new(folder), ending).iter().map(|path| fs::read_to_string(path).unwrap()).collect()
}

fn quoted(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

#[test]
fn every_configuration_key_is_documented() {
    let folder = Folder::new();
    let docs = text_of("docs", "md");
    let sections = ["", "admin.", "timeouts.", "limits.", "sessions.", "log.", "ocsp."];
    let in_listener =
        ["x = 1", "health_check.x = 1", "backend_tls.x = 1", "certs = [{ x = 1 }]", "backends = [{ x = 1 }]"];
    let in_listener = in_listener.map(|line| format!("[[listener]]\n{line}"));
    for mistake in sections.map(|section| format!("{section}x = 1")).into_iter().chain(in_listener) {
        folder.write("wrong.toml", &mistake);
        let complaint = String::from_utf8(folder.command("check -c wrong.toml").output().unwrap().stderr).unwrap();
        for key in quoted(complaint.split_once("unknown field `x`, expected").expect(&complaint).1) {
            let forms =
                [format!("`{key}`"), format!(".{key}`"), format!("`{key}."), format!("{key} = "), format!(".{key}]]")];
            assert!(forms.iter().any(|form| docs.contains(form)), "{key} is not in docs/");
        }
    }
}

#[test]
fn every_link_leads_somewhere() {
    let anchor = |heading: &str| {
        heading
            .trim()
            .to_lowercase()
            .replace(' ', "-")
            .replace(|letter: char| letter != '-' && !letter.is_alphanumeric(), "")
    };
    for page in files(Path::new("docs"), "md").into_iter().chain(["README.md".into(), "SECURITY.md".into()]) {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_anchor = || {
                let text = fs::read_to_string(&target).unwrap();
                text.lines().any(|line| line.starts_with('#') && anchor(line.trim_start_matches('#')) == wanted)
            };
            assert!(target.exists() && (wanted.is_empty() || has_anchor()), "{}: {link}", page.display());
        }
    }
}
