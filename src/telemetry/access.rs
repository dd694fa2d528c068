//! Writes the access log, with one line for each connection and each request. Values may come from clients, so they are
//! escaped. Lines are queued, so the caller never waits.

use std::fmt::Write as _;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use arc_swap::ArcSwapOption;
use serde_json::Value;

use super::queue::Queue;
use super::whole_lines::WholeLines;
use crate::config::AccessFormat;

static QUEUE: OnceLock<Queue<Vec<u8>>> = OnceLock::new();
static FILE: ArcSwapOption<File> = ArcSwapOption::const_empty();

/// Only the control thread calls this.
pub fn set_file(file: Option<Arc<File>>) -> io::Result<()> {
    if file.is_some() && QUEUE.get().is_none() {
        let mut writer = WholeLines::new();
        let _ = QUEUE.set(Queue::start("access", move |lines: &[Vec<u8>]| match &*FILE.load() {
            Some(file) => writer.append(file.as_fd(), &lines.concat()),
            None => 0,
        })?);
    }
    FILE.store(file);
    Ok(())
}

pub fn flush() {
    if let Some(queue) = QUEUE.get() {
        queue.flush();
    }
}

pub fn write(format: AccessFormat, fields: &[(&str, Value)]) {
    if let Some(queue) = QUEUE.get() {
        queue.push(line(format, SystemTime::now(), fields).into_bytes());
    }
}

fn line(format: AccessFormat, time: SystemTime, fields: &[(&str, Value)]) -> String {
    let time = humantime::format_rfc3339_millis(time);
    let mut line = String::with_capacity(384);
    let _ = match format {
        AccessFormat::Text => write!(line, "time={time}"),
        AccessFormat::Json => write!(line, "{{\"time\":\"{time}\""),
    };
    let is_plain =
        |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_graphic() && !b"\"\\=".contains(&b));
    for (name, value) in fields {
        let _ = match (format, value) {
            (AccessFormat::Text, Value::Null) => write!(line, " {name}=-"),
            (AccessFormat::Text, Value::String(text)) if is_plain(text) => write!(line, " {name}={text}"),
            (AccessFormat::Text, _) => write!(line, " {name}={}", ascii(value)),
            (AccessFormat::Json, _) => write!(line, ",\"{name}\":{}", ascii(value)),
        };
    }
    line + if format == AccessFormat::Json { "}\n" } else { "\n" }
}

/// Writes JSON in printable ASCII only, since some readers take other characters for line breaks.
fn ascii(value: &Value) -> String {
    let mut text = String::new();
    for unit in value.to_string().encode_utf16() {
        match unit {
            0x20..0x7f => text.push(unit as u8 as char),
            _ => drop(write!(text, "\\u{unit:04x}")),
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn client_text_cannot_forge_a_line_or_a_field() {
        let forged = "x\n\u{2028} status=200\"";
        let fields = [("path", Value::from(forged)), ("status", 404.into()), ("name", Value::Null)];
        let text = line(AccessFormat::Text, SystemTime::UNIX_EPOCH, &fields);
        assert_eq!(text, "time=1970-01-01T00:00:00.000Z path=\"x\\n\\u2028 status=200\\\"\" status=404 name=-\n");
        let json: Value = serde_json::from_str(&line(AccessFormat::Json, SystemTime::UNIX_EPOCH, &fields)).unwrap();
        assert_eq!((json["path"].as_str(), json["status"].as_u64()), (Some(forged), Some(404)));
    }
}
