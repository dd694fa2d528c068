//! HTTP/3's framing (RFC 9114) and QPACK (RFC 9204), without I/O, for both roles. QUIC itself is `quinn-proto`'s.
//!
//! We give QPACK no dynamic table, so a head never waits for another stream, and a connection keeps no state for it.

mod control;
mod error;
mod frame;
mod message;
pub mod qpack;
mod table;
#[cfg(test)]
mod tests;

pub use control::{PeerStreams, Reading, write_goaway, write_preface};
pub use error::{Error, ErrorCode};
pub use frame::write_data_header;
pub use message::{MessageReader, Part, write_request, write_response, write_trailers};

pub const ALPN: &[u8] = b"h3";
