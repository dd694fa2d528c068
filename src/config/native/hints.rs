//! Rewords the errors of `toml` and serde so that they say what to write instead.

use super::error::ConfigError;

const ARRAYS: [&str; 2] = ["listener", "listener.route"];
const TABLES: [&str; 6] = ["admin", "timeouts", "limits", "sessions", "log", "ocsp"];
/// Below this Jaro-Winkler similarity, a name is no likely misspelling of another.
const MIN_SIMILARITY: f64 = 0.75;

pub fn explain(error: &toml::de::Error, text: &str) -> ConfigError {
    wrong_brackets(text).unwrap_or_else(|| ConfigError {
        span: error.span(),
        cause: nearest_name(error.message()).unwrap_or_else(|| error.message().into()),
    })
}

/// The parser's own error for such a header speaks of maps and sequences, and may point at another line.
fn wrong_brackets(text: &str) -> Option<ConfigError> {
    let mut start = 0;
    for line in text.split_inclusive('\n') {
        let span = start..start + line.len();
        start = span.end;
        let header: String = line.split('#').next().unwrap_or_default().split_whitespace().collect();
        let name = header.trim_matches(['[', ']']);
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
fn nearest_name(message: &str) -> Option<String> {
    let (complaint, known) = message.rsplit_once("`, expected ")?;
    let wrong = complaint.strip_prefix("unknown field `").or_else(|| complaint.strip_prefix("unknown variant `"))?;
    let wrong: String = wrong.chars().take(64).collect::<String>().to_lowercase();
    let scored = known.split('`').skip(1).step_by(2).map(|name| (strsim::jaro_winkler(&wrong, name), name));
    let (similarity, nearest) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (similarity >= MIN_SIMILARITY).then(|| format!("{complaint}`: did you mean `{nearest}`?"))
}
