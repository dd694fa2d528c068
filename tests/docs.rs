//! The docs name every key, and only pages that exist.

use std::fs;
use std::path::{Path, PathBuf};

fn files(folder: &Path, ending: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let found = entries.flat_map(|path| if path.is_dir() { files(&path, ending) } else { vec![path] });
    found.filter(|path| path.extension().is_some_and(|found| found == ending)).collect()
}

fn text_of(folder: &str, ending: &str) -> String {
    files(Path::new(folder), ending).iter().map(|path| fs::read_to_string(path).unwrap()).collect()
}

#[test]
fn every_configuration_key_is_documented() {
    let docs = text_of("docs", "md");
    let schema = fs::read_to_string("src/config/native/schema.rs").unwrap();
    let fields = schema.lines().filter_map(|line| line.trim().trim_start_matches("pub ").split_once(": "));
    let keys: Vec<&str> =
        fields.map(|(key, _)| key).filter(|key| key.chars().all(|c| c.is_alphanumeric() || c == '_')).collect();
    assert!(keys.contains(&"shards") && keys.contains(&"client_ca"), "{keys:?}");
    for key in keys {
        let forms =
            [format!("`{key}`"), format!(".{key}`"), format!("`{key}."), format!("{key} = "), format!("{key}]")];
        assert!(forms.iter().any(|form| docs.contains(form)), "{key} is not in docs/");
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
