//! Rewords the errors of `toml` and serde so that they say what to write instead.

use super::error::ConfigError;
use crate::config::nginx;
use crate::config::schema::process::File;

const ARRAYS: [&str; 2] = ["listener", "listener.route"];
const TABLES: [&str; 7] = ["acme", "admin", "timeouts", "limits", "sessions", "log", "ocsp"];
/// A longer list of names is no help to read.
const MAX_LISTED: usize = 12;
/// Below this Jaro-Winkler similarity, a name is no likely misspelling of another.
const MIN_SIMILARITY: f64 = 0.75;

pub fn explain(error: &toml::de::Error, text: &str) -> ConfigError {
    wrong_brackets(text).unwrap_or_else(|| ConfigError {
        span: error.span(),
        cause: better_message(error.message()).unwrap_or_else(|| error.message().into()),
    })
}

pub fn explain_included(error: &toml::de::Error) -> ConfigError {
    let cause = match error.message() {
        message
            if message.ends_with("expected `route`")
                || message.contains("expected a sequence") && message.contains("map") =>
        {
            "an included file holds only routes: start each with [[route]]".into()
        }
        message => better_message(message).unwrap_or_else(|| message.into()),
    };
    ConfigError { span: error.span(), cause }
}

/// The parser's own error for such a header speaks of maps and sequences, and may point at another line.
fn wrong_brackets(text: &str) -> Option<ConfigError> {
    let mut start = 0;
    for line in text.split_inclusive('\n') {
        let span = start..start + line.len();
        start = span.end;
        let header: String = line.split('#').next().unwrap_or_default().split_whitespace().collect();
        let name = header.trim_matches(['[', ']']);
        if ["route", "routes", "listener.routes"].contains(&name) && header.starts_with('[') {
            return Some(ConfigError::at(span)("write [[listener.route]], below its [[listener]]".into()));
        }
        if ARRAYS.contains(&name) && header == format!("[{name}]") {
            return Some(ConfigError::at(span)(format!("write [[{name}]], since there can be several")));
        }
        if TABLES.contains(&name) && header == format!("[[{name}]]") {
            return Some(ConfigError::at(span)(format!("write [{name}], since there is only one")));
        }
    }
    None
}

/// serde gives the known names only as text: "unknown field `a`, expected one of `b`, `c`".
fn better_message(message: &str) -> Option<String> {
    let (complaint, known) = message.rsplit_once("`, expected ")?;
    let wrong = complaint.strip_prefix("unknown field `").or_else(|| complaint.strip_prefix("unknown variant `"))?;
    let wrong: String = wrong.chars().take(64).collect::<String>().to_lowercase();
    let known: Vec<&str> = known.split('`').skip(1).step_by(2).collect();
    let is_key = complaint.starts_with("unknown field");
    if let Some(ours) = nginx::directive(&wrong).filter(|_| is_key) {
        return Some(format!("{complaint}`: it is nginx's, so write {ours}"));
    }
    if is_key && !known.contains(&wrong.as_str()) && is_top_level_key(&wrong) {
        return Some(format!("{complaint}`: it is a top-level key, so move it above the first [table]"));
    }
    let scored = known.iter().map(|name| (strsim::jaro_winkler(&wrong, name), name));
    let (similarity, nearest) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    if similarity >= MIN_SIMILARITY {
        return Some(format!("{complaint}`: did you mean `{nearest}`?"));
    }
    (is_key && known.len() > MAX_LISTED)
        .then(|| format!("{complaint}`: remove it, or look it up in docs/configuration.md"))
}

/// The schema is asked, so that there is no second list of keys to keep.
fn is_top_level_key(key: &str) -> bool {
    let alone = toml::Table::from_iter([(key.to_owned(), toml::Value::Boolean(true))]);
    let error = toml::from_str::<File>(&alone.to_string()).err();
    error.is_none_or(|error| !error.message().starts_with("unknown field"))
}
