//! The messages of the control socket. A client sends one line of JSON, and the server answers with one and closes.
//!
//! The two ends may be different releases. Fields and commands may be added to a version, and unknown fields are
//! ignored.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::connections::Query;

const VERSION: u32 = 1;
const MAX_REQUEST: u64 = 4096;

#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Request {
    Status,
    Connections(Query),
    Close(Query),
    Reload,
    Upgrade,
    Drain { backend: String },
    Enable { backend: String },
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Ok(Value),
    Error(String),
    /// An upgrade has replaced this process, so the client must connect again.
    Retry(Retry),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Retry {
    pub pid: u32,
}

/// The result of a command that changes the server.
#[derive(Serialize, Deserialize)]
pub struct Done {
    pub message: String,
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    body: T,
}

impl Reply {
    pub fn of(result: Result<impl Serialize>) -> Self {
        match result.and_then(|value| Ok(serde_json::to_value(value)?)) {
            Ok(value) => Self::Ok(value),
            Err(error) => Self::Error(format!("{error:#}")),
        }
    }

    pub fn done(message: String) -> Self {
        Self::of(Ok(Done { message, warnings: Vec::new() }))
    }
}

pub fn encode(body: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&Versioned { version: VERSION, body })?;
    line.push(b'\n');
    Ok(line)
}

pub fn read_request(client: impl Read) -> Result<Request> {
    let mut line = Vec::new();
    BufReader::new(client.take(MAX_REQUEST)).read_until(b'\n', &mut line).context("cannot read the request")?;
    ensure!(line.ends_with(b"\n"), "a request is one line of JSON, of at most {MAX_REQUEST} bytes");
    let Versioned::<Value> { version, body } = serde_json::from_slice(&line).context("the request makes no sense")?;
    ensure!(version == VERSION, "the server speaks control version {VERSION}, not {version}: use its own program");
    serde_json::from_value(body).context("the server does not know this request")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As the first release with a control socket sends it. This text must never be edited.
    const VERSION_1: &str = "{\"version\":1,\"command\":\"drain\",\"backend\":\"127.0.0.1:80\"}\n";

    #[test]
    fn version_1_is_read_and_a_later_one_refused() {
        assert_eq!(encode(&read_request(VERSION_1.as_bytes()).unwrap()).unwrap(), VERSION_1.as_bytes());
        let later = VERSION_1.replace(":1,", ":2,");
        assert!(read_request(later.as_bytes()).err().unwrap().to_string().contains("version 1, not 2"));
        assert!(read_request(std::io::repeat(b' ')).is_err());
    }

    proptest::proptest! {
        #![proptest_config(crate::sys::testing::seeded(2000))]

        #[test]
        fn a_damaged_request_never_becomes_another_command(at in 0..VERSION_1.len(), byte: u8) {
            let mut text = VERSION_1.as_bytes().to_vec();
            text[at] = byte;
            assert!(matches!(read_request(&text[..]), Ok(Request::Drain { .. }) | Err(_)));
        }
    }
}
