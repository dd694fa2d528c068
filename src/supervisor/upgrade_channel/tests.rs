//! Version 1 as its first release writes it. These texts must never be edited.

use std::os::unix::net::UnixStream;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::protocol::{Answer, Commit, Message};
use crate::service::pause::state::{ConnectionState, Detached};

/// Each comes with this many descriptors.
const CONNECTIONS: [(&str, usize); 5] = [
    (include_str!("version-1/relay.json"), 2),
    (include_str!("version-1/download.json"), 2),
    (include_str!("version-1/idle.json"), 1),
    (include_str!("version-1/proxied.json"), 2),
    (include_str!("version-1/http2.json"), 3),
];
const MESSAGES: [&str; 3] = [
    r#"{"report":{"pid":7,"connections":1,
        "gauges":[[{"name":"ringbolt_connections_open","labels":[["shard","0"]]},1.0]],
        "increases":[[{"name":"ringbolt_probes_total","labels":[["shard","0"]]},2.0]],
        "backends":[{"address":"127.0.0.1:8000","open":1,"connects_ok":3,"connects_failed":0}]}}"#,
    r#"{"batch":3}"#,
    r#"{"predecessor":{"version":1}}"#,
];

fn assert_read_whole<T: Serialize + DeserializeOwned>(text: &str) {
    let read: T = serde_json::from_str(text).unwrap();
    assert_eq!(serde_json::to_value(read).unwrap(), serde_json::from_str::<Value>(text).unwrap());
}

fn accept(text: &[u8], descriptors: usize) -> Option<Detached> {
    let descriptors = (0..descriptors).map(|_| UnixStream::pair().unwrap().0.into()).collect();
    Detached::new(serde_json::from_slice(text).ok()?, descriptors)
}

#[test]
fn version_1_is_read_whole_and_written_the_same() {
    for (text, descriptors) in CONNECTIONS {
        assert_read_whole::<ConnectionState>(text);
        let accepted: Vec<_> = (0..4).filter(|&count| accept(text.as_bytes(), count).is_some()).collect();
        assert_eq!(accepted, [descriptors]);
    }
    MESSAGES.into_iter().for_each(assert_read_whole::<Message>);
    [r#"{"takes":[true,false]}"#, r#""stop""#].into_iter().for_each(assert_read_whole::<Answer>);
    assert_read_whole::<Commit>(r#""commit""#);
}

proptest::proptest! {
    #![proptest_config(crate::sys::testing::seeded(1000))]

    #[test]
    fn a_damaged_state_is_refused_or_has_its_descriptors(
        (text, descriptors) in proptest::sample::select(&CONNECTIONS[..]),
        at: proptest::sample::Index,
        byte in proptest::sample::select(&b"0129\"[]{},:x-"[..]),
    ) {
        let mut text = text.as_bytes().to_vec();
        *at.get_mut(&mut text) = byte;
        if let Some(detached) = accept(&text, descriptors) {
            assert_eq!(detached.others.len(), descriptors - 1);
        }
    }
}
