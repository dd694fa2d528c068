//! Reads the head of an HTTP/1.x message from a raw connection.

use std::io::Read;

/// Returns `None` if the connection ends first. Nothing past the head is read.
pub fn read_head(peer: &mut impl Read) -> Option<String> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        let mut byte = [0];
        peer.read_exact(&mut byte).ok()?;
        head.extend(byte);
    }
    Some(String::from_utf8_lossy(&head).into_owned())
}

/// Returns the values of all the fields with this name.
pub fn values<'a>(head: &'a str, name: &str) -> Vec<&'a str> {
    let fields = head.lines().filter_map(|line| line.split_once(": "));
    fields.filter(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value).collect()
}

/// Returns zero if the head has no `Content-Length`.
pub fn content_length(head: &str) -> usize {
    values(head, "content-length").first().map_or(0, |length| length.parse().unwrap())
}
