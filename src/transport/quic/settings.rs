//! QUIC's limits. quinn's defaults suit a client, or a server whose clients are trusted.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::{hkdf, hmac};
use quinn_proto::{EndpointConfig, IdleTimeout, MtuDiscoveryConfig, ServerConfig, TransportConfig, crypto};

use super::ids::{Generator, ProcessTag};
use crate::tls::quic::VERSION;

/// quinn keeps an entry for each stream that may be opened, and over 104 would double the size of its tables.
const MAX_REQUESTS: u32 = 100;
/// A client may send this much ahead on one stream, as far as its connection's window goes.
pub const STREAM_WINDOW: u32 = 1 << 20;
/// These are a connection's windows until it has been given memory for more.
pub const BASE_RECEIVE_WINDOW: u32 = 64 << 10;
pub const BASE_SEND_WINDOW: usize = 32 << 10;
/// With just over half the range from 1,200 to 1,452 bytes, the first probe tries the largest size, which most paths carry.
/// quinn's default search would cost each connection four probes.
const MTU_STEP: u16 = 127;
/// This many new connections may wait for their turn to handshake.
const MAX_WAITING: usize = 1024;

/// What all shards of a process must share, since a datagram may first reach any of them.
pub struct ProcessKeys {
    pub tag: ProcessTag,
    reset: hmac::Key,
    token: Arc<hkdf::Prk>,
}

impl ProcessKeys {
    pub fn generate() -> io::Result<Self> {
        let (mut tag, mut reset, mut token) = ([0; 4], [0; 32], [0; 32]);
        [&mut tag[..], &mut reset, &mut token]
            .into_iter()
            .try_for_each(aws_lc_rs::rand::fill)
            .map_err(io::Error::other)?;
        let token = hkdf::Salt::new(hkdf::HKDF_SHA256, &[]).extract(&token);
        Ok(Self { tag, reset: hmac::Key::new(hmac::HMAC_SHA256, &reset), token: token.into() })
    }

    pub fn endpoint_config(&self, listener: SocketAddr, shard: u16) -> Arc<EndpointConfig> {
        // With one key for all, a listener would give away the tokens that end another's connections (RFC 9000, section 21.11).
        let reset = hmac::sign(&self.reset, listener.to_string().as_bytes());
        let mut config = EndpointConfig::new(Arc::new(hmac::Key::new(hmac::HMAC_SHA256, reset.as_ref())));
        let process = self.tag;
        config.cid_generator(move || Box::new(Generator { shard, process })).supported_versions(vec![VERSION]);
        config.into()
    }

    pub fn server_config(&self, tls: Arc<dyn crypto::ServerConfig>, idle: Duration) -> Arc<ServerConfig> {
        let mut discovery = MtuDiscoveryConfig::default();
        discovery.minimum_change(MTU_STEP);
        let mut transport = TransportConfig::default();
        transport
            .max_concurrent_bidi_streams(MAX_REQUESTS.into())
            .max_concurrent_uni_streams(8u32.into())
            .stream_receive_window(STREAM_WINDOW.into())
            .receive_window(BASE_RECEIVE_WINDOW.into())
            .send_window(BASE_SEND_WINDOW as u64)
            .mtu_discovery_config(Some(discovery))
            .datagram_receive_buffer_size(None)
            // Our own idle timeout comes first, and ends a connection with GOAWAY.
            .max_idle_timeout(IdleTimeout::try_from(idle.saturating_add(Duration::from_secs(30))).ok());
        let mut config = ServerConfig::new(tls, self.token.clone());
        config.transport_config(transport.into()).max_incoming(MAX_WAITING);
        config.incoming_buffer_size(16 << 10).incoming_buffer_size_total(4 << 20);
        config.into()
    }
}

#[cfg(test)]
mod tests {
    use quinn_proto::{DatagramEvent, Endpoint};

    use super::*;

    #[test]
    fn the_shards_of_a_listener_share_their_reset_tokens_and_listeners_do_not() {
        let keys = ProcessKeys::generate().unwrap();
        let token = |(listener, shard): (&str, u16)| {
            let listener = listener.parse().unwrap();
            let mut endpoint = Endpoint::new(keys.endpoint_config(listener, shard), None, true, None);
            let (datagram, mut reset) = ([&[0x40, 0, 0][..], &keys.tag, &[7; 100]].concat(), Vec::new());
            let event =
                endpoint.handle(std::time::Instant::now(), listener, None, None, datagram[..].into(), &mut reset);
            assert!(matches!(event, Some(DatagramEvent::Response(_))));
            *reset.last_chunk::<16>().unwrap()
        };
        let [first, sibling, other] = [("127.0.0.1:1", 0), ("127.0.0.1:1", 1), ("127.0.0.1:2", 0)].map(token);
        assert!(first == sibling && first != other);
    }
}
