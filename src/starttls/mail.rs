//! The commands that come before TLS in SMTP (RFC 3207), IMAP (RFC 9051, section 6.2.1) and POP3 (RFC 2595).

use super::step::{Answer, Step};
use crate::config::Starttls;

const MAX_LINE: usize = 1024;
const MAX_GREETING: usize = 8 << 10;
const IMAP_CAPABILITIES: &str = "CAPABILITY IMAP4rev1 STARTTLS LOGINDISABLED";

pub(super) fn greeting(protocol: Starttls, host: &str) -> String {
    match protocol {
        Starttls::Smtp => format!("220 {host} ESMTP\r\n"),
        Starttls::Imap => format!("* OK [{IMAP_CAPABILITIES}] Ready\r\n"),
        Starttls::Pop3 => "+OK Ready\r\n".into(),
        Starttls::Postgres => String::new(),
    }
}

/// Returns `None` until the first line is whole.
pub(super) fn answer(protocol: Starttls, host: &str, input: &[u8]) -> Option<Answer> {
    let Some(end) = input.iter().take(MAX_LINE).position(|&byte| byte == b'\n') else {
        let step = Step::Refuse("its command is too long");
        return (input.len() >= MAX_LINE).then_some(Answer { taken: 0, reply: Vec::new(), step });
    };
    let line = String::from_utf8_lossy(&input[..end]);
    let mut words = line.split_ascii_whitespace();
    let tag = (protocol == Starttls::Imap).then(|| words.next().unwrap_or_default());
    let command = words.next().unwrap_or_default().to_ascii_uppercase();
    let has_arguments = words.next().is_some();
    let (reply, step) = match tag {
        Some(tag) => imap(tag, &command, has_arguments),
        None if protocol == Starttls::Smtp => smtp(host, &command, has_arguments),
        None => pop3(&command, has_arguments),
    };
    Some(Answer { taken: end + 1, reply: (reply + "\r\n").into(), step })
}

fn smtp(host: &str, command: &str, has_arguments: bool) -> (String, Step) {
    match command {
        "EHLO" => (format!("250-{host}\r\n250 STARTTLS"), Step::Continue),
        "HELO" => (format!("250 {host}"), Step::Continue),
        "NOOP" | "RSET" => ("250 2.0.0 OK".into(), Step::Continue),
        "STARTTLS" if has_arguments => ("501 5.5.4 STARTTLS takes no parameters".into(), Step::Continue),
        "STARTTLS" => ("220 2.0.0 Ready to start TLS".into(), Step::StartTls),
        "QUIT" => ("221 2.0.0 Bye".into(), Step::Quit),
        _ => ("530 5.7.0 Must issue a STARTTLS command first".into(), Step::Continue),
    }
}

fn imap(tag: &str, command: &str, has_arguments: bool) -> (String, Step) {
    let is_tag_byte = |byte: u8| byte.is_ascii_graphic() && !b"(){%*\"\\+".contains(&byte);
    match (command, has_arguments) {
        _ if !(1..=64).contains(&tag.len()) || !tag.bytes().all(is_tag_byte) => {
            ("* BAD A command begins with a tag".into(), Step::Continue)
        }
        ("CAPABILITY", false) => (format!("* {IMAP_CAPABILITIES}\r\n{tag} OK Done"), Step::Continue),
        ("NOOP", false) => (format!("{tag} OK Done"), Step::Continue),
        ("STARTTLS", false) => (format!("{tag} OK Begin TLS now"), Step::StartTls),
        ("LOGOUT", false) => (format!("* BYE Logging out\r\n{tag} OK Done"), Step::Quit),
        ("LOGIN" | "AUTHENTICATE", _) => (format!("{tag} NO [PRIVACYREQUIRED] Use STARTTLS first"), Step::Continue),
        _ => (format!("{tag} BAD Use STARTTLS first"), Step::Continue),
    }
}

fn pop3(command: &str, has_arguments: bool) -> (String, Step) {
    match (command, has_arguments) {
        ("CAPA", false) => ("+OK\r\nSTLS\r\n.".into(), Step::Continue),
        ("STLS", false) => ("+OK Begin TLS now".into(), Step::StartTls),
        ("QUIT", false) => ("+OK Bye".into(), Step::Quit),
        _ => ("-ERR Use STLS first".into(), Step::Continue),
    }
}

/// What a backend has begun with.
#[derive(Debug, PartialEq, Eq)]
pub enum Greeting {
    Incomplete,
    /// This many bytes are to be dropped, since the client has had our greeting. A refusal has none, so the client sees it.
    Drop(usize),
    Unknown,
}

pub fn read_greeting(protocol: Starttls, input: &[u8]) -> Greeting {
    let mut length = 0;
    let within_limit = &input[..input.len().min(MAX_GREETING)];
    for line in within_limit.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n")) {
        length += line.len();
        let starts = |start: &str| line.get(..start.len()).is_some_and(|it| it.eq_ignore_ascii_case(start.as_bytes()));
        let (good, bad): (&[&str], &[&str]) = match protocol {
            Starttls::Smtp if starts("220-") => continue,
            Starttls::Smtp => (&["220"], &["4", "5"]),
            Starttls::Imap => (&["* OK", "* PREAUTH"], &["* BYE"]),
            Starttls::Pop3 | Starttls::Postgres => (&["+OK"], &["-ERR"]),
        };
        return match [good, bad].map(|list| list.iter().copied().any(starts)) {
            [true, _] => Greeting::Drop(length),
            [_, true] => Greeting::Drop(length - line.len()),
            _ => Greeting::Unknown,
        };
    }
    if input.len() < MAX_GREETING { Greeting::Incomplete } else { Greeting::Unknown }
}
