//! Fills in `{client}`, `{host}` and `{request_id}` in the values of configured headers. Other braces are text.

use std::net::IpAddr;

use super::fields::Fields;

const NAMES: [&str; 3] = ["{client}", "{host}", "{request_id}"];

pub fn are_in(value: &str) -> bool {
    NAMES.iter().any(|name| value.contains(name))
}

/// None of the values can hold a brace or a line break.
pub fn fill(rules: &Fields, client: IpAddr, host: &str, request_id: &str) -> Fields {
    let client = client.to_string();
    let fill = |value: &[u8]| {
        let values = NAMES.iter().zip([&client, host, request_id]);
        values.fold(String::from_utf8_lossy(value).into_owned(), |text, (name, value)| text.replace(name, value))
    };
    rules.iter().map(|rule| (rule.name, fill(rule.value))).collect()
}
